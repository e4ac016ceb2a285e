"""Making, using and ending NCCL communicators, where the real library is strict."""

import operator
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.failure import steps
from tests.gpusim import controls
from tests.harness.rank import delay_stream, nccl_calls

pytestmark = pytest.mark.simulator
RAISES = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": 2}
CONFIG_OF = operator.attrgetter("config")  # Named outright, it makes cloudpickle take along torch.distributed.config.
both_ways = pytest.mark.parametrize("leave", [dist.destroy_process_group, lambda: None], ids=["destroy", "return"])


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def options_with(**fields):
    options = dist.ProcessGroupNCCL.Options()
    for field, value in fields.items():
        setattr(CONFIG_OF(options), field, value)
    return options


def backend_of(device, group=None):
    return (group or dist.group.WORLD)._get_backend(device)


@pytest.mark.model
@both_ways
@pytest.mark.parametrize("operation", ["gather", "send in a graph"])
def test_a_sender_stays_until_a_late_receiver_has_its_data(jobs, leave, operation):
    def main(rank, device):
        tensor = steps.start(device)
        received = [torch.zeros(4, device=device) for _ in range(2)]

        def communicate():
            if operation == "gather":
                dist.gather(tensor, received if rank == 0 else None, 0)
            else:
                dist.send(tensor, 0) if rank else dist.recv(received[1], 1)

        communicate()
        steps.reduce_and_wait(tensor)
        if rank == 0:
            steps.wait_for("leaving")
            time.sleep(2)  # Longer than a sender that owes nothing would stay.
        if operation == "gather":
            # The graph keeps ncclCommDestroy from its usual limit, which is too long to wait out here.
            with torch.cuda.graph(kept := torch.cuda.CUDAGraph()):
                dist.all_reduce(tensor)
            del kept
            communicate()
        else:
            with torch.cuda.graph(kept := torch.cuda.CUDAGraph()):
                communicate()
            torch._kept_graph = kept
            kept.replay()
        result = received[1].tolist()
        steps.announce("leaving")
        leave()
        return result

    job = jobs.run(main, 2, "cuda", hosts=2)
    assert (job.results[0], job.log) == ([4] * 4, "")


@pytest.mark.model
def test_a_sender_does_not_wait_for_a_receiver_that_is_done_to_destroy_its_communicator(jobs):
    """From NCCL 2.32 a destroy waits for every peer's."""

    def main(rank, device):
        tensor = steps.start(device)
        dist.send(tensor, 0) if rank else dist.recv(tensor, 1)
        if rank == 0:
            with torch.cuda.graph(kept := torch.cuda.CUDAGraph()):
                dist.recv(tensor, 1)
            dist.destroy_process_group()
            signal.pause()
            del kept

    job = jobs.start(main, 2, "cuda", env={"GPUSIM_RULES": "teardown-meets"})
    job.wait_until(lambda: job.exit_codes[1] is not None)
    assert (job.exit_codes[1], job.log) == (0, "")


@pytest.mark.model
def test_an_init_has_a_large_stack(jobs):
    def main(rank, device):
        controls.limit_thread_stacks()
        steps.start(device)

    jobs.run(main, 2, "cuda")


@pytest.mark.model
def test_a_nonblocking_init_that_is_given_up_is_aborted(jobs):
    def main(rank, device):
        tensor = steps.start(device, timeout_s=0.5, warm=False)
        if rank == 0:
            with pytest.raises(dist.DistBackendError, match="timed out"):
                dist.all_reduce(tensor)
            wait_until(lambda: controls.unfinished_inits() == controls.live_communicators() == 0)
            steps.announce("done")
        steps.wait_for("done")

    jobs.run(main, 2, "cuda", env=RAISES | {"TORCH_NCCL_USE_COMM_NONBLOCKING": 1})


@pytest.mark.model
def test_a_caller_that_is_blocked_in_nccl_leaves_before_the_communicator_is_freed(jobs):
    def main(rank, device):
        tensor = steps.start(device, warm=False, eager=True)
        if rank == 0:
            threading.Timer(0.3, backend_of(device).abort).start()
            with pytest.raises(dist.DistBackendError, match="NCCL communicator was aborted"):
                dist.all_reduce(tensor)  # The first one blocks the host.
            wait_until(lambda: controls.live_communicators() == 0)
            steps.announce("done")
        steps.wait_for("done")
        return controls.unsafe_aborts()

    assert jobs.run(main, 2, "cuda").results == [0, 0]


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch aborts groups one by one")
def test_all_groups_are_aborted_together(jobs):
    """Each abort waits for the other groups' kernels, so one at a time they would all overrun."""

    def main(rank, device):
        tensor = steps.start(device)
        groups = [dist.new_group() for _ in range(4)]
        for group in groups:
            steps.reduce_and_wait(tensor, group)
        if rank == 0:
            _works = [dist.all_reduce(tensor, group=group, async_op=True) for group in groups]
            began = time.monotonic()
            dist.distributed_c10d._abort_process_group()
            assert time.monotonic() - began < 4, "an abort ran into its limit"
            steps.announce("done")
        steps.wait_for("done")

    jobs.run(main, 2, "cuda")


@pytest.mark.realnccl
@pytest.mark.parametrize("blocking", [1, 0], ids=["blocking", "nonblocking"])
def test_options_that_nccl_refuses_raise_and_the_job_goes_on(jobs, blocking):
    def main(rank, device):
        tensor = steps.start(device)
        for field, value in [("min_ctas", -5), ("net_name", "no such network")]:
            group = dist.new_group(pg_options=options_with(blocking=blocking, **{field: value}))
            for _ in range(2):
                with pytest.raises(dist.DistBackendError, match="invalid"):
                    dist.all_reduce(tensor, group=group)
        steps.reduce_and_wait(tensor)
        dist.destroy_process_group()

    assert "[frnccl]" not in jobs.run(main, 2, "cuda").log


