"""Runs contenders side by side. Each is a job of forked ranks, and they take turns, so that all meet the same noise."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import socket
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

Measure = Callable[[], float]
Cases = Callable[[torch.device], dict[str, Measure]]
"""Runs in each rank, once its group exists, and names what can be measured there."""

RECORDER_OFF = {"TORCH_FR_BUFFER_SIZE": "0"}
RECORDER_ON = {"TORCH_FR_BUFFER_SIZE": "2000"}


@dataclass(frozen=True)
class Contender:
    backend: str
    variables: dict[str, str] = field(default_factory=dict)


class Contest:
    def __init__(self, pipes: dict[str, list[Connection]]) -> None:
        self._pipes = pipes
        self.cases: dict[str, list[str]] = {name: self._answer(name) for name in pipes}

    def sample(self, case: str, rounds: int) -> dict[str, list[float]]:
        """Rank 0's figures, from each contender that has the case."""
        samples: dict[str, list[float]] = {name: [] for name, cases in self.cases.items() if case in cases}
        for turn in range(rounds):
            for name in list(samples)[:: -1 if turn % 2 else 1]:
                for pipe in self._pipes[name]:
                    pipe.send(case)
                samples[name].append(self._answer(name))
        return samples

    def _answer(self, name: str) -> Any:
        first, *_ = [pipe.recv() for pipe in self._pipes[name]]
        return first


def paired_ratio(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


@contextlib.contextmanager
def contest(contenders: dict[str, Contender], cases: Cases, device_type: str, world: int) -> Iterator[Contest]:
    pipes: dict[str, list[Connection]] = {name: [] for name in contenders}
    processes = []
    with tempfile.TemporaryDirectory() as traces:
        for name, contender in contenders.items():
            with socket.create_server(("127.0.0.1", 0)) as probe:
                place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "FRNCCL_DIR": traces}
            for rank in range(world):
                ours, theirs = multiprocessing.Pipe()
                arguments = (theirs, contender.backend, place | contender.variables, cases, device_type, rank, world)
                processes.append(multiprocessing.get_context("fork").Process(target=_serve, args=arguments))
                processes[-1].start()
                theirs.close()
                pipes[name].append(ours)
        try:
            yield Contest(pipes)
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()


def _serve(
    pipe: Connection, backend: str, variables: dict[str, str], cases: Cases, device_type: str, rank: int, world: int
) -> None:
    os.environ.update(variables, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    device = torch.device("cpu")
    if device_type == "cuda":
        if torch.cuda.device_count() < world:  # NCCL refuses two ranks on one GPU of one host.
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_NET="Socket")
        torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    dist.init_process_group(backend, rank=rank, world_size=world)
    measures = cases(device)
    pipe.send(list(measures))
    while True:
        pipe.send(measures[pipe.recv()]())
