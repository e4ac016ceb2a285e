"""Coalesced operations: their results, and a record of its own for each member."""

import contextlib

import pytest
import torch
import torch.distributed as dist

import frnccl
from frnccl.trace.layout import Op, Outcome, RecordFlag, Route
from tests.backend.recorded import recording
from tests.backend.values import blank, data, same, total

SIZES = (2, 3, 5)
frnccl_only = pytest.mark.not_for("stock")


@contextlib.contextmanager
def window(me, with_device, async_ops=True):
    with dist._coalescing_manager(device=me.device if with_device else None, async_ops=async_ops) as manager:
        yield
    manager.wait()


def all_reduce(me, size):
    dist.all_reduce(tensor := me.tensor(data(me.rank, size)))
    return tensor, total(range(me.world), size)


def all_gather_into_tensor(me, size):
    dist.all_gather_into_tensor(output := blank(me, size * me.world), me.tensor(data(me.rank, size)))
    return output, torch.cat([data(rank, size) for rank in range(me.world)])


def reduce_scatter_tensor(me, size):
    dist.reduce_scatter_tensor(output := blank(me, size), me.tensor(data(me.rank, size * me.world)))
    return output, total(range(me.world), size * me.world).chunk(me.world)[me.rank]


def broadcast(me, size):
    dist.broadcast(tensor := me.tensor(data(me.rank, size)), size % me.world, async_op=True)
    return tensor, data(size % me.world, size)


def all_gather(me, size):
    output = blank(me, me.world, size)
    dist.all_gather(list(output.unbind())[::-1], me.tensor(data(me.rank, size)), async_op=True)
    return output, torch.stack([data(rank, size) for rank in reversed(range(me.world))])


def windows():
    """Torch gathers the first three into one call, with or without a device. The rest need a device."""
    for operation in (all_reduce, all_gather_into_tensor, reduce_scatter_tensor):
        yield pytest.param(operation, False, id=operation.__name__)
        yield pytest.param(operation, True, id=f"{operation.__name__}-device", marks=pytest.mark.not_for("gloo"))
    yield pytest.param(broadcast, True, id="broadcast-device", marks=pytest.mark.not_for("gloo"))
    yield pytest.param(all_gather, True, id="all_gather-device", marks=frnccl_only)


def check_members(recorded, kinds, counts=SIZES):
    assert recorded[["kind", "count", "member"]] == [
        (*pair, i) for i, pair in enumerate(zip(kinds, counts, strict=True))
    ]
    assert set(recorded[["members", "outcome"]]) == {(len(kinds), Outcome.COMPLETED)}
    assert all(flags & RecordFlag.COALESCED for flags in recorded["flags"])
    assert len(set(recorded["call"])) == 1


