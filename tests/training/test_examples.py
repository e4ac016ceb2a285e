"""The Trainer and Lightning examples, under a real torchrun. `make test-libraries` installs what they need."""

import importlib.util
import re
from pathlib import Path

import pytest

import frnccl

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
LIBRARIES = {"huggingface_trainer.py": "transformers", "lightning_ddp.py": "lightning"}


def run(jobs, device, example, *arguments, **options):
    if importlib.util.find_spec(LIBRARIES[example]) is None:
        pytest.skip(f"needs {LIBRARIES[example]}")
    env = {"USE_HUB_KERNELS": 0}  # Or transformers downloads GPU kernels, which the simulator cannot run.
    return jobs.torchrun(EXAMPLES / example, *arguments, device=device, env=env, timeout_s=900, **options)


def loss(result, backend):
    return float(re.search(rf"mean loss (\S+) on {backend}\n", result.stdout)[1])


@pytest.mark.parametrize("example", LIBRARIES)
def test_the_example_reaches_the_loss_of_stock(jobs, device, stock, example):
    ours = run(jobs, device, example)
    assert loss(ours, "frnccl") == pytest.approx(loss(run(jobs, device, example, "--backend", stock), stock), rel=1e-4)
    assert frnccl.analyze(ours.trace_dir).kind == "healthy"


def test_a_hang_in_a_trainer_callback_is_traced_to_its_rank_and_line(jobs, device):
    result = run(jobs, device, "huggingface_trainer.py", "--hang-rank", 1, "--timeout", 45, check=False)
    assert result.returncode != 0
    assert re.search(r"\[frnccl\] missing_rank: rank 1 .*\n.*huggingface_trainer.py:\d+ in on_step_end", result.stdout)
    verdict = frnccl.analyze(result.trace_dir)
    assert (verdict.kind, list(verdict.culprits)) == ("missing_rank", [1])
