"""Every way out ends in bounded time, and a healthy one with status 0 and not a word."""

import os
import resource
import signal
import threading

import pytest
import torch
import torch.distributed as dist

from frnccl.trace.layout import Outcome
from tests.backend.recorded import operations, traces_of
from tests.failure import steps
from tests.harness.rank import delay_stream

both_ways = pytest.mark.parametrize("leave", [dist.destroy_process_group, lambda: None], ids=["destroy", "return"])


@both_ways
def test_operations_in_flight_finish_before_the_process_does(jobs, device, leave):
    def main(rank, device):
        tensor = steps.start(device)
        if device.type == "cuda":
            delay_stream(0.3 * rank)
        dist.all_reduce(tensor, async_op=True)
        leave()

    job = jobs.run(main, device=device)
    assert job.log == ""
    assert [operations(trace)["outcome"].tolist() for trace in traces_of(job)] == [[Outcome.COMPLETED] * 2] * 2


@both_ways
def test_a_job_whose_operation_never_finished_does_not_exit_0(jobs, device, leave):
    def main(rank, device):
        tensor = steps.start(device, timeout_s=0.5)
        if rank == 1:
            steps.load_batch()
        dist.all_reduce(tensor, async_op=True)
        leave()

    job = jobs.run(main, device=device, check=False)
    assert job.exit_codes[0] == 1
    assert "rank 0: all_reduce #2" in job.logs[0]


@both_ways
def test_a_dead_peer_does_not_hold_up_the_exit(jobs, device, leave):
    def main(rank, device):
        steps.start(device)
        if rank == 1:
            steps.wait_for("reduced")
            os.kill(os.getpid(), signal.SIGKILL)
        steps.announce("reduced")
        steps.wait_for("dead")
        leave()

    job = jobs.start(main, device=device)
    job.wait_until(lambda: job.exit_codes[1])
    steps.release(job, "dead")
    assert job.wait(60).exit_codes[0] == 0


@both_ways
def test_one_rank_may_finish_long_before_another(jobs, device, leave):
    def main(rank, device):
        steps.start(device)
        rank == 1 and steps.wait_for("gone")
        leave()

    job = jobs.start(main, device=device, store_in_rank0=True, env={"FRNCCL_STALL_S": 0.5})
    job.wait_until(lambda: job.exit_codes[0] is not None)
    steps.release(job, "gone")
    assert job.wait().check().log == ""


@pytest.mark.cuda
@both_ways
def test_a_live_cuda_graph_does_not_hold_up_the_exit(jobs, leave):
    def main(rank, device):
        tensor = steps.start(device)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(tensor)
        graph.replay()
        total = tensor[0].item()
        torch._kept_graph = graph
        leave()
        return total

    job = jobs.run(main, device="cuda", timeout_s=60)
    assert (job.results, job.log) == ([4, 4], "")


@both_ways
# On a real GPU it may hang: NCCL calls it unsafe to issue on several communicators of a device from two threads.
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.simulator])])
def test_groups_and_pairs_first_used_in_different_orders(jobs, device, leave):
    def main(rank, device):
        tensor = steps.start(device, warm=False)
        groups = {members: dist.new_group(members) for members in ((0, 1), (1, 2), (0, 2))}

        def exchange(members):
            steps.reduce_and_wait(tensor.clone(), groups[members])
            dist.send(tensor, members[1]) if rank == members[0] else dist.recv(tensor.clone(), members[0])

        def on_device(members):
            device.type == "cuda" and torch.cuda.set_device(device)
            exchange(members)

        # Each rank begins with its next neighbour, so that no two begin with the same pair.
        mine = [tuple(sorted((rank, (rank + offset) % 3))) for offset in (1, 2)]
        threads = [threading.Thread(target=on_device, args=[members]) for members in mine]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        steps.finish(device)
        leave()

    assert jobs.run(main, world=3, device=device, timeout_s=60).log == ""


@both_ways
def test_data_loader_workers_come_and_go(jobs, device, leave):
    def main(rank, device):
        tensor = steps.start(device)
        loader = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
        for _ in loader:
            dist.all_reduce(tensor)
        _abandoned = next(iter(loader))
        leave()

    job = jobs.run(main, device=device, env={"PYTHONWARNINGS": "ignore"})
    assert job.log == ""
    assert [len(operations(trace)) for trace in traces_of(job)] == [5, 5]


def test_a_forked_child_that_exits_like_any_script_leaves_the_parent_unharmed(jobs, device, backend):
    def main(rank, device):
        dist.init_process_group(backend)
        steps.reduce_and_wait(tensor := torch.ones(1, device=device))
        if not (child := os.fork()):
            raise SystemExit(7)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        steps.reduce_and_wait(tensor)
        dist.destroy_process_group()
        return status, tensor.item()

    if backend == "nccl" and torch.__version__ < "2.14":
        pytest.skip("stock's child aborts its parent's communicators, which CUDA refuses")
    job = jobs.run(main, device=device, env={"PYTHONWARNINGS": "ignore"})
    assert job.results == [(7, 4)] * 2
    # As the child exits, torch's own registry of communicators finds that it cannot use CUDA, and says so.
    assert [line for line in job.log.splitlines() if "nccl_devcomm_manager" not in line] == []


def test_a_forked_child_may_free_the_work_and_the_groups_that_it_inherits(jobs, device):
    def main(rank, device):
        tensor = steps.start(device)
        closed = dist.new_group()
        inherited = [closed, dist.all_reduce(tensor.clone(), group=closed, async_op=True)]
        dist.destroy_process_group(closed)
        inherited.append(dist.all_reduce(tensor.clone(), async_op=True))
        del closed
        if not (child := os.fork()):
            inherited.clear()
            os._exit(7)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        dist.destroy_process_group()
        return status

    job = jobs.run(main, device=device, env={"PYTHONWARNINGS": "ignore"})
    assert (job.results, job.log) == ([7, 7], "")


def test_a_daemon_thread_that_listens_for_ever_does_not_hold_up_the_exit(jobs):
    def main(rank, device):
        tensor = steps.start(device)
        if rank == 0:
            threading.Thread(target=dist.recv, args=(tensor.clone(), 1, None, 9), daemon=True).start()
        dist.barrier()
        rank == 1 and steps.wait_for("gone")

    job = jobs.start(main)
    job.wait_until(lambda: job.exit_codes[0] is not None)
    steps.release(job, "gone")
    job.wait().check()


def test_init_and_destroy_leave_nothing_behind(jobs, device):
    def main(rank, device):
        counts = []
        for _ in range(12):
            steps.start(device)
            dist.destroy_process_group()
            counts.append((len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))))
        return counts

    job = jobs.run(main, device=device)
    for counts in job.results:  # A thread that has just been told to end may still be counted.
        for early, late in zip(zip(*counts[1:4], strict=True), zip(*counts[-3:], strict=True), strict=True):
            assert min(late) <= max(early)
    assert len(list(job.trace_dir.glob("*/*"))) == 2


def test_a_low_soft_limit_on_descriptors_does_not_stop_a_mesh(jobs):
    def main(rank, device):
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        tensor = steps.start(device)
        for group in [dist.new_group() for _ in range(20)]:
            steps.reduce_and_wait(tensor, group)
        dist.destroy_process_group()

    jobs.run(main)
