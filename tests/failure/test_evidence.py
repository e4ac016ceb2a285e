"""Every rank yields evidence, whatever state it is in, and its trace says how it ended."""

import contextlib
import ctypes
import os
import pickle
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from frnccl.trace.layout import End, Observed, Outcome, Sender, Stage
from tests.backend.recorded import traces_of
from tests.failure import steps

QUICK = {"FRNCCL_STALL_S": 0.5}


def test_a_stall_gathers_every_ranks_threads_and_the_job_carries_on(jobs, device):
    def prefetch():
        steps.wait_for("loaded")

    def main(rank, device):
        tensor = steps.start(device)
        pair = dist.new_group([0, 1])
        if rank < 2:
            steps.reduce_and_wait(tensor, pair)  # A wait for a new communicator would count as start-up.
        if rank == 1:
            (loader := threading.Thread(target=prefetch)).start()
            loader.join()
        steps.reduce_and_wait(tensor, pair) if rank < 2 else steps.wait_for("loaded")
        dist.destroy_process_group()

    job = jobs.start(main, world=3, device=device, env=QUICK)
    job.wait_for_log("[frnccl] stall: waiting for rank 1")
    _, late, idle = traces_of(job)
    assert "prefetch" in [frame.function for thread in late.threads() if not thread.main for frame in thread.frames]
    assert "wait_for" in steps.main_thread_functions(idle)
    steps.release(job, "loaded")
    job.wait().check()
    assert steps.events(job.log) == ["stall", "cleared"]


def test_a_rank_that_holds_the_gil_in_c_still_answers(jobs, device):
    def tokenize():
        ctypes.PyDLL(None).sleep(steps.PATIENT_S)

    def main(rank, device):
        tensor = steps.start(device)
        tokenize() if rank == 1 else steps.reduce_and_wait(tensor)

    job = jobs.start(main, device=device, env=QUICK)
    job.wait_for_log("[frnccl] stall: waiting for rank 1")
    if (3, 11) <= sys.version_info < (3, 14):  # Others' frames cannot be read without the GIL.
        assert "in tokenize" in job.log


def test_a_frozen_rank_is_answered_for_by_its_host(jobs, device):
    def main(rank, device):
        tensor = steps.start(device)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        steps.reduce_and_wait(tensor)
        dist.destroy_process_group()

    job = jobs.start(main, device=device, env=QUICK)
    job.wait_for_log("[frnccl] stall: waiting for rank 1")
    assert traces_of(job)[1].process.observed == Observed.STOPPED
    assert "2 of 2 ranks" in job.log
    job.send_signal(1, signal.SIGCONT)
    job.wait().check()


@pytest.mark.cuda
def test_a_rank_that_is_stuck_in_destroy_still_answers(jobs):
    def main(rank, device):
        tensor = steps.start(device)
        if rank == 1:
            steps.load_batch()
        dist.all_reduce(tensor)
        dist.destroy_process_group()

    job = jobs.start(main, device="cuda", env=QUICK)
    job.wait_for_log("[frnccl] stall: waiting for rank 1")
    stuck = traces_of(job)[0]
    assert stuck.process.stage == Stage.DESTROYING
    assert "destroy_process_group" in steps.main_thread_functions(stuck)


def test_a_pending_operation_is_found_after_the_ring_has_wrapped_past_it(jobs, device):
    def main(rank, device):
        tensor = steps.start(device)
        other = dist.new_group()
        steps.reduce_and_wait(tensor, other)
        _held = dist.all_reduce(tensor.clone(), async_op=True) if rank == 0 else None
        for _ in range(40):
            dist.all_reduce(tensor, group=other)
        steps.load_batch()

    job = jobs.start(main, device=device, env=QUICK | {"FRNCCL_BUFFER_SIZE": 16})
    job.wait_for_log("[frnccl] stall: waiting for rank 1")
    assert "all_reduce #2 on default_pg" in job.log


def test_writing_to_the_pipe_makes_every_rank_dump_in_stock_format(jobs, device, tmp_path):
    def main(rank, device):
        steps.start(device)
        steps.announce(f"ready{rank}")
        steps.wait_for("dumped")
        dist.destroy_process_group()

    env = {"TORCH_NCCL_DEBUG_INFO_PIPE_FILE": tmp_path / "ask", "TORCH_FR_DUMP_TEMP_FILE": tmp_path / "dump_"}
    job = jobs.start(main, device=device, env=env)
    steps.wait_for_rank(job, "ready0"), steps.wait_for_rank(job, "ready1")
    (tmp_path / "ask1.pipe").write_text("1\n")
    dumps = [tmp_path / f"dump_{rank}" for rank in range(2)]
    job.wait_until(lambda: all(map(Path.exists, dumps)))
    steps.release(job, "dumped")
    assert job.wait().check().log == ""
    for dump, trace in zip(dumps, traces_of(job), strict=True):
        (entry,) = pickle.loads(dump.read_bytes())["entries"]
        assert (entry["profiling_name"], entry["state"]) == ("nccl:all_reduce", "completed")
        assert "wait_for" in steps.main_thread_functions(trace)


def read_sample():
    raise ValueError("corrupt sample")


