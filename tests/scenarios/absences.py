"""Ranks that are stuck somewhere else, or whose device is."""

import ctypes
import os
import signal
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.harness.rank import delay_stream
from tests.scenarios.catalog import (
    CPU,
    CUDA,
    hang,
    init,
    layers,
    mesh,
    new_group,
    pipeline_step,
    reduce,
    scenario,
    sharded,
    timeout,
)


@scenario("missing_rank", [5], world=8, quick=CUDA, says=r"(?s)#3 on tp .* at +catalog.py:\d+ in hang")
def stuck_in_a_three_dimensional_mesh(rank, device):
    _, dp, tp = mesh(pp=2, dp=2, tp=2)
    for step in range(4):
        if (rank, step) == (5, 2):
            hang()
        reduce(device, tp)
        pipeline_step(rank, device, [rank % 4, rank % 4 + 4])
        reduce(device, dp)


@scenario("missing_rank", [1, 5], world=6, quick=CPU)
def two_stuck_in_different_groups(rank, device):
    dp, tp = mesh(dp=2, tp=3)
    for step in range(4):
        if rank in (1, 5) and step == 2:
            hang()
        reduce(device, tp)
        reduce(device, dp)


@scenario("missing_rank", [1], says="rank 3 made no call")
def a_second_stuck_rank_that_nobody_waits_for(rank, device):
    dp, tp = mesh(dp=2, tp=2)
    for step in range(4):
        if (rank, step) == (1, 2):
            hang()
        reduce(device, tp)
        if (rank, step) == (3, 2):
            hang()
        reduce(device, dp)


@scenario("missing_rank", [0, 1, 3])
def most_ranks_stuck(rank, device):
    for step in range(4):
        if rank != 2 and step == 2:
            hang()
        reduce(device)


@scenario("missing_rank", [2, 3])
def a_whole_tensor_group_stuck(rank, device):
    dp, tp = mesh(dp=2, tp=2)
    for step in range(4):
        if rank >= 2 and step == 2:
            hang()
        reduce(device, tp)
        reduce(device, dp)


@scenario("missing_rank", [2], quick=CPU)
def stuck_holding_the_gil(rank, device):
    for step in range(4):
        if (rank, step) == (2, 2):
            ctypes.PyDLL(None).sleep(600)
        reduce(device)


@scenario("missing_rank", [1], says="frozen")
def frozen(rank, device):
    for step in range(4):
        if (rank, step) == (1, 2):
            os.kill(os.getpid(), signal.SIGSTOP)
        reduce(device)


@scenario("missing_rank", [2], quick=CPU)
def stuck_pipeline_stage(rank, device):
    for step in range(4):
        if (rank, step) == (2, 2):
            hang()
        pipeline_step(rank, device, [0, 1, 2, 3])


@scenario("missing_rank", [2])
def stuck_stage_that_has_posted_its_receive(rank, device):
    for step in range(4):
        forward, backward = torch.ones(8, device=device), torch.ones(8, device=device)
        if rank > 0:
            dist.recv(forward, rank - 1)
            forward.sum().item()
        gradient = dist.irecv(backward, rank + 1) if rank < 3 and step and device.type == "cpu" else None
        if (rank, step) == (2, 2):
            hang()
        if rank < 3:
            dist.send(forward, rank + 1)
            (gradient or dist.irecv(backward, rank + 1)).wait()
            backward.sum().item()
        if rank > 0:
            dist.send(backward, rank - 1)


@scenario("missing_rank", [3], world=5)
def stuck_in_a_ring_exchange(rank, device):
    for step in range(6):
        if (rank, step) == (3, 2):
            hang()
        outgoing, incoming = torch.ones(8, device=device), torch.ones(8, device=device)
        pair = [dist.P2POp(dist.isend, outgoing, (rank + 1) % 5), dist.P2POp(dist.irecv, incoming, (rank - 1) % 5)]
        for work in dist.batch_isend_irecv(pair):
            work.wait()
        incoming.sum().item()


