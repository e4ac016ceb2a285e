"""Every operation has a deadline, and its error says what a user needs."""

import os
import re
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from frnccl.trace.layout import End, Op, Outcome, Phase
from tests.backend.recorded import operations, own_trace, traces_of
from tests.failure import steps
from tests.harness.rank import inject_nccl_error

RAISE = {"TORCH_NCCL_BLOCKING_WAIT": 1}


def backend_of(device):
    return dist.group.WORLD._get_backend(device)


def all_reduce(tensor):
    dist.all_reduce(tensor)


def receive(tensor):
    dist.recv(tensor, 1)


def batch(tensor):
    for work in dist.batch_isend_irecv([dist.P2POp(dist.irecv, tensor.clone(), 1) for _ in range(2)]):
        work.wait()


def coalesced(tensor):
    with dist._coalescing_manager():
        dist.all_reduce(tensor), dist.all_reduce(tensor.clone())


def barrier(_):
    dist.barrier()


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (all_reduce, "all_reduce #2"),
        (receive, "recv #1 from rank 1"),
        (batch, "recv #1 from rank 1 (member 1 of a batch of 2)"),
        (coalesced, "all_reduce #2 (member 1 of a batch of 2)"),
        (barrier, "barrier #2"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_timeout_ends_the_rank_and_names_the_operation_and_the_culprit(jobs, device, call, named):
    def main(rank, device):
        tensor = steps.start(device, timeout_s=0.5)
        if rank == 1:
            steps.load_batch()
        call(tensor)
        steps.finish(device)

    job = jobs.run(main, device=device, check=False)
    log = job.logs[0]
    assert job.exit_codes[0] == 1
    assert re.search(rf"DistBackendError: rank 0: {re.escape(named)}.* on group default_pg \[0, 1\] timed out", log)
    assert re.search(rf"called at  {__file__}:\d+ in {call.__name__}", log)
    assert f"trace      {traces_of(job)[0].source}" in log
    (verdict,) = steps.verdicts(job.log)
    assert "rank 1" in verdict
    assert f"verdict    {verdict}" in log


@pytest.mark.cuda
@pytest.mark.parametrize(("eager", "phase"), [(False, Phase.CONNECTING), (True, Phase.LAUNCHING)])
def test_a_first_operation_that_blocks_the_host_has_a_deadline(jobs, eager, phase):
    def main(rank, device):
        tensor = steps.start(device, timeout_s=0.5, warm=False, eager=eager)
        steps.load_batch() if rank == 1 else dist.all_reduce(tensor)

    job = jobs.run(main, device="cuda", check=False)
    assert job.exit_codes[0] == 1
    (record,) = operations(traces_of(job)[0])
    assert (record["phase"], record["outcome"]) == (phase, Outcome.TIMED_OUT)
    assert steps.verdicts(job.log)[0].startswith("[frnccl] missing_rank: rank 1")


def test_creating_a_group_has_a_deadline(jobs, device):
    def main(rank, device):
        steps.start(device, eager=True)
        steps.load_batch() if rank == 1 else dist.new_group(timeout=timedelta(seconds=1))

    job = jobs.run(main, device=device, check=False)
    assert job.exit_codes[0] == 1
    assert "DistBackendError: rank 0: connect on group" in job.logs[0]
    assert steps.verdicts(job.log)[0].startswith("[frnccl] missing_rank: rank 1")


@pytest.mark.cuda
@pytest.mark.parametrize("mode", [1, 3])
def test_the_modes_that_exit_do_so_though_the_program_catches_everything(jobs, mode):
    def main(rank, device):
        tensor = steps.start(device, timeout_s=0.5)
        try:
            if rank == 0:
                dist.all_reduce(tensor, async_op=True).wait(timedelta(seconds=60))
        except dist.DistBackendError:
            pass
        steps.load_batch()

    job = jobs.run(main, device="cuda", check=False, env={"TORCH_NCCL_ASYNC_ERROR_HANDLING": mode})
    assert job.exit_codes[0] == 1
    assert traces_of(job)[0].process.end == End.AFTER_FAILURE


@pytest.mark.cuda
@pytest.mark.parametrize("env", [RAISE, {"TORCH_NCCL_ASYNC_ERROR_HANDLING": 2}], ids=["blocking", "abort"])
def test_the_modes_that_raise_free_the_gpu_and_let_the_program_go_on(jobs, env):
    def main(rank, device):
        tensor = steps.start(device, timeout_s=0.5)
        if rank == 1:
            steps.wait_for("raised")
            return dist.distributed_c10d._abort_process_group()
        work = dist.all_reduce(tensor, async_op=True)
        result = work.get_future_result()
        with pytest.raises(dist.DistBackendError, match="all_reduce #2"):
            work.wait(), steps.finish(device), work.wait()
        steps.finish(device)
        assert backend_of(device).get_error() == torch._C._distributed_c10d.ErrorType.TIMEOUT
        assert result.wait() == torch._C._distributed_c10d.WorkResult.TIMEOUT.value
        with pytest.raises(dist.DistBackendError, match=r"takes no more operations.*all_reduce #2"):
            dist.all_reduce(tensor)
        steps.announce("raised")
        dist.destroy_process_group()
        return operations(own_trace())["outcome"].tolist()

    assert jobs.run(main, device="cuda", env=env).results[0] == [Outcome.COMPLETED, Outcome.TIMED_OUT]


@pytest.mark.cuda
def test_an_operation_that_timed_out_never_reads_completed_though_its_peer_arrives(jobs):
    def main(rank, device):
        tensor = steps.start(device)
        if rank == 0:
            steps.set_timeout(0.5)
            work = dist.all_reduce(tensor, async_op=True)
            work.get_future_result().wait()
            steps.announce("timed_out")
            steps.finish(device)
            with pytest.raises(dist.DistBackendError):
                work.wait()
            steps.set_timeout(steps.PATIENT_S)
        else:
            steps.wait_for("timed_out")
            steps.reduce_and_wait(tensor)
        steps.reduce_and_wait(tensor)
        return tensor[0].item(), operations(own_trace())["outcome"].tolist()

    job = jobs.run(main, device="cuda", env={"TORCH_NCCL_ASYNC_ERROR_HANDLING": 0})
    assert job.results[0] == (8, [Outcome.COMPLETED, Outcome.TIMED_OUT, Outcome.COMPLETED])


@pytest.mark.cuda
@pytest.mark.simulator
@pytest.mark.parametrize("busy", [True, False], ids=["busy", "idle"])
def test_an_asynchronous_error_ends_the_rank_without_waiting_for_a_timeout(jobs, busy):
    def main(rank, device):
        tensor = steps.start(device)
        if rank == 0:
            if busy:
                dist.all_reduce(tensor)
            inject_nccl_error()
        steps.load_batch()

    job = jobs.run(main, device="cuda", check=False, timeout_s=60)
    assert job.exit_codes[0] == 1
    assert f"rank 0: {'all_reduce #2' if busy else 'a communicator'} on group" in job.logs[0]
    assert "met an NCCL error: remote process exited" in job.logs[0]
    assert "load_batch" in steps.main_thread_functions(traces_of(job)[1])


@pytest.mark.cuda
def test_abort_ends_a_stuck_operation_and_the_job_can_start_again(jobs):
    def main(rank, device):
        tensor = steps.start(device)
        work = dist.all_reduce(tensor, async_op=True) if rank == 0 else None
        dist.distributed_c10d._abort_process_group()
        steps.finish(device)
        if work:
            with pytest.raises(dist.DistBackendError, match="aborted"):
                work.wait()
        total = steps.start(device)[0].item()
        dist.destroy_process_group()
        return total, operations(own_trace())["outcome"].tolist()

    job = jobs.run(main, device="cuda")
    assert job.results[0] == (2, [Outcome.COMPLETED, Outcome.ABORTED, Outcome.COMPLETED])
    assert job.log == ""


def test_a_longer_timeout_holds_for_later_operations(jobs, device):
    def main(rank, device):
        tensor = steps.start(device, timeout_s=0.05)
        steps.set_timeout(steps.PATIENT_S)
        if rank == 1:
            steps.wait_for("late")
        steps.reduce_and_wait(tensor)
        dist.destroy_process_group()

    job = jobs.start(main, device=device, env={"FRNCCL_STALL_S": 1})
    job.wait_for_log("[frnccl] stall:")
    steps.release(job, "late")
    job.wait().check()


def test_eight_groups_that_time_out_together_give_one_report(jobs, device):
    def main(rank, device):
        tensor = steps.start(device)
        groups = [dist.new_group() for _ in range(8)]
        for group in groups:
            steps.reduce_and_wait(tensor, group)
            steps.set_timeout(0.5, group)
        if rank == 2:
            steps.load_batch()
        for work in [dist.all_reduce(tensor.clone(), group=group, async_op=True) for group in groups]:
            work.wait()
        steps.finish(device)

    job = jobs.run(main, world=3, device=device, check=False)
    (verdict,) = steps.verdicts(job.log)
    assert verdict.startswith("[frnccl] missing_rank: rank 2")
    assert all(log.count("DistBackendError: rank") <= 1 for log in job.logs)
    assert (operations(traces_of(job)[0])["kind"] == Op.ALL_REDUCE).sum() == 17


def test_deadlines_hold_with_recording_off(jobs, device):
    def main(rank, device):
        tensor = steps.start(device, timeout_s=0.5)
        steps.load_batch() if rank == 1 else steps.reduce_and_wait(tensor)

    job = jobs.run(main, device=device, check=False, env={"FRNCCL_BUFFER_SIZE": 0})
    assert job.exit_codes[0] == 1
    assert "rank 0: all_reduce #2 on group" in job.logs[0]
    assert "FRNCCL_BUFFER_SIZE is 0" in job.logs[0]


def test_an_ephemeral_timeout_lasts_until_an_operation_completes(jobs, device):
    def main(rank, device):
        tensor = steps.start(device, timeout_s=100)
        dist.distributed_c10d._add_ephemeral_timeout_for_all_pgs(timedelta(seconds=50))
        for _ in range(2):
            steps.reduce_and_wait(tensor)
            trace = own_trace()
        return [trace.signature(reference).timeout_ms for reference in operations(trace)["signature"][1:].tolist()]

    assert jobs.run(main, device=device).results == [[150_000, 100_000]] * 2


@pytest.mark.cuda
def test_a_group_handles_errors_as_the_variables_said_when_it_was_created(jobs):
    def main(rank, device):
        tensor = steps.start(device)
        os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
        steps.reduce_and_wait(tensor, probe := dist.new_group())
        if rank == 0:
            with pytest.raises(dist.DistBackendError):
                dist.all_reduce(tensor, group=probe, async_op=True).wait(timedelta(seconds=1))
        steps.reduce_and_wait(tensor)
        return tensor[0].item()

    assert jobs.run(main, device="cuda").results == [8, 8]


@pytest.mark.cuda
@pytest.mark.parametrize(("then", "status"), [("exits", 1), ("destroys", 1), ("starts_over", 0)])
def test_a_rank_that_never_hears_of_a_peers_abort_exits_0_only_after_more_work(jobs, then, status):
    def main(rank, device):
        tensor = steps.start(device)
        if rank == 0:
            with pytest.raises(dist.DistBackendError):
                dist.all_reduce(tensor, async_op=True).wait(timedelta(seconds=1))
            steps.announce("aborted")
            steps.wait_for("followed")
        else:
            steps.wait_for("aborted")
            for _ in range(2):  # The first can finish, since its peer's part was done.
                dist.all_reduce(tensor, async_op=True)
            torch.cuda.synchronize()
            steps.announce("followed")
        if then != "exits":
            dist.destroy_process_group()
        if then == "starts_over":
            steps.start(device)

    job = jobs.start(main, device="cuda", env={"TORCH_NCCL_ASYNC_ERROR_HANDLING": 2})
    job.wait()
    assert job.exit_codes == [0, status], job.log


@pytest.mark.cuda
def test_a_rank_that_comes_late_to_an_aborted_group_raises_at_once(jobs):
    def main(rank, device):
        tensor = steps.start(device)
        if rank == 1:
            steps.wait_for("aborted")
        with pytest.raises(dist.DistBackendError) as caught:
            for _ in range(2):  # The late rank's first can finish, since its peer's part was done.
                dist.all_reduce(tensor, async_op=True).wait(timedelta(seconds=steps.PATIENT_S if rank else 1))
        steps.announce("aborted")
        steps.announce(f"raised{rank}")
        steps.wait_for(f"raised{1 - rank}")
        return str(caught.value).splitlines()[0]

    first, late = jobs.run(main, device="cuda", env={"TORCH_NCCL_ASYNC_ERROR_HANDLING": 2}).results
    assert "timed out after 1 s" in first
    assert late.endswith("cannot finish: rank 0 has aborted the group after a failure")
