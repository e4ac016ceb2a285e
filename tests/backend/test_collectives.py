"""The result of each collective, in each of its forms."""

import time

import pytest
import torch
import torch.distributed as dist

from tests.backend.values import blank, data, same, total


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def call(request):
    async_op = request.param

    def call(collective, *args, **kwargs):
        work = collective(*args, **kwargs, async_op=async_op)
        assert (work is not None) == async_op
        if async_op:
            work.wait()

    return call


def uneven(rank):
    """A size for each rank, one of them empty."""
    return [3, 1, 0, 5][rank]


@pytest.mark.parametrize("shape", [(), (0,), (6,), (2, 1, 3), (1,) * 11 + (6,), (50_000,)], ids=str)
def test_all_reduce(me, call, shape):
    count = torch.Size(shape).numel()
    call(dist.all_reduce, tensor := me.tensor(data(me.rank, count).view(shape)))
    same(tensor, total(range(me.world), count).view(shape))


def test_a_view_is_written_and_its_neighbours_are_not(me, call):
    whole = me.tensor(data(me.rank))
    call(dist.all_reduce, whole[2:4])
    same(whole, torch.cat([data(me.rank)[:2], total(range(me.world))[2:4], data(me.rank)[4:]]))


@pytest.mark.parametrize("layout", ["channels_last", pytest.param("transposed", marks=pytest.mark.not_for("nccl"))])
def test_dense_tensors_need_not_be_contiguous(me, call, layout):
    def arranged(values):
        values = values.view(2, 3, 2, 2)
        return values.transpose(0, 1) if layout == "transposed" else values.to(memory_format=torch.channels_last)

    reduced, copied = (me.tensor(arranged(data(me.rank, 24))) for _ in range(2))
    assert not reduced.is_contiguous()
    call(dist.all_reduce, reduced)
    call(dist.broadcast, copied, 2)
    same([reduced, copied], [arranged(total(range(me.world), 24)), arranged(data(2, 24))])


def test_a_tensor_may_require_grad_or_be_an_inference_tensor(me, call):
    parameter = torch.nn.Parameter(me.tensor(data(me.rank)))
    with torch.no_grad():
        call(dist.broadcast, parameter, 1)
    same(parameter.detach(), data(1))
    with torch.inference_mode():
        call(dist.all_gather, outputs := [blank(me) for _ in range(me.world)], me.tensor(data(me.rank)))
        same(outputs, [data(rank) for rank in range(me.world)])


@pytest.mark.parametrize("root", [0, 3])
def test_broadcast(me, call, root):
    call(dist.broadcast, tensor := me.tensor(data(me.rank)), root)
    same(tensor, data(root))


@pytest.mark.parametrize("root", [0, 3])
def test_reduce(me, call, root):
    call(dist.reduce, tensor := me.tensor(data(me.rank)), root)
    if me.rank == root:
        same(tensor, total(range(me.world)))
    elif me.device.type == "cuda":  # Gloo uses the others' tensors as scratch space.
        same(tensor, data(me.rank))


def test_all_gather(me, call):
    outputs = [blank(me, 2, 3) for _ in range(me.world)]
    call(dist.all_gather, outputs, me.tensor(data(me.rank).view(2, 3)))
    same(outputs, [data(rank).view(2, 3) for rank in range(me.world)])


def test_all_gather_into_the_list_that_holds_the_input(me, call):
    outputs = [me.tensor(data(me.rank)) for _ in range(me.world)]
    call(dist.all_gather, outputs, outputs[me.rank])
    same(outputs, [data(rank) for rank in range(me.world)])


def test_all_gather_into_views_of_one_buffer(me, call):
    buffer = blank(me, me.world, 6)
    call(dist.all_gather, list(buffer.unbind())[::-1], me.tensor(data(me.rank)))
    same(buffer, torch.stack([data(rank) for rank in reversed(range(me.world))]))


@pytest.mark.not_for("nccl2")
def test_all_gather_into_strided_outputs(me, call):
    buffer = blank(me, 6, me.world)
    call(dist.all_gather, list(buffer.unbind(1)), me.tensor(data(me.rank)))
    same(buffer, torch.stack([data(rank) for rank in range(me.world)], dim=1))


