"""Looks in /proc for the processes that wrote traces, so that the analysis need not."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from frnccl.trace.layout import End, Observed
from frnccl.trace.model import Process, Trace

_STATE, _FLAGS, _START_TIME = 0, 6, 19
"""Fields of /proc/<pid>/stat, counted from the one after the command's name."""
_EXITING = 0x4
"""The kernel's PF_EXITING. A killed process can take many seconds to give back its memory and its GPU."""


def sight_processes(traces: Mapping[int, Trace]) -> dict[int, Observed]:
    """What has become of each rank that ran on this host, and whose live file tells of no end."""
    try:
        here = Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return {}
    return {
        rank: _look_at(process)
        for rank, trace in traces.items()
        if (process := trace.process) and (process.boot_id, process.pid_space) == here
        if process.end is End.UNKNOWN and not process.snapshot
    }


def parse_status(stat: bytes, process_start: int) -> Observed:
    """Returns what the text of /proc/<pid>/stat says of the process that had that pid from `process_start` on."""
    fields = stat.rpartition(b")")[2].split()
    pid_was_reused = len(fields) <= _START_TIME or int(fields[_START_TIME]) != process_start
    if pid_was_reused or fields[_STATE] in (b"Z", b"X") or int(fields[_FLAGS]) & _EXITING:
        return Observed.GONE
    return Observed.STOPPED if fields[_STATE] in (b"T", b"t") else Observed.RUNNING


def _look_at(process: Process) -> Observed:
    try:
        return parse_status(Path(f"/proc/{process.pid}/stat").read_bytes(), process.process_start)
    except OSError:
        return Observed.GONE
