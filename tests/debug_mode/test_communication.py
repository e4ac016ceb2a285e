"""The hash logged for communication is that of its finished output, on frnccl and on PyTorch's own backends."""

import contextlib
import time
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._debug_mode import DebugMode
from torch.utils._pytree import tree_leaves

from frnccl import log_tensor_hashes
from tests.training.packed import Packed

LATE_S = 0.03
OUTPUTS, BEHAVIOURS = {}, {}


def behaviour(case):
    BEHAVIOURS[case.__name__] = case
    return case


@contextlib.contextmanager
def hashed(**options):
    with DebugMode() as mode, log_tensor_hashes(**options):
        yield mode


def hashes(mode, *operators):
    calls = [call for call in mode.logs if any(name in str(getattr(call, "op", "")) for name in operators)]
    return [value for call in calls for value in tree_leaves((call.log or {}).get("hash")) if value is not None]


def wait(*works):
    for work in tree_leaves(works):
        if work is not None:
            work.wait()


def meet(name):
    """A barrier that goes through no backend."""
    store = dist.distributed_c10d._get_default_store()
    store.set(f"{name}/{dist.get_rank()}", "")
    store.wait([f"{name}/{1 - dist.get_rank()}"])


def be_late(late_rank=1):
    """Holds one rank back until the other has come here, and a little longer, however busy the machine is."""
    store = dist.distributed_c10d._get_default_store()
    key = f"early/{store.add(f'turns/{dist.get_rank()}', 1)}"
    if dist.get_rank() == late_rank:
        store.wait([key])
        time.sleep(LATE_S)
    else:
        store.set(key, "")


class Buffers:
    """Inputs x and y have the L1 norms 4 and 8 on rank 0, and 40 and 80 on rank 1. Outputs start as garbage."""

    def __init__(self, rank, device, garbage=-1000.0):
        self.rank, self.peer, self.device, self.group = rank, 1 - rank, device, dist.group.WORLD
        self.x, self.y = (torch.full((4,), value * 10**rank, device=device) for value in (1.0, 2.0))
        self.o2, self.o4, self.o8, self.p8 = (torch.full((size,), garbage, device=device) for size in (2, 4, 8, 8))

    def window(self, *calls, device=None, async_ops=True):
        with dist._coalescing_manager(device=device, async_ops=async_ops) as manager:
            for call, *tensors in calls:
                call(*tensors)
        return manager

    def raw_gather(self, *args, **kwargs):
        from torch import ops  # Which cannot be pickled with this module.

        return dist.Work.unbox(ops.c10d._allgather_base_(self.o8, self.x, self.group.boxed(), *args, **kwargs)[1])

    def exchange(self):
        """On CPU both ranks receive first. NCCL would hang on that, with or without hashes."""
        calls = [partial(dist.irecv, self.o4, self.peer), partial(dist.isend, self.x, self.peer)]
        return [call() for call in (calls[::-1] if self.rank and self.device.type == "cuda" else calls)]

    def batch(self):
        return dist.batch_isend_irecv(
            [dist.P2POp(dist.irecv, self.o4, self.peer), dist.P2POp(dist.isend, self.x, self.peer)]
        )

    def on_root(self, tensor):
        return None if self.rank else list(tensor.chunk(2))


def collective(name, call, on_rank0, on_rank1=None):
    for async_op in (False, True):
        output(f"{name}, async_op={async_op}", partial(call, async_op=async_op), on_rank0, on_rank1)


def output(name, call, on_rank0, on_rank1=None):
    OUTPUTS[name] = call, [on_rank0, on_rank0 if on_rank1 is None else on_rank1]


