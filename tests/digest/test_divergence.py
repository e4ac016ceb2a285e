"""Real training runs with digests on: a planted fault is traced to its operation and rank, and health stays quiet."""

import json
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import frnccl

ON = {"FRNCCL_HASH": 1}


def model_on(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(device)


def batches(seed, device):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(4, 8, generator=generator).to(device) for _ in range(3)]


def train_by_hand(model, inputs):
    """One all_reduce for each step, so that an operation's number is its step's."""
    parameters = list(model.parameters())
    for batch in inputs:
        gradient = nn.utils.parameters_to_vector(torch.autograd.grad(model(batch).square().mean(), parameters))
        dist.all_reduce(gradient)
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(parameters) - 0.1 * gradient, parameters)


def train(model, inputs):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in inputs:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


def ddp(rank, device):
    train(nn.parallel.DistributedDataParallel(model_on(device)), batches(rank, device))


def fsdp2(rank, device):
    train(fully_shard(model_on(device), mesh=init_device_mesh(device.type, (2,))), batches(rank, device))


def pipeline(rank, device):
    schedule = Schedule1F1B(PipelineStage(model_on(device), rank, 2, device), 2, loss_fn=nn.MSELoss())
    for batch in batches(0, device):
        schedule.step(batch) if rank == 0 else schedule.step(target=batch)


def run(jobs, device, body, world):
    def main(rank, device):
        dist.init_process_group("frnccl")
        body(rank, device)
        dist.destroy_process_group()

    return jobs.run(main, world, device, env=ON)


def diff(jobs, a, b):
    command = [sys.executable, "-m", "frnccl", "diff", "--json", a.run_dir, b.run_dir]
    return jobs.command(command, check=False)


@pytest.mark.parametrize("style", [ddp, fsdp2, pipeline])
def test_healthy_training_raises_no_alarm(jobs, device, style):
    assert frnccl.analyze(run(jobs, device, style, 2).run_dir).kind == "healthy"


def test_a_bit_flipped_in_one_ranks_result_is_traced_to_the_operation_and_the_rank(jobs, device):
    def gather(rank, device):
        for step in range(4):
            share = torch.full((4,), 2 * step + rank % 2, dtype=torch.uint8, device=device)
            memory = torch.empty(12, dtype=torch.uint8, device=device)
            # Where two outputs overlap, one of them ends up a single bit off, whichever is written last.
            starts = (0, 3, 8) if (step, rank) == (2, 1) else (0, 4, 8)
            dist.all_gather([memory[start : start + 4] for start in starts], share)

    verdict = frnccl.analyze(run(jobs, device, gather, 3).run_dir)
    assert (verdict.kind, verdict.culprits) == ("data_mismatch", [1])
    assert verdict.findings[0].operation.seq == 3


def test_a_nan_is_traced_to_the_rank_that_fed_it_in(jobs, device):
    def poisoned(rank, device):
        inputs = batches(rank, device)
        if rank == 2:
            inputs[1][0, 0] = float("nan")
        train_by_hand(model_on(device), inputs)

    verdict = frnccl.analyze(run(jobs, device, poisoned, 3).run_dir)
    assert (verdict.kind, verdict.culprits) == ("data_mismatch", [2])
    assert verdict.findings[0].operation.seq == 2


def test_two_runs_are_equal_until_one_ranks_seed_differs(jobs, device):
    def seeded(seed_of_rank_1):
        def body(rank, device):
            inputs = batches(rank, device)[:2] + batches(seed_of_rank_1 if rank == 1 else rank, device)
            train_by_hand(model_on(device), inputs)

        return run(jobs, device, body, 3)

    first, same, other = seeded(1), seeded(1), seeded(77)
    assert json.loads(diff(jobs, first, same).stdout)["identical"]
    outcome = diff(jobs, first, other)
    found = json.loads(outcome.stdout)
    assert (outcome.returncode, found["cause"], found["ranks"], found["output_ranks"]) == (1, "input", [1], [0, 1, 2])
    assert found["first"]["seq"] == 3
    assert "train_by_hand" in [frame["function"] for frame in found["first"]["stack"]]