@scenario("missing_rank", [1])
def stuck_between_ddp_buckets(rank, device):
    net = layers(4).to(device)
    model = DistributedDataParallel(net, bucket_cap_mb=1e-4)
    for step in range(5):
        if (rank, step) == (1, 3):
            net[1].weight.register_hook(lambda _: hang())
        model(torch.ones(4, 8, device=device)).sum().backward()


@scenario("missing_rank", [3], quick=CUDA)
def stuck_in_an_fsdp2_layer(rank, device):
    net = sharded(layers(), device)
    for step in range(4):
        if (rank, step) == (3, 2):
            net[1].register_forward_hook(lambda *_: hang())
        net(torch.ones(4, 8, device=device)).sum().backward()


@scenario("missing_rank", [2])
def stuck_before_making_a_group(rank, device):
    reduce(device)
    if rank == 2:
        hang()
    reduce(device, new_group([1, 2, 3])) if rank else new_group([1, 2, 3])
    reduce(device)


@scenario("missing_rank", [0])
def stuck_root_of_a_broadcast(rank, device):
    for step in range(4):
        if (rank, step) == (0, 2):
            hang()
        dist.broadcast(values := torch.ones(4, device=device), 0)
        values.sum().item()


@scenario("missing_rank", [3])
def stuck_before_a_gather(rank, device):
    for step in range(4):
        if (rank, step) == (3, 2):
            hang()
        values = torch.ones(4, device=device)
        dist.gather(values, [values.clone() for _ in range(4)] if rank == 0 else None, 0)
        reduce(device)


@scenario("missing_rank", [1], devices=CPU)
def stuck_before_a_monitored_barrier(rank, device):
    reduce(device)
    if rank == 1:
        hang()
    dist.monitored_barrier(timeout=timeout())
    reduce(device)


@scenario("missing_rank", [2], devices=CPU)
def stuck_worker_of_a_server(rank, device):
    values = torch.ones(8)
    for step in range(4):
        if (rank, step) == (2, 2):
            hang()
        for _ in range(3 if rank == 0 else 0):
            dist.recv(values)
        if rank:
            dist.send(values, 0)
        dist.broadcast(values, 0)


@scenario("missing_rank", [1], env={"FRNCCL_BUFFER_SIZE": 32}, devices=CUDA)
def stuck_while_other_hosts_run_far_ahead(rank, device):
    dp, tp = mesh(dp=2, tp=2)
    values = torch.ones(16, device=device)
    for step in range(100):
        if (rank, step) == (1, 3):
            hang()
        dist.all_reduce(values, group=tp)
        dist.all_reduce(values, group=dp)


@scenario("missing_rank", [0], owns_init=True, devices=CUDA)
def stuck_after_eager_init(rank, device):
    init(device_id=device)
    _, tp = mesh(dp=2, tp=2)
    if rank == 0:
        hang()
    reduce(device, tp)
    reduce(device)


@scenario("missing_rank", [1], says="after it had timed out|never issued")
def later_than_the_timeout(rank, device):
    for step in range(4):
        if (rank, step) == (1, 2):
            time.sleep(float(os.environ["TIMEOUT_S"]) + 0.3)
        reduce(device)


@scenario("missing_rank", [3])
def stuck_after_another_rank_straggled(rank, device):
    for step in range(12):
        time.sleep(0.15 if rank == 1 else 0.01)
        if (rank, step) == (3, 10):
            hang()
        reduce(device)


@scenario("stalled_rank", [2], devices=CUDA, quick=CUDA)
def stuck_kernel(rank, device):
    dp, tp = mesh(dp=2, tp=2)
    values = torch.ones(16, device=device)
    for step in range(6):
        if (rank, step) == (2, 3):
            delay_stream(600)
        dist.all_reduce(values, group=tp)
        dist.all_reduce(values, group=dp)
    torch.cuda.synchronize()


@scenario("stalled_rank", [1], devices=CUDA)
def stuck_kernel_in_a_pipeline_stage(rank, device):
    values = torch.ones(8, device=device)
    for step in range(4):
        if rank > 0:
            dist.recv(values, rank - 1)
        if (rank, step) == (1, 2):
            delay_stream(600)
        if rank < 3:
            dist.send(values, rank + 1)
        dist.all_reduce(values)
        torch.cuda.synchronize()