gather = dist.all_gather_into_tensor
collective("all_reduce", lambda b, **k: dist.all_reduce(b.x, **k), [44])
collective("broadcast", lambda b, **k: dist.broadcast(b.x if b.rank else b.o4, 1, **k), [40])
collective("reduce", lambda b, **k: dist.reduce(b.x, 0, **k), [44], [])
collective("all_gather", lambda b, **k: dist.all_gather(list(b.o8.chunk(2)), b.x, **k), [4, 40])
collective("all_gather_into_tensor", lambda b, **k: gather(b.o8, b.x, **k), [44])
collective("gather", lambda b, **k: dist.gather(b.x, b.on_root(b.o8), 0, **k), [4, 40], [])
collective("scatter", lambda b, **k: dist.scatter(b.o2, b.on_root(b.y), 0, **k), [4])
collective("reduce_scatter", lambda b, **k: dist.reduce_scatter(b.o2, list(b.x.chunk(2)), **k), [22])
collective("reduce_scatter_tensor", lambda b, **k: dist.reduce_scatter_tensor(b.o2, b.x, **k), [22])
collective("all_to_all_single", lambda b, **k: dist.all_to_all_single(b.o4, b.x, **k), [22])
collective("all_reduce_coalesced", lambda b, **k: dist.all_reduce_coalesced([b.x, b.y], **k), [44, 88])
collective("barrier", lambda b, **k: dist.barrier(**k), [])
output("operator, async_op left out", lambda b: b.raw_gather(), [44])
output("operator, async_op by position", lambda b: b.raw_gather(False), [44])
output("operator, async_op by keyword", lambda b: b.raw_gather(async_op=True), [44])
output("irecv and isend", Buffers.exchange, [40], [4])
output("recv", lambda b: dist.send(b.x, 0) if b.rank else dist.recv(b.o4, 1) and None, [40], [])
output("batch_isend_irecv", Buffers.batch, [40], [4])
output("coalesced all_reduce", lambda b: b.window((dist.all_reduce, b.x), (dist.all_reduce, b.y)), [44, 88])
output("coalesced all_gather", lambda b: b.window((gather, b.o8, b.x), (gather, b.p8, b.y)), [44, 88])
output("coalesced reduce_scatter", lambda b: b.window((dist.reduce_scatter_tensor, b.o2, b.x)), [22])
output("functional all_reduce", lambda b: functional.all_reduce(b.x, "sum", b.group), [44])
output("functional broadcast", lambda b: functional.broadcast(b.x if b.rank else b.o4, 1, b.group), [40])
output("functional all_gather", lambda b: functional.all_gather_tensor(b.x, 0, b.group), [44])
output("functional reduce_scatter", lambda b: functional.reduce_scatter_tensor(b.x, "sum", 0, b.group), [22])
output("functional all_to_all", lambda b: functional.all_to_all_single(b.x, None, None, b.group), [22])
output("functional coalesced", lambda b: functional.all_reduce_coalesced([b.x, b.y], "sum", b.group), [44, 88])

COMMUNICATION = ("c10d.", "functional.all_", "functional.broadcast", "functional.reduce_")


def run_twice(call, rank, device):
    """Each rank is late once, the buffers hold different garbage, and all are overwritten as soon as they may be."""
    modes = []
    for late_rank, garbage in enumerate((-1000.0, 777.0)):
        buffers = Buffers(rank, device, garbage)
        with hashed(hash_inputs=True) as mode:
            be_late(late_rank)
            wait(call(buffers))
            calls = mode.logs
            for tensor in (buffers.x, buffers.y, buffers.o2, buffers.o4, buffers.o8, buffers.p8):
                tensor.zero_()
        modes.append((hashes(mode, *COMMUNICATION), calls))
    (first, first_calls), (second, second_calls) = modes
    return first, second, DebugMode.check_hash_mismatches(first_calls, second_calls, compare_inputs=True)


@behaviour
def an_asynchronous_collective_is_hashed_before_numpy_can_overwrite_it(rank, device):
    if device.type == "cpu":
        buffers = Buffers(rank, device)
        array = buffers.x.numpy()
        with hashed() as mode:
            be_late()
            dist.all_reduce(buffers.x, async_op=True).wait()
            array[:] = 0
        assert hashes(mode, "c10d.") == [44]
        return True
    return None


