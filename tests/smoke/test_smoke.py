"""The first questions to ask of a real NCCL, most basic first: on GPUs if there are some, or else on simulated ones.

No test here assumes that start-up is quick, and none needs more than three processes.
"""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import frnccl
from tests.harness.rank import delay_stream

pytestmark = [pytest.mark.cuda, pytest.mark.realnccl]


def connect(device, backend="frnccl", **options):
    dist.init_process_group(backend, **options)
    assert total(device) == dist.get_world_size()


def total(device, value=1.0, **options):
    dist.all_reduce(tensor := torch.full((8,), float(value), device=device), **options)
    return tensor[0].item()


def every_operation(rank, device):
    """The results of each kind of operation, on values that add exactly in any order."""
    world = dist.get_world_size()
    calls = {
        "all_reduce": lambda out, mine: dist.all_reduce(out.copy_(mine), async_op=True).wait(),
        "max": lambda out, mine: dist.all_reduce(out.copy_(mine), dist.ReduceOp.MAX),
        "premul": lambda out, mine: dist.all_reduce(out.copy_(mine), dist._make_nccl_premul_sum(2.0)),
        "broadcast": lambda out, mine: dist.broadcast(out.copy_(mine), world - 1),
        "reduce": lambda out, mine: dist.reduce(out.copy_(mine), 0),
        "all_gather": lambda out, mine: dist.all_gather_into_tensor(out, mine[:2]),
        "reduce_scatter": lambda out, mine: dist.reduce_scatter_tensor(out[:2], mine),
        "all_to_all": lambda out, mine: dist.all_to_all_single(out, mine),
        "gather": lambda out, mine: dist.gather(mine[:2], None if rank else list(out.chunk(world))),
        "scatter": lambda out, mine: dist.scatter(out[:2], None if rank else list(mine.chunk(world))),
    }
    results = {}
    for name, call in calls.items():
        mine = torch.arange(2.0 * world, device=device) + 100 * rank
        call(out := torch.zeros_like(mine), mine)
        results[name] = out.tolist()
    return results


@pytest.mark.parametrize("world", [1, 2])
def test_every_operation_gives_the_values_of_stock(jobs, world):
    def main(rank, device):
        connect(device, os.environ["BACKEND"])
        results = every_operation(rank, device)
        dist.destroy_process_group()
        return results

    ours = jobs.run(main, world, "cuda", env={"BACKEND": "frnccl"})
    assert ours.results == jobs.run(main, world, "cuda", env={"BACKEND": "nccl"}).results
    assert "[frnccl]" not in ours.log
    assert frnccl.analyze(ours.trace_dir).kind == "healthy"


def test_an_asynchronous_operation_keeps_the_order_of_streams(jobs):
    def main(rank, device):
        connect(device)
        tensor = torch.zeros(8, device=device)
        delay_stream(0.3 * rank)
        dist.all_reduce(tensor.fill_(rank + 1), async_op=True).wait()
        result = tensor[0].item()
        dist.destroy_process_group()
        return result

    assert jobs.run(main, 2, "cuda").results == [3, 3]


def test_a_hang_is_named_in_the_log_and_the_timeout_ends_the_rank_that_waits(jobs):
    def load_batch():
        time.sleep(600)

    def main(rank, device):
        connect(device)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3))
        if rank == 1:
            load_batch()
        total(device)

    job = jobs.run(main, 2, "cuda", check=False)
    assert "[frnccl] missing_rank: rank 1" in job.log
    assert "in load_batch" in job.log
    assert job.exit_codes[0] != 0
    verdict = frnccl.analyze(job.trace_dir)
    assert (verdict.kind, verdict.culprits) == ("missing_rank", [1])


@pytest.mark.parametrize("eager", [False, True], ids=["lazy", "eager"])
def test_subgroups_pairs_and_batches_find_their_routes_and_are_torn_down(jobs, eager):
    def main(rank, device):
        connect(device, device_id=device if eager else None)
        ends, tensor = dist.new_group([0, 2]), torch.full((8,), float(rank), device=device)
        results = [None if rank == 1 else total(device, rank, group=ends)]
        if rank < 2:
            dist.recv(tensor, 0) if rank else dist.send(tensor + 7, 1)
        incoming = torch.zeros_like(tensor)
        ring = [dist.P2POp(dist.isend, tensor, (rank + 1) % 3), dist.P2POp(dist.irecv, incoming, (rank - 1) % 3)]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        results.append(incoming[0].item())
        dist.destroy_process_group()
        return results

    job = jobs.run(main, 3, "cuda")
    assert job.results == [[2, 2], [None, 0], [2, 7]]
    assert "[frnccl]" not in job.log


def test_an_abort_frees_a_stuck_gpu_and_the_job_can_start_again(jobs):
    def main(rank, device):
        store, *_ = next(dist.rendezvous("env://"))
        connect(device, store=dist.PrefixStore("first", store), rank=rank, world_size=2)
        if rank == 0:
            dist.all_reduce(torch.ones(8, device=device), async_op=True)
            store.set("stuck", "")
        store.wait(["stuck"])
        dist.distributed_c10d._abort_process_group()
        torch.cuda.synchronize()
        connect(device, store=dist.PrefixStore("second", store), rank=rank, world_size=2)
        dist.destroy_process_group()

    jobs.run(main, 2, "cuda")


def test_a_sender_that_is_done_early_loses_no_data(jobs):
    def main(rank, device):
        connect(device)
        for pause_s in (0, 2):
            tensor = torch.full((8,), 7.0 * rank, device=device)
            time.sleep(pause_s * (rank == 0))
            dist.send(tensor, 0) if rank else dist.recv(tensor, 1)
        result = tensor[0].item()
        dist.destroy_process_group()
        return result

    assert jobs.run(main, 2, "cuda").results == [7, 7]


def test_a_captured_operation_runs_at_each_replay(jobs):
    def main(_, device):
        connect(device)
        tensor, graph = torch.ones(8, device=device), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            dist.all_reduce(tensor)
        for _ in range(3):
            graph.replay()
        result = tensor[0].item()
        del graph
        dist.destroy_process_group()
        return result

    assert jobs.run(main, 2, "cuda").results == [8, 8]


def test_a_pool_is_registered_and_its_group_is_suspended_and_resumed(jobs):
    def main(_, device):
        connect(device)
        backend = dist.group.WORLD._get_backend(device)
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool(backend.mem_allocator)):
            tensor = torch.ones(8, device=device)
        for symm in (False, True):
            backend.register_mem_pool(pool, symm=symm)
            dist.all_reduce(tensor)
            torch.cuda.synchronize()
            backend.deregister_mem_pool(pool)
        if backend.get_runtime_nccl_version() >= (2, 29, 7):
            backend.suspend()
            backend.resume()
        dist.all_reduce(tensor)
        result = tensor[0].item()
        dist.destroy_process_group()
        return result

    assert jobs.run(main, 2, "cuda").results == [8, 8]


def test_a_job_that_exits_while_nccl_still_ends_its_communicator_exits_0(jobs):
    def main(_, device):
        connect(device)
        dist.broadcast(torch.ones(8, device=device), 0)  # Data in flight has the communicator destroyed at exit.

    assert jobs.run(main, 2, "cuda", env={"MALLOC_PERTURB_": 165}).exit_codes == [0, 0]