@pytest.mark.parametrize("nonblocking", [0, 1], ids=["blocking", "nonblocking"])
def test_a_refused_argument_names_its_member_and_fails_no_job(jobs, nonblocking):
    def main(rank, device):
        tensor = steps.start(device)
        backend, tiny = backend_of(device), torch.zeros(4, dtype=torch.uint8, device=device).view(torch.float8_e5m2)
        backend._group_start()
        for member in (tensor, tiny, tensor):
            dist.all_reduce(member)
        with pytest.raises(ValueError, match=r"all_reduce \(member 2 of a batch of 3\)"):
            backend._group_end()
        time.sleep(0.5)  # The poller asks NCCL for errors five times a second.
        dist.destroy_process_group()

    job = jobs.run(main, 2, "cuda", env={"GPUSIM_SM": 80, "TORCH_NCCL_USE_COMM_NONBLOCKING": nonblocking})
    assert "frnccl" not in job.log


@pytest.mark.model
@pytest.mark.parametrize("members", [1, 2])
def test_nothing_is_summed_without_its_factor(jobs, members):
    def main(rank, device):
        tensor = steps.start(device)
        before = len(nccl_calls())
        controls.fail_next("ncclRedOpCreatePreMulSum", controls.INVALID_ARGUMENT)
        options = dist.AllreduceCoalescedOptions()
        options.reduceOp = dist._make_nccl_premul_sum(0.5)
        with pytest.raises(ValueError, match="refused"):
            dist.group.WORLD.allreduce_coalesced([tensor] * members, options)
        return [call["call"] for call in nccl_calls()[before:] if call["call"] == "ncclAllReduce"]

    assert jobs.run(main, 1, "cuda").results == [[]]


@pytest.mark.model
def test_an_error_does_not_quote_a_warning_from_the_init(jobs):
    def main(rank, device):
        steps.start(device)
        controls.report_async_error()
        signal.pause()

    log = jobs.run(main, 1, "cuda", check=False).log
    assert "met an NCCL error" in log
    assert "last warning" not in log


def test_a_timeout_has_the_sentence_that_programs_look_for(jobs):
    def main(rank, device):
        tensor = steps.start(device)
        if rank == 0:
            sentence = r"Watchdog caught collective operation timeout: WorkNCCL\(SeqNum=2, OpType=ALLREDUCE"
            with pytest.raises(dist.DistBackendError, match=sentence):
                dist.all_reduce(tensor, async_op=True).wait(timedelta(seconds=0.1))
            steps.announce("done")
        steps.wait_for("done")

    jobs.run(main, 2, "cuda", env=RAISES)


def test_a_future_holds_up_none_of_torchs_streams(jobs):
    def main(rank, device):
        tensor = steps.start(device)
        if rank:
            steps.wait_for("checked")
        delay_stream(0.01)
        works = [dist.all_reduce(tensor, async_op=True) for _ in range(2)]
        futures = [work.get_future() for work in works]
        idle = rank or all(torch.cuda.Stream().query() for _ in range(64))
        steps.announce("checked")
        return bool(idle), futures[1].wait()[0].tolist()

    assert jobs.run(main, 2, "cuda").results == [(True, [8] * 4)] * 2


def test_the_first_digest_loads_no_kernel_behind_an_operation_that_waits(jobs):
    def main(rank, device):
        tensor, group = steps.start(device), dist.new_group()
        for each in (None, group):
            steps.reduce_and_wait(tensor, each)
        other = tensor.clone()
        if rank == 0:
            early = dist.all_reduce(other, group=group, async_op=True)
        dist.all_reduce(tensor)  # The third.
        torch.cuda.current_stream().synchronize()
        early.wait() if rank == 0 else dist.all_reduce(other, group=group)
        steps.finish(device)

    jobs.run(main, 2, "cuda", env={"FRNCCL_HASH": 3, "GPUSIM_RULES": "lazy-loading"}, timeout_s=30)


@pytest.mark.slow
@pytest.mark.model
def test_under_eager_init_a_rank_has_few_pairs_and_they_are_small(jobs):
    def main(rank, device):
        tensor = steps.start(device, warm=False, eager=True).fill_(rank)
        heard = []
        for peer in range(1, 10) if rank == 0 else [0]:
            dist.send(tensor, 0) if rank else dist.recv(tensor, peer)
            heard.append(tensor[0].item())
        dist.destroy_process_group()
        return heard, [call for call in nccl_calls() if call["call"].startswith("ncclCommInit") and call["nranks"] == 2]

    heard, pairs = jobs.run(main, 10, "cuda", env={"GPUSIM_DEVICES": 10}).results[0]
    assert heard == list(range(1, 10))
    assert [pair["max_ctas"] for pair in pairs] == [8] * 8


@pytest.mark.model
@both_ways
def test_ranks_that_owe_each_other_data_may_destroy_their_groups_in_different_orders(jobs, leave):
    def main(rank, device):
        tensor = steps.start(device)
        groups = [dist.new_group(timeout=timedelta(hours=1)) for _ in range(2)]
        for source, group in enumerate(groups):
            # The graph keeps ncclCommDestroy from its usual limit, which is too long to wait out here.
            dist.broadcast(tensor, source, group)
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                dist.broadcast(tensor, source, group)
        steps.finish(device)
        dist.destroy_process_group(groups[rank])
        dist.destroy_process_group(groups[1 - rank])
        leave()

    assert jobs.run(main, 2, "cuda", env={"GPUSIM_RULES": "teardown-meets"}, hosts=2).log == ""
