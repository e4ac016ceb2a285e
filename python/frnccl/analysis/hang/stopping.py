"""Dismisses the mismatches of ranks that were being stopped. A signal handler runs at any point of a step."""

from __future__ import annotations

from dataclasses import replace

from frnccl.analysis.findings import Fault
from frnccl.analysis.hang.scene import Scene
from frnccl.analysis.mismatch.arguments import Mismatch
from frnccl.analysis.thresholds import RANKS_WITH_HISTORY
from frnccl.analysis.verdict import Kind


def unless_stopping(scene: Scene, mismatch: Mismatch) -> Fault:
    """Returns a mismatch's fault. It is only a warning if the calls that came before any request to stop agree."""
    fault = mismatch.fault
    if not (scene.deaths.stopped_from_outside or scene.deaths.crashed):
        return fault
    late = [
        side
        for side in fault.sides
        if all(_was_asked_to_stop_before(scene, rank, mismatch) for rank in side.ranks[:RANKS_WITH_HISTORY])
    ]
    is_dismissed = late and len(fault.sides) - len(late) < 2
    return replace(fault, reason=fault.reason._replace(kind=Kind.HEALTHY)) if is_dismissed else fault


def _was_asked_to_stop_before(scene: Scene, rank: int, mismatch: Mismatch) -> bool:
    calls = scene.index.find(rank, mismatch.channel, mismatch.seq) if rank in scene.deaths.requests.asked else ()
    return any(scene.deaths.requests.precedes(rank, call.created_ns) for call in calls)