ENDINGS = {
    "return": (lambda: None, 0, End.EXIT, 0),
    "exit": (lambda: sys.exit(3), 3, End.EXIT, 3),
    "exception": (read_sample, 1, End.EXCEPTION, 1),
    "segfault": (lambda: ctypes.string_at(0), -signal.SIGSEGV, End.SIGNAL, signal.SIGSEGV),
    "abort": (os.abort, -signal.SIGABRT, End.SIGNAL, signal.SIGABRT),
    "kill": (lambda: os.kill(os.getpid(), signal.SIGKILL), -signal.SIGKILL, End.UNKNOWN, 0),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_trace_says_how_the_process_ended(jobs, ending):
    leave, exit_code, end, code = ENDINGS[ending]

    def main(rank, device):
        steps.start(device)
        leave()

    job = jobs.run(main, world=1, check=False)
    (trace,) = traces_of(job)
    assert (job.exit_codes[0], trace.process.end, trace.process.end_code) == (exit_code, end, code)
    if ending == "exception":
        assert trace.process.end_message.startswith(f"ValueError: corrupt sample\nat {__file__}:")


def test_the_first_death_is_told_from_the_sigterms_that_follow(jobs, device):
    def main(rank, device):
        steps.start(device)
        read_sample() if rank == 1 else steps.load_batch()

    job = jobs.run(main, world=3, device=device, check=False)
    ends = [(trace.process.end, trace.process.end_sender) for trace in traces_of(job)]
    assert ends == [(End.SIGNAL, Sender.OTHER), (End.EXCEPTION, Sender.UNKNOWN), (End.SIGNAL, Sender.OTHER)]
    assert job.exit_codes == [-signal.SIGTERM, 1, -signal.SIGTERM]
    (verdict,) = steps.verdicts(job.log)
    assert verdict.startswith("[frnccl] dead_rank: rank 1")


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_programs_own_signal_handler_keeps_working(jobs, when):
    def main(rank, device):
        caught = []
        when == "before" and signal.signal(signal.SIGTERM, lambda *_: caught.append(True))
        tensor = steps.start(device)
        when == "after" and signal.signal(signal.SIGTERM, lambda *_: caught.append(True))
        os.kill(os.getpid(), signal.SIGTERM)
        dist.all_reduce(tensor)
        return caught

    job = jobs.run(main)
    assert job.results == [[True], [True]]
    assert {trace.process.end for trace in traces_of(job)} == {End.EXIT}


def test_a_healthy_job_does_not_notice_the_loss_of_the_store(jobs, device):
    def main(rank, device):
        tensor = steps.start(device)
        steps.announce(f"ready{rank}")
        steps.wait_for("lost")
        steps.reduce_and_wait(tensor)
        dist.destroy_process_group()

    job = jobs.start(main, device=device)
    steps.wait_for_rank(job, "ready0"), steps.wait_for_rank(job, "ready1")
    job.kill_store()
    steps.release(job, "lost")
    assert job.wait().check().log == ""


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_losing_rank_0_and_its_store_hangs_nothing_and_names_it(jobs, device, how):
    def main(rank, device):
        tensor = steps.start(device, timeout_s=1)
        steps.announce(f"ready{rank}")
        if rank == 0:
            steps.wait_for("ready1"), steps.wait_for("ready2")
            os.kill(os.getpid(), how)
        steps.reduce_and_wait(tensor)

    job = jobs.start(main, world=3, device=device, store_in_rank0=True)
    job.wait_until(lambda: job.exit_codes[1:] == [1, 1])
    (verdict,) = steps.verdicts(job.log)
    assert verdict.startswith(f"[frnccl] {'dead_rank' if how == signal.SIGKILL else 'missing_rank'}: rank 0")
    for survivor in traces_of(job)[1:]:
        assert survivor.unfinished["outcome"][0] in (Outcome.TIMED_OUT, Outcome.FAILED)


def test_a_healthy_job_has_the_same_threads_for_any_number_of_groups_and_leaves_the_store_alone(jobs, device):
    def lasting_threads():
        """Each one's name, and how often it has gone to sleep."""
        threads = []
        for task in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):
                status = dict(line.split(":\t", 1) for line in (task / "status").read_text().splitlines())
                # One of these is short-lived, and only one rank of a host has the other.
                if status["Name"].startswith("frnccl-") and status["Name"] not in ("frnccl-connect", "frnccl-hardware"):
                    threads.append((status["Name"], int(status["voluntary_ctxt_switches"])))
        return sorted(threads)

    def main(rank, device):
        tensor = steps.start(device)
        for _ in range(6):
            steps.reduce_and_wait(tensor, dist.new_group())
        before = dict(lasting_threads())
        while dict(lasting_threads())["frnccl-monitor"] < before["frnccl-monitor"] + 6:
            time.sleep(0.05)
        assert dict(lasting_threads())["frnccl-agent"] == before["frnccl-agent"]
        return [name for name, _ in lasting_threads()]

    expected = ["frnccl-agent", "frnccl-failure", "frnccl-monitor"] + ["frnccl-poller"] * (device == "cuda")
    # The look for stragglers wakes the agent every 10 s, which a slow start can bring into the test.
    assert jobs.run(main, device=device, env={"FRNCCL_SLOW": 0}).results == [expected] * 2
