"""Making, splitting and destroying groups, under lazy and eager init."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.backend.values import blank, data, same, total
from tests.harness.pool import Rank


@pytest.fixture(scope="module", params=[False, True], ids=["lazy", "eager"])
def eager(request):
    return request.param


def exercise(me, group, members):
    """A collective, a rooted collective and a lone transfer, on `members` in order of group rank."""
    assert dist.get_process_group_ranks(group) == members
    dist.all_gather(outputs := [blank(me) for _ in members], me.tensor(data(me.rank)), group)
    same(outputs, [data(rank) for rank in members])
    dist.broadcast(tensor := me.tensor(data(me.rank)), members[-1], group)
    same(tensor, data(members[-1]))
    if len(members) > 1 and me.rank == members[0]:
        dist.send(me.tensor(data(me.rank)), members[-1], group)
    elif len(members) > 1 and me.rank == members[-1]:
        dist.recv(tensor, members[0], group)
        same(tensor, data(members[0]))


def test_the_group_reports_its_backend(me):
    assert dist.get_backend() == me.backend
    assert (dist.get_rank(), dist.get_world_size()) == (me.rank, me.world)


@pytest.mark.parametrize("members", [[0, 1, 2, 3], [1, 3], [0, 2, 3], [2]], ids=str)
def test_new_group(me, members):
    group = dist.new_group(members)
    if me.rank in members:
        exercise(me, group, members)
        dist.barrier(group)
        dist.destroy_process_group(group)
    exercise(me, dist.group.WORLD, list(range(me.world)))


def test_groups_with_the_same_members_are_independent(me):
    groups = [dist.new_group() for _ in range(3)]
    tensors = [me.tensor(data(me.rank, count)) for count in (1, 2, 3)]
    works = [dist.all_reduce(tensors[index], group=group, async_op=True) for index, group in enumerate(groups)]
    for work in works:
        work.wait()
    same(tensors, [total(range(me.world), count) for count in (1, 2, 3)])


def test_overlapping_groups_are_first_used_in_any_order(me):
    groups = {members: dist.new_group(members) for members in [(0, 1), (1, 2), (2, 3), (0, 3)]}
    for members, group in reversed(groups.items()):
        if me.rank in members:
            exercise(me, group, list(members))


@pytest.mark.not_for("cpu", "lazy")
def test_split_group(me):
    members = [0, 3] if me.rank in (0, 3) else [1, 2]
    exercise(me, dist.split_group(split_ranks=[[0, 3], [1, 2]]), members)


@pytest.mark.not_for("cpu", "lazy")
def test_split_group_that_leaves_ranks_out_and_is_split_again(jobs, device, backend, eager):
    def main(rank, device):
        dist.init_process_group(backend, device_id=device)
        me = Rank(rank, 4, device, backend)
        group = dist.split_group(split_ranks=[[1, 2, 3]])
        if rank:
            exercise(me, group, [1, 2, 3])
            child = dist.split_group(group, [[0, 2]])
            if rank != 2:
                exercise(me, child, [1, 3])
        everyone = dist.split_group(split_ranks=[[0, 1, 2, 3]])
        exercise(me, everyone, [0, 1, 2, 3])
        # Rank 0 has missed a split, so it names later groups differently, and torch destroys groups in the order of
        # their names. From NCCL 2.32 a destroy waits for the peers, and stock would deadlock.
        dist.destroy_process_group(everyone)
        dist.destroy_process_group()

    jobs.run(main, 4, device)


@pytest.mark.not_for("cpu", "lazy", "stock")
def test_groups_are_made_and_serve_cpu_tensors_after_ranks_have_come_to_disagree_on_their_names(me):
    if me.rank == 1:
        dist.new_group([1], use_local_synchronization=True)
    dist.new_group([0, 1])
    group = dist.split_group(split_ranks=[[0, 3], [1, 2]])
    dist.all_gather_object(ranks := [None, None], me.rank, group)
    assert ranks == sorted([me.rank, 3 - me.rank])


@pytest.mark.not_for("cuda", "stock")
def test_splitting_without_a_gpu(me):
    members = [0, 3] if me.rank in (0, 3) else [1, 2]
    group = dist.group.WORLD.split_group(members)
    group.allreduce([tensor := data(me.rank)]).wait()
    same(tensor, total(members))


def test_device_mesh(me):
    mesh = init_device_mesh(me.device.type, (2, 2), mesh_dim_names=("dp", "tp"))
    exercise(me, mesh.get_group("dp"), [me.rank % 2, me.rank % 2 + 2])
    exercise(me, mesh.get_group("tp"), [me.rank & ~1, me.rank | 1])
    exercise(me, mesh._flatten("all").get_group(), [0, 1, 2, 3])


@pytest.mark.not_for("cpu", "stock")
def test_cpu_tensors_pass_between_two_ranks_of_a_cuda_group_while_the_others_make_no_call(me):
    group = dist.new_group([1, 2, 3])
    if me.rank == 1:
        dist.send(data(1), 3, group)
        dist.send_object_list(["hello"], 3, group)
    elif me.rank == 3:
        dist.recv(tensor := data(3), 1, group)
        dist.recv_object_list(objects := [None], 1, group)
        same(tensor, data(1))
        assert objects == ["hello"]
    dist.all_reduce(blank(me))  # Ranks 0 and 2 wait here, in another group.
    me.synchronize()


@pytest.mark.not_for("cpu", "stock")
def test_cpu_and_cuda_operations_interleave_on_one_group(me):
    tensors = [data(me.rank), me.tensor(data(me.rank)), data(me.rank)]
    for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
        work.wait()
    same(tensors, [total(range(me.world))] * 3)


def test_destroy_and_init_again(jobs, device, backend, eager):
    def main(rank, device):
        sums = []
        for cycle in range(3):
            # Torch names groups from "0" again, so with one store, each cycle could meet the keys of the last.
            dist.init_process_group(backend, **fresh_store(rank, cycle), device_id=device if eager else None)
            tensor = torch.full((1,), rank + cycle, device=device)
            dist.all_reduce(tensor, group=dist.new_group())
            (dist.recv if rank else dist.send)(tensor, 1 - rank)
            sums.append(tensor.item())
            dist.destroy_process_group()
        return sums

    def fresh_store(rank, cycle):
        """Stock needs the help. frnccl must cope with the leftovers."""
        if backend == "frnccl":
            return {}
        store, *_ = next(dist.rendezvous("env://"))
        return {"store": dist.PrefixStore(str(cycle), store), "rank": rank, "world_size": 2}

    assert jobs.run(main, 2, device).results == [[1, 3, 5]] * 2


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["cuda:frnccl", "cpu:gloo,cuda:frnccl", "cpu:frnccl,cuda:frnccl"])
def test_backend_strings_that_name_devices(jobs, name, eager):
    def main(rank, device):
        dist.init_process_group(name, device_id=device if eager else None)
        group = dist.split_group(split_ranks=[[0, 1]]) if eager else dist.new_group()
        tensors = [torch.ones(1, device=device), *([torch.ones(1)] if "cpu" in name else [])]
        for tensor in tensors:
            dist.all_reduce(tensor)
            dist.all_reduce(tensor, group=group)
        dist.barrier()
        dist.all_gather_object(ranks := [None, None], rank)
        dist.destroy_process_group()
        return {tensor.item() for tensor in tensors}, ranks

    assert jobs.run(main, 2, "cuda").results == [({4}, [0, 1])] * 2


def test_a_job_of_one_rank(jobs, device, backend, eager):
    def main(_, device):
        dist.init_process_group(backend, device_id=device if eager else None)
        tensor, output = torch.full((2,), 3.0, device=device), torch.zeros(2, device=device)
        dist.all_reduce(tensor)
        dist.all_to_all_single(output, tensor)
        dist.barrier()
        dist.destroy_process_group()
        return output.tolist()

    assert jobs.run(main, 1, device).results == [[3, 3]]


@pytest.mark.not_for("nccl2")
def test_a_group_made_by_its_members_alone(jobs, device, backend):
    def main(rank, device):
        dist.init_process_group(backend)
        tensor = torch.full((1,), rank, device=device)
        if rank:
            dist.all_reduce(tensor, group=dist.new_group([1, 2], use_local_synchronization=True))
        dist.all_reduce(tensor)
        result = tensor.item()
        dist.destroy_process_group()
        return result

    assert jobs.run(main, 3, device).results == [6] * 3


@pytest.mark.cuda
def test_a_stock_group_can_be_made_under_our_eager_default_group(jobs):
    def main(rank, device):
        dist.init_process_group("frnccl", device_id=device)
        stock = dist.new_group([0, 1], backend="nccl")
        tensor = torch.ones(1, device=device)
        if rank < 2:
            dist.all_reduce(tensor, group=stock)
        dist.all_reduce(tensor)
        total = tensor.item()
        dist.destroy_process_group()
        return total

    assert jobs.run(main, 3, "cuda").results == [5] * 3


@pytest.mark.not_for("cpu", "lazy")
def test_the_private_calls_that_libraries_make_on_the_backend(me):
    backend = dist.group.WORLD._get_backend(me.device)
    dist.all_reduce(blank(me))
    assert backend._comm_ptr() != 0
    if hasattr(backend, "_group_start"):
        backend._group_start()
        for tensor in (tensors := [me.tensor(data(me.rank)) for _ in range(2)]):
            dist.all_reduce(tensor)
        backend._group_end()
        same(tensors, [total(range(me.world))] * 2)
