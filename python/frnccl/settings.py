"""Every setting, with its one default. docs/settings.md describes them."""

from __future__ import annotations

import math
import os
import re
import socket
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

DEFAULT_IDLE_S = 300.0
DEFAULT_STALL_S = 10

DEFAULT_RUNS_KEPT = 10
_LARGEST_RING = 100_000_000
LONGEST_WINDOW = 4_000_000
_ABORT_AND_EXIT, _ABORT, _EXIT = 1, 2, 3
"""Values of TORCH_NCCL_ASYNC_ERROR_HANDLING."""


class GroupSettings(NamedTuple):
    """Those of PyTorch's variables that are read again for each new group, as stock does."""

    error_handling: int
    blocking_wait: bool
    timing: bool
    high_priority: bool
    nonblocking: bool
    nan_check: bool
    ranks_per_root: int

    @property
    def exits_on_failure(self) -> bool:
        return self.error_handling in (_ABORT_AND_EXIT, _EXIT)


@dataclass(frozen=True)
class Settings:
    directory: Path
    directory_is_default: bool
    runs_kept: int
    """0 keeps all."""
    buffer_size: int
    stall_s: float
    startup_s: float | None
    """None leaves it to the size of the job."""
    idle_s: float
    reports_slow: bool
    p2p: str
    hash_every: int
    hash_window: range
    replace_nccl: bool
    default_group: GroupSettings
    request_pipe_stem: str
    stock_dump_stem: str
    store_is_encrypted: bool
    reads_hardware: bool
    sysfs: Path


def trace_directory() -> Path:
    """The folder whose subfolders are runs."""
    given = os.environ.get("FRNCCL_DIR")
    return Path(absolute(os.path.expanduser(given))) if given else default_directory()


def absolute(path: str) -> str:
    try:
        return os.path.abspath(path)
    except FileNotFoundError:  # The working folder was deleted. Whoever uses the path will say that it leads nowhere.
        return path


def default_directory(parent: str | None = None) -> Path:
    user = os.getuid() if hasattr(os, "getuid") else "traces"
    return Path(parent or tempfile.gettempdir(), f"frnccl-{user}")


def node_name() -> str:
    """This host's name as its scheduler knows it."""
    return _find("FRNCCL_NODE_NAME", "SLURMD_NODENAME")[1] or socket.gethostname()


def default_startup_s(world_size: int) -> float:
    """How long a job's first operations may wait. Communicators take a minute on one host, and longer at scale."""
    return 60 + 0.02 * world_size


def on_verdict() -> str:
    """The shell command that gets each event's JSON, or nothing."""
    return _find("FRNCCL_ON_VERDICT")[1]


def error_file() -> str:
    """Where torchrun looks for this rank's error, or nothing."""
    return _find("TORCHELASTIC_ERROR_FILE")[1]


def termination_log() -> Path:
    """Where Kubernetes looks for this container's last words."""
    return Path(_find("FRNCCL_TERMINATION_LOG")[1] or "/dev/termination-log")


def read_settings() -> Settings:
    """Raises ValueError, naming the variable, on a bad value."""
    return Settings(
        directory=trace_directory(),
        directory_is_default=not os.environ.get("FRNCCL_DIR"),
        runs_kept=_integer("FRNCCL_KEEP_RUNS", default=0 if os.environ.get("FRNCCL_DIR") else DEFAULT_RUNS_KEPT),
        buffer_size=_buffer_size(),
        stall_s=_seconds("FRNCCL_STALL_S", DEFAULT_STALL_S),
        startup_s=_seconds("FRNCCL_STARTUP_S", 0) if _find("FRNCCL_STARTUP_S")[1] else None,
        reports_slow=not _find("FRNCCL_SLOW")[1] or _flag("FRNCCL_SLOW"),
        idle_s=_seconds("FRNCCL_IDLE_S", DEFAULT_IDLE_S),
        p2p=_choice("FRNCCL_P2P", "pair", "group"),
        hash_every=_integer("FRNCCL_HASH", default=0),
        hash_window=_window("FRNCCL_HASH_WINDOW"),
        replace_nccl=_flag("FRNCCL_REPLACE_NCCL"),
        default_group=read_group_settings(),
        request_pipe_stem=_find("TORCH_NCCL_DEBUG_INFO_PIPE_FILE")[1],
        stock_dump_stem=_find("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")[1],
        store_is_encrypted=bool(_find(*(f"TORCH_TCPSTORE_TLS_{name}" for name in ("CERT", "PSK", "PSK_FILE")))[1]),
        reads_hardware=not _find("FRNCCL_HARDWARE")[1] or _flag("FRNCCL_HARDWARE"),
        sysfs=Path(os.path.abspath(_find("FRNCCL_SYSFS")[1] or "/sys")),
    )


def read_group_settings() -> GroupSettings:
    """Raises ValueError, naming the variable, on a bad value."""
    handling = _integer("TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING", default=_EXIT, most=_EXIT)
    blocking_wait = _flag("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
    return GroupSettings(
        error_handling=_ABORT if blocking_wait else handling,
        blocking_wait=blocking_wait,
        timing=_flag("TORCH_NCCL_ENABLE_TIMING", "NCCL_ENABLE_TIMING"),
        high_priority=_flag("TORCH_NCCL_HIGH_PRIORITY"),
        nonblocking=_flag("TORCH_NCCL_USE_COMM_NONBLOCKING"),
        nan_check=_flag("TORCH_NCCL_NAN_CHECK"),
        ranks_per_root=_integer("TORCH_NCCL_RANKS_PER_ROOT", default=128, least=1),
    )


def _buffer_size() -> int:
    if _find("FRNCCL_BUFFER_SIZE")[1]:
        return _integer("FRNCCL_BUFFER_SIZE", default=0, most=_LARGEST_RING)
    return _integer("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE", default=0, most=_LARGEST_RING) or 2048


def _find(*names: str) -> tuple[str, str]:
    """The first of these variables that is set, and its value."""
    for name in names:
        if value := os.environ.get(name, "").strip():
            return name, value
    return names[0], ""


def _integer(*names: str, default: int, least: int = 0, most: int = 2**31 - 1) -> int:
    name, text = _find(*names)
    if not text:
        return default
    if not (text.isascii() and text.isdigit() and least <= int(text) <= most):
        raise ValueError(f"{name} must be a whole number from {least} to {most:,}, but is {text!r}")
    return int(text)


def _seconds(name: str, default: float) -> float:
    text = _find(name)[1]
    try:
        value = float(text) if text else default
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be a number of seconds, or 0 for never, but is {text!r}")
    return value


def _window(name: str) -> range:
    if not (text := _find(name)[1]):
        return range(0)
    match = re.fullmatch(r"([0-9]{1,18})-([0-9]{1,18})", text)
    if not match or not 0 < len(window := range(int(match[1]), int(match[2]) + 1)) <= LONGEST_WINDOW:
        raise ValueError(f"{name} must be FIRST-LAST and span at most {LONGEST_WINDOW:,} records, but is {text!r}")
    return window


def _choice(name: str, default: str, *others: str) -> str:
    text = _find(name)[1] or default
    if text not in (default, *others):
        raise ValueError(f"{name} must be {' or '.join((default, *others))}, but is {text!r}")
    return text


def _flag(*names: str) -> bool:
    name, text = _find(*names)
    if text.lower() in ("1", "y", "yes", "t", "true"):
        return True
    if text.lower() in ("", "0", "n", "no", "f", "false"):
        return False
    raise ValueError(f"{name} must be 0 or 1, but is {text!r}")
