"""The verdict shows the thread or the exception that is behind a rank's absence."""

import queue
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import frnccl
from tests.failure import steps


def test_a_background_thread_that_owes_the_call_is_shown(jobs):
    def main(rank, device):
        tensor = steps.start(device, timeout_s=2)

        def save():
            steps.load_batch() if rank == 1 else dist.all_reduce(tensor)

        ThreadPoolExecutor(thread_name_prefix="saver").submit(save).result()

    job = jobs.start(main, 3)
    job.wait_for_log("evidence")
    assert steps.verdicts(job.log)[0].startswith("[frnccl] missing_rank: rank 1")
    assert "The call is due from its thread saver_0, which is at steps.py:" in job.log


@pytest.mark.parametrize("is_lost", [True, False])
def test_a_rank_that_waits_for_a_thread_is_told_if_it_has_lost_one(jobs, is_lost):
    def main(rank, device):
        tensor, batches = steps.start(device, timeout_s=2), queue.Queue()

        def prefetch():
            if rank != 1:
                batches.put(tensor)
            elif is_lost:
                raise OSError("the shard is gone")
            steps.load_batch()

        threading.Thread(target=prefetch, name="prefetcher", daemon=True).start()
        dist.all_reduce(batches.get())

    job = jobs.start(main, 3)
    job.wait_for_log("evidence")
    assert steps.verdicts(job.log)[0].startswith("[frnccl] missing_rank: rank 1")
    assert ("It lacks the thread prefetcher" in job.log) == is_lost


def test_a_call_from_a_finally_block_is_traced_to_its_exception_even_with_two_ranks(jobs):
    def main(rank, device):
        steps.start(device)
        try:
            dist.all_reduce({0: torch.ones(4)}[rank])
        finally:
            dist.barrier()

    job = jobs.start(main, 2, env={"FRNCCL_STALL_S": 1})
    job.wait_for_log("evidence")
    for rank in range(2):
        job.send_signal(rank, signal.SIGTERM, as_launcher=True)
    verdict = frnccl.analyze(job.wait().trace_dir)
    assert (verdict.culprits, verdict.findings[0].reason) == ([1], "raised_into_a_wait")
    assert "KeyError: 1" in str(verdict)
