"""On a host with GPUs, a group makes only the CPU connections that its operations use, and shares none."""

import os
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from tests.failure import steps

pytestmark = pytest.mark.cuda


def start():
    dist.init_process_group("frnccl", timeout=timedelta(seconds=30))


def count_sockets():
    """TCP sockets only."""
    links = [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
    rows = [row for table in Path("/proc/net").glob("tcp*") for row in table.read_text().splitlines()[1:]]
    sockets = {f"socket:[{row.split()[9]}]" for row in rows}
    return sum(os.path.basename(link) in sockets for link in links)


@pytest.mark.model
def test_only_connections_that_are_used_are_made(jobs):
    def main(rank, device):
        start()
        dist.new_group()
        dist.barrier()
        counts = [count_sockets()]
        dist.all_gather_object([None] * 6, rank)
        counts.append(count_sockets())
        dist.destroy_process_group()
        return counts

    for at_first, after_a_ring in jobs.run(main, 6, "cuda").results:
        assert at_first <= 2  # To the store.
        assert after_a_ring <= 2 + 3  # A listener, and two neighbours.


def test_every_collective_connects_what_it_needs_though_the_store_leaves_with_rank_0(jobs):
    def main(rank, device):
        start()
        dist.all_reduce(total := torch.ones(1))
        dist.all_to_all_single(swapped := torch.empty(5), torch.full((5,), float(rank)))
        dist.gather(total, [torch.empty(1) for _ in range(5)] if rank == 3 else None, 3)
        dist.broadcast(told := torch.tensor([rank]), 0)
        return total.item(), swapped.tolist(), told.item()

    job = jobs.run(main, 5, "cuda", store_in_rank0=True)
    assert (job.results, job.log) == ([(5, [0, 1, 2, 3, 4], 0)] * 5, "")


def test_asynchronous_first_calls_do_not_block(jobs):
    def main(rank, device):
        start()
        if rank:
            steps.wait_for("issued")
        total, received = torch.ones(1), torch.empty(1)
        works = [dist.isend(torch.full((1,), float(rank)), (rank + 1) % 3), dist.irecv(received, (rank - 1) % 3)]
        works.append(dist.all_reduce(total, async_op=True))
        steps.announce("issued")
        for work in works:
            work.wait()
        dist.destroy_process_group()
        return received.item(), total.item()

    assert jobs.run(main, 3, "cuda").results == [(2, 3), (0, 3), (1, 3)]


def test_a_receive_from_any_source_needs_only_its_senders(jobs):
    def main(rank, device):
        start()
        group, tensor, heard = dist.new_group([1, 2, 3, 4]), torch.empty(1), []
        if rank == 2:
            for tag in [7] * 19 + [8]:
                heard.append((dist.recv(tensor, group=group, tag=tag), tensor.item()))
            steps.announce("heard")
            dist.recv(tensor, 1, group, tag=8)
        elif rank in (1, 4):
            for number in range(10):
                tag = 8 if (rank, number) == (4, 9) else 7
                dist.send(torch.full((1,), float(number)), 2, group, tag)
            if rank == 1:
                steps.wait_for("heard")
                dist.send(tensor, 2, group, tag=8)
        return heard

    heard = jobs.run(main, 5, "cuda").results[2]
    for source in (1, 4):
        assert [value for sender, value in heard if sender == source] == list(range(10))


def test_a_timeout_in_one_group_leaves_the_others_whole(jobs):
    def main(rank, device):
        start()
        group = dist.new_group()
        dist.all_reduce(torch.ones(1))
        if rank == 0:
            with pytest.raises(dist.DistBackendError, match="timed out"):
                dist.irecv(torch.empty(1), 1, group).wait(timedelta(seconds=0.3))
        dist.all_reduce(total := torch.ones(1))
        (dist.send if rank else dist.recv)(total, 1 - rank)
        dist.destroy_process_group()
        return total.item()

    assert jobs.run(main, 2, "cuda").results == [2, 2]


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch refuses it for any backend but Gloo")
def test_a_monitored_barrier_names_ranks_that_have_never_connected(jobs):
    def main(rank, device):
        start()
        dist.monitored_barrier()
        if rank == 0:
            with pytest.raises(RuntimeError, match="Ranks 1, 2 failed to pass monitoredBarrier"):
                dist.monitored_barrier(timeout=timedelta(seconds=0.3), wait_all_ranks=True)
            steps.announce("failed")
        steps.wait_for("failed")

    jobs.run(main, 3, "cuda")


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch refuses it for any backend but Gloo")
def test_a_monitored_barrier_with_a_timeout_of_0_expires_at_once(jobs, device):
    def main(rank, device):
        start()
        if rank == 0:
            with pytest.raises(RuntimeError, match="Rank 0 timed out in monitoredBarrier"):
                dist.monitored_barrier(timeout=timedelta(0))
            steps.announce("failed")
        steps.wait_for("failed")

    jobs.run(main, 2, device)


@pytest.mark.model
def test_ranks_destroy_their_groups_at_once_while_a_forked_worker_holds_the_sockets(jobs):
    def main(rank, device):
        start()
        groups = [dist.new_group() for _ in range(12)]
        for group in groups:
            dist.all_reduce(torch.ones(1), group=group)
        loader = iter(DataLoader(range(4), num_workers=rank, multiprocessing_context="fork" if rank else None))
        for lag_ms, group in enumerate(groups):
            dist.all_reduce(torch.ones(1))
            time.sleep(rank * lag_ms / 1000)  # Some lag lets the peer's end fall into the moment of this rank's.
            dist.destroy_process_group(group)
        return len(list(loader))

    job = jobs.run(main, 2, "cuda")
    assert (job.results, job.log) == ([4, 4], "")
