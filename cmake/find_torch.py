"""Finds the torch to compile against: the one that the user already has.

Torch's C++ ABI changes with every release, so the extension works only with the version it was built for. This file
is both scikit-build-core's provider of the `torch==...` dependency and, run as a script, CMake's source of torch's
location. It never imports torch, which takes seconds.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

OLDEST, NEWEST = (2, 11), (2, 16)
SUPPORTED = f"torch>={OLDEST[0]}.{OLDEST[1]},<{NEWEST[0]}.{NEWEST[1] + 1}"

_PROBE = """
import importlib.util, json, runpy, sys
spec = importlib.util.find_spec("torch")
if spec and spec.origin:
    root = spec.submodule_search_locations[0]
    version = runpy.run_path(root + "/version.py")["__version__"]
    print(json.dumps([root, version, sys.implementation.cache_tag]))
"""

_ANALYZER_HINT = "To install only the analyzer, which needs neither torch nor a compiler, set FRNCCL_ANALYZER_ONLY=1."


@dataclass(frozen=True)
class Torch:
    root: Path
    version: str

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(int(number) for number in re.findall(r"\d+", self.version)[:2])

    @property
    def requirement(self) -> str:
        # Without the local part ("+cu130"), which no index but PyTorch's own could satisfy.
        return f"torch=={self.version.partition('+')[0]}"


def find_torch() -> Torch | None:
    """The first torch that this build can see. Exits with a plain message if it is not a supported one."""
    for python, environment in _interpreters():
        if torch := _probe(python, environment):
            if not OLDEST <= torch.release <= NEWEST:
                sys.exit(f"frnccl needs {SUPPORTED}, but {torch.root} is torch {torch.version}. {_ANALYZER_HINT}")
            return torch
    return None


def _isolated_by_pip() -> bool:
    return "pip-build-env" in os.environ.get("PYTHONPATH", "")


def _interpreters() -> Iterator[tuple[str, Mapping[str, str]]]:
    yield sys.executable, os.environ
    if _isolated_by_pip():
        # These two variables are all of pip's isolation: without them, the interpreter sees the user's packages.
        yield sys.executable, {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
        return
    # Other tools build in a virtual environment of their own, and put it on PATH ahead of the user's active one.
    for folder in os.get_exec_path():
        if Path(folder) != Path(sys.executable).parent and (python := shutil.which("python3", path=folder)):
            yield python, os.environ
            return


def _probe(python: str, environment: Mapping[str, str]) -> Torch | None:
    result = subprocess.run([python, "-c", _PROBE], env=environment, capture_output=True, text=True, check=False)
    if result.returncode or not result.stdout.strip():
        return None
    root, version, python_tag = json.loads(result.stdout.splitlines()[-1])
    return Torch(Path(root), version) if python_tag == sys.implementation.cache_tag else None


class Provider:
    """The hooks that scikit-build-core calls."""

    def __init__(self) -> None:
        self._needs_torch = os.environ.get("FRNCCL_ANALYZER_ONLY") != "1"

    def build_state(self, state: str) -> None:
        self._needs_torch &= state != "sdist"

    def get_requires_for_dynamic_metadata(self, _settings: object) -> list[str]:
        # Only under pip does finding no torch mean that the user has none, which a newer one could replace.
        return [SUPPORTED] if self._needs_torch and _isolated_by_pip() and not find_torch() else []

    def dynamic_metadata(self, _settings: object, _project: object) -> dict[str, list[str]]:
        return {"dependencies": [_require_torch().requirement] if self._needs_torch else []}

    def dynamic_wheel(self, _settings: object) -> dict[str, bool]:
        return {"dependencies": True}


def _require_torch() -> Torch:
    return find_torch() or sys.exit(
        f"frnccl compiles against your torch, and this build cannot see one. Install {SUPPORTED}, then activate its "
        f"environment or pass --no-build-isolation. {_ANALYZER_HINT}"
    )


if __name__ == "__main__":
    found = _require_torch()
    print(json.dumps({"root": str(found.root), "version": found.version}))
