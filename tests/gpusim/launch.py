"""Runs a command with the CUDA runtime and NCCL replaced by the simulator.

usage: python tests/gpusim/launch.py COMMAND [ARG...]
"""

import contextlib
import fcntl
import hashlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = HERE.parent.parent / "build" / "gpusim"
FLAGS = [
    *("-std=c++20", "-O2", "-Wall", "-Wextra", "-Wno-subobject-linkage", "-Wno-deprecated-declarations"),
    *("-fPIC", "-shared", "-pthread", "-fvisibility=hidden"),
    "-Wl,-soname,libcuda.so.1",  # So that dlopen("libcuda.so.1") finds this library.
]


class MissingHeaders(RuntimeError):
    pass


def header(name):
    """Finds a CUDA or NCCL header among NVIDIA's wheels, or else in the toolkit."""
    wheels = importlib.util.find_spec("nvidia")
    roots = [Path(root) for root in wheels.submodule_search_locations] if wheels else []
    folders = [root / wheel / "include" for root in roots for wheel in ("cu13", "nccl")]
    folders.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "include")
    for folder in folders:
        if (folder / name).exists():
            return folder / name
    raise MissingHeaders(f"no {name}: install a CUDA 13 build of torch, and `pip install --group simulator`")


def include_flags():
    """The compiler flags under which nccl.h and the CUDA runtime's headers compile."""
    names = ("nccl.h", "cuda_runtime_api.h", "crt/host_defines.h", "nv/target")
    folders = dict.fromkeys(str(header(name)).removesuffix(name) for name in names)
    return [f"-isystem{folder}" for folder in folders]


def library():
    """Builds the simulator, once for each combination of sources and headers."""
    inputs = [*sorted((HERE / "src").iterdir()), header("driver_types.h"), header("nccl.h")]
    key = hashlib.sha256(b"".join([" ".join(FLAGS).encode(), *map(Path.read_bytes, inputs)])).hexdigest()[:16]
    path = CACHE / f"libgpusim-{key}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            # One translation unit, so that the CUDA headers are parsed once.
            unit = "".join(f'#include "{source}"\n' for source in inputs if source.suffix == ".cpp")
            draft = path.with_suffix(".draft")
            command = [os.environ.get("CXX", "c++"), "-x", "c++", "-", *FLAGS, *include_flags(), "-o", draft]
            subprocess.run(command, input=unit, text=True, check=True)
            draft.rename(path)
    return path


@contextlib.contextmanager
def environment():
    """Yields the variables that put a new process, and its children, under the simulator."""
    with tempfile.TemporaryDirectory(prefix="gpusim-", dir="/dev/shm", ignore_cleanup_errors=True) as mailbox:
        yield {
            "GPUSIM_MAILBOX": mailbox,
            "LD_PRELOAD": _prepend(library(), "LD_PRELOAD"),
            "PYTHONPATH": _prepend(HERE / "python", "PYTHONPATH"),
        }


def _prepend(path, variable):
    return os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))


def _run(command):
    with environment() as variables, subprocess.Popen(command, env=os.environ | variables) as process:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends it to the command too.
        signal.signal(signal.SIGTERM, lambda number, _: process.send_signal(number))
        code = process.wait()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    try:
        sys.exit(_run(sys.argv[1:]) if sys.argv[1:] else __doc__)
    except MissingHeaders as error:
        sys.exit(f"gpusim: {error}")
