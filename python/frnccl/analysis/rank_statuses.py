"""The parts of a diagnosis that show every rank, and who waits for whom."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from frnccl.analysis.findings import Fault
from frnccl.analysis.hang.scene import Scene
from frnccl.analysis.hang.wait_graph import PendingOp, is_awaited
from frnccl.analysis.index.run_index import RunIndex
from frnccl.analysis.lazy_list import LazyList
from frnccl.analysis.verdict import Kind, ProcessState, RankStatus, Role, Wait
from frnccl.trace.activity import activity_of
from frnccl.trace.record import Record

_CULPRITS_IN_DETAIL = 32
_HALTS = (Kind.DEAD_RANK, Kind.STALLED_RANK, Kind.DEVICE_FAULT)


class _Edge(NamedTuple):
    ranks: tuple[int, ...]
    waiting_for: tuple[int, ...]
    record: Record
    """Of the first of `ranks`."""


def describe_ranks(
    scene: Scene,
    ops: Iterable[PendingOp],
    culprits: Sequence[int],
    waiting: Collection[int],
    late_s: Mapping[int, float],
) -> Sequence[RankStatus]:
    """Returns a status for each rank of the world, in order. `ops` are those that the trouble holds up."""
    index, held_up = scene.index, set(ops)
    roles = dict.fromkeys(waiting, Role.WAITING) | dict.fromkeys(culprits, Role.CULPRIT)

    def plain(rank: int) -> RankStatus:
        return _status(scene, held_up, rank, roles.get(rank, Role.NONE), late_s.get(rank, 0.0))

    detailed = {rank: _in_detail(index, plain(rank)) for rank in index.traces.keys() & culprits[:_CULPRITS_IN_DETAIL]}
    outside = [rank for rank in index.processes if rank < index.own_size and rank not in scene.graph.waits]
    for rank in list(dict.fromkeys([*culprits, *outside]))[:_CULPRITS_IN_DETAIL]:
        if rank in index.processes and (thread := index.main_thread(rank)):
            detailed[rank] = replace(detailed.get(rank) or plain(rank), activity=activity_of(thread))
    return LazyList(index.own_size, lambda rank: detailed.get(rank) or plain(rank))


def describe_waits(scene: Scene, ops: Iterable[PendingOp], faults: Sequence[Fault]) -> Sequence[Wait]:
    """Returns the edges of the world's wait graph. Those that wait for a culprit come first, the largest of them."""
    culprits = set([rank for fault in faults for rank in fault.culprits][:_CULPRITS_IN_DETAIL])
    halted = {rank for fault in faults if fault.reason.kind in _HALTS for rank in fault.culprits}
    edges = [edge for op in ops for edge in _edges(scene, op, halted)]
    edges.sort(key=lambda edge: (culprits.isdisjoint(edge.waiting_for), -len(edge.ranks), edge.ranks))

    def describe(position: int) -> Wait:
        ranks, waiting_for, record = edges[position]
        return Wait(ranks, waiting_for, scene.index.describe(ranks[0], record))

    return LazyList(len(edges), describe)


def _edges(scene: Scene, op: PendingOp, halted: set[int]) -> Iterator[_Edge]:
    """Yields an edge for each set of ranks that made the same call, and wait for the same ranks.

    Beside the absent, those are the ranks that halted inside the operation, and the other side of a mismatch.
    """
    index, mismatch = scene.index, scene.spoiled.mismatch_at(op)
    sides = [side.ranks for side in mismatch.sides] if mismatch else []
    side_of = {rank: number for number, ranks in enumerate(sides) for rank in ranks}
    alike = defaultdict(list)
    for rank, record in op.waiters.items():
        if rank < index.own_size and scene.graph.has_entered(rank, record):
            alike[record.kind, side_of.get(rank), rank in halted].append(rank)
    for (_, side, has_halted), ranks in alike.items():
        awaited = {*op.blockers, *op.silent, *(() if has_halted else halted.intersection(op.entered))}
        if mismatch:
            awaited.update(sides[0] if side else mismatch.culprits or side_of)
        waiting_for = tuple(sorted(rank for rank in awaited.difference(ranks) if rank < index.own_size))
        yield _Edge(tuple(ranks), waiting_for, op.waiters[ranks[0]])


def _status(scene: Scene, held_up: Container[PendingOp], rank: int, role: Role, late_s: float) -> RankStatus:
    index = scene.index
    if rank not in index.traces:
        return RankStatus(rank, role, ProcessState.NO_TRACE)
    process = index.processes.get(rank)
    host, pid = (process.host, process.pid) if process else (None, None)
    waits = scene.graph.waits.get(rank, ())
    if len(waits) > 1:
        waits = sorted(waits, key=lambda op: (op not in held_up, not is_awaited(op.waiters[rank])))
    blocked_in = index.describe(rank, waits[0].waiters[rank]) if waits else None
    place = index.machines.place(rank)
    return RankStatus(
        rank,
        role,
        index.liveness[rank].state,
        host,
        pid,
        blocked_in=blocked_in,
        late_s=late_s,
        local_rank=place.local_rank,
        gpu=place.gpu,
        step=index.traces[rank].last_step(),
    )


def _in_detail(index: RunIndex, status: RankStatus) -> RankStatus:
    """Returns a status with what only the rank's ring and threads can tell."""
    rank = status.rank
    last = index.last_operation(rank)
    raised = index.raised(rank)
    return replace(
        status, last_operation=last, stack=index.whereabouts(rank), raised=raised.message if raised else None
    )