@pytest.mark.parametrize("async_ops", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize(("operation", "with_device"), list(windows()))
def test_results_of_a_window(me, operation, with_device, async_ops):
    with window(me, with_device, async_ops):
        pairs = [operation(me, size) for size in SIZES]
    for actual, expected in pairs:
        same(actual, expected)


@frnccl_only
@pytest.mark.parametrize(("operation", "with_device"), list(windows()))
def test_records_of_a_window(me, operation, with_device):
    with recording(me) as recorded, window(me, with_device):
        for size in SIZES:
            operation(me, size)
    check_members(recorded, [Op[operation.__name__.upper()]] * 3)
    assert [min(sizes) for sizes in map(list.__add__, *map(recorded.sizes, ("inputs", "outputs")))] == [
        (2,),
        (3,),
        (5,),
    ]
    assert len(set(recorded["seq"])) == 1
    *members, whole = frnccl.dump_trace()["entries"][-4:]
    assert [min(entry["input_sizes"] + entry["output_sizes"]) for entry in members] == [[2], [3], [5]]
    assert whole["profiling_name"] == "nccl:coalesced"
    assert {entry["state"] for entry in (*members, whole)} == {"completed"}


@frnccl_only
def test_the_coalesced_calls(me):
    tensors = [me.tensor(data(me.rank, size)) for size in SIZES]
    with recording(me) as recorded:
        dist.all_reduce_coalesced(tensors, async_op=True).wait()
    same(tensors, [total(range(me.world), size) for size in SIZES])
    check_members(recorded, [Op.ALL_REDUCE] * 3)

    outputs = [[blank(me, size) for size in SIZES] for _ in range(me.world)]
    with recording(me) as recorded:
        dist.all_gather_coalesced(outputs, [me.tensor(data(me.rank, size)) for size in SIZES])
    for rank, gathered in enumerate(outputs):
        same(gathered, [data(rank, size) for size in SIZES])
    check_members(recorded, [Op.ALL_GATHER] * 3)


@frnccl_only
def test_a_batch_of_sends_and_receives(me):
    left, right = (me.rank - 1) % me.world, (me.rank + 1) % me.world
    batch = [(dist.isend, 2, right), (dist.irecv, 2, left), (dist.isend, 5, right), (dist.irecv, 5, left)]
    with recording(me) as recorded:
        for work in dist.batch_isend_irecv([dist.P2POp(op, blank(me, size), peer) for op, size, peer in batch]):
            work.wait()
    check_members(recorded, [Op.SEND, Op.RECV] * 2, [2, 2, 5, 5])
    assert recorded[["peer", "route"]] == [(right, Route.GROUP), (left, Route.GROUP)] * 2
    assert recorded["seq"][2:] == [seq + 1 for seq in recorded["seq"][:2]]


@frnccl_only
def test_a_window_of_collectives_and_transfers(me):
    with recording(me) as recorded, window(me, with_device=True):
        first = broadcast(me, 2)
        (dist.irecv if me.rank % 2 else dist.isend)(moved := me.tensor(data(me.rank, 3)), me.rank ^ 1)
        last = all_reduce(me, 5)
    same([first[0], moved, last[0]], [first[1], data(me.rank & ~1, 3), last[1]])
    check_members(recorded, [Op.BROADCAST, Op.RECV if me.rank % 2 else Op.SEND, Op.ALL_REDUCE])
    assert recorded[["part", "parts"]] == [(0, 2), (0, 1), (1, 2)]


@frnccl_only
def test_a_batch_of_a_thousand(me):
    tensors = [me.tensor([index]) for index in range(1000)]
    with recording(me) as recorded:
        dist.all_reduce_coalesced(tensors)
    assert [tensor.item() for tensor in tensors] == [index * me.world for index in range(1000)]
    check_members(recorded, [Op.ALL_REDUCE] * 1000, [1] * 1000)


def check_ranks_are_in_step(me):
    with recording(me) as recorded:
        pairs = [all_reduce(me, 4), broadcast(me, 4)]
        dist.barrier()
    for actual, expected in pairs:
        same(actual, expected)
    dist.all_gather_object(numbers := [None] * me.world, recorded["seq"])
    assert numbers == [numbers[1]] * me.world


def forget_torchs_window():
    """After an exception torch itself goes on queueing every all_reduce, on any backend."""
    dist.distributed_c10d._world.pg_coalesce_state.clear()


@frnccl_only
@pytest.mark.parametrize("with_device", [False, True], ids=["plain", "device"])
@pytest.mark.parametrize("async_ops", [False, True], ids=["sync", "async"])
def test_an_empty_window_on_one_rank_takes_no_number(me, with_device, async_ops):
    if me.rank == 0:
        with window(me, with_device, async_ops):
            pass
    check_ranks_are_in_step(me)


@frnccl_only
def test_a_window_whose_body_raises_sends_nothing(me):
    if me.rank == 0:
        with pytest.raises(KeyError), window(me, with_device=True):
            broadcast(me, 9)
            raise KeyError
        forget_torchs_window()
    with window(me, with_device=True):
        actual, expected = broadcast(me, 2)
    same(actual, expected)
    check_ranks_are_in_step(me)


@frnccl_only
def test_plain_calls_work_after_a_window_whose_body_raised(me):
    if me.rank == 0:
        with pytest.raises(KeyError), window(me, with_device=True):
            broadcast(me, 9)
            raise KeyError
        forget_torchs_window()
    check_ranks_are_in_step(me)


@frnccl_only
def test_a_batch_with_a_bad_member_sends_nothing(me):
    if me.rank == 0:
        batch = [dist.P2POp(dist.isend, blank(me, 9), 1), dist.P2POp(dist.isend, blank(me, 12)[::2], 1)]
        with pytest.raises(ValueError, match=r"dense|contiguous"):
            dist.batch_isend_irecv(batch)
    check_ranks_are_in_step(me)
