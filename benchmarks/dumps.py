"""`save_trace` beside stock's dump of as many entries, each written to a file."""

from __future__ import annotations

import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from contest import Contender, Measure, contest

import frnccl


def fill(tensors: list[torch.Tensor], entries: int, depth: int = 30) -> None:
    if depth:
        return fill(tensors, entries, depth - 1)
    for entry in range(entries):
        dist.all_reduce(tensors[entry % len(tensors)])


def cases(entries: int, device: torch.device) -> dict[str, Measure]:
    fill([torch.ones(size) for size in range(1, 101)], entries)

    def dump() -> float:
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            if dist.get_backend() == "frnccl":
                frnccl.save_trace(Path(folder, "dump"))
            else:
                Path(folder, "dump").write_bytes(torch._C._distributed_c10d._dump_fr_trace())
            return (time.perf_counter() - start) * 1e3

    return {"dump": dump}


def main() -> None:
    print(f"torch {torch.__version__}: ms\n{'entries':>8}{'stock, first':>14}{'stock':>10}{'frnccl':>10}{'faster':>9}")
    for entries in (2000, 100_000):
        size = {"TORCH_FR_BUFFER_SIZE": str(entries)}
        contenders = {"stock": Contender("gloo", size), "frnccl": Contender("frnccl", size)}
        with contest(contenders, partial(cases, entries), "cpu", world=1) as running:
            (first,) = running.sample("dump", 1)["stock"]
            stock, ours = map(statistics.median, running.sample("dump", 5).values())
        print(f"{entries:>8,}{first:>14,.0f}{stock:>10,.1f}{ours:>10.2f}{stock / ours:>8.0f}x", flush=True)


if __name__ == "__main__":
    main()
