"""Sends and receives, alone and in batches."""

import time

import pytest
import torch
import torch.distributed as dist

from tests.backend.values import blank, data, same


def exchange(operations):
    for work in dist.batch_isend_irecv([dist.P2POp(*operation) for operation in operations]):
        work.wait()


@pytest.mark.parametrize("count", [0, 6, 50_000])
def test_a_value_travels_around_the_ring(me, count):
    tensor = me.tensor(data(0, count)) if me.rank == 0 else blank(me, count)
    if me.rank:
        assert dist.recv(tensor, me.rank - 1) == me.rank - 1
    dist.send(tensor + 1, (me.rank + 1) % me.world)
    if not me.rank:
        dist.recv(tensor, me.world - 1)
    same(tensor, data(0, count) + (me.rank or me.world))


def test_messages_between_two_ranks_keep_their_order(me):
    tensors = [me.tensor(data(me.rank, count)) for count in range(1, 20)]
    for work in [(dist.irecv if me.rank % 2 else dist.isend)(tensor, me.rank ^ 1) for tensor in tensors]:
        work.wait()
    same(tensors, [data(me.rank & ~1, count) for count in range(1, 20)])


def test_shapes_may_differ_if_the_sizes_agree(me):
    if me.rank % 2:
        dist.recv(tensor := blank(me, 3, 2), me.rank ^ 1)
        same(tensor, data(me.rank ^ 1).view(3, 2))
    else:
        dist.send(me.tensor(data(me.rank)), me.rank ^ 1)


def test_objects(me):
    objects = [{"from": me.rank}, "x" * 1000]
    (dist.recv_object_list if me.rank % 2 else dist.send_object_list)(objects, me.rank ^ 1)
    assert objects == [{"from": me.rank & ~1}, "x" * 1000]


def test_a_batch_in_which_every_rank_sends_first(me):
    left, right = (me.rank - 1) % me.world, (me.rank + 1) % me.world
    outputs = [blank(me, 50_000), blank(me, 3)]
    sends = [(dist.isend, me.tensor(data(me.rank, 50_000)), right), (dist.isend, me.tensor(data(me.rank, 3)), left)]
    exchange([*sends, (dist.irecv, outputs[0], left), (dist.irecv, outputs[1], right)])
    same(outputs, [data(left, 50_000), data(right, 3)])


def test_a_batch_of_mixed_dtypes_with_one_peer(me):
    dtypes = [torch.float32, torch.int64, torch.bfloat16]
    outputs = [blank(me, dtype=dtype) for dtype in dtypes]
    sends = [(dist.isend, me.tensor(data(me.rank, dtype=dtype)), me.rank ^ 1) for dtype in dtypes]
    exchange([*((dist.irecv, output, me.rank ^ 1) for output in outputs), *sends])
    same(outputs, [data(me.rank ^ 1, dtype=dtype) for dtype in dtypes])


@pytest.mark.not_for("cpu")
def test_a_batch_may_send_to_its_own_rank(me):
    exchange([(dist.isend, me.tensor(data(me.rank)), me.rank), (dist.irecv, output := blank(me), me.rank)])
    same(output, data(me.rank))


def test_a_batch_between_two_ranks_needs_no_others_once_the_group_is_connected(me):
    dist.all_reduce(blank(me))
    if me.rank in (1, 2):
        exchange([(dist.isend, me.tensor(data(me.rank)), 3 - me.rank), (dist.irecv, output := blank(me), 3 - me.rank)])
        same(output, data(3 - me.rank))


@pytest.mark.not_for("nccl2")
def test_a_late_peer_does_not_delay_another_peer(me):
    """Rank 3 sends only after rank 2 has its data, so a transfer that waited for rank 3 would hang."""
    for source, target in [(3, 1), (1, 2), (2, 3)]:  # The first use of a pair blocks the host, in NCCL itself.
        if me.rank in (source, target):
            (dist.send(blank(me), target) if me.rank == source else dist.recv(blank(me), source))
    tensor = me.tensor(data(me.rank))
    if me.rank == 1:
        for work in [dist.irecv(output := blank(me), 3), dist.isend(tensor, 2)]:
            work.wait()
        same(output, data(1))
    elif me.rank in (2, 3):
        dist.recv(tensor, me.rank - 1)
        me.synchronize()
        dist.send(tensor, 3 if me.rank == 2 else 1)


def test_peers_in_a_subgroup_are_named_by_global_or_group_rank(me):
    group, output = dist.new_group([1, 3]), blank(me)
    if me.rank == 1:
        dist.send(me.tensor(data(1)), 3, group)
        assert dist.recv(output, group=group, group_src=1) == 3
        same(output, data(3))
    elif me.rank == 3:
        assert dist.recv(output, 1, group) == 1
        dist.send(me.tensor(data(3)), group=group, group_dst=0)
        same(output, data(1))


@pytest.mark.not_for("cuda")
def test_tags_pair_cpu_messages_out_of_order(me):
    if me.rank % 2:
        outputs = {tag: blank(me) for tag in (9, 0, 2**31 - 1)}
        for tag, output in outputs.items():
            dist.recv(output, me.rank ^ 1, tag=tag)
        same(list(outputs.values()), [data(tag % 5) for tag in outputs])
    else:
        for work in [dist.isend(me.tensor(data(tag % 5)), me.rank ^ 1, tag=tag) for tag in (2**31 - 1, 0, 9)]:
            work.wait()


@pytest.mark.not_for("cuda")
def test_a_cpu_receive_from_any_source_names_its_sender(me):
    if me.rank:
        time.sleep(0.02 * me.rank)
        dist.send(me.tensor([me.rank]), 0, tag=4)
        return
    senders = []
    for _ in range(me.world - 1):
        senders.append(dist.recv(output := me.tensor([-1]), tag=4))
        assert output.item() == senders[-1]
    assert sorted(senders) == [1, 2, 3]
