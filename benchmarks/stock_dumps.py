"""`frnccl analyze` on stock PyTorch dumps, beside merely unpickling them and beside torchfrtrace.

Each figure is the CPU time of a whole process with its children.
"""

from __future__ import annotations

import argparse
import json
import os
import pickle
import pickletools
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

TENSOR_PARALLEL = 8
CULPRIT = 5
UNPICKLE = """
import gc, pathlib, pickle, sys
if sys.argv[2] == "off": gc.disable()
for path in pathlib.Path(sys.argv[1]).iterdir(): pickle.loads(path.read_bytes())
"""


class Cost(NamedTuple):
    cpu_s: float
    peak_mib: float
    output: str


def template(entries: int, waits: bool) -> bytes:
    """A dump whose texts in angle brackets stand for what differs between ranks."""
    frames = [{"name": f"call_{depth}", "filename": f"model/level_{depth}.py", "line": depth} for depth in range(19)]
    sites = [{"name": "layer", "filename": "model/parallel.py", "line": line} for line in range(6)]
    groups = {"0": "default_pg", "<tp>": "tp", "<dp>": "dp"}
    issued = dict.fromkeys(groups, 0)
    records = []
    for index in range(entries + waits):
        name = "0" if index == entries or index % 100 == 99 else "<dp>" if index % 3 == 0 else "<tp>"
        issued[name] += 1
        created_ns, done = 1_700_000_000 * 10**9 + index * 10**7, index < entries
        records.append(
            {
                "frames": [sites[index % len(sites)], *frames],
                "record_id": index,
                "pg_id": list(groups).index(name),
                "process_group": (name, groups[name]),
                "thread_name": "python",
                "thread_id": "140000000000000",
                "collective_seq_id": issued[name],
                "p2p_seq_id": 0,
                "op_id": issued[name],
                "profiling_name": "nccl:all_reduce",
                "time_created_ns": created_ns,
                "input_sizes": [[2048, 2, 4096]],
                "input_dtypes": ["BFloat16"],
                "output_sizes": [[2048, 2, 4096]],
                "output_dtypes": ["BFloat16"],
                "state": "completed" if done else "scheduled",
                "time_discovered_started_ns": None,
                "time_discovered_completed_ns": created_ns + 500_000 if done else None,
                "retired": done,
                "timeout_ms": 600_000,
                "is_p2p": False,
            }
        )
    config = {name: {"name": name, "desc": desc, "ranks": f"<{desc} ranks>"} for name, desc in groups.items()}
    # PyTorch's pickler remembers only strings and frames. Python's remembers everything, which is slower to load.
    return pickletools.optimize(pickle.dumps({"version": "2.10", "pg_config": config, "entries": records}, protocol=2))


def write_dumps(folder: Path, ranks: int, entries: int) -> None:
    def pickled(text: str) -> bytes:
        return len(text).to_bytes(4, "little") + text.encode()

    templates = {waits: template(entries, waits) for waits in (False, True)}
    for rank in range(ranks):
        row, column = divmod(rank, TENSOR_PARALLEL)
        texts = {
            "<tp>": str(1 + TENSOR_PARALLEL + row),
            "<dp>": str(1 + column),
            "<default_pg ranks>": str(list(range(ranks))),
            "<tp ranks>": str(list(range(rank - column, rank - column + TENSOR_PARALLEL))),
            "<dp ranks>": str(list(range(column, ranks, TENSOR_PARALLEL))),
        }
        data = templates[rank != CULPRIT]
        for placeholder, text in texts.items():
            data = data.replace(pickled(placeholder), pickled(text))
        (folder / f"trace_{rank}").write_bytes(data)


def measure(*arguments: str | Path) -> Cost:
    with subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as child:
        assert child.stdout
        output = child.stdout.read()
        usage = os.wait4(child.pid, 0)[2]
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, output)


def analyze(folder: Path) -> Cost:
    cost = measure("-m", "frnccl", "analyze", "--json", folder)
    if json.loads(cost.output)["culprits"] != [CULPRIT]:
        sys.exit(f"wrong verdict: {cost.output[:500]}")
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024, help="a multiple of 8")
    parser.add_argument("--peer-ranks", type=int, default=64, help="for torchfrtrace; 0 leaves it out")
    parser.add_argument("--entries", type=int, default=2000)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        write_dumps(Path(name), args.ranks, args.entries)
        ours = analyze(Path(name))
        print(f"{args.ranks} ranks: frnccl analyze {ours.cpu_s:.2f} s, {ours.peak_mib:.0f} MiB")
        for collector in ("on", "off"):
            floor_s = measure("-c", UNPICKLE, name, collector).cpu_s
            print(f"  {ours.cpu_s / floor_s:.2f} times unpickling, garbage collector {collector} ({floor_s:.2f} s)")

    if args.peer_ranks:
        with tempfile.TemporaryDirectory() as name:
            write_dumps(Path(name), args.peer_ranks, args.entries)
            ours, peer = analyze(Path(name)), measure("-m", "torch.distributed.flight_recorder.fr_trace", name)
            if f"missing ranks: {{{CULPRIT}}}" not in peer.output:
                sys.exit(f"torchfrtrace failed: {peer.output[-500:]}")
            print(f"{args.peer_ranks} ranks: frnccl analyze {ours.cpu_s:.2f} s, {ours.peak_mib:.0f} MiB")
            print(f"  {peer.cpu_s / ours.cpu_s:.0f} times as fast as torchfrtrace ({peer.cpu_s:.1f} s)")


if __name__ == "__main__":
    main()