@behaviour
@mock.patch("frnccl.debug_mode._completion.CALL_PATIENCE_S", 0.05)
def a_peer_may_join_only_after_this_rank_has_moved_on(rank, device):
    calls = {
        44: lambda b: dist.all_reduce(b.x, async_op=True),
        22: lambda b: dist.reduce_scatter_tensor(b.o2, b.x, async_op=True),
        88: lambda b: functional.all_reduce(b.y, "sum", b.group),
    }
    for expected, call in calls.items():
        wait(call(Buffers(rank, device)))  # NCCL's first use of a communicator blocks the host.
        buffers = Buffers(rank, device)
        with hashed() as mode:
            if rank == 1:
                meet(f"moved on {expected}")
            work = call(buffers)
            if rank == 0:
                buffers.p8.add_(1)
                meet(f"moved on {expected}")
            work.wait()
            buffers.x.zero_(), buffers.o2.zero_()
        assert hashes(mode, *COMMUNICATION) == [expected]
    return True


@behaviour
def each_message_into_a_reused_buffer_has_its_own_hash(rank, device):
    for exchange in (Buffers.exchange, Buffers.batch):
        buffers = Buffers(rank, device)
        with hashed() as mode:
            for _ in range(3):
                wait(exchange(buffers))
                buffers.x.mul_(2)
        assert hashes(mode, "c10d.recv") == [4 * 10**buffers.peer * factor for factor in (1, 2, 4)]
    return True


@behaviour
def receives_into_parts_of_one_buffer_do_not_wait_for_each_other(rank, device):
    b = Buffers(rank, device)
    with hashed() as mode:
        be_late()
        receives = [dist.P2POp(dist.irecv, part, b.peer) for part in b.o8.chunk(2)]
        works = dist.batch_isend_irecv([*receives, *(dist.P2POp(dist.isend, part, b.peer) for part in (b.x, b.y))])
        square = b.o8.view(2, 4)
        wait(works)
        square.neg_().zero_()
    assert hashes(mode, "c10d.recv", "aten.view") == [size * 10**b.peer for size in (4, 8, 12)]
    return True


@behaviour
def members_of_a_device_window_are_hashed_after_it_closes(rank, device):
    if not dist.group.WORLD._get_backend(device).supports_coalescing:
        return None
    for async_ops in (False, True):
        b = Buffers(rank, device)
        with hashed() as mode:
            be_late()
            wait(b.window((dist.all_reduce, b.x), device=device, async_ops=async_ops))
            b.x.zero_()
            wait(b.window((partial(dist.broadcast, src=1, async_op=True), b.y), device=device, async_ops=async_ops))
        assert hashes(mode, "c10d.") == [44, 80]
    return True


@behaviour
def members_of_a_window_opened_by_hand_are_hashed_after_it_closes(rank, device):
    if dist.get_backend() != "frnccl":
        return None
    b = Buffers(rank, device)
    with hashed() as mode:
        b.group._start_coalescing(device)
        dist.all_reduce(b.x, async_op=True)
        dist.reduce_scatter_tensor(b.o2, b.y, async_op=True)
        b.group._end_coalescing(device).wait()
        b.x.zero_()
    assert hashes(mode, "c10d.") == [44, 44]
    return True


@behaviour
def a_functional_result_that_nobody_waited_for_is_hashed_at_the_end(rank, device):
    b = Buffers(rank, device)
    with hashed() as mode:
        be_late()
        result = functional.all_reduce(b.x, "sum", b.group).view(2, 2)
    assert hashes(mode, "functional.all_reduce", "_wrap_tensor") == [44, 44]
    assert result.sum().item() == 44
    return True


@behaviour
def a_functional_result_is_hashed_before_it_is_changed_in_place(rank, device):
    b = Buffers(rank, device)
    with hashed() as mode:
        be_late()
        result = functional.all_reduce(b.x, "sum", b.group).mul_(2)
    assert hashes(mode, "functional.all_reduce") == [44]
    assert result.sum().item() == 88
    return True


@behaviour
def the_log_keeps_no_buffer_alive(rank, device):
    b = Buffers(rank, device)
    with hashed(hash_inputs=True):
        result = functional.all_reduce(b.x, "sum", b.group).wait()
        storage = StorageWeakRef(result.view(2, 2).untyped_storage())
        del result
    give_up = time.monotonic() + 10  # The backend's own threads may hold it a little longer.
    while not storage.expired():
        assert time.monotonic() < give_up
        time.sleep(0.01)
    return True


