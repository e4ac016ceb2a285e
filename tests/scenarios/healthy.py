"""Jobs that look odd, and are not at fault."""

import contextlib
import os
import threading
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.scenarios.catalog import (
    BOTH,
    CPU,
    CUDA,
    init,
    layers,
    mesh,
    new_group,
    pipeline_step,
    reduce,
    scenario,
    sharded,
)

IMPATIENT = {"FRNCCL_STALL_S": 1}


@scenario("healthy", env=IMPATIENT, quick=CPU)
def one_slow_checkpoint(rank, device):
    for step in range(12):
        reduce(device)
        time.sleep(2.5 if (rank, step) == (0, 5) else 0.01)


@scenario("healthy")
def a_checkpoint_every_few_steps(rank, device):
    for step in range(30):
        time.sleep(0.02)
        reduce(device)
        if step % 10 == 9:
            time.sleep(0.7 if rank == 0 else 0)
            dist.barrier()


@scenario("healthy", env=IMPATIENT)
def one_rank_prepares_the_data(rank, device):
    time.sleep(2.5 if rank == 0 else 0)
    dist.barrier()
    for _ in range(8):
        reduce(device)


@scenario("healthy", env=IMPATIENT, quick=CUDA)
def idle_ranks_wait_at_the_end(rank, device):
    workers = new_group([0, 1])
    for _ in range(12 if rank < 2 else 0):
        time.sleep(0.2)
        reduce(device, workers)
    dist.barrier()


@scenario("healthy")
def ranks_finish_at_different_times(rank, device):
    workers = new_group([1, 2])
    reduce(device)
    for _ in range(12 if rank in (1, 2) else 0):
        time.sleep(0.25)
        reduce(device, workers)


@scenario("healthy", quick=CPU)
def a_different_rank_is_slow_in_each_step(rank, device):
    for step in range(16):
        time.sleep(0.15 if step % 4 == rank else 0.01)
        reduce(device)


@scenario("healthy", quick=CPU)
def pipeline_with_bubbles_and_unequal_stages(rank, device):
    for _ in range(10):
        pipeline_step(rank, device, [0, 1, 2, 3], work_s=0.04 if rank == 3 else 0.02)
        reduce(device)


@scenario("healthy", world=8)
def pipelines_with_data_parallel_stages(rank, device):
    _, dp = mesh(pp=4, dp=2)
    for _ in range(8):
        pipeline_step(rank, device, list(range(rank % 2, 8, 2)), work_s=0.03)
        reduce(device, dp)


@scenario("healthy")
def torch_pipelining_one_forward_one_backward(rank, device):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    stage = PipelineStage(layers(1).to(device), rank, 4, device)
    schedule = Schedule1F1B(stage, 4, loss_fn=torch.nn.functional.mse_loss)
    for _ in range(3):
        batch = torch.ones(8, 8, device=device)
        schedule.step(*[batch] * (rank == 0), target=batch if rank == 3 else None)


@scenario("healthy", quick=CPU)
def sends_that_nobody_waits_on(rank, device):
    kept = []
    for _ in range(4):
        values = torch.ones(8, device=device)
        if rank % 2:
            dist.recv(values, rank - 1)
        else:
            kept.append(dist.isend(values, rank + 1))
        reduce(device)


@scenario("healthy", env=IMPATIENT, world=2)
def a_receive_posted_long_before_its_send(rank, device):
    values = torch.ones(8, device=device)
    pipeline_step(rank, device, [0, 1])
    work = dist.irecv(values, 0) if rank else None
    time.sleep(2)
    work.wait() if rank else dist.send(values, 1)


@scenario("healthy", devices=CPU, quick=CPU)
def a_server_receives_from_any_source(rank, device):
    values = torch.ones(8)
    for _ in range(18 if rank == 0 else 6):
        if rank == 0:
            dist.send(values, dist.recv(values), tag=7)
        else:
            time.sleep(0.05 * rank)
            dist.send(values, 0)
            dist.recv(values, 0, tag=7)
    dist.barrier()


@scenario("healthy", devices=CPU, world=2)
def tags_received_in_another_order(rank, device):
    for _ in range(3):
        tags = (3, 1, 2) if rank else (1, 2, 3)
        post = dist.irecv if rank else dist.isend
        for work in [post(torch.ones(tag), 1 - rank, tag=tag) for tag in tags]:
            work.wait()


@scenario("healthy", owns_init=True, quick=CUDA)
def init_and_destroy_twice(rank, device):
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    for life in range(2):
        init(store=dist.PrefixStore(str(life), store), rank=rank, world_size=4)
        for _ in range(3 + life):
            reduce(device, shape=(4 + life,))
        dist.destroy_process_group()


