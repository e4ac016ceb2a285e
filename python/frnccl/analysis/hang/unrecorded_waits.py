"""Excuses the ranks that raised because a wait in a store, or in a group of stock Gloo, failed."""

from __future__ import annotations

from frnccl.analysis.hang.deaths import Deaths
from frnccl.analysis.hang.wait_graph import WaitGraph
from frnccl.analysis.index.run_index import RunIndex
from frnccl.trace.frames import user_frames
from frnccl.trace.layout import FileFlag


def excuse_unrecorded_waits(index: RunIndex, graph: WaitGraph, deaths: Deaths) -> None:
    """Moves them from the crashed to those that gave up, if nothing else crashed and they may have waited for a rank.

    A rank at the very line of such an error was in the same wait, and was only stopped before it raised too.
    """
    raised = {rank for rank, process in index.processes.items() if FileFlag.ENDED_BY_UNRECORDED_WAIT in process.flags}
    if not deaths.crashed or not deaths.crashed <= raised:
        return
    places = {index.processes[rank].end_message.rpartition("\n")[2] for rank in raised}
    waiting = raised.union(
        rank for rank in index.processes if rank not in graph.waits and _place(index, rank) in places
    )
    if len(waiting | graph.waits.keys()) < index.own_size:
        deaths.revise(crashed=set(), spared=waiting)
        deaths.gave_up = waiting


def _place(index: RunIndex, rank: int) -> str | None:
    """Returns the program's line that a rank is at, as the last line of an `end_message` has it."""
    frames = user_frames(index.whereabouts(rank))
    return f"at {frames[0].file}:{frames[0].line} in {frames[0].function}" if frames else None
