"""Signals are noted in the trace, and do just what the program has arranged."""

import asyncio
import faulthandler
import os
import signal
import sys

import pytest
import torch.distributed as dist

import frnccl
from frnccl.trace.layout import End, FileFlag
from tests.backend.recorded import traces_of
from tests.failure import steps


def test_each_of_the_programs_arrangements_keeps_its_effect(jobs):
    def main(rank, device):
        tensor = steps.start(device)
        calls = []

        def first(*_):
            calls.append("first")

        def second(number, frame):
            calls.append("second")
            previous(number, frame)

        async def serve():
            stop = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, stop.set)
            dist.all_reduce(tensor)
            signal.raise_signal(signal.SIGHUP)
            await stop.wait()
            calls.append("loop")

        # An operation from a new line has frnccl look at the handlers again.
        signal.signal(signal.SIGTERM, first)
        dist.all_reduce(tensor)
        previous = signal.signal(signal.SIGTERM, second)
        dist.all_reduce(tensor)
        signal.raise_signal(signal.SIGTERM)
        assert signal.getsignal(signal.SIGTERM) is second

        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        dist.all_reduce(tensor)
        signal.raise_signal(signal.SIGTERM)

        signal.signal(signal.SIGUSR1, first)
        dist.all_reduce(tensor)
        faulthandler.register(signal.SIGUSR1, chain=True)
        dist.all_reduce(tensor)
        signal.raise_signal(signal.SIGUSR1)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        dist.all_reduce(tensor)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        asyncio.run(serve())
        return calls

    job = jobs.run(main, world=1)
    assert job.results == [["second", "first", "first", "loop"]]
    assert job.log.count("most recent call first") == 1


def test_a_handler_that_restores_the_default_and_signals_itself_dies_of_that_signal(jobs):
    def die(number, _):
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)

    def main(rank, device):
        signal.signal(signal.SIGTERM, die)
        steps.start(device)
        signal.raise_signal(signal.SIGTERM)

    assert jobs.run(main, world=1, check=False).exit_codes == [-signal.SIGTERM]


def test_a_forked_child_s_signal_is_not_the_rank_s(jobs):
    def main(rank, device):
        steps.start(device)
        if (child := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    job = jobs.run(main, world=1)
    (trace,) = traces_of(job)
    assert (job.results, trace.process.end, trace.process.signal) == ([-signal.SIGTERM], End.EXIT, 0)


def train_until_stopped(exit_code):
    def main(rank, device):
        steps.start(device)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(exit_code))
        dist.barrier()
        steps.announce(f"ready{rank}")
        steps.load_batch()

    return main


@pytest.mark.parametrize("exit_code", [0, 143])
def test_the_rank_that_was_killed_first_is_named_however_its_peers_exit(jobs, exit_code):
    job = jobs.start(train_until_stopped(exit_code), world=3)
    for rank in range(3):
        steps.wait_for_rank(job, f"ready{rank}")
    job.send_signal(1, signal.SIGKILL)
    job.wait(stop_on_failure=True)
    assert job.exit_codes == [exit_code, -signal.SIGKILL, exit_code]
    (printed,) = steps.verdicts(job.log)
    assert printed.startswith("[frnccl] dead_rank: rank 1")
    assert frnccl.analyze(job.trace_dir).culprits == [1]


def test_the_trace_says_that_sigterm_is_ignored(jobs):
    def main(rank, device):
        signal.signal(signal.SIGTERM, signal.SIG_DFL if rank else signal.SIG_IGN)
        steps.start(device)

    traces = traces_of(jobs.run(main, world=2))
    assert [FileFlag.IGNORES_SIGTERM in trace.process.flags for trace in traces] == [True, False]


def test_a_job_that_is_stopped_as_a_whole_blames_nobody(jobs):
    job = jobs.start(train_until_stopped(143), world=3)
    for rank in range(3):
        steps.wait_for_rank(job, f"ready{rank}")
    for rank in range(3):
        job.send_signal(rank, signal.SIGTERM, as_launcher=True)
    assert (job.wait().exit_codes, job.log) == ([143] * 3, "")
    assert frnccl.analyze(job.trace_dir).kind == "healthy"


def test_a_stuck_ranks_handler_does_not_hide_the_line_at_which_it_was_stuck(jobs):
    def save(*_):
        steps.announce("saving")
        steps.wait_for("saved")
        sys.exit(0)

    def main(rank, device):
        signal.signal(signal.SIGTERM, save)
        tensor = steps.start(device)
        if rank == 1:
            steps.load_batch()
        steps.reduce_and_wait(tensor)

    job = jobs.start(main, env={"FRNCCL_STALL_S": 1})
    job.wait_for_log("[frnccl] stall:")
    job.send_signal(1, signal.SIGTERM, as_launcher=True)
    steps.wait_for_rank(job, "saving")
    job.send_signal(0, signal.SIGKILL)
    steps.release(job, "saved")
    job.wait()
    assert steps.main_thread_functions(traces_of(job)[1])[0] == "load_batch"