@behaviour
@mock.patch("frnccl.debug_mode._hasher.LAST_PATIENCE_S", 0.05)
def what_outlasts_the_block_gets_a_warning_and_still_completes(rank, device):
    def start(b):
        result = functional.all_reduce(b.y, "sum", b.group)
        return result, b.batch()

    wait(start(Buffers(rank, device)))
    buffers = Buffers(rank, device)
    if rank == 0:
        with pytest.warns(RuntimeWarning, match="all_reduce.*recv_.* had not finished"), hashed() as mode:
            result, works = start(buffers)
        assert hashes(mode, *COMMUNICATION) == []
    meet("outlasts")
    if rank == 1:
        time.sleep(LATE_S)
        result, works = start(buffers)
    assert result.sum().item() == 88
    wait(works)
    assert buffers.o4.sum().item() == 4 * 10**buffers.peer
    return True


@behaviour
def one_changed_input_shows_first_in_the_collective_on_the_other_rank(rank, device):
    def run(error):
        b = Buffers(rank, device)
        b.x.add_(error * rank)
        with hashed() as mode:
            dist.all_reduce(b.y, async_op=True).wait()
            dist.all_to_all_single(b.o4, b.x, async_op=True).wait()
        return mode.logs

    (mismatch,) = DebugMode.check_hash_mismatches(run(0), run(1))
    assert (mismatch["call"], mismatch["hash1"], mismatch["hash2"]) == ("c10d::alltoall_base_", 22, 24)
    return True


@behaviour
def dtensor_redistributions_are_hashed_finished(rank, device):
    mesh = init_device_mesh(device.type, (2,))
    whole = torch.arange(16.0).view(4, 4).to(device)
    columns, rows = (distribute_tensor(whole, mesh, [Shard(dim)], src_data_rank=None) for dim in (1, 0))
    with hashed() as mode:
        be_late()
        product = columns @ rows
        assert product.placements == (Partial(),)
        product.redistribute(mesh, [Replicate()], async_op=True).relu()
        rows.full_tensor()
    assert hashes(mode, "functional.all_") == [(whole @ whole).sum().item(), 120]
    return True


@behaviour
def inference_mode_changes_nothing(rank, device):
    with torch.inference_mode():
        b = Buffers(rank, device)
        with hashed(hash_inputs=True) as mode:
            be_late()
            wait(dist.reduce_scatter_tensor(b.o2, b.x, async_op=True), b.batch())
            functional.all_reduce(b.y, "sum", b.group).mul_(2)
    assert hashes(mode, *COMMUNICATION) == [22, 4 * 10**b.peer, 88]
    return True


@behaviour
def a_receive_from_anyone_and_a_sparse_sum_are_hashed(rank, device):
    if device.type != "cpu":
        return None
    b = Buffers(rank, device)
    sparse = torch.sparse_coo_tensor([[rank]], [10.0**rank], (3,))
    with hashed() as mode:
        wait(dist.irecv(b.o4), dist.isend(b.x, b.peer))
        be_late()
        dist.all_reduce(sparse, async_op=True).wait()
    assert hashes(mode, "c10d.") == [4 * 10**b.peer, 11]
    return True


@behaviour
def a_pipeline_logs_each_activation_and_gradient_that_it_receives(rank, device):
    part = nn.Linear(2, 2, bias=False).to(device)
    nn.init.ones_(part.weight)
    inputs, outputs = (torch.empty(1, 2, device=device, requires_grad=grad) for grad in (rank == 1, True))
    stage = pipelining.PipelineStage(part, rank, 2, device, input_args=inputs, output_args=outputs)
    schedule = pipelining.Schedule1F1B(stage, 3, loss_fn=lambda output, target: (output * target).sum())
    batch = torch.arange(6.0).view(3, 2).to(device)
    step = partial(schedule.step, target=batch) if rank else partial(schedule.step, batch)
    step()  # The first step also exchanges shapes.
    with hashed() as mode:
        step()
    assert hashes(mode, "c10d.recv") == [2, 10, 18]
    return True


