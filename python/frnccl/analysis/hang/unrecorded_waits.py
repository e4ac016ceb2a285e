"""Excuses the ranks that wait where frnccl has no record: in a store, or in a group of another backend."""

from __future__ import annotations

from frnccl.analysis.hang.deaths import Deaths
from frnccl.analysis.hang.wait_graph import WaitGraph
from frnccl.analysis.index.run_index import RunIndex
from frnccl.trace.activity import Activity, activity_of
from frnccl.trace.exception_text import name_place, place_of
from frnccl.trace.frames import user_frames
from frnccl.trace.layout import FileFlag
from frnccl.trace.model import Stack

_CALLS = ("torch/distributed/distributed_c10d.py", "torch/distributed/elastic/utils/store.py")


def excuse_unrecorded_waits(index: RunIndex, graph: WaitGraph, deaths: Deaths) -> None:
    """Moves them from the crashed to those that gave up, if nothing else crashed and they may have waited for a rank.

    A rank at the very line of such an error was in the same wait, and was only stopped before it raised too.
    """
    raised = {rank for rank, process in index.processes.items() if FileFlag.ENDED_BY_UNRECORDED_WAIT in process.flags}
    if not deaths.crashed or not deaths.crashed <= raised:
        return
    places = {place_of(index.processes[rank].end_message) for rank in raised}
    waiting = raised.union(
        rank for rank in index.processes if rank not in graph.waits and _place(index, rank) in places
    )
    if len(waiting | graph.waits.keys()) < index.own_size:
        deaths.revise(crashed=set(), spared=waiting)
        deaths.gave_up = waiting


def waiting_unrecorded(index: RunIndex, absent: set[int]) -> set[int]:
    """Returns the absent ranks that wait in a store or in another backend's call, if some other absent rank is not."""
    if len(absent) < 2:
        return set()
    inside = {rank for rank in absent if _is_in_a_call(index.main_thread(rank))}
    return inside if inside != absent else set()


def _is_in_a_call(thread: Stack | None) -> bool:
    if thread is None or not thread.frames or thread.raised:
        return False
    doing = activity_of(thread)
    is_in_torch = thread.frames[0].file.endswith(_CALLS) and doing is not Activity.CREATING_GROUP
    return is_in_torch or doing is Activity.WAITING_FOR_STORE


def _place(index: RunIndex, rank: int) -> str | None:
    """Returns the program's line that a rank is at."""
    frames = user_frames(index.whereabouts(rank))
    return name_place(frames[0]) if frames else None