@pytest.mark.not_for("gloo")
def test_all_gather_uneven(me, call):
    outputs = [blank(me, uneven(rank)) for rank in range(me.world)]
    call(dist.all_gather, outputs, me.tensor(data(me.rank, uneven(me.rank))))
    same(outputs, [data(rank, uneven(rank)) for rank in range(me.world)])


@pytest.mark.parametrize("shape", [(8, 3), pytest.param((4, 2, 3), marks=pytest.mark.not_for("gloo"))], ids=str)
def test_all_gather_into_tensor(me, call, shape):
    call(dist.all_gather_into_tensor, output := blank(me, *shape), me.tensor(data(me.rank).view(2, 3)))
    same(output, torch.cat([data(rank) for rank in range(me.world)]).view(shape))


def test_all_gather_into_tensor_in_place(me, call):
    output = me.tensor(data(me.rank).repeat(me.world))
    call(dist.all_gather_into_tensor, output, output.chunk(me.world)[me.rank])
    same(output, torch.cat([data(rank) for rank in range(me.world)]))


def test_reduce_scatter(me, call):
    inputs = [me.tensor(chunk) for chunk in data(me.rank, 24).chunk(me.world)]
    call(dist.reduce_scatter, output := blank(me), inputs)
    same(output, total(range(me.world), 24).chunk(me.world)[me.rank])
    if me.backend != "gloo":
        same(inputs, list(data(me.rank, 24).chunk(me.world)))


@pytest.mark.not_for("gloo")
def test_reduce_scatter_uneven(me, call):
    inputs = [me.tensor(data(me.rank, uneven(rank))) for rank in range(me.world)]
    call(dist.reduce_scatter, output := blank(me, uneven(me.rank)), inputs)
    same(output, total(range(me.world), uneven(me.rank)))
    same(inputs, [data(me.rank, uneven(rank)) for rank in range(me.world)])


@pytest.mark.parametrize("shape", [(8, 3), pytest.param((4, 2, 3), marks=pytest.mark.not_for("gloo"))], ids=str)
def test_reduce_scatter_tensor(me, call, shape):
    call(dist.reduce_scatter_tensor, output := blank(me, 2, 3), source := me.tensor(data(me.rank, 24).view(shape)))
    same(output, total(range(me.world), 24).view(4, 2, 3)[me.rank])
    same(source, data(me.rank, 24).view(shape))


def test_reduce_scatter_tensor_in_place(me, call):
    source = me.tensor(data(me.rank, 24))
    call(dist.reduce_scatter_tensor, output := source.chunk(me.world)[me.rank], source)
    same(output, total(range(me.world), 24).chunk(me.world)[me.rank])


def test_all_to_all_single(me, call):
    call(dist.all_to_all_single, output := blank(me, 8), me.tensor(data(me.rank, 8)))
    same(output, torch.cat([data(rank, 8).chunk(me.world)[me.rank] for rank in range(me.world)]))


def rows(source, target):
    """What `source` sends to `target`: 0 to 2 rows."""
    return torch.full(((source + 2 * target) % 3, 2), 10.0 * source + target)


def test_all_to_all_single_with_splits(me, call):
    sent, received = ([rows(*pair) for pair in pairs] for pairs in exchanges(me))
    output = blank(me, *torch.cat(received).shape)
    call(dist.all_to_all_single, output, me.tensor(torch.cat(sent)), list(map(len, received)), list(map(len, sent)))
    same(output, torch.cat(received))


def test_all_to_all_single_with_splits_on_one_side(me, call):
    """Each rank sends equal shares, but the shares differ from rank to rank."""
    sizes = [uneven(rank) for rank in range(me.world)]
    source = me.tensor(data(me.rank, sizes[me.rank] * me.world))
    call(dist.all_to_all_single, output := blank(me, sum(sizes)), source, output_split_sizes=sizes)
    same(output, torch.cat([data(rank, n * me.world).view(me.world, n)[me.rank] for rank, n in enumerate(sizes)]))


@pytest.mark.not_for("gloo")
def test_all_to_all(me, call):
    sent, received = ([rows(*pair) for pair in pairs] for pairs in exchanges(me))
    call(dist.all_to_all, outputs := [blank(me, *part.shape) for part in received], list(map(me.tensor, sent)))
    same(outputs, received)


