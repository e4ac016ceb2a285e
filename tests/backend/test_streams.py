"""Stream order, tensor lifetimes, futures and graphs. Delayed streams turn each race into a certainty.

The simulator runs contiguous fills and copies asynchronously, and any other computation only after waiting for its
stream, which would hide a race. So these tests compute with nothing else.
"""

import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.harness.rank import delay_stream

DELAY_S = 0.15
COUNT = 1024  # Divisible by the world size.

pytestmark = pytest.mark.cuda


@pytest.fixture(scope="module")
def device():
    return "cuda"


def filled(value, count=COUNT):
    return torch.empty(count, device="cuda").fill_(value)


def values(*tensors):
    return {value for tensor in tensors for value in tensor.tolist()}


def finish(works):
    for work in filter(None, works if isinstance(works, list) else [works]):
        work.wait()


def all_reduce(me, source, target, async_op):
    return dist.all_reduce(target.copy_(source), dist.ReduceOp.MAX, async_op=async_op)


def all_gather(me, source, target, async_op):
    return dist.all_gather(list(target.chunk(me.world))[::-1], source[: COUNT // me.world], async_op=async_op)


def all_gather_uneven(me, source, target, async_op):
    outputs = list(target.split([1, 2, 3, COUNT - 6]))
    return dist.all_gather(outputs, source[: len(outputs[me.rank])], async_op=async_op)


def all_gather_into_tensor(me, source, target, async_op):
    return dist.all_gather_into_tensor(target, source[: COUNT // me.world], async_op=async_op)


def reduce_scatter(me, source, target, async_op):
    return dist.reduce_scatter(target, [source] * me.world, dist.ReduceOp.MIN, async_op=async_op)


def all_to_all(me, source, target, async_op):
    return dist.all_to_all(list(target.chunk(me.world)), list(source.chunk(me.world)), async_op=async_op)


def scatter(me, source, target, async_op):
    return dist.scatter(target, [source] * me.world if me.rank == 0 else None, 0, async_op=async_op)


def coalesced(me, source, target, async_op):
    with dist._coalescing_manager(device=me.device, async_ops=async_op) as manager:
        for half, output in zip(source.chunk(2), target.chunk(2), strict=True):
            dist.all_gather_into_tensor(output, half[: len(half) // me.world], async_op=async_op)
    return manager if async_op else None


def send_recv(me, source, target, async_op):
    send, recv = (dist.isend, dist.irecv) if async_op else (dist.send, dist.recv)
    steps = [(send, source), (recv, target)]
    works = [step(tensor, me.rank ^ 1) for step, tensor in (steps[::-1] if me.rank % 2 else steps)]
    return works if async_op else None


def batch(me, source, target, async_op):
    peers = (me.rank + 1) % me.world, (me.rank - 1) % me.world
    return dist.batch_isend_irecv([dist.P2POp(dist.isend, source, peers[0]), dist.P2POp(dist.irecv, target, peers[1])])


# Each leaves in `target` what all ranks have in `source`.
each_operation = pytest.mark.parametrize(
    "operation",
    [
        *(all_reduce, all_gather, all_gather_uneven, all_gather_into_tensor, reduce_scatter),
        *(all_to_all, scatter, coalesced, send_recv, batch),
    ],
)
each_mode = pytest.mark.parametrize("async_op", [False, True], ids=["sync", "async"])


def warm_up(me, operation):
    """A first use blocks the host until the peers arrive, and a first allocation may wait for the device."""
    finish(operation(me, filled(0), filled(0), True))
    dist.barrier(device_ids=[me.device.index])
    me.synchronize()


@each_mode
@each_operation
def test_an_operation_runs_after_the_callers_stream_and_before_what_follows_it(me, operation, async_op):
    warm_up(me, operation)
    source, target, copy = filled(0), filled(-1), filled(-2)
    me.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        delay_stream(DELAY_S * (me.rank == 0))
        source.fill_(7)
        finish(operation(me, source, target, async_op))
        source.fill_(-3)
        assert values(copy.copy_(target)) == {7}


@each_operation
def test_the_host_is_not_blocked_by_the_call_or_by_wait(me, operation):
    warm_up(me, operation)
    source, target, passed = filled(7), filled(-1), torch.cuda.Event()
    delay_stream(3 * DELAY_S)
    passed.record()
    finish(operation(me, source, target, True))
    assert not passed.query()
    assert values(target) == {7}


@each_operation
def test_inputs_outlive_their_last_reference(me, operation):
    """Freed too early, an input's memory would go to the next allocation and be overwritten."""
    warm_up(me, operation)
    target = filled(-1)
    delay_stream(DELAY_S * (me.rank in (1, 2)))
    works = operation(me, filled(7), target, True)
    clobbered = [filled(-5, count) for count in (COUNT, COUNT, COUNT, COUNT * me.world)]
    finish(works)
    assert values(target) == {7}
    assert values(*clobbered) == {-5}


@each_operation
@pytest.mark.not_for("nccl2")
def test_tensors_outlive_a_work_that_nobody_waits_for(me, operation):
    warm_up(me, operation)
    delay_stream(DELAY_S * (me.rank == 0))
    operation(me, filled(7), filled(-1), True)
    later = [filled(-5, count) for count in (COUNT, COUNT, COUNT, COUNT * me.world)]
    me.synchronize()
    assert values(*later) == {-5}


def test_a_send_that_nobody_waits_for_keeps_its_data(me):
    warm_up(me, send_recv)
    if me.rank % 2 == 0:
        dist.isend(filled(1), me.rank + 1)  # Holds the second send back until the receiver comes.
        dist.isend(filled(7), me.rank + 1)
        assert values(*(filled(-5) for _ in range(4))) == {-5}
    else:
        time.sleep(DELAY_S)
        for expected in (1, 7):
            dist.recv(target := filled(-1), me.rank - 1)
            assert values(target) == {expected}


def test_an_asynchronous_operation_overlaps_with_the_callers_stream(me):
    warm_up(me, all_reduce)
    tensor, passed = filled(1), torch.cuda.Event()
    delay_stream(3 * DELAY_S * (me.rank == 0))
    work = dist.all_reduce(tensor, async_op=True)
    if me.rank:
        passed.record()
        passed.synchronize()
        assert not work.is_completed()
    work.wait()
    assert values(tensor) == {me.world}
    assert work.is_completed()


def test_wait_orders_whichever_stream_is_current(me):
    warm_up(me, all_reduce)
    tensor, copies = filled(1), [filled(-1), filled(-1)]
    me.synchronize()
    delay_stream(DELAY_S * (me.rank == 0))
    work = dist.all_reduce(tensor, async_op=True)
    for copy in copies:
        with torch.cuda.stream(torch.cuda.Stream()):
            work.wait()
            copy.copy_(tensor)
    me.synchronize()
    assert values(*copies) == {me.world}


def test_wait_with_a_timeout_blocks_the_host(me):
    warm_up(me, all_reduce)
    delay_stream(DELAY_S)
    work = dist.all_reduce(filled(1), async_op=True)
    assert work.wait(timedelta(seconds=30))
    assert work.is_completed()


@each_mode
@pytest.mark.parametrize("with_ids", [False, True], ids=["plain", "device_ids"])
@pytest.mark.not_for("nccl2")
def test_a_barrier_waits_for_queued_gpu_work(me, async_op, with_ids):
    warm_up(me, all_reduce)
    delay_stream(DELAY_S)
    (passed := torch.cuda.Event()).record()
    finish(dist.barrier(async_op=async_op, device_ids=[me.device.index] if with_ids else None))
    assert passed.query()


def test_a_barrier_waits_for_an_operation_that_nobody_waited_for(me):
    warm_up(me, all_reduce)
    with torch.cuda.stream(torch.cuda.Stream()):
        delay_stream(DELAY_S * (me.rank == 0))
        work = dist.all_reduce(tensor := filled(1), async_op=True)
    dist.barrier()
    assert values(tensor) == {me.world}
    work.wait()


def test_a_future_is_ready_at_launch_and_orders_its_callbacks(me):
    warm_up(me, all_reduce)
    tensor, copy = filled(1), filled(-1)
    delay_stream(DELAY_S * (me.rank == 0))
    future = dist.all_reduce(tensor, async_op=True).get_future()
    assert future.done()
    assert values(future.then(lambda done: copy.copy_(done.value()[0])).wait()) == {me.world}


def test_a_future_taken_late_still_orders_the_stream(me):
    warm_up(me, all_reduce)
    tensor = filled(1)
    delay_stream(DELAY_S * (me.rank == 0))
    work = dist.all_reduce(tensor, async_op=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert values(*work.get_future().wait()) == {me.world}


@pytest.mark.not_for("stock")
def test_a_batch_has_a_future(me):
    warm_up(me, batch)
    source, target = filled(7), filled(-1)
    delay_stream(DELAY_S * (me.rank == 0))
    (work,) = batch(me, source, target, True)
    work.get_future().wait()
    assert values(target) == {7}


@each_mode
@pytest.mark.not_for("stock")  # Which lets go only at a later operation.
def test_tensors_are_released_once_the_operation_is_over(me, async_op):
    warm_up(me, all_gather)
    source, target = filled(7), filled(-1)
    storage = weakref.ref(source.untyped_storage())
    finish(all_gather(me, source, target, async_op))
    me.synchronize()
    del source
    assert storage() is None


@each_mode
@each_operation
def test_a_graph_replays_the_operation(me, operation, async_op):
    warm_up(me, operation)
    source, target = filled(0), filled(-1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        finish(operation(me, source, target, async_op))
    assert values(target) == {-1}
    for value in (3, 4):
        source.fill_(value)
        graph.replay()
        assert values(target) == {value}
    finish(operation(me, filled(5), target, async_op))
    assert values(target) == {5}


def test_a_slow_capture_survives_the_watching_of_earlier_operations(me):
    """An event query from another thread would invalidate the capture."""
    warm_up(me, all_reduce)
    early, captured = filled(1), filled(1)
    delay_stream(2 * DELAY_S * (me.rank == 0))
    work = dist.all_reduce(early, async_op=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        dist.all_reduce(captured)
        time.sleep(4 * DELAY_S)
        graph.capture_end()
    work.wait()
    graph.replay()
    assert values(early, captured) == {me.world}
