"""Trains a small model with DistributedDataParallel. Only the backend's name differs from any other such script.

torchrun --nproc-per-node 4 examples/train.py
torchrun --nproc-per-node 4 examples/train.py --hang    # the last rank's data stops coming
"""

import argparse
import os
import queue
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

STEPS = 30


def select_device():
    gpus = torch.cuda.device_count()
    if not gpus:
        return torch.device("cpu")
    if gpus < int(os.environ["LOCAL_WORLD_SIZE"]):
        # For trying things out only: NCCL lets ranks share a GPU if each poses as a host of its own.
        os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    return torch.device("cuda", torch.cuda.current_device())


def prefetch(count):
    batches = queue.Queue()
    for _ in range(count):
        inputs = torch.randn(64, 16)
        batches.put((inputs, inputs.sum(dim=1, keepdim=True).tanh()))
    return batches


def load_batch(batches, device):
    return [tensor.to(device) for tensor in batches.get()]


def train_step(model, optimizer, inputs, targets):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(inputs), targets)
    loss.backward()
    optimizer.step()
    return loss.detach()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hang", action="store_true", help="give the last rank too few batches")
    parser.add_argument("--timeout", type=float, default=600, help="seconds that an operation may take")
    args = parser.parse_args()

    device = select_device()
    dist.init_process_group(backend="frnccl", timeout=timedelta(seconds=args.timeout))
    rank, world_size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(rank)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1)).to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    batches = prefetch(STEPS // 2 if args.hang and rank == world_size - 1 else STEPS)

    for step in range(1, STEPS + 1):
        inputs, targets = load_batch(batches, device)
        loss = train_step(model, optimizer, inputs, targets)
        if step % 10 == 0:
            dist.all_reduce(loss)
            if rank == 0:
                print(f"step {step}: loss {loss.item() / world_size:.3f} on {device.type}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
