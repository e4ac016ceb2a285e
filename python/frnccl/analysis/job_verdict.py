"""Lets the job's own verdict stand where traces are missing, since the job asked every rank."""

from __future__ import annotations

from dataclasses import replace

from frnccl.analysis.findings import Fault, Moment, Reason
from frnccl.analysis.hang.scene import Scene
from frnccl.analysis.index.events import Event
from frnccl.analysis.verdict import Basis, Kind

_UNDECIDED = (Kind.UNDECIDED, Kind.HEALTHY)


def defer_to_job(scene: Scene, faults: list[Fault]) -> list[Fault]:
    """Returns the faults, or in their place the verdict that a trace has noted, if that rests on more evidence."""
    index, event = scene.index, scene.incidents.open_event
    if event is None or event.kind in _UNDECIDED or index.run.asked or not _lacks_evidence(scene):
        return faults
    if not all(0 <= rank < index.own_size for rank in event.culprits):
        return faults
    # A stall that has left no mark in any trace at hand may be over. A failure is not.
    is_outweighed = all(_is_weaker(scene, fault, event) for fault in faults) if faults else event.name == "failure"
    if not is_outweighed:
        return faults
    first = faults[0] if faults else Fault((), Moment(event.rank, event.time_ns))
    return [replace(first, culprits=event.culprits, reason=Reason("named_by_job", event.kind, Basis.INFERRED))]


def _lacks_evidence(scene: Scene) -> bool:
    index = scene.index
    return any(rank not in index.traces for rank in range(index.own_size)) or any(op.silent for op in scene.graph.ops)


def _is_weaker(scene: Scene, fault: Fault, event: Event) -> bool:
    """Returns whether a finding decides nothing, or is a death that a culprit with no trace may have caused.

    Gloo aborts the innocent rank that gets a message of a wrong size.
    """
    if fault.reason.kind is not Kind.DEAD_RANK:
        return fault.reason.kind in (*_UNDECIDED, Kind.STRAGGLER)
    unchecked = [rank not in scene.index.traces and rank not in fault.culprits for rank in event.culprits]
    return event.name == "failure" and bool(unchecked) and all(unchecked)
