"""The verdict inside a large job: one real rank leads a round, and the others are played by this process.

Each played rank has its own connection to a real TCPStore on loopback, and makes the requests that a rank makes. The
real rank takes the place of the simulated job's culprit. Run it under the simulator.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import resource
import socket
import struct
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import torch.distributed as dist
from analyzer import run_json

VALIDATE, SET, GET, WAIT, APPEND = 0, 1, 3, 6, 9
RECORDS = 64  # What a rank of a job this large sends.
SUMMARY_BYTES = 20 << 10  # Ten groups, 64 records and a full budget of stacks. Smaller files are padded to it.


def request(query: int, *parts: bytes) -> bytes:
    count = struct.pack("<Q", 1) if query == WAIT else b""
    return bytes([query]) + count + b"".join(struct.pack("<Q", len(part)) + part for part in parts)


def host_store(pipe: Connection) -> None:
    # On its own IPv6 socket the store would ask DNS for the name of each client.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    pipe.send(store.port)
    while pipe.recv():
        pipe.send((time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))


def lead(pipe: Connection, port: int, rank: int, world: int, traces: str) -> None:
    os.environ["FRNCCL_DIR"] = traces
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    dist.init_process_group("cuda:frnccl", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=world)
    pipe.send(None)
    pipe.recv()


def fork(target: object, *arguments: object) -> Connection:
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=target, args=(theirs, *arguments), daemon=True).start()
    return ours


def play_round(port: int, leader: int, summaries: dict[int, bytes], server: Connection) -> None:
    store = dist.TCPStore("127.0.0.1", port)
    (run_key,) = (key for key in store.list_keys() if key.endswith("/run"))
    prefix = f"/frnccl/{json.loads(store.get(run_key))[1]}-1/".encode()
    links = {}
    for rank in summaries:
        links[rank] = socket.create_connection(("127.0.0.1", port))
        links[rank].sendall(struct.pack("<BI", VALIDATE, 0x3C85F7CE) + request(WAIT, prefix + b"0/alert"))
    time.sleep(2)
    server.send(True)
    cpu_before, _ = server.recv()

    start = time.perf_counter()
    store.set(f"{prefix.decode()[1:]}0/alert", f"f {leader} 0")
    for rank, link in links.items():
        link.recv(1)
        link.sendall(
            request(SET, prefix + b"summary/%d" % rank, summaries[rank])
            + request(APPEND, prefix + b"0/answered", struct.pack("<i", rank))
            + request(WAIT, prefix + b"0/verdict")
        )
    posted_s = time.perf_counter() - start
    for link in links.values():
        link.recv(1)
        link.sendall(request(GET, prefix + b"0/verdict"))
    verdict = store.get(f"{prefix.decode()[1:]}0/verdict").decode().partition("\n")[2]
    verdict_s = time.perf_counter() - start
    server.send(True)
    cpu_after, peak_mib = server.recv()

    if f": rank {leader} " not in verdict.partition("\n")[0]:
        sys.exit(f"the culprit is rank {leader}, but the verdict is:\n{verdict}")
    megabytes = sum(map(len, summaries.values())) / 1e6
    print(f"{len(summaries) + 1:,} ranks, {megabytes:.0f} MB of summaries")
    print(f"all posted after {posted_s:.1f} s; every rank has the verdict after {verdict_s:.1f} s")
    print(f"the store used {cpu_after - cpu_before:.1f} CPU s, and at most {peak_mib:.0f} MiB with torch's own")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=16384)
    ranks = parser.parse_args().ranks
    resource.setrlimit(resource.RLIMIT_NOFILE, (ranks + 1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    server = fork(host_store)
    port = server.recv()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as traces:
        answer = run_json("-m", "jobgen", "--ranks", ranks, "--records", RECORDS, "--fault", "missing", "--out", folder)
        (leader,) = answer["culprits"]
        (real_rank := fork(lead, port, leader, ranks, traces)).recv()
        files = (path.read_bytes().ljust(SUMMARY_BYTES, b"\0") for path in Path(folder).iterdir())
        summaries = {struct.unpack_from("<i", file, 16)[0]: file for file in files}
        del summaries[leader]
        play_round(port, leader, summaries, server)
        real_rank.send(None)


if __name__ == "__main__":
    main()
