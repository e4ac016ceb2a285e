"""Decodes dumps in child processes.

An unpickler that finds no class runs no code, but ten bytes can still make it fill all memory, hash for years or
overflow the C stack. A child with a budget turns each of those into a warning about one file, and several children
use several cores.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from frnccl.trace.model import TraceError
from frnccl.trace.stock.dump import Dump

_MAX_WORKERS = 8
_FILES_PER_WORKER = 32
_BOOTSTRAP = "import sys; sys.path.append(sys.argv[1]); from frnccl.trace.stock.worker import serve; serve()"


def decode_files(paths: Sequence[str]) -> Iterator[Dump | str]:
    """For each file in order, its Dump or what is wrong with it."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count = min(cores, _MAX_WORKERS, -(-len(paths) // _FILES_PER_WORKER))
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(_Worker())) for _ in range(count)]
        for worker, path in zip(workers, paths, strict=False):
            worker.submit(path)
        for index in range(len(paths)):
            worker = workers[index % count]
            answer = worker.receive()
            if index + count < len(paths):
                worker.submit(paths[index + count])
            yield answer


class _Worker:
    """One child, which is replaced when a file has killed it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def submit(self, path: str) -> None:
        self._process = self._process or _start()
        assert self._process.stdin
        with suppress(BrokenPipeError):  # `receive` reports the death.
            pickle.dump(path, self._process.stdin)
            self._process.stdin.flush()

    def receive(self) -> Dump | str:
        assert self._process and self._process.stdout
        try:
            answer: Dump | str = pickle.load(self._process.stdout)  # Written by our own code, from checked values.
        except (EOFError, pickle.UnpicklingError):
            status = self._process.wait()
            self.close()
            if status == -signal.SIGVTALRM:
                return "refused: it takes far longer to decode than a dump of its size"
            return f"refused: decoding it ended the reader's process with status {status}"
        return answer

    def close(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process as process:
                process.kill()
            self._process = None


def _start() -> subprocess.Popen[bytes]:
    # -I keeps the working directory, which may be a stranger's folder of dumps, off the import path.
    command = [sys.executable, "-I", "-S", "-c", _BOOTSTRAP, str(Path(__file__).parents[3])]
    try:
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    except OSError as error:
        raise TraceError(f"cannot start {sys.executable} to decode dumps: {error.strerror}") from error