@scenario("healthy", owns_init=True)
def init_again_with_fewer_ranks_in_another_order(rank, device):
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    init(store=dist.PrefixStore("all", store), rank=rank, world_size=4)
    reduce(device)
    dist.destroy_process_group()
    if rank:
        init(store=dist.PrefixStore("few", store), rank=3 - rank, world_size=3)
        pipeline_step(3 - rank, device, [0, 1, 2])
        reduce(device)
        dist.destroy_process_group()


@scenario("healthy")
def groups_made_and_destroyed_in_a_loop(rank, device):
    for step in range(6):
        members = [step % 4, (step + 1) % 4]
        group = new_group(members)
        if rank in members:
            reduce(device, group, shape=(step + 1,))
            dist.destroy_process_group(group)


@scenario("healthy", devices=CUDA, quick=CUDA)
def cuda_graph_replays(rank, device):
    values = torch.ones(16, device=device)
    reduce(device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(values)
    for _ in range(5):
        graph.replay()
    torch.cuda.synchronize()
    del graph
    reduce(device)


@scenario("healthy", quick=CPU)
def ddp_joins_uneven_inputs(rank, device):
    model = DistributedDataParallel(layers().to(device))
    with model.join():
        for _ in range(3 + rank):
            model(torch.ones(4, 8, device=device)).sum().backward()


@scenario("healthy")
def fsdp2_with_gradient_accumulation(rank, device):
    net = sharded(layers(), device)
    for step in range(4):
        net.set_requires_gradient_sync(step % 2 == 1)
        net(torch.ones(1 + rank, 8, device=device)).sum().backward()


@scenario("healthy", quick=CUDA)
def arguments_that_rightly_differ(rank, device):
    values = torch.ones(8, device=device)
    if rank == 0:
        dist.broadcast(values.view(2, 4), 0)
    else:
        dist.broadcast(values, 0)
    dist.all_gather_object([None] * 4, "x" * 100 * rank)
    dist.gather_object(list(range(rank)), [None] * 4 if rank == 1 else None, 1)
    dist.scatter_object_list([None], ["y" * 50 * size for size in range(4)], 2)
    with contextlib.suppress(ValueError, RuntimeError):
        if rank == 3:
            dist.all_gather_into_tensor(values, values)
    if device.type == "cuda":
        dist.all_gather([torch.ones(size + 1, device=device) for size in range(4)], values[: rank + 1])
    reduce(device)


@scenario("healthy")
def experts_get_other_tokens_in_every_step(rank, device):
    for step in range(40):
        counts = torch.randint(0, 5, (4, 4), generator=torch.Generator().manual_seed(step))
        sent, expected = counts[rank].tolist(), counts[:, rank].tolist()
        tokens = torch.ones(sum(sent), 4, device=device)
        dist.all_to_all_single(torch.ones(sum(expected), 4, device=device), tokens, expected, sent)


@scenario("healthy", devices=CPU)
def groups_used_from_two_threads(rank, device):
    metrics = new_group(range(4), "metrics")
    reduce(device, metrics)

    def report():
        for _ in range(6):
            time.sleep(0.05 * (3 - rank))
            reduce(device, metrics, shape=(2,))

    (thread := threading.Thread(target=report)).start()
    for _ in range(10):
        time.sleep(0.05)
        reduce(device)
    thread.join()


@scenario("healthy")
def asynchronous_calls_in_another_order(rank, device):
    groups = [new_group(range(4)) for _ in range(2)]
    for group in groups:
        reduce(device, group)
    for _ in range(4):
        order = groups[::-1] if rank == 1 else groups
        for work in [dist.all_reduce(torch.ones(4, device=device), group=group, async_op=True) for group in order]:
            work.wait()


@scenario("healthy", owns_init=True, quick=BOTH)
def exit_without_destroy_or_waiting(rank, device):
    init()
    for _ in range(5):
        dist.all_reduce(torch.ones(16, device=device))


@scenario("healthy", owns_init=True)
def leave_through_os_exit(rank, device):
    init()
    for _ in range(5):
        reduce(device)
    time.sleep(0.1 + 1.5 * (rank == 0))
    os._exit(0)


@scenario("healthy", world=1)
def a_single_rank(rank, device):
    reduce(device)


@scenario("healthy", env={"FRNCCL_BUFFER_SIZE": 16})
def batches_longer_than_the_ring(rank, device):
    for step in range(5):
        dist.all_reduce_coalesced([torch.ones(1 + size, device=device) for size in range(7 + 4 * step)])
        if rank < 2:
            pipeline_step(rank, device, [0, 1])


@scenario("healthy")
def a_rank_skips_new_group_for_a_group_that_it_is_not_in(rank, device):
    """From then on torch's names for groups differ between ranks, but ours depend only on the members."""
    reduce(device)
    if rank != 1:
        new_group([0, 2])
    reduce(device, new_group(range(4), "everyone"))
