"""DeepSpeed and Megatron Core train on frnccl as they do on stock NCCL: `make test-libraries`."""

import importlib.util
from functools import partial

import pytest
import torch
import torch.distributed as dist

import frnccl
from tests.training import libraries

pytestmark = [pytest.mark.slow, pytest.mark.cuda]

RUNS = {
    "deepspeed: ZeRO 1, 2 and 3": libraries.deepspeed_zero,
    "deepspeed: pipeline and data parallel": libraries.deepspeed_pipeline,
    "megatron: tensor and pipeline parallel": partial(libraries.megatron_gpt, tensor=2, pipeline=2),
    "megatron: interleaved and data parallel": partial(libraries.megatron_gpt, tensor=1, pipeline=2, interleaved=2),
}
# The simulator can run no compiled kernel, and has no NVML to be found by.
VARIABLES = {"TORCHDYNAMO_DISABLE": 1, "DS_ACCELERATOR": "cuda"}


@pytest.mark.parametrize("name", RUNS)
def test_the_losses_are_those_of_stock(jobs, name):
    if not importlib.util.find_spec(library := name.partition(":")[0]):
        pytest.skip(f"needs {library}")

    def main(backend, rank, device):
        losses = RUNS[name](backend, rank, device)
        dist.destroy_process_group()
        return losses

    ours, stock = (
        jobs.run(partial(main, backend), libraries.WORLD, "cuda", env=VARIABLES, timeout_s=600)
        for backend in ("frnccl", "nccl")
    )
    torch.testing.assert_close(ours.results, stock.results, rtol=1e-5, atol=0)
    assert frnccl.analyze(ours.run_dir).kind == "healthy"
