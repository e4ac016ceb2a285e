"""A rank that gives up on a peer in a store, or in a group of stock Gloo, is not the one at fault."""

from datetime import timedelta

import pytest
import torch.distributed as dist

import frnccl
from tests.failure import steps

SHORT = timedelta(seconds=2)


def wait_in_store(_):
    dist.distributed_c10d._get_default_store().wait(["never set"], SHORT)


def wait_in_gloo(group):
    steps.set_timeout(SHORT.seconds, group)
    dist.barrier(group)


def raise_a_likeness(_):
    raise dist.DistStoreError("wait timeout after 2000ms")


def run(jobs, *parts):
    def main(rank, device):
        steps.start(device)
        parts[rank](dist.new_group(backend="gloo"))

    job = jobs.start(main, len(parts))
    job.wait(stop_on_failure=True)
    return job, frnccl.analyze(job.trace_dir)


def load(_):
    steps.load_batch()


def reduce(_):
    dist.barrier()


@pytest.mark.parametrize("wait", [wait_in_store, wait_in_gloo])
def test_nobody_is_named_and_the_rank_that_was_elsewhere_is_shown(jobs, wait):
    job, verdict = run(jobs, wait, load, wait)
    assert (verdict.kind, verdict.culprits, verdict.findings[0].reason) == ("undecided", [], "unrecorded_wait")
    assert "Not in that wait: rank 1. Rank 1 was at steps.py:" in str(verdict)
    assert set(steps.events(job.log)) <= {"undecided"}


def test_a_rank_that_all_others_wait_for_is_named(jobs):
    _, verdict = run(jobs, reduce, wait_in_store, reduce)
    assert (verdict.kind, verdict.culprits) == ("dead_rank", [1])


def test_the_program_s_own_exception_of_such_a_class_is_its_own(jobs):
    _, verdict = run(jobs, load, raise_a_likeness, load)
    assert (verdict.kind, verdict.culprits) == ("dead_rank", [1])


def wait_long_in_store(_):
    dist.distributed_c10d._get_default_store().get("never set")


def time_out(jobs, *parts):
    def main(rank, device):
        steps.start(device)
        pair = dist.new_group([0, 1], backend="gloo")
        steps.set_timeout(SHORT.seconds)
        parts[rank](pair)

    job = jobs.start(main, len(parts))
    job.wait(stop_on_failure=True)
    return steps.verdicts(job.log)[0], frnccl.analyze(job.trace_dir)


@pytest.mark.parametrize("wait", [dist.barrier, wait_long_in_store])
def test_a_rank_in_such_a_wait_is_not_named_beside_the_one_that_is_stuck(jobs, wait):
    said, verdict = time_out(jobs, wait, load, reduce)
    assert said.startswith("[frnccl] missing_rank: rank 1 ")
    assert verdict.culprits == [1]


def test_the_only_missing_rank_is_named_with_its_wait_in_the_store(jobs):
    said, verdict = time_out(jobs, reduce, wait_long_in_store, reduce)
    assert "while waiting in the job's store" in said
    assert (verdict.culprits, verdict.findings[0].reason) == ([1], "waiting_for_store")
