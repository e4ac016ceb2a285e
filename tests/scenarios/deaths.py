"""Ranks that end while others need them."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.scenarios.catalog import CPU, CUDA, hang, init, layers, mesh, pipeline_step, reduce, scenario


def die(number=signal.SIGKILL):
    os.kill(os.getpid(), number)
    hang()


@scenario("dead_rank", [6], world=8, quick=CPU, says="vanished")
def killed_in_a_mesh(rank, device):
    groups = mesh(pp=2, dp=2, tp=2)
    for step in range(6):
        for group in groups:
            if (rank, step) == (6, 3):
                die()
            reduce(device, group)


@scenario("dead_rank", [1, 3])
def two_killed_at_once(rank, device):
    for step in range(6):
        if rank % 2 and step == 3:
            die()
        reduce(device)


@scenario("dead_rank", [0], quick=CUDA, says="ValueError: corrupt sample")
def first_stage_raises(rank, device):
    for step in range(4):
        if (rank, step) == (0, 2):
            raise ValueError("corrupt sample")
        pipeline_step(rank, device, [0, 1, 2, 3])


@scenario("dead_rank", [2], says="out of memory")
def raises_inside_ddp_backward(rank, device):
    def fail(_):
        raise torch.OutOfMemoryError("out of memory")

    net = layers(4).to(device)
    model = DistributedDataParallel(net, bucket_cap_mb=1e-4)
    for step in range(5):
        if (rank, step) == (2, 3):
            net[1].weight.register_hook(fail)
        model(torch.ones(4, 8, device=device)).sum().backward()


@scenario("dead_rank", [1], owns_init=True, quick=CPU)
def raises_and_destroys_in_a_finally_block(rank, device):
    init()
    try:
        for step in range(6):
            if (rank, step) == (1, 3):
                raise KeyError("label")
            reduce(device)
    finally:
        dist.destroy_process_group()


@scenario("dead_rank", [3], says="status 0")
def exits_early_with_success(rank, device):
    for step in range(6):
        if (rank, step) == (3, 3):
            sys.exit(0)
        reduce(device)


@scenario("dead_rank", [2], quick=CPU)
def runs_out_of_batches_and_finishes(rank, device):
    for _ in range(4 if rank == 2 else 5):
        reduce(device)


@scenario("dead_rank", [1])
def leaves_through_os_exit(rank, device):
    for step in range(6):
        if (rank, step) == (1, 3):
            os._exit(1)
        reduce(device)


@scenario("dead_rank", [2])
def leaves_through_os_exit_with_success(rank, device):
    for step in range(6):
        if (rank, step) == (2, 3):
            os._exit(0)
        reduce(device)


@scenario("dead_rank", [0], says="SIGABRT")
def aborts_before_its_first_operation(rank, device):
    if rank == 0:
        time.sleep(0.5)
        os.abort()
    reduce(device)


@scenario("dead_rank", [3], says="SIGTERM")
def is_preempted_alone(rank, device):
    for step in range(6):
        if (rank, step) == (3, 3):
            die(signal.SIGTERM)
        reduce(device)


@scenario("dead_rank", [2])
def dies_inside_an_operation(rank, device):
    for step in range(6):
        if step == 3:
            signal.setitimer(signal.ITIMER_REAL, 0.3 * (rank == 2))
            time.sleep(0.6 * (rank == 0))
        reduce(device)


@scenario("dead_rank", [1], says="status 3")
def catches_its_error_and_exits(rank, device):
    for step in range(6):
        try:
            if (rank, step) == (1, 3):
                raise OSError("no such shard")
            reduce(device)
        except (OSError, RuntimeError):
            sys.exit(3)
