"""Builds the command line of a Python child process that the job's own files and settings cannot disturb."""

from __future__ import annotations

import os
import sys
import sysconfig
from pathlib import Path

# The child does not look for modules by itself: the job's working folder may hold a statistics.py of its own.
_BOOTSTRAP = "import sys; sys.path[:] = {path!a}; import runpy; runpy.run_module({module!r}, run_name='__main__')"


def python_command(module: str, *arguments: str) -> list[str]:
    """Returns the command that runs one of frnccl's modules, with this very frnccl and the job's own libraries."""
    python = sys.executable or ""  # A program that embeds Python may have none. Then the child fails, and says so.
    return [python, "-S", "-c", _BOOTSTRAP.format(path=_module_path(), module=module), *arguments]


def python_environment() -> dict[str, str]:
    """Returns the job's environment, without the GPU libraries that it may preload and with no pool of threads."""
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    if entries := environment.get("PYTHONPATH"):
        # Python cannot start with a relative entry once its working folder has been deleted.
        here = os.readlink("/proc/self/cwd")
        environment["PYTHONPATH"] = os.pathsep.join(os.path.join(here, entry) for entry in entries.split(os.pathsep))
    return environment | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


def _module_path() -> list[str]:
    """Returns the standard library, then frnccl, then installed packages, and last the job's own folders."""
    entries = [entry for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry)]
    installed = [entry for entry in entries if entry.endswith("-packages")]
    standard = [entry for entry in entries if entry.startswith(sysconfig.get_path("stdlib")) and entry not in installed]
    return list(dict.fromkeys([*standard, str(Path(__file__).parents[2]), *installed, *entries]))
