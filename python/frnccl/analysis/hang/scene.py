"""What the rules for hangs are given: the open incident as a whole, and one end of its wait graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

import numpy as np

from frnccl.analysis.findings import Moment
from frnccl.analysis.hang.deaths import Deaths
from frnccl.analysis.hang.device_failures import DeviceFailures
from frnccl.analysis.hang.expected_call import Departure, find_departure
from frnccl.analysis.hang.overdue import Overdue
from frnccl.analysis.hang.rank_state import RankStates, Spoiled
from frnccl.analysis.hang.stopping import comes_from_woken, set_back_woken
from frnccl.analysis.hang.unrecorded_waits import excuse_unrecorded_waits
from frnccl.analysis.hang.wait_graph import PendingOp, WaitGraph
from frnccl.analysis.index.clocks import Clocks
from frnccl.analysis.index.incidents import Incidents
from frnccl.analysis.index.run_index import RunIndex
from frnccl.analysis.index.threads import Threads
from frnccl.analysis.index.wait_times import WaitSummary
from frnccl.analysis.mismatch.arguments import Mismatch
from frnccl.analysis.thresholds import SAMPLED_RANKS
from frnccl.analysis.verdict import Operation
from frnccl.trace.layout import Op
from frnccl.trace.record import Record


class At(Enum):
    """What the waits lead to."""

    GONE = auto()
    """Ranks that ended alike. `ops` has the operation that they hold up, if there is one."""
    ABSENT = auto()
    """Running or frozen ranks that have not issued `ops[0]`."""
    STUCK = auto()
    """Ranks that have issued `ops[0]`, and do not get through it."""
    CYCLE = auto()
    """Ranks that wait for each other in `ops`, which has those with the most waiters first."""
    NO_RANK = auto()
    """Operations that hang or failed, though no rank is absent from them or behind."""
    UNSEEN = auto()
    """Ranks of which no trace says where they stood, and for which `ops` wait."""


class End(NamedTuple):
    """A place from which the waits lead no further."""

    at: At
    ranks: tuple[int, ...]
    ops: Sequence[PendingOp]
    in_depth: bool = True
    """False once there are so many ends that the ranks' habits are not to be read."""


class Scene:
    def __init__(
        self,
        index: RunIndex,
        clocks: Clocks,
        threads: Threads,
        incidents: Incidents,
        mismatches: Sequence[Mismatch],
        wait_summaries: Mapping[int, WaitSummary],
        stall_known: bool,
    ) -> None:
        self.index, self.clocks, self.threads, self.incidents = index, clocks, threads, incidents
        self.graph = WaitGraph(index, clocks, threads)
        self.deaths = Deaths(index, clocks)
        self.woken = set_back_woken(index, clocks, self.graph, requests := self.deaths.requests)
        """The stuck ranks that made a call once they were asked to stop, each with that call."""
        self.devices = DeviceFailures(index, clocks, self.deaths)
        self._forgive_survived_crashes()
        excuse_unrecorded_waits(index, self.graph, self.deaths)
        self.overdue = Overdue(index, clocks, threads, self.graph, self.deaths, wait_summaries, stall_known)
        self.mismatches = [
            mismatch
            for mismatch in mismatches
            if not (self.woken and comes_from_woken(index, requests, self.woken, mismatch))
        ]
        self.spoiled = Spoiled(self.mismatches)
        self.states = RankStates(index, threads, self.graph, self.deaths, self.devices, self.overdue, self.spoiled)
        self.owed: dict[int, list[PendingOp]] = defaultdict(list)
        """The overdue operations that each rank holds up. root_causes.py fills it in."""
        self.departure = cache(self._find_departure)

    def witness(self, op: PendingOp) -> tuple[int, Record]:
        """Returns a rank that waits in an operation, a sound one if there is one, with its record."""
        sound = (rank for rank in op.entered if rank in op.waiters and rank not in self.deaths.crashed)
        rank = next(sound, next(iter(op.waiters)))
        return rank, op.waiters[rank]

    def operation(self, op: PendingOp) -> Operation:
        return self.index.describe_fully(*self.witness(op))

    def since(self, op: PendingOp) -> Moment:
        """Returns when the wait in an operation began."""
        rank, record = self.witness(op)
        return Moment(rank, record.created_ns + record.started_us * 1000)

    def has_finished(self, rank: int, group: int) -> bool:
        """Returns whether a rank has left a group of its own accord, by a clean exit or by destroying it."""
        if rank in self.deaths.unprompted:
            return self.deaths.exited_cleanly(rank)
        return self.has_closed(rank, group) and not self.index.raised(rank)

    def has_closed(self, rank: int, group: int) -> bool:
        """Returns whether a rank has destroyed or aborted a group, other than in answer to a request to stop."""
        if not self.index.has_closed(rank, group):
            return False
        if rank not in self.deaths.requests.asked:
            return True
        ring = self.index.last_records(rank)
        times = ring["created_ns"][(ring["kind"] == Op.DESTROY) & (ring["group"] == np.uint64(group))]
        return not self.deaths.requests.precedes(rank, int(times.max(initial=0)))

    def _find_departure(self, rank: int) -> Departure | None:
        """Returns the call with which a waiting rank broke its habit."""
        return find_departure(self.index, rank, self.graph.oldest(rank))

    def _forgive_survived_crashes(self) -> None:
        crashed = sorted(self.deaths.crashed, key=lambda rank: self.index.liveness[rank].ended_ns)
        survived = set()
        for rank in crashed:
            if self.incidents.close_death(rank):
                survived.add(rank)
            elif rank not in crashed[:SAMPLED_RANKS]:
                break
        self.deaths.forgive(survived)
