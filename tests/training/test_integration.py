"""What PyTorch and training libraries ask of a backend besides collectives, compared with stock where it has it."""

import json
import os
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable

import frnccl
from tests.harness.rank import nccl_calls

PROFILED_FIELDS = (
    *("Collective name", "dtype", "In msg nelems", "Out msg nelems", "In split size", "Out split size"),
    *("Group size", "Process Group Name", "Process Group Description", "Process Group Ranks"),
)
NCCL_BACKENDS = ["frnccl", pytest.param("nccl", marks=pytest.mark.slow)]


def total(value, device, group=None):
    dist.all_reduce(tensor := torch.full((2,), float(value), device=device), group=group)
    return tensor[0].item()


def profiled(backend, rank, device):
    """The spans of some collectives, and what the profiler's trace says of each."""
    dist.init_process_group(backend)
    group = dist.new_group([1, 2], group_desc="tp")
    x, wide = torch.ones(6, device=device), torch.ones(18, device=device)
    total(1, device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        dist.all_reduce(x)
        dist.all_gather_into_tensor(wide, x, async_op=True).wait()
        dist.reduce_scatter_tensor(x, wide)
        dist.all_to_all_single(wide[: 3 * (rank + 1)], x, [rank + 1] * 3, [1, 2, 3])
        if rank:
            dist.broadcast(torch.ones(5, dtype=torch.int64, device=device), 2, group=group)
    profile.export_chrome_trace(str(path := Path(os.environ["FRNCCL_DIR"]).with_name(f"profile{rank}.json")))
    dist.destroy_process_group()
    events = sorted(json.loads(path.read_text())["traceEvents"], key=lambda event: event.get("ts", 0))
    described = [event["args"] for event in events if event["name"] == "record_param_comms"]
    operations = [{name: args.get(name) for name in PROFILED_FIELDS} for args in described]
    spans = [event["name"] for event in events if event["name"].startswith("nccl:")]
    return spans, [operation for operation in operations if operation["In msg nelems"]]


def test_the_profiler_shows_sizes_and_groups(jobs, device):
    _, operations = jobs.run(lambda *rank: profiled("frnccl", *rank), 3, device).results[1]
    shown = [(each["In msg nelems"], each["Out msg nelems"], each["Group size"]) for each in operations]
    assert shown == [(6, 6, 3), (6, 18, 3), (18, 6, 3), (6, 6, 3), (5, 5, 2)]
    assert (operations[-1]["Process Group Description"], operations[-1]["Process Group Ranks"]) == ("tp", "[1, 2]")


@pytest.mark.cuda
def test_the_profiler_shows_what_it_shows_for_stock(jobs):
    ours = jobs.run(lambda *rank: profiled("frnccl", *rank), 3, "cuda").results
    stock = jobs.run(lambda *rank: profiled("nccl", *rank), 3, "cuda").results
    assert [spans for spans, _ in ours] == [spans for spans, _ in stock]
    if torch.__version__ < "2.16":  # Whose "nccl" spells the metadata anew. Ours stays what trace tools know.
        assert ours == stock


@pytest.mark.cuda
@pytest.mark.simulator
@pytest.mark.parametrize("eager", [False, True], ids=["lazy", "eager"])
@pytest.mark.parametrize("backend", NCCL_BACKENDS)
def test_nccl_options_reach_their_own_group_only(jobs, backend, eager):
    def tune(options):
        options.config.min_ctas, options.config.max_ctas, options.config.cga_cluster_size = 2, 5, 4
        return options

    def used_by(group, device):
        dist.all_reduce(torch.ones(2, device=device), group=group, async_op=True).wait()
        launch = [call for call in nccl_calls() if call["call"] == "ncclAllReduce"][-1]
        creation = [call for call in nccl_calls() if call["call"].startswith(("ncclCommInit", "ncclCommSplit"))][-1]
        return launch["priority"] < 0, *map(creation.get, ("min_ctas", "max_ctas", "cga_cluster_size"))

    def main(rank, device):
        options = tune(dist.ProcessGroupNCCL.Options(is_high_priority_stream=True))
        dist.init_process_group(backend, device_id=device if eager else None)
        used = used_by(None, device), used_by(dist.new_group(pg_options=options), device)
        dist.destroy_process_group()
        return used

    assert jobs.run(main, 2, "cuda").results == [((False, None, None, None), (True, 2, 5, 4))] * 2


@pytest.mark.cuda
@pytest.mark.parametrize("flags", [dist.distributed_c10d.SHRINK_DEFAULT, dist.distributed_c10d.SHRINK_ABORT])
@pytest.mark.parametrize("backend", NCCL_BACKENDS)
def test_the_survivors_of_shrink_group_carry_on(jobs, backend, flags):
    def main(rank, device):
        dist.init_process_group(backend, device_id=device)
        group = dist.new_group()
        sums = [total(10**rank, device, group)]
        for excluded in (1, 0):  # The second shrink is of a group that was itself shrunk.
            if dist.get_rank(group) == excluded:
                break
            group = dist.shrink_group([excluded], group, flags)
            sums.append(total(10**rank, device, group))
        sums.append(total(10**rank, device))
        dist.destroy_process_group()
        return sums

    job = jobs.run(main, 4, "cuda")
    assert job.results == [[1111, 1101, 1111], [1111, 1111], [1111, 1101, 1100, 1111], [1111, 1101, 1100, 1111]]
    if backend == "frnccl":
        assert frnccl.analyze(job.run_dir).kind == "healthy"


@pytest.mark.cuda
@pytest.mark.parametrize("backend", NCCL_BACKENDS)
def test_the_default_group_shrinks_round_a_rank_that_has_gone(jobs, backend):
    def main(rank, device):
        dist.init_process_group(backend, device_id=device)
        total(1, device)
        if rank == 1:
            os._exit(0)
        dist.shrink_group([1], shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
        outcome = dist.get_rank(), dist.get_world_size(), total(10**rank, device)
        dist.destroy_process_group()
        return outcome

    assert jobs.run(main, 3, "cuda").results == [(0, 2, 101), None, (1, 2, 101)]


def test_differentiable_collectives_give_gradients(jobs, device):
    def main(rank, device):
        dist.init_process_group("frnccl")
        x = torch.ones(2, device=device, requires_grad=True)
        outputs = [differentiable.all_reduce(x), *differentiable.all_gather(x)]
        (torch.stack(outputs).sum() * (rank + 1)).backward()
        dist.destroy_process_group()
        return x.grad.tolist()

    assert jobs.run(main, 2, device).results == [[6, 6]] * 2


def test_a_job_runs_inside_the_wrapper_of_debug_level_detail(jobs, device):
    def main(rank, device):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        dist.init_process_group("frnccl", timeout=timedelta(seconds=30))
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(device))
        model(torch.full((1, 1), 2.0 * rank, device=device)).sum().backward()
        dist.barrier()
        dist.destroy_process_group()
        return model.module.weight.grad.item()

    job = jobs.run(main, 2, device)
    assert job.results == [1, 1]
    assert frnccl.analyze(job.run_dir).kind == "healthy"
