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


def test_a_rank_that_waits_in_stock_gloo_is_not_named_beside_the_one_that_is_stuck(jobs):
    def main(rank, device):
        steps.start(device, timeout_s=2)
        (dist.barrier, load, reduce)[rank](dist.new_group([0, 1], backend="gloo"))

    job = jobs.start(main, 3)
    job.wait(stop_on_failure=True)
    assert steps.verdicts(job.log)[0].startswith("[frnccl] missing_rank: rank 1 ")
    assert frnccl.analyze(job.trace_dir).culprits == [1]
