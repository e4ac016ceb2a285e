"""What FRNCCL_HASH adds to an operation, for each of its two digests, beside a plain copy of the same tensor."""

from __future__ import annotations

import argparse
import statistics
from functools import partial

import torch
import torch.distributed as dist
from contest import Contender, Measure, contest
from end_to_end import timed

SIZES_KIB = (4, 1024, 65536)


def cases(device: torch.device) -> dict[str, Measure]:
    measures = {}
    for size in SIZES_KIB:
        tensor = torch.randn(size * 256, device=device)
        repeats = 2 if size > 1024 else 50
        measures[f"operation {size}"] = timed(partial(dist.broadcast, tensor, 0), repeats, device)
        measures[f"copy {size}"] = timed(partial(tensor.clone().copy_, tensor), repeats, device)
    return measures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    device = parser.parse_args().device
    contenders = {"off": Contender("frnccl"), "on": Contender("frnccl", {"FRNCCL_HASH": "1"})}
    print(f"torch {torch.__version__}, {device}: µs\n{'KiB':>8}{'digest':>12}{'copy':>12}{'ratio':>8}")
    with contest(contenders, cases, device, world=1) as running:
        for size in SIZES_KIB:
            off, on = map(statistics.median, running.sample(f"operation {size}", 15).values())
            digest, copy = (on - off) / 2, statistics.median(running.sample(f"copy {size}", 15)["off"])
            print(f"{size:>8,}{digest:>12,.1f}{copy:>12,.1f}{digest / copy:>8.1f}", flush=True)


if __name__ == "__main__":
    main()
