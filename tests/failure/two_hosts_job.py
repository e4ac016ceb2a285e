"""The job of test_hosts.py. Its argument says what goes wrong in the third step."""

import os
import signal
import subprocess
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist


def load_batch(fault, rank):
    first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    if fault == "stuck" and rank == 3:
        time.sleep(600)
    elif fault == "killed" and rank == 3 and first_attempt:
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "cut" and rank == 3:
        time.sleep(0.5)  # For the others to finish the second step.
        subprocess.run(["ip", "link", "set", "wire", "down"], check=True)


def train(fault, device_type):
    rank = int(os.environ["RANK"])
    device = torch.device(device_type, rank) if device_type == "cuda" else torch.device("cpu")
    if device_type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("frnccl")
    for step in range(1, 5):
        if step == 3:
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3))
            load_batch(fault, rank)
        dist.all_reduce(tensor := torch.ones(4).to(device))
        tensor.cpu()
    dist.destroy_process_group()


if __name__ == "__main__":
    train(*sys.argv[1:])