def repeats_exactly(wrap, rank, device):
    """Trains twice from one seed, with the allocator's free memory full of different garbage."""
    modes = []
    for late_rank in range(2):
        torch.manual_seed(0)
        model = wrap(nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)).to(device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
        batch = torch.randn(2, 4, 5)[rank].to(device)
        for size in range(1, 200):
            torch.full((size,), 1e3 * late_rank + size, device=device)
        with hashed(hash_inputs=True) as mode:
            for _ in range(2):
                be_late(late_rank)
                model(batch).square().sum().backward()
                optimizer.step()
        modes.append(mode)
    assert DebugMode.check_hash_mismatches(modes[0].logs, modes[1].logs, compare_inputs=True) == []
    return modes[0]


@behaviour
def fsdp2_repeats_exactly_and_gathers_its_parameters(rank, device):
    norms = []

    def shard(model):
        norms.append(sum(parameter.abs().sum().item() for parameter in model.parameters()))
        return fully_shard(model, mesh=init_device_mesh(device.type, (2,)))

    mode = repeats_exactly(shard, rank, device)
    assert hashes(mode, "c10d._allgather_base_")[0] == pytest.approx(norms[0])
    assert len(hashes(mode, "c10d._reduce_scatter_base_")) == 2
    return True


@behaviour
def ddp_repeats_exactly_and_its_ranks_agree(rank, device):
    reduced = hashes(repeats_exactly(nn.parallel.DistributedDataParallel, rank, device), "c10d.allreduce_")
    dist.all_gather_object(everyone := [None, None], reduced)
    assert len(reduced) == 2
    assert everyone == [reduced, reduced]
    return True


def compiled_region(compiler, rank, device):
    @torch.compile(backend=compiler, fullgraph=True)
    def program(x):
        total = functional.all_reduce(x * 2, "sum", dist.group.WORLD)
        return functional.all_gather_tensor(total + 1, 0, dist.group.WORLD) * 3

    for _ in range(2):  # Compiled under the mode, then from the cache.
        x = Buffers(rank, device).x
        with hashed(hash_inputs=True) as mode:
            be_late()
            result = program(x)
        assert hashes(mode, "functional.all_") == [88, 184]
        assert result.sum().item() == 552
    return True


BEHAVIOURS["a_compiled_region_is_hashed_finished"] = partial(compiled_region, "aot_eager")


def strictly(case, rank, device):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "frnccl.log_tensor_hashes")
        return case(rank, device)


@pytest.fixture(scope="module", params=["frnccl", pytest.param("stock", marks=pytest.mark.slow)])
def backend(request, stock):
    return stock if request.param == "stock" else request.param


@pytest.fixture(scope="module")
def packed(module_jobs, tmp_path_factory, backend, device):
    cases = {name: partial(run_twice, call) for name, (call, _) in OUTPUTS.items()} | BEHAVIOURS
    cases = {name: partial(strictly, case) for name, case in cases.items()}
    return Packed(module_jobs, tmp_path_factory.mktemp("cases"), cases, backend, device)


@pytest.mark.parametrize("name", OUTPUTS)
def test_the_finished_output_is_hashed_whatever_the_buffers_held(packed, name):
    assert packed[name] == [(expected, expected, []) for expected in OUTPUTS[name][1]]


@pytest.mark.parametrize("name", BEHAVIOURS)
def test_behaviour(packed, name):
    if packed[name] == [None, None]:
        pytest.skip("does not apply to this backend and device")
    assert packed[name] == [True, True]


@pytest.mark.slow
def test_a_region_compiled_by_inductor_is_hashed_finished(jobs, platforms, tmp_path, backend, device):
    if device == "cuda" and platforms.simulated:
        pytest.skip("the simulator cannot run Triton")
    cases = {"inductor": partial(compiled_region, "inductor")}
    assert Packed(jobs, tmp_path, cases, backend, device)["inductor"] == [True, True]


def test_a_dispatch_mode_never_sees_the_copy_that_ends_a_cpu_operation(jobs):
    """On one rank Gloo has often finished before the call returns, and then the program's thread makes that copy."""

    def main(rank, device):
        dist.init_process_group("frnccl")
        output, group = torch.zeros(2), dist.group.WORLD
        with DebugMode() as mode:
            for _ in range(200):
                group._start_coalescing(device)
                dist.reduce_scatter_tensor(output, torch.ones(2), async_op=True)
                group._end_coalescing(device).wait()
        return mode.debug_string().count("copy_"), output.tolist()

    assert jobs.run(main, 1).results == [(0, [1, 1])]