def exchanges(me):
    return [(me.rank, peer) for peer in range(me.world)], [(peer, me.rank) for peer in range(me.world)]


@pytest.mark.parametrize("root", [0, 3])
def test_gather(me, call, root):
    outputs = [blank(me) for _ in range(me.world)] if me.rank == root else None
    call(dist.gather, me.tensor(data(me.rank)), outputs, root)
    if outputs:
        same(outputs, [data(rank) for rank in range(me.world)])


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="this torch has no gather_single")
@pytest.mark.not_for("gloo")
def test_gather_single(me, call):
    output = blank(me, 24) if me.rank == 2 else None
    call(dist.gather_single, me.tensor(data(me.rank)), output, 2)
    if me.rank == 2:
        same(output, torch.cat([data(rank) for rank in range(me.world)]))


@pytest.mark.parametrize("root", [0, 3])
def test_scatter(me, call, root):
    inputs = [me.tensor(data(rank)) for rank in range(me.world)] if me.rank == root else None
    call(dist.scatter, output := blank(me), inputs, root)
    same(output, data(me.rank))


@pytest.mark.not_for("nccl2")
def test_barrier_waits_for_the_last_rank(me, call):
    time.sleep(0.2 * (me.rank == 3))
    entered = time.monotonic()
    call(dist.barrier)
    left = time.monotonic()
    dist.all_gather_object(entries := [None] * me.world, entered)
    assert left >= max(entries)


@pytest.mark.not_for("nccl")
def test_monitored_barrier(me):
    time.sleep(0.2 * (me.rank == 3))
    entered = time.monotonic()
    dist.group.WORLD.monitored_barrier()
    left = time.monotonic()
    dist.all_gather_object(entries := [None] * me.world, entered)
    assert left >= max(entries)


def test_object_collectives(me):
    objects = [{"rank": rank, "text": "x" * 1000 * rank} for rank in range(me.world)]
    dist.all_gather_object(gathered := [None] * me.world, objects[me.rank])
    assert gathered == objects

    dist.gather_object(objects[me.rank], gathered := [None] * me.world if me.rank == 1 else None, dst=1)
    assert gathered == (objects if me.rank == 1 else None)

    dist.broadcast_object_list(shared := [objects[me.rank], me.rank], src=2)
    assert shared == [objects[2], 2]

    dist.scatter_object_list(mine := [None], objects if me.rank == 3 else None, src=3)
    assert mine == [objects[me.rank]]


def test_many_operations_in_flight_keep_their_order(me):
    tensors = [me.tensor([me.rank + index]) for index in range(200)]
    works = [dist.broadcast(tensor, index % me.world, async_op=True) for index, tensor in enumerate(tensors)]
    for work in reversed(works):
        work.wait()
    assert [tensor.item() for tensor in tensors] == [index % me.world + index for index in range(200)]


def test_work_gives_its_result_and_a_future(me):
    work = dist.all_reduce(tensor := me.tensor(data(me.rank)), async_op=True)
    doubled = work.get_future().then(lambda future: future.value()[0] * 2)
    same(doubled.wait(), 2 * total(range(me.world)))
    assert work.wait()
    me.synchronize()
    assert work.is_completed()
    assert work.result()[0].data_ptr() == tensor.data_ptr()


def test_a_future_holds_the_outputs_and_not_the_inputs(me):
    work = dist.all_gather_into_tensor(blank(me, 24), me.tensor(data(me.rank)), async_op=True)
    if me.backend != "gloo":  # Whose future holds the output in pieces.
        same(work.get_future().wait(), [torch.cat([data(rank) for rank in range(me.world)])])
    work = dist.all_to_all_single(blank(me, 4), me.tensor(data(me.rank, 4)), async_op=True)
    same(work.get_future().wait(), [torch.stack([data(rank)[me.rank] for rank in range(me.world)])])


@pytest.mark.not_for("stock")  # It reads the one stored element as if there were all.
def test_reduce_scatter_takes_an_expanded_input(me):
    dist.reduce_scatter_tensor(output := blank(me, 3), me.tensor([me.rank + 1.0]).expand(3 * me.world))
    same(output, torch.full((3,), me.world * (me.world + 1) / 2))
