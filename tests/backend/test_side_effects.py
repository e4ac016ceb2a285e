"""What stock's calls leave behind, which programs have come to rely on, and what a job must not be made to pay for."""

import ctypes
import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from frnccl.trace.layout import Op, Outcome
from tests.backend.recorded import operations, traces_of
from tests.failure import steps
from tests.gpusim import controls

pytestmark = pytest.mark.simulator
TIMEOUT = timedelta(seconds=30)
with_stock = pytest.mark.parametrize("name", ["frnccl", "nccl"], ids=["frnccl", "stock"])


def swap_in_a_batch(rank, peer, group=None):
    """Needs the group's communicator, which two of its ranks cannot create alone."""
    device = torch.device("cuda", rank)
    ours, theirs = torch.full((2,), rank, device=device), torch.empty(2, dtype=torch.long, device=device)
    batch = [dist.P2POp(dist.isend, ours, peer, group), dist.P2POp(dist.irecv, theirs, peer, group)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert theirs.tolist() == [peer] * 2


def on_an_untouched_gpu_host(jobs, main, world, **options):
    """Runs `main(rank)` in ranks that can see GPUs, and have selected none."""
    return jobs.run(lambda rank, _: main(rank), world, "cuda", env={"TEST_SELECTS_DEVICE": 1}, **options)


@with_stock
def test_a_barrier_or_an_object_collective_leaves_the_communicator_of_any_group(jobs, name):
    def main(rank, device):
        dist.init_process_group(name, timeout=TIMEOUT)
        for meet in (dist.barrier, lambda group: dist.broadcast_object_list([rank], 1, group)):
            group = dist.new_group([1, 2, 3])
            if rank:
                meet(group)
            if rank in (1, 3):
                swap_in_a_batch(rank, 4 - rank, group)
        dist.barrier()
        if rank < 2:
            swap_in_a_batch(rank, 1 - rank)
        dist.destroy_process_group()

    jobs.run(main, 4, "cuda")


@pytest.mark.parametrize("gpu_first", [True, False], ids=["before", "after"])
def test_ranks_that_have_not_used_cuda_join_those_that_have(jobs, gpu_first):
    def main(rank):
        dist.init_process_group("frnccl", timeout=TIMEOUT)
        if gpu_first and rank == 1:
            torch.cuda.set_device(rank)
        dist.barrier()
        if rank < 2:
            torch.cuda.set_device(rank)
            swap_in_a_batch(rank, 1 - rank)
        dist.barrier()
        dist.destroy_process_group()
        return controls.devices_with_context()

    assert on_an_untouched_gpu_host(jobs, main, 3).results == [[0], [1], [2]]


@pytest.mark.parametrize(
    ("name", "chosen", "expected"),
    [
        ("frnccl", [2, 1, 0], [[2], [1], [0]]),
        ("frnccl", [0, 0, 0], [[0], [0, 1], [0, 2]]),  # As when an import has touched the GPU.
        ("frnccl", [5, 5, 5], [[5], [5], [5]]),  # NCCL would refuse this, so they meet on the CPU.
        ("cuda:frnccl", [None] * 3, [[0], [0, 1], [0, 2]]),  # torch itself puts a tensor on GPU 0.
        ("cuda:frnccl", [5, 5, 5], [[0, 5], [1, 5], [2, 5]]),  # With no CPU to meet on, they choose as stock does.
    ],
    ids=["chosen", "stray", "shared", "none", "shared without a CPU"],
)
def test_a_first_barrier_finds_each_rank_a_gpu_of_its_own(jobs, name, chosen, expected):
    def main(rank):
        if chosen[rank] is not None:
            torch.cuda.set_device(chosen[rank])
        dist.init_process_group(name, timeout=TIMEOUT)
        dist.barrier()
        contexts = controls.devices_with_context()
        dist.destroy_process_group()
        return contexts

    assert on_an_untouched_gpu_host(jobs, main, 3).results == expected


def test_a_cpu_job_on_a_host_with_gpus_makes_no_context(jobs):
    def main(rank):
        dist.init_process_group("frnccl", timeout=TIMEOUT)
        for group in (None, dist.new_group()):
            dist.barrier(group)
            dist.all_gather_object(ranks := [None] * 3, rank, group)
            dist.barrier(group, async_op=True).wait() if rank == 1 else dist.barrier(group)
            dist.barrier(group)
        dist.destroy_process_group()
        return ranks, controls.devices_with_context()

    job = on_an_untouched_gpu_host(jobs, main, 3, store_in_rank0=True)
    assert (job.results, job.log) == ([([0, 1, 2], [])] * 3, "")
    for records in map(operations, traces_of(job)):
        assert records[records["kind"] == Op.BARRIER]["outcome"].tolist() == [Outcome.COMPLETED] * 6


def test_a_rank_that_misses_the_first_barrier_is_named(jobs):
    def main(rank, device):
        dist.init_process_group("frnccl", timeout=timedelta(seconds=2))
        dist.barrier() if rank != 1 else os.read(os.pipe()[0], 1)

    job = jobs.run(main, 3, "cuda", check=False)
    assert "missing_rank: rank 1" in job.log
    assert "barrier #1" in job.log


@with_stock
@pytest.mark.parametrize(("given", "expected"), [(None, b"^NVLS"), ("Ring", b"Ring")], ids=["unset", "set"])
def test_deterministic_mode_switches_nvls_off_unless_the_user_chose(jobs, name, given, expected):
    def main(rank, device):
        torch.use_deterministic_algorithms(True)
        dist.init_process_group(name)
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_char_p
        dist.destroy_process_group()
        return getenv(b"NCCL_ALGO")

    assert jobs.run(main, 1, "cuda", env={"NCCL_ALGO": given}).results == [expected]


def test_waiting_makes_no_context_on_another_gpu(jobs):
    def main(rank):
        dist.init_process_group("frnccl", timeout=TIMEOUT)
        tensor = torch.ones(1, device=f"cuda:{rank + 1}")
        works = [dist.all_reduce(tensor, async_op=True) for _ in range(2)]
        works[0].get_future()
        works[1].wait()
        dist.destroy_process_group()
        return controls.devices_with_context()

    assert on_an_untouched_gpu_host(jobs, main, 2).results == [[1], [2]]


@pytest.mark.parametrize("name", ["frnccl", "gloo"], ids=["frnccl", "stock"])
def test_waiting_for_a_cpu_collective_waits_for_its_futures_callbacks(jobs, name):
    def main(rank, device):
        dist.init_process_group(name, timeout=TIMEOUT)
        if rank:
            steps.wait_for("chained")
        work = dist.all_reduce(torch.ones(1), async_op=True)
        chained = work.get_future().then(lambda _: time.sleep(0.2))
        steps.announce("chained")
        work.wait()
        done = chained.done()
        dist.destroy_process_group()
        return done

    assert jobs.run(main).results[0]
