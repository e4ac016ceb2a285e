"""Which communicator a send or receive uses, read from the simulator's log of NCCL calls."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from frnccl.trace.layout import Route
from tests.backend.recorded import operations, traces_of
from tests.harness.rank import nccl_calls

pytestmark = pytest.mark.cuda
each_init = pytest.mark.parametrize("init", ["lazy", "eager", "split"])


def subgroup(init, device):
    dist.init_process_group("frnccl", timeout=timedelta(seconds=60), device_id=None if init == "lazy" else device)
    return dist.split_group(split_ranks=[[1, 2, 3]]) if init == "split" else dist.new_group([1, 2, 3])


def transfer(rank, source, target, group, device):
    tensor = torch.full((4,), rank, device=device)
    if rank == source:
        dist.send(tensor, target, group)
    elif rank == target:
        dist.recv(tensor, source, group)
        assert tensor.tolist() == [source] * 4
    torch.cuda.synchronize()


def creations(calls):
    names = ("ncclCommInit", "ncclCommSplit")
    return [(name, call["nranks"]) for call in calls for name in names if call["call"].startswith(name)]


@pytest.mark.simulator
@each_init
def test_two_peers_create_one_pair_communicator_alone(jobs, init):
    def main(rank, device):
        group = subgroup(init, device)
        before = len(nccl_calls())
        for source, target in [(1, 3), (3, 1), (1, 3)]:
            transfer(rank, source, target, group, device)
        made = creations(nccl_calls()[before:])
        dist.barrier()
        dist.destroy_process_group()
        return made

    job = jobs.run(main, 4, "cuda")
    assert job.results == [[], [("ncclCommInit", 2)], [], [("ncclCommInit", 2)]]
    assert operations(traces_of(job)[3])["route"].tolist().count(Route.PAIR) == 3


@pytest.mark.simulator
@each_init
def test_routing_by_group_creates_no_pair_communicator(jobs, init):
    def main(rank, device):
        group = subgroup(init, device)
        if rank:
            dist.all_reduce(torch.ones(1, device=device), group=group)
        before = len(nccl_calls())
        transfer(rank, 1, 3, group, device)
        made = creations(nccl_calls()[before:])
        dist.barrier()
        dist.destroy_process_group()
        return made

    job = jobs.run(main, 4, "cuda", env={"FRNCCL_P2P": "group"})
    assert job.results == [[]] * 4
    assert {route for trace in traces_of(job) for route in operations(trace)["route"]} == {Route.GROUP}


def test_routing_by_group_lets_a_batched_send_meet_a_lone_receive(jobs):
    def main(rank, device):
        dist.init_process_group("frnccl", timeout=timedelta(seconds=60))
        tensor = torch.full((1,), rank + 7, device=device)
        if rank:
            dist.recv(tensor, 0)
        else:
            dist.batch_isend_irecv([dist.P2POp(dist.isend, tensor, 1)])[0].wait()
        result = tensor.item()
        dist.destroy_process_group()
        return result

    assert jobs.run(main, 2, "cuda", env={"FRNCCL_P2P": "group"}).results == [7, 7]


@pytest.mark.simulator
@pytest.mark.parametrize("name", ["frnccl", "nccl"], ids=["frnccl", "stock"])
def test_nonblocking_communicators(jobs, name):
    """Any call may then return ncclInProgress, before its kernel is on the stream."""

    def main(rank, device):
        dist.init_process_group(name, timeout=timedelta(seconds=60), device_id=device)
        group = dist.split_group(split_ranks=[[1, 2]])
        sums = []
        for step in range(20):
            dist.all_reduce(tensor := torch.full((1,), step, device=device), async_op=True).wait()
            sums.append(tensor.item())
        if rank:
            transfer(rank, 1, 2, group, device)
        dist.destroy_process_group()
        return sums

    assert (
        jobs.run(
            main, 3, "cuda", env={"NCCL_COMM_BLOCKING": 0, "TORCH_NCCL_USE_COMM_NONBLOCKING": int(name == "nccl")}
        ).results
        == [list(range(0, 60, 3))] * 3
    )
