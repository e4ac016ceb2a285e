"""A bad argument raises before anything is sent, names the cause, takes no number, and leaves the group usable."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from tests.backend.recorded import recording
from tests.backend.values import blank, data, same, total

cuda_only = pytest.mark.not_for("cpu")


@pytest.fixture(scope="module")
def backend():
    return "frnccl"


def world():
    """The group's own methods skip the checks that torch.distributed's functions make first."""
    return dist.group.WORLD


def blanks(me, count=4, *shape, **options):
    return [blank(me, *shape, **options) for _ in range(count)]


def strided(me):
    return blank(me, 12)[::2]


def case(name, cause, call, *marks):
    return pytest.param(call, cause, id=name.replace(" ", "_"), marks=marks)


CASES = [
    case("strided", "dense|contiguous", lambda me: dist.all_reduce(strided(me))),
    case("overlapping", "dense|contiguous", lambda me: dist.broadcast(blank(me, 1).expand(6), 0)),
    case("strided send", "dense|contiguous", lambda me: dist.isend(strided(me), 1)),
    case("strided receive", "dense|contiguous", lambda me: dist.irecv(strided(me), 1)),
    case("transposed output", "contiguous", lambda me: dist.all_gather_into_tensor(blank(me, 6, 4).T, blank(me))),
    case("transposed exchange", "contiguous", lambda me: dist.all_to_all_single(blank(me, 4, 2), blank(me, 2, 4).T)),
    case("two tensors", "one tensor|single|2", lambda me: world().allreduce(blanks(me, 2))),
    case("root too large", "4", lambda me: dist.broadcast(blank(me), group_src=4)),
    case("negative root", "-2", lambda me: dist.reduce(blank(me), group_dst=-2)),
    case("gather root", "9", lambda me: dist.gather(blank(me), group_dst=9)),
    case("scatter root", "9", lambda me: dist.scatter(blank(me), group_src=9)),
    case("send peer", "4", lambda me: dist.isend(blank(me), group_dst=4)),
    case("receive peer", "-3", lambda me: dist.irecv(blank(me), group_src=-3)),
    case("lone send to itself", "itself|own|self", lambda me: world().send([blank(me)], me.rank, 0)),
    case("negative tag", "tag", lambda me: dist.isend(blank(me), 1, tag=-1), pytest.mark.not_for("cuda")),
    case("any source", "source|any", lambda me: dist.irecv(blank(me)), cuda_only),
    case("all_gather list", "3", lambda me: dist.all_gather(blanks(me, 3), blank(me))),
    case("all_gather own size", "5|6", lambda me: dist.all_gather(blanks(me, 4, 5), blank(me))),
    case("all_gather dtype", "dtype|type", lambda me: world().allgather([blanks(me, dtype=torch.int32)], [blank(me)])),
    case("all_gather_into_tensor", "23", lambda me: dist.all_gather_into_tensor(blank(me, 23), blank(me))),
    case(
        "all_gather_into_tensor dtype",
        "dtype|type",
        lambda me: dist.all_gather_into_tensor(blank(me, 24, dtype=torch.int32), blank(me)),
    ),
    case("reduce_scatter list", "5", lambda me: dist.reduce_scatter(blank(me), blanks(me, 5))),
    case("reduce_scatter own size", "5|6", lambda me: dist.reduce_scatter(blank(me), blanks(me, 4, 5))),
    case("reduce_scatter_tensor", "25", lambda me: dist.reduce_scatter_tensor(blank(me), blank(me, 25))),
    case("all_to_all list", "3", lambda me: dist.all_to_all(blanks(me, 3), blanks(me))),
    case("all_to_all own share", "5|6", lambda me: dist.all_to_all(blanks(me, 4, 5), blanks(me))),
    case("own split", "itself 3", lambda me: dist.all_to_all_single(blank(me), blank(me), [2, 2, 1, 1], [3, 1, 1, 1])),
    case("indivisible", "7", lambda me: dist.all_to_all_single(blank(me, 7), blank(me, 7))),
    case("unequal halves", "8|12|2|3", lambda me: dist.all_to_all_single(blank(me, 8), blank(me, 12))),
    case("scalar exchange", "dim|scalar", lambda me: dist.all_to_all_single(me.tensor(1.0), me.tensor(1.0))),
    case("too few splits", "split", lambda me: dist.all_to_all_single(blank(me), blank(me), [3, 3], [3, 3])),
    case("splits sum", "split", lambda me: dist.all_to_all_single(blank(me), blank(me), [1] * 4, [1] * 4)),
    case("negative split", "split", lambda me: dist.all_to_all_single(blank(me), blank(me), *[[7, -1, 0, 0]] * 2)),
    case("gather list", "2", lambda me: dist.gather(blank(me), blanks(me, 2), me.rank)),
    case("gather sizes", "5", lambda me: dist.gather(blank(me), blanks(me, 4, 5), me.rank)),
    case("scatter list", "2", lambda me: dist.scatter(blank(me), blanks(me, 2), me.rank)),
    case("scatter sizes", "5", lambda me: dist.scatter(blank(me), blanks(me, 4, 5), me.rank)),
    case("bool average", "bool", lambda me: dist.all_reduce(me.tensor([True]), ReduceOp.AVG)),
    case("int16 sum", "int16|short", lambda me: dist.all_reduce(blank(me, dtype=torch.int16)), cuda_only),
    case("fnuz sum", "fnuz", lambda me: dist.all_reduce(blank(me, dtype=torch.float8_e4m3fnuz))),
    case("bitwise", "bxor|bitwise", lambda me: dist.all_reduce(me.tensor([1]), ReduceOp.BXOR), cuda_only),
    case("bitwise float", "band|bitwise", lambda me: dist.all_reduce(blank(me), ReduceOp.BAND)),
    case("complex max", "complex", lambda me: dist.reduce(me.tensor([1j]), 0, ReduceOp.MAX)),
    case("integer premul", "premul", lambda me: dist.all_reduce(me.tensor([1]), dist._make_nccl_premul_sum(2.0))),
    case(
        "sparse",
        "sparse|dense",
        lambda me: dist.all_reduce(torch.ones(2).to_sparse(), ReduceOp.MAX),
        pytest.mark.not_for("cuda"),
    ),
    case("two device types", "device|cpu", lambda me: dist.all_gather_into_tensor(blank(me, 24), data(0)), cuda_only),
    case("cpu in a list", "device|cpu", lambda me: dist.all_gather([*blanks(me, 3), data(0)], blank(me)), cuda_only),
    case(
        "bad member of a coalesced call",
        "dense|contiguous",
        lambda me: dist.all_reduce_coalesced([blank(me), strided(me)]),
    ),
]


def check_refusal(me, call, cause):
    """Only rank 0 errs, so anything that it sent or numbered would put it out of step."""
    with recording(me) as recorded:
        if me.rank == 0:
            with pytest.raises((ValueError, TypeError), match=f"(?i){cause}"):
                call(me)
        dist.all_reduce(tensor := me.tensor(data(me.rank)))
    same(tensor, total(range(me.world)))
    dist.all_gather_object(numbers := [None] * me.world, recorded["seq"])
    assert numbers == [numbers[1]] * me.world


@pytest.mark.parametrize(("call", "cause"), CASES)
def test_a_bad_argument_is_refused(me, call, cause):
    check_refusal(me, call, cause)


@cuda_only
def test_tensors_on_two_gpus_are_refused(me):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check_refusal(me, lambda me: dist.all_gather_into_tensor(blank(me, 24), data(0).cuda(1)), "cuda:1")


@pytest.mark.cuda
@pytest.mark.simulator
def test_a_tensor_on_another_gpu_than_the_bound_one_is_refused(jobs):
    def main(rank, device):
        dist.init_process_group("frnccl", device_id=device)
        with pytest.raises(ValueError, match="cuda:5"):
            dist.all_reduce(torch.ones(1, device="cuda:5"))
        dist.all_reduce(tensor := torch.ones(1, device=device))
        assert tensor.item() == 2
        dist.destroy_process_group()

    jobs.run(main, 2, "cuda")
