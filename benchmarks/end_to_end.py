"""Wall time of whole operations on two ranks: frnccl, recording, beside stock with its recorder off."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from contest import RECORDER_OFF, Contender, Measure, contest, paired_ratio
from torch import nn

GROUPS = 200


def timed(action: Callable[[], object], repeats: int, device: torch.device) -> Measure:
    def finish() -> None:
        if device.type == "cuda":
            torch.cuda.synchronize()

    def measure() -> float:
        action(), finish()  # Lines the ranks up.
        start = time.perf_counter()
        for _ in range(repeats):
            action()
        finish()
        return (time.perf_counter() - start) / repeats * 1e6

    return measure


def traffic(device: torch.device) -> dict[str, Measure]:
    small, large = torch.zeros(256, device=device), torch.zeros(1 << 22, device=device)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))).to(device))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(32, 256, device=device)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return {
        "all_reduce of 1 KiB": timed(lambda: dist.all_reduce(small), 20, device),
        "all_reduce of 16 MiB": timed(lambda: dist.all_reduce(large), 1, device),
        "DDP step": timed(step, 3, device),
    }


def creation(device: torch.device) -> dict[str, Measure]:
    def create_groups() -> float:
        start = time.perf_counter()
        groups = [dist.new_group() for _ in range(GROUPS)]
        elapsed = time.perf_counter() - start
        for group in groups:
            dist.destroy_process_group(group)
        return elapsed * 1e6

    return {f"{GROUPS} new groups": create_groups}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument(
        "--only-groups", action="store_true", help="for the simulator, whose traffic times mean nothing"
    )
    args = parser.parse_args()
    stock = "gloo" if args.device == "cpu" else "nccl"
    contenders = {stock: Contender(stock, RECORDER_OFF), "frnccl": Contender("frnccl")}
    print(f"torch {torch.__version__}, {args.device}: µs\n{'':24}{stock:>12}{'frnccl':>12}{'ratio':>8}")
    for cases, rounds in [(traffic, args.rounds), (creation, 7)][args.only_groups :]:
        with contest(contenders, cases, args.device, world=2) as running:
            for case in running.cases["frnccl"]:
                samples = running.sample(case, rounds)
                medians = "".join(f"{statistics.median(samples[name]):>12,.1f}" for name in contenders)
                print(f"{case:24}{medians}{paired_ratio(samples['frnccl'], samples[stock]):>8.2f}", flush=True)


if __name__ == "__main__":
    main()
