"""Decides which waits are worth explaining. Every running job has ranks that wait."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from frnccl.analysis import thresholds
from frnccl.analysis.hang.deaths import Deaths
from frnccl.analysis.hang.wait_graph import PendingOp, WaitGraph, is_awaited
from frnccl.analysis.index.clocks import Clocks
from frnccl.analysis.index.run_index import RunIndex
from frnccl.analysis.index.threads import Threads
from frnccl.analysis.index.wait_times import Times, WaitSummary, waits
from frnccl.analysis.verdict import ProcessState
from frnccl.trace.layout import Outcome, Table
from frnccl.trace.model import RECENT_RECORDS
from frnccl.trace.record import Record
from frnccl.trace.replays import is_replay_of

_MS = 10**6


class Overdue:
    def __init__(
        self,
        index: RunIndex,
        clocks: Clocks,
        threads: Threads,
        graph: WaitGraph,
        deaths: Deaths,
        wait_summaries: Mapping[int, WaitSummary],
        stall_known: bool,
    ) -> None:
        """With `stall_known`, the job itself has seen a stall, and only wants to know who causes it."""
        self._index, self._threads, self._graph, self._deaths = index, threads, graph, deaths
        self._clocks, self._wait_summaries, self._stall_known = clocks, wait_summaries, stall_known
        self._job_failed = any(process.failure for process in index.processes.values())
        starting = (op for op in graph.ops if op.is_starting)
        self._starting = {(rank, record.id) for op in starting for rank, record in op.waiters.items()}
        self._longest_replay_ns: dict[int, int] = {}
        """By graph. One rank's ring speaks for all, since a large job's cannot all be read."""

    def urgency(self, op: PendingOp) -> float:
        """Returns the share of its timeout that an overdue operation has used, or 0 if it is not overdue."""
        for rank, record in op.waiters.items():
            if not self.is_overdue(rank, record):
                continue
            if self._has_timed_out(rank, record):
                return 1.0
            excuses = (self._absent_are_working, self._may_be_computing, self._is_just_ending)
            if any(excuse(op, rank, record) for excuse in excuses):
                return 0.0
            return min(1.0, self._lasted_ns(rank, record) / self._timeout_ns(rank, record))
        return 0.0

    def is_overdue(self, rank: int, record: Record) -> bool:
        """Returns whether one rank's wait has lasted too long, with its device making no headway."""
        if self._has_timed_out(rank, record):
            return not self.is_moving(rank, record)
        if not (is_awaited(record) or self._stall_known) or self._index.idles_by_design(rank, record.group):
            return False
        limit_ns = self._limit_ns(rank, record)
        if self._lasted_ns(rank, record) < limit_ns:
            return False
        return self._waited_ns(rank, record) >= limit_ns and not self.is_moving(rank, record)

    def is_blocked(self, rank: int, op: PendingOp) -> bool:
        """Returns whether an absent rank, or a device that is behind, has kept this rank in an operation too long."""
        record = op.waiters[rank]
        return bool(op.blockers) and self.is_overdue(rank, record) and not self._is_just_ending(op, rank, record)

    def is_settled(self, rank: int, record: Record) -> bool:
        """Returns whether a rank is held up by this operation, and not just passing through it."""
        if record.outcome != Outcome.PENDING or not self._index.shows[rank].ages:
            return True
        shortest_ns = min(self._stall_ns(rank), self._timeout_ns(rank, record))
        return self._index.age_ns(rank, record) >= min(thresholds.SETTLED_NS, shortest_ns * thresholds.SETTLED_SHARE)

    def is_moving(self, rank: int, record: Record) -> bool:
        """Returns whether an operation is old only because of the queue before it, which the device works through."""
        age_ns = self._index.age_ns(rank, record)
        long_inside = record.started_us and 2000 * record.started_us < age_ns
        if long_inside or not self._index.shows[rank].ages:
            return False
        ends = np.sort(self._ends_in_queue(rank, record))[-thresholds.MOVING_HISTORY :]
        if len(ends) < thresholds.MOVING_HISTORY:
            return False
        pause_ns = max(thresholds.MOVING_FACTOR * float(np.median(np.diff(ends))), thresholds.POLL_DELAY_NS)
        return record.created_ns + age_ns - int(ends[-1]) < pause_ns

    def _has_timed_out(self, rank: int, record: Record) -> bool:
        """A trace that does not say when it was taken was mostly taken on a timeout."""
        if not self._index.shows[rank].ages:
            return True
        return record.outcome == Outcome.TIMED_OUT and self._deaths.stop_ns(rank, record.group) is None

    def _lasted_ns(self, rank: int, record: Record) -> int:
        """Returns an operation's age, up to the moment at which ranks began to be stopped."""
        age_ns, stop_ns = self._index.age_ns(rank, record), self._deaths.stop_ns(rank, record.group)
        return age_ns if stop_ns is None else min(age_ns, stop_ns - record.created_ns)

    def _waited_ns(self, rank: int, record: Record) -> int:
        """As `_lasted_ns`, without the time that the host was merely ahead of its device."""
        if self._graph.has_entered(rank, record):
            return self._lasted_ns(rank, record) - record.started_us * 1000
        reached_ns = int(self._ends_in_queue(rank, record).max(initial=record.created_ns))
        return self._lasted_ns(rank, record) - (reached_ns - record.created_ns)

    def _ends_in_queue(self, rank: int, record: Record) -> Times:
        """Returns when the last operations ended that were still before this one on its device, as it was issued."""

        def ends_among(ring: Table) -> Times:
            before = (ring["id"] < np.uint64(record.id)) & (ring["device"] == record.device)
            ended = (ring["outcome"] == Outcome.COMPLETED.value) & (ring["finished_ns"] > record.created_ns)
            ends: Times = ring["finished_ns"][before & ended & (ring["member"] == 0)]
            return ends

        recent = self._index.recent(rank)
        ends = ends_among(recent)
        reaches_back = len(recent) < RECENT_RECORDS or recent["finished_ns"][0] <= record.created_ns
        return ends if reaches_back or len(ends) >= thresholds.MOVING_HISTORY else ends_among(self._index.ring(rank))

    def _absent_are_working(self, op: PendingOp, waiter: int, record: Record) -> bool:
        """Returns whether all who are waited for have lately completed other operations. Then none is stuck."""
        if op.behind or op.silent or not op.absent:
            return False
        limit_ns, role = self._limit_ns(waiter, record), self._threads.role(waiter, record)
        for rank in op.absent:
            if self._is_plainly_idle(rank, limit_ns):
                return False
            last_ns = int(self._threads.work(rank, role)["finished_ns"].max(initial=0))
            if (
                self._deaths.stop_ns(rank, record.group) or self._index.liveness[rank].last_seen_ns
            ) - last_ns >= limit_ns:
                return False
        return True

    def _may_be_computing(self, op: PendingOp, rank: int, record: Record) -> bool:
        """Returns whether all ranks are in a replay that may simply take this long. It holds a step's computation."""
        if not (replay := record.replay) or op.blockers or op.silent or op.completed or self._job_failed:
            return False
        if replay.number == 1:
            return self._waited_ns(rank, record) < self._index.processes[rank].startup_ms * _MS
        if replay.graph not in self._longest_replay_ns:
            ring = self._index.ring(rank)
            earlier = waits(ring.compress(is_replay_of(ring, replay.graph)), device_starts=True)
            self._longest_replay_ns[replay.graph] = int(earlier.max(initial=0))
        return self._waited_ns(rank, record) < thresholds.USUAL_WAIT_FACTOR * self._longest_replay_ns[replay.graph]

    def _is_just_ending(self, op: PendingOp, rank: int, record: Record) -> bool:
        """Returns whether a late peer completed the operation about when the waiter's trace was taken, or after."""
        if not op.completed or op.blockers not in ([], [rank]) or record.outcome != Outcome.PENDING:
            return False
        peer, common = op.completed[0], self._clocks.common
        seen_ns = common(rank, record.created_ns + self._index.age_ns(rank, record))
        theirs = self._index.find(peer, op.channel, op.seq)[:1]
        return any(seen_ns - common(peer, done.finished_ns) < thresholds.POLL_DELAY_NS for done in theirs)

    def _is_plainly_idle(self, rank: int, limit_ns: int) -> bool:
        """Returns whether a rank is dead, frozen or long in a wait itself, which takes no look at its ring."""
        if rank in self._deaths.unprompted or self._index.liveness[rank].state is ProcessState.FROZEN:
            return True
        oldest = self._graph.oldest(rank) if rank in self._graph.waits else None
        return oldest is not None and is_awaited(oldest) and self._lasted_ns(rank, oldest) >= limit_ns

    def _limit_ns(self, rank: int, record: Record) -> int:
        index = self._index
        startup_ns = index.processes[rank].startup_ms * _MS * ((rank, record.id) in self._starting)
        stall_ns = max(self._stall_ns(rank), startup_ns)
        is_over = index.liveness[rank].gone or record.outcome != Outcome.PENDING
        if self._stall_known:
            return int(stall_ns * thresholds.STALL_KNOWN_SHARE)
        if is_over and not (self._deaths.stopped_from_outside or startup_ns):
            limit_ns = min(stall_ns, thresholds.ENDED_STALL_NS)
        else:
            limit_ns = max(stall_ns - thresholds.POLL_DELAY_NS, stall_ns // 2)
        if self._job_failed:
            limit_ns = min(limit_ns, int(self._timeout_ns(rank, record) * thresholds.FAILED_TIMEOUT_SHARE))
        usual_ns = self._wait_summaries.get(rank, WaitSummary()).usual_wait_ns
        return max(limit_ns, thresholds.USUAL_WAIT_FACTOR * usual_ns)

    def _stall_ns(self, rank: int) -> int:
        return self._index.processes[rank].stall_ms * _MS or thresholds.DEFAULT_STALL_NS

    def _timeout_ns(self, rank: int, record: Record) -> int:
        """Returns how long a wait may last. That is no longer than what is queued behind it could bear."""
        queued = self._graph.timed_out_in_queue.get(rank, record)
        groups = {record.group, queued.group if record.id < queued.id else record.group}
        return min(self._index.timeout_ms(rank, group) * _MS or thresholds.DEFAULT_STALL_NS for group in groups)
