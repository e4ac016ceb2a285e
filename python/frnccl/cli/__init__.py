"""The `frnccl` command. Nothing but `doctor` loads torch, and `--help` does not even load NumPy."""

from __future__ import annotations

import gc
import io
import os
import sys
from typing import NoReturn


def main() -> NoReturn:
    from frnccl.cli.commands import frnccl

    # Nothing here multiplies matrices, and a pool of threads for each core is slow to start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A large job makes millions of lasting objects, and each collection would walk over all of them again.
    gc.set_threshold(1_000_000)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    frnccl.main(prog_name="frnccl")
