"""Each rank's state in the open incident. It is computed here, once, and the rules only read it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import Enum
from typing import NamedTuple

from frnccl.analysis.findings import Fault
from frnccl.analysis.hang.deaths import Deaths
from frnccl.analysis.hang.device_failures import DeviceFailures
from frnccl.analysis.hang.overdue import Overdue
from frnccl.analysis.hang.wait_graph import PendingOp, WaitGraph
from frnccl.analysis.index.replays import end_together
from frnccl.analysis.index.run_index import RunIndex
from frnccl.analysis.index.threads import Threads
from frnccl.analysis.mismatch.arguments import Mismatch
from frnccl.analysis.thresholds import STALE_POLL_NS
from frnccl.analysis.verdict import ProcessState
from frnccl.trace.layout import Device, Phase
from frnccl.trace.record import Record


class State(Enum):
    RUNNING = "running"
    """It waits for nobody, so it is free to issue what it owes."""
    BLOCKED = "blocked"
    """It waits in an operation."""
    DEVICE_BEHIND = "device_behind"
    """Its device does not move on, and nothing that the rank waits for explains that."""
    FROZEN = "frozen"
    GONE = "gone"
    """It ended by itself, or its device failed."""
    STOPPED = "stopped"
    """A mismatch, or another rank's failure, took it down. Gloo aborts the innocent ranks of a group too."""
    UNKNOWN = "unknown"


class RankState(NamedTuple):
    state: State
    waits: Sequence[PendingOp] = ()
    """The operations that hold it up."""
    stale_poll: bool = False
    """Whether CUDA has stopped answering in the process, so that its recorded phases are out of date."""
    died_waiting: bool = False
    """Whether it ended by itself, but only after long waiting for another rank."""


class Spoiled:
    """The operations that cannot end, because they are or follow a mismatch."""

    def __init__(self, mismatches: Iterable[Mismatch]) -> None:
        self._mismatches = {mismatch.channel: mismatch for mismatch in mismatches if mismatch.disruptive}
        self.first_seq = {channel: mismatch.seq for channel, mismatch in self._mismatches.items()}

    def mismatch_at(self, op: PendingOp) -> Fault | None:
        """Returns the mismatch in this very operation, if there is one."""
        return self._mismatches[op.channel].fault if self.first_seq.get(op.channel) == op.seq else None

    def __bool__(self) -> bool:
        return bool(self.first_seq)

    def __contains__(self, op: PendingOp) -> bool:
        return op.seq >= self.first_seq.get(op.channel, op.seq + 1)


class RankStates(dict[int, RankState]):
    """A rank that the launcher stopped has the state that it was in then."""

    def __init__(
        self,
        index: RunIndex,
        threads: Threads,
        graph: WaitGraph,
        deaths: Deaths,
        devices: DeviceFailures,
        overdue: Overdue,
        spoiled: Spoiled,
    ) -> None:
        super().__init__()
        self._index, self._threads, self._graph = index, threads, graph
        self._deaths, self._devices, self._overdue, self._spoiled = deaths, devices, overdue, spoiled

    def __missing__(self, rank: int) -> RankState:
        return self.setdefault(rank, self._compute(rank))

    def _compute(self, rank: int) -> RankState:
        waits, has_ended = self._graph.waits.get(rank, ()), rank in self._deaths.unprompted
        is_victim = rank in self._devices.followers or rank in self._deaths.gave_up
        if is_victim or (has_ended and self._was_aborted_by_mismatch(rank)):
            return RankState(State.STOPPED, waits)
        if has_ended and not any(self._overdue.is_blocked(rank, op) for op in waits):
            return RankState(State.GONE)
        if self._index.liveness[rank].state is ProcessState.FROZEN:
            return RankState(State.FROZEN)
        if rank in self._graph.unknown:
            return RankState(State.UNKNOWN)
        if not waits:
            return RankState(State.RUNNING)
        stale_poll, is_held_up = self._has_stale_poll(rank), self._is_held_up(rank)
        if not self._is_device_behind(rank):
            return RankState(State.BLOCKED, waits, stale_poll, has_ended) if is_held_up else RankState(State.RUNNING)
        # A victim's host can hold CUDA's lock while it waits, and then its device has come further than it seems.
        unseen = [op for op in (*waits, *self._graph.behind_in[rank]) if op.absent] if stale_poll else []
        return RankState(State.DEVICE_BEHIND if is_held_up else State.RUNNING, unseen, stale_poll, has_ended)

    def _was_aborted_by_mismatch(self, rank: int) -> bool:
        return any(
            rank in self._graph.waits or self._index.counters.get(channel, {}).get(rank, (0,))[0] >= seq
            for channel, seq in self._spoiled.first_seq.items()
            if rank in self._index.members(channel)
        )

    def _is_held_up(self, rank: int) -> bool:
        record = self._graph.oldest(rank)
        if self._deaths.timeouts.precedes(rank, record.created_ns):
            return rank not in self._graph.latecomers and self._overdue.is_overdue(rank, record)
        return self._overdue.is_settled(rank, record)

    def _is_device_behind(self, rank: int) -> bool:
        record = self._graph.oldest(rank)
        if record.device == Device.CPU:
            return False
        if not self._graph.has_entered(rank, record):
            return not self._was_overtaken(rank, record) and not self._overdue.is_moving(rank, record)
        return all(
            (not op.blockers or (rank in op.behind and not op.absent))
            and not op.silent
            and op not in self._spoiled
            and (op.blockers or _is_left_behind(op, record))
            for op in self._graph.waits[rank]
            if end_together(op.waiters[rank], record)
        )

    def _was_overtaken(self, rank: int, oldest: Record) -> bool:
        """Returns whether another thread's later call reached the same stream first, and blocks it."""
        records = (op.waiters[rank] for op in self._graph.waits[rank] if op.blockers)
        started = (record for record in records if record.device != Device.CPU and record.phase == Phase.STARTED)
        return len({self._threads.role(rank, record) for record in (oldest, *started)} - {None}) > 1

    def _has_stale_poll(self, rank: int) -> bool:
        process = self._index.processes.get(rank)
        if process is None or not process.polled_ns:
            return False
        return (process.failure_ns or process.heartbeat_ns) - process.polled_ns > STALE_POLL_NS


def _is_left_behind(op: PendingOp, record: Record) -> bool:
    """Returns whether most ranks have completed an operation. Of several in a replay, one may wait for another."""
    return len(op.completed) >= len(op.entered) and not (record.replay and len(op.entered) > 1)
