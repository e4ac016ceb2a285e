"""A transfer too many or too few, where hosts run ahead so that it meets one of the peer's next step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import permutations

from frnccl.analysis.findings import Fault, Reason
from frnccl.analysis.hang.cycles import left_its_habit
from frnccl.analysis.hang.expected_call import find_departure
from frnccl.analysis.hang.scene import Scene
from frnccl.analysis.index.channels import COLLECTIVES
from frnccl.analysis.index.counters import UNUSED
from frnccl.analysis.verdict import Basis, Kind
from frnccl.trace.layout import Phase
from frnccl.trace.record import Record

_SHIFTED_TRANSFERS = Reason("shifted_transfers", Kind.P2P_UNMATCHED, Basis.INFERRED)
_OF_DIFFERENT_STEPS = Reason("transfers_of_different_steps", Kind.P2P_UNMATCHED, Basis.INFERRED)


def shifted_transfers(scene: Scene, fault: Fault) -> Fault | None:
    """A send and its receive disagree, and one rank broke its habit in making its call, or they are of two steps."""
    if fault.culprits or fault.reason.kind not in (Kind.SHAPE_MISMATCH, Kind.DTYPE_MISMATCH):
        return None
    disputed = next((mismatch for mismatch in scene.mismatches if mismatch.fault is fault), None)
    if disputed is None or disputed.channel.source < 0:
        return None
    ends = {
        rank: record
        for rank in scene.index.members(disputed.channel)
        for record in scene.index.find(rank, disputed.channel, disputed.seq)
    }
    departures = {
        rank: departure
        for rank, record in ends.items()
        if (departure := find_departure(scene.index, rank, record)) and departure.actual.is_transfer
    }
    if len(departures) == 1:
        return replace(left_its_habit(scene, departures, fault.since), reason=_SHIFTED_TRANSFERS)
    if any(_is_behind_a_later_call(scene, ends, *pair) for pair in permutations(ends, 2)):
        return replace(fault, reason=_OF_DIFFERENT_STEPS)
    return None


def _is_behind_a_later_call(scene: Scene, ends: Mapping[int, Record], rank: int, peer: int) -> bool:
    """Returns whether a rank's end is queued behind a collective that its peer issues only after its own end."""
    if ends[rank].phase != Phase.QUEUED:
        return False
    return any(
        op.channel.kind == COLLECTIVES
        and op.waiters[rank].id < ends[rank].id
        and (peer in op.blockers or scene.index.counters[op.channel].get(peer, UNUSED).completed < op.seq)
        and all(record.id > ends[peer].id for record in scene.index.find(peer, op.channel, op.seq))
        for op in scene.graph.waits.get(rank, ())
    )
