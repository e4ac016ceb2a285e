"""Finds the runs that belong with one: the other worlds of its processes, and the attempts that it is a restart of."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence, Set
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

from frnccl.trace.discover.candidates import Candidate
from frnccl.trace.layout import SUFFIX, FileFlag, GroupState
from frnccl.trace.model import Process, TraceError
from frnccl.trace.native import NativeTrace, read_trace

_Item = TypeVar("_Item")

_FOLDERS_SEARCHED = 64


def worlds_of(run: Candidate, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Returns `run`, and then the runs that are linked to it by shared processes.

    Each process of a side world has a world of its own too. If either of its two traces is lost, that can be any run of
    the same time that lacks a trace.
    """
    worlds = _linked(run, candidates, lambda world: {trace.process.identity for trace in world.traces})
    starts = [world.span_ns[0] for world in worlds if _has_a_stranger(world, worlds)]
    homes = (
        other
        for other in candidates
        if other not in worlds and _lacks_a_rank(other)
        if any(other.span_ns[0] <= start_ns <= other.span_ns[1] for start_ns in starts)
    )
    return [*worlds, *homes]


def main_world(worlds: Sequence[Candidate]) -> Candidate:
    """Returns the oldest world that was still in use when the newest began. Side groups come after the job's own."""
    newest_ns = max(world.span_ns[0] for world in worlds)
    by_age = sorted(worlds, key=lambda world: world.span_ns[0])
    return next((world for world in by_age[:-1] if _was_in_use(world, newest_ns)), by_age[-1])


def attempts_before(run: Candidate, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Returns the runs that an elastic launcher restarted as `run`, oldest first."""
    attempts = [run]
    for other in sorted(candidates, key=lambda other: -other.span_ns[0]):
        if other.traces and run.traces and _is_restart(attempts[-1].traces[0].process, other.traces[0].process):
            attempts.append(other)
    return attempts[:0:-1]


def related_folders(newest_first: Sequence[Path]) -> list[Path]:
    """Returns the newest run's folder, and those that may hold its other worlds or earlier attempts."""
    folders = newest_first[:_FOLDERS_SEARCHED]
    related = _linked(folders[0], folders, _pids)
    if any(_is_side_world_with_a_gap(folder, related) for folder in related):
        return list(folders)  # No name links the process that it lacks to its other worlds.
    later = _any_process(folders[0])
    for folder in folders[1:]:
        if later and later.attempt and (earlier := _any_process(folder)) and _is_restart(later, earlier):
            related.append(folder)
            later = earlier
    return list(dict.fromkeys(related))


def _linked(first: _Item, items: Sequence[_Item], keys: Callable[[_Item], Set[Hashable]]) -> list[_Item]:
    """Returns `first`, and the items that a chain of shared keys leads to."""
    found, keys = [first], cache(keys)
    for item in found:
        found += [other for other in items if other not in found and not keys(item).isdisjoint(keys(other))]
    return found


def _pids(folder: Path) -> set[str]:
    """Returns the process ids in the names of a folder's traces."""
    return {path.name.partition("-")[2].partition(".")[0] for path in folder.glob(f"rank*{SUFFIX}")}


def _any_trace(folder: Path) -> NativeTrace | None:
    for path in folder.glob(f"*{SUFFIX}"):
        with suppress(TraceError):
            return read_trace(path)
    return None


def _any_process(folder: Path) -> Process | None:
    return trace.process if (trace := _any_trace(folder)) else None


def _is_side_world_with_a_gap(folder: Path, related: Sequence[Path]) -> bool:
    """Returns whether a side world has a process with no trace, or with none in any of the related folders."""
    if (trace := _any_trace(folder)) is None or not _is_side_world(trace.process):
        return False
    known = {pid for other in related if other != folder for pid in _pids(other)}
    return len(_pids(folder) & known) < trace.world_size


def _is_side_world(process: Process) -> bool:
    return FileFlag.SIDE_WORLD in process.flags


def _has_a_stranger(world: Candidate, linked: Sequence[Candidate]) -> bool:
    """Returns whether this is a side world with a process whose own world is not among the linked ones."""
    guests = {trace.process.identity for trace in world.traces if _is_side_world(trace.process)}
    known = (trace.process.identity for other in linked if other is not world for trace in other.traces)
    return bool(guests) and (_lacks_a_rank(world) or bool(guests.difference(known)))


def _lacks_a_rank(run: Candidate) -> bool:
    return bool(run.traces) and len({trace.rank for trace in run.traces}) < run.traces[0].world_size


def _is_restart(later: Process, earlier: Process) -> bool:
    return (earlier.job, earlier.attempt + 1) == (later.job, later.attempt) and earlier.started_ns < later.started_ns


def _was_in_use(world: Candidate, time_ns: int) -> bool:
    trace = world.traces[0]
    if any(group.state is GroupState.OPEN for group in trace.groups.values()):
        return True
    with suppress(TraceError):
        return bool((trace.records()["created_ns"] >= time_ns).any())
    return False
