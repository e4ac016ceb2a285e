"""Explains a mismatch by an exception that one side was dealing with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from frnccl.analysis.findings import Fault, RankSet, Reason
from frnccl.analysis.hang.scene import Scene
from frnccl.analysis.thresholds import RANKS_WITH_HISTORY
from frnccl.analysis.verdict import Basis, Kind
from frnccl.trace.frames import Owner, owner_of
from frnccl.trace.model import Frame

_MISMATCHES = (Kind.OP_MISMATCH, Kind.SHAPE_MISMATCH, Kind.DTYPE_MISMATCH, Kind.ARG_MISMATCH)


def raised_into_a_call(scene: Scene, fault: Fault) -> Fault | None:
    """The smaller side made its call from an `except` or `finally` block, or an exit handler. That settles a tie."""
    if fault.reason.kind not in _MISMATCHES or len(fault.sides) != 2:
        return None
    for own, theirs in (fault.sides, fault.sides[::-1]):
        if theirs.operation and len(own.ranks) <= len(theirs.ranks) and _is_in_handler(scene, own):
            if _is_in_handler(scene, theirs):
                return None
            reason = Reason("raised_into_a_wait", fault.reason.kind, Basis.OBSERVED)
            facts = {"own": own.operation}
            return replace(fault, culprits=own.ranks, operation=theirs.operation, facts=facts, notes=(), reason=reason)
    return None


def _is_in_handler(scene: Scene, side: RankSet) -> bool:
    """Returns whether the ranks are still in the call, so that their exception came before it and not from it."""
    index, call = scene.index, side.operation.stack if side.operation else ()
    threads = (index.main_thread(rank) if index.raised(rank) else None for rank in side.ranks[:RANKS_WITH_HISTORY])
    return bool(call) and all(thread and _place(thread.frames) == _place(call) for thread in threads)


def _place(frames: Sequence[Frame]) -> list[Frame]:
    """Inside torch, a call is made from one line and awaited on another."""
    return [frame for frame in frames if owner_of(frame.file) is not Owner.TORCH]
