"""Every dtype and reduction that stock "nccl" takes. frnccl takes them on CPU too, where Gloo alone may not."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from tests.backend.values import blank, same

not_in_gloo = pytest.mark.not_for("gloo")

INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
REDUCTIONS = {
    "SUM": lambda stack: stack.sum(0),
    "PRODUCT": lambda stack: stack.prod(0),
    "MIN": lambda stack: stack.amin(0),
    "MAX": lambda stack: stack.amax(0),
}


def operands(world, signed=True):
    """One row for each rank. Every sum, product and mean of a column is exact in eight bits."""
    stack = torch.tensor([[1, 2, 3, 2], [2, 2, 1, 0], [4, 2, 2, 1], [1, 2, 2, 1]], dtype=torch.float64)[:world]
    return stack * torch.tensor([1, -1, 1, -1]) if signed else stack


def check_reduction(me, stack, op, expected):
    """Tries each collective that reduces, with row `me.rank` of `stack` as this rank's input."""
    mine, wide = stack[me.rank], torch.complex128 if stack.is_complex() else torch.float64
    expected = expected.to(stack.dtype).to(wide)

    dist.all_reduce(tensor := me.tensor(mine), op)
    same(tensor.cpu().to(wide), expected)
    dist.reduce(tensor := me.tensor(mine), 1, op)
    if me.rank == 1:
        same(tensor.cpu().to(wide), expected)
    dist.reduce_scatter_tensor(tensor := me.tensor(mine[:1]), me.tensor(mine), op)
    same(tensor.cpu().to(wide), expected[me.rank, None])
    dist.reduce_scatter(tensor := me.tensor(mine[:1]), list(map(me.tensor, mine.split(1))), op)
    same(tensor.cpu().to(wide), expected[me.rank, None])
    dist.all_reduce_coalesced(tensors := [me.tensor(mine[:1]), me.tensor(mine[1:])], op)
    same(torch.cat([tensor.cpu().to(wide) for tensor in tensors]), expected)


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS, ids=str)
def test_reductions(me, dtype):
    stack = operands(me.world, dtype.is_signed)
    for name, reduce in REDUCTIONS.items():
        check_reduction(me, stack.to(dtype), getattr(ReduceOp, name), reduce(stack))


@not_in_gloo
@pytest.mark.parametrize("dtype", INTEGERS + FLOATS, ids=str)
def test_average(me, dtype):
    stack = operands(me.world, dtype.is_signed)
    stack[0] += stack[0].sign()  # So that integers have something to round, toward zero.
    check_reduction(me, stack.to(dtype), ReduceOp.AVG, stack.mean(0))


@not_in_gloo
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_premultiplied_sum_with_a_factor_for_each_rank(me, dtype):
    if (dist.get_backend(), dtype) == ("nccl", torch.bfloat16) and torch.__version__ < "2.14":
        pytest.skip("this stock backend hands NCCL a float, which NCCL reads as a bfloat16")
    stack, factors = operands(me.world), torch.tensor([0.5, 2, -1, 0.25], dtype=torch.float64)
    for factor in (factors[me.rank].item(), me.tensor(factors[me.rank, None], dtype)):
        check_reduction(me, stack.to(dtype), dist._make_nccl_premul_sum(factor), factors @ stack)


@not_in_gloo
def test_premultiplied_sum_leaves_separate_inputs_alone(me):
    source = me.tensor([2.0] * me.world)
    dist.reduce_scatter_tensor(output := blank(me, 1), source, dist._make_nccl_premul_sum(0.25))
    assert (output.tolist(), source.tolist()) == ([2], [2] * me.world)


@not_in_gloo
def test_bool_sums_as_or_and_multiplies_as_and(me):
    stack = torch.tensor([[1, 1, 0, 0], [1, 0, 0, 1], [1, 1, 0, 0], [1, 0, 0, 0]], dtype=torch.bool)
    for op in (ReduceOp.SUM, ReduceOp.MAX):
        check_reduction(me, stack, op, stack.any(0))
    for op in (ReduceOp.PRODUCT, ReduceOp.MIN):
        check_reduction(me, stack, op, stack.all(0))
    dist.all_reduce(tensor := me.tensor([True]))
    assert tensor.cpu().view(torch.uint8).item() == 1


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
def test_complex_sums(me, dtype):
    stack = torch.complex(operands(me.world), operands(me.world).flip(0))
    dist.all_reduce(tensor := me.tensor(stack[me.rank], dtype))
    same(tensor, stack.sum(0).to(dtype))
    if me.backend == "frnccl":  # Torch turns only some collectives' complex tensors into real pairs.
        check_reduction(me, stack.to(dtype), ReduceOp.SUM, stack.sum(0))
        check_reduction(me, stack.to(dtype), ReduceOp.AVG, stack.mean(0))


@not_in_gloo
@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_fp8_reductions(me, dtype):
    if me.device.type == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("NCCL reduces fp8 only from sm90")
    stack = operands(me.world)
    for name in ("SUM", "MAX"):
        check_reduction(me, stack.to(dtype), getattr(ReduceOp, name), REDUCTIONS[name](stack))


@pytest.mark.not_for("cuda")
def test_bitwise_reductions_on_cpu(me):
    for op, expected in [(ReduceOp.BAND, 16), (ReduceOp.BOR, 31), (ReduceOp.BXOR, 15)]:
        dist.all_reduce(tensor := me.tensor([16 | 1 << me.rank]), op)
        assert tensor.item() == expected


BEYOND_STOCK = [torch.int16, torch.uint16, torch.uint32, torch.uint64, torch.float8_e8m0fnu]


@pytest.mark.parametrize(
    "dtype",
    [
        *INTEGERS,
        *FLOATS,
        torch.bool,
        *(pytest.param(dtype, marks=not_in_gloo) for dtype in [*FP8, torch.float8_e4m3fnuz]),
        *(pytest.param(dtype, marks=pytest.mark.not_for("stock")) for dtype in COMPLEX + BEYOND_STOCK),
    ],
    ids=str,
)
def test_data_is_moved_bit_for_bit(me, dtype):
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(2 if dtype == torch.bool else 256, (me.world, me.world, dtype.itemsize), generator=generator)
    bits = bits.to(torch.uint8).flatten(1)

    def typed(values):
        return me.tensor(values).view(dtype)

    def check(tensors, expected):
        same(torch.cat([tensor.cpu().view(torch.uint8) for tensor in tensors]), expected.flatten())

    def spare(count=1):
        return [typed(torch.zeros_like(bits[0])) for _ in range(count)]

    dist.broadcast(tensor := typed(bits[me.rank]), 1)
    check([tensor], bits[1])
    dist.all_gather(outputs := spare(me.world), typed(bits[me.rank]))
    check(outputs, bits)
    dist.all_gather_into_tensor(output := typed(torch.zeros_like(bits).flatten()), typed(bits[me.rank]))
    check([output], bits)
    dist.all_to_all_single(output := spare()[0], typed(bits[me.rank]))
    check([output], bits.view(me.world, me.world, -1)[:, me.rank])
    dist.gather(typed(bits[me.rank]), outputs := spare(me.world) if me.rank == 0 else None, 0)
    dist.scatter(output := spare()[0], outputs, 0)
    check([output], bits[me.rank])
    (dist.recv if me.rank % 2 else dist.send)(tensor := typed(bits[me.rank]), me.rank ^ 1)
    check([tensor], bits[me.rank & ~1])
