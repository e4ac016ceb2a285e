"""The wait graph: rank -> the operations that it has not finished -> the ranks that hold those up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

import numpy as np

from frnccl.analysis.index.channels import CONNECTS, SYNCHRONIZING, TRANSFERS, Channel
from frnccl.analysis.index.clocks import Clocks
from frnccl.analysis.index.damage import has_lost_a_wait, is_counted_wrongly
from frnccl.analysis.index.fronts import Fronts
from frnccl.analysis.index.replays import ReplayFronts
from frnccl.analysis.index.run_index import RunIndex
from frnccl.analysis.index.threads import Threads
from frnccl.analysis.thresholds import PLAUSIBLE_LEAD
from frnccl.trace.layout import Connection, Device, Op, Outcome, Phase, RecordFlag, Table
from frnccl.trace.record import Record, to_records

_CPU, _DESTROY = int(Device.CPU), int(Op.DESTROY)
_ASYNC, _BLOCKED = int(RecordFlag.ASYNC), int(RecordFlag.AWAITED)
_REPLAYED = int(RecordFlag.REPLAYED)
_PENDING, _TIMED_OUT, _ABORTED = int(Outcome.PENDING), int(Outcome.TIMED_OUT), int(Outcome.ABORTED)
_FAILED = int(Outcome.FAILED)
_QUEUED, _STARTED = int(Phase.QUEUED), int(Phase.STARTED)


@dataclass(eq=False)
class PendingOp:
    """An operation that some rank has not finished, and where each of its ranks stands."""

    channel: Channel
    seq: int
    waiters: dict[int, Record] = field(default_factory=dict)
    """The ranks that it holds up."""
    entered: list[int] = field(default_factory=list)
    absent: list[int] = field(default_factory=list)
    """Have not issued it, or did so only after it had timed out."""
    behind: list[int] = field(default_factory=list)
    """Have issued it, but their device has not come to it."""
    completed: list[int] = field(default_factory=list)
    silent: list[int] = field(default_factory=list)
    """Left no trace, or none that says where they stood."""

    @property
    def blockers(self) -> list[int]:
        return self.absent + self.behind

    @property
    def is_starting(self) -> bool:
        """Whether some rank is still setting up its communicator. Those whose first kernel runs wait for that too."""
        return any(map(is_connecting, self.waiters.values()))


def is_awaited(record: Record) -> bool:
    """False for a send or receive that was posted and then left to run, as an early irecv is."""
    if not record.is_transfer or record.phase < _QUEUED or record.flags & (_BLOCKED | _ASYNC) != _ASYNC:
        return True
    # If the peer is gone already, Gloo raises in the call itself, before the program can wait.
    return record.device == _CPU and record.outcome == _FAILED


def is_connecting(record: Record) -> bool:
    """Whether the call is still setting up a communicator. NCCL makes most connections in its first launch."""
    is_first_launch = record.phase == Phase.LAUNCHING and bool(record.flags & RecordFlag.CREATED_COMMUNICATOR)
    return record.phase == Phase.CONNECTING or record.kind == Op.CONNECT or is_first_launch


def _queued_batches(records: Table) -> list[int]:
    """Returns each record's batch if it is plainly queued on its device, and else 0."""
    queued = (records["device"] != _CPU) & (records["phase"] == _QUEUED) & (records["outcome"] != _TIMED_OUT)
    queued &= records["flags"] & _REPLAYED == 0
    batches: list[int] = ((records["id"] - records["member"]) * queued).tolist()
    return batches


class WaitGraph:
    ops: list[PendingOp]
    waits: dict[int, list[PendingOp]]
    """For each rank that waits, oldest first. What a listener thread idles in is not among them."""
    timed_out_in_queue: dict[int, Record]
    """For a rank, an operation that timed out while it was queued behind those that the rank waits in."""
    latecomers: set[int]
    """Came to an operation only after its timeout, or from a signal handler. Their later waits are beside the point."""
    unknown: set[int]
    """Ranks whose trace does not say what they wait for, because it is an early copy or damaged."""

    def __init__(self, index: RunIndex, clocks: Clocks, threads: Threads) -> None:
        self._index, self._clocks, self._threads = index, clocks, threads
        self._replay_fronts = ReplayFronts(index)
        self._oldest_batch: dict[int, int] = {}
        self.waits, self.timed_out_in_queue, self.latecomers = {}, {}, set()
        self.unknown = index.outdated | {rank for rank in index.traces if has_lost_a_wait(index, rank)}
        ops: dict[tuple[Channel, int], PendingOp] = {}
        known = (rank for rank in index.traces if rank not in self.unknown)
        self._fronts = Fronts(index, known, lambda records: records["kind"] != _DESTROY)
        self._queued_batches = _queued_batches(self._fronts.records)
        for rank, rows in groupby(range(len(self._fronts.ranks)), self._fronts.ranks.__getitem__):
            for channel, record, is_listening in self._read_waits(rank, rows):
                key = channel, self._number(rank, channel, record)
                op = ops.get(key) or ops.setdefault(key, PendingOp(*key))
                op.waiters[rank] = record
                if not is_listening:
                    self.waits.setdefault(rank, []).append(op)
        self.ops = list(ops.values())
        for op in self.ops:
            self._take_attendance(op)
            self._count_latecomers_as_absent(op)

    @cached_property
    def behind_in(self) -> dict[int, list[PendingOp]]:
        """For each rank, the operations that it has issued and that its device has not come to."""
        behind_in = defaultdict(list)
        for op in self.ops:
            for rank in op.behind:
                behind_in[rank].append(op)
        return behind_in

    def oldest(self, rank: int) -> Record:
        return self.waits[rank][0].waiters[rank]

    def has_entered(self, rank: int, record: Record) -> bool:
        """Returns whether a rank's device has come to an operation."""
        if record.device == _CPU or record.phase != _QUEUED:
            return True
        # Where starts are not recorded, an operation with nothing before it has presumably started.
        return not self._index.shows[rank].device_starts and record.batch == self._oldest_batch.get(rank)

    def left_unawares(self, rank: int, op: PendingOp) -> bool:
        """Returns whether a process ended before it saw its device finish what its peers have completed."""
        return bool(op.completed) and op.waiters[rank].outcome == _PENDING and self._index.liveness[rank].gone

    def set_back(self, op: PendingOp, late: Set[int]) -> None:
        """Counts ranks as absent from an operation that they came to too late."""
        self.latecomers |= late
        op.absent += sorted(late)
        op.completed = [rank for rank in op.completed if rank not in late]
        op.entered = [rank for rank in op.entered if rank not in late]
        op.behind = [rank for rank in op.behind if rank not in late]
        for rank in late & op.waiters.keys():
            del op.waiters[rank]
            if op in self.waits.get(rank, ()):
                self.waits[rank].remove(op)
                if not self.waits[rank]:
                    del self.waits[rank]

    def _read_waits(self, rank: int, rows: Iterable[int]) -> Iterator[tuple[Channel, Record, bool]]:
        """Yields the fronts that a rank can be waiting in, each with whether it is a listener's.

        One that is queued behind another says nothing yet, and a listener's says nothing until it times out.
        """
        held_up, shows_starts = False, self._index.shows[rank].device_starts
        for row in rows:
            if held_up and shows_starts and self._queued_batches[row] not in (0, self._oldest_batch[rank]):
                continue  # As below, without making an object of the record.
            channel = self._fronts.channel(row)
            record = self._advance(rank, channel, self._fronts.record(row))
            # Gloo's sends and receives end only inside wait(), so one that is pending need not be unfinished.
            if record.device == _CPU and not is_awaited(record) and record.outcome in (_PENDING, _ABORTED):
                continue
            if self._threads.is_listening(rank, record):
                if record.outcome == _TIMED_OUT:
                    yield channel, record, True
                continue
            oldest_batch = self._oldest_batch.setdefault(rank, record.batch)
            if not held_up or record.batch == oldest_batch or self.has_entered(rank, record) or not shows_starts:
                yield channel, record, False
                if unmatched := self._unmatched_in_batch(rank, channel, record):
                    yield channel, unmatched, False
                held_up = held_up or is_awaited(record)
            elif record.outcome == _TIMED_OUT:
                self.timed_out_in_queue.setdefault(rank, record)

    def _advance(self, rank: int, channel: Channel, first: Record) -> Record:
        return self._replay_fronts.advance(rank, channel, first) if first.flags & _REPLAYED else first

    def _front(self, rank: int, channel: Channel) -> Record | None:
        """Returns a rank's oldest unfinished record on a channel."""
        first = self._fronts.find(channel, rank)
        return first and self._advance(rank, channel, first)

    def _unmatched_in_batch(self, rank: int, channel: Channel, front: Record) -> Record | None:
        """Returns a later transfer of a CUDA batch, on the same channel, that the peer has not come to.

        Such a batch ends as one, so its first transfers stay unfinished though they were answered.
        """
        if front.members < 2 or front.device == _CPU or not front.is_transfer or not self._index.shows[rank].transfers:
            return None
        peer = channel.source + channel.destination - rank
        theirs = self._index.counters.get(channel, {}).get(peer)
        if theirs is None or theirs.issued < front.seq:
            return None
        reached = theirs.completed if theirs.completed >= front.seq else theirs.issued
        records = self._index.unfinished[rank]
        members = to_records(records.compress(records["id"] - records["member"] == np.uint64(front.batch)))
        return next((m for m in members if m.seq > reached and self._index.channel_of(rank, m) == channel), None)

    def _number(self, rank: int, channel: Channel, record: Record) -> int:
        """0 where the two ends share no numbers, and the oldest unfinished ones are taken to belong together."""
        unnumbered = channel.kind == TRANSFERS and not self._index.shows[rank].transfers
        return 0 if unnumbered and len(self._index.counters.get(channel, ())) < 2 else record.seq

    def _take_attendance(self, op: PendingOp) -> None:
        channel, index = op.channel, self._index
        any_started = any(record.phase == _STARTED for record in op.waiters.values())
        for rank in index.members(channel):
            front = op.waiters.get(rank) or self._front(rank, channel)
            if rank in index.outdated and self._has_completed(rank, op):
                op.completed.append(rank)  # That stays true, however early the trace was copied.
            elif rank not in index.traces or rank in self.unknown:
                op.silent.append(rank)
            elif front is not None and (front.seq == op.seq or not op.seq):
                # A host that is still inside NCCL's call while its peers' kernels run has not come to it either.
                launching = any_started and front.device != _CPU and front.phase < _QUEUED
                there = self.has_entered(rank, front) and not launching
                (op.entered if there else op.behind).append(rank)
            else:
                self._place(op, rank, front).append(rank)
        if op.completed and next(iter(op.waiters.values())).kind in SYNCHRONIZING:
            op.silent = [rank for rank in op.silent if rank in index.traces]

    def _has_completed(self, rank: int, op: PendingOp) -> bool:
        if counters := self._index.counters.get(op.channel, {}).get(rank):
            return 0 < op.seq <= counters.completed
        calls = [] if self._index.shows[rank].unevicted else self._index.find(rank, op.channel, op.seq)
        return bool(calls) and all(call.outcome == Outcome.COMPLETED for call in calls)

    def _place(self, op: PendingOp, rank: int, front: Record | None) -> list[int]:
        """Where a rank belongs whose oldest unfinished record on the channel, if any, is another operation."""
        channel = op.channel
        if channel.kind == CONNECTS:
            group = self._index.traces[rank].groups.get(channel.group)
            state = group.connections[channel.device != _CPU] if group else Connection.NOT_BEGUN
            if state == Connection.NOT_BEGUN:
                return op.absent
            return op.completed if state == Connection.READY else op.entered
        if channel.kind == TRANSFERS and self._fronts.find(channel._replace(source=-1), rank):
            return op.entered
        if front is not None and front.seq > op.seq:
            return op.completed
        counters = self._index.counters.get(channel, {}).get(rank)
        if counters is None and not self._index.shows[rank].unevicted:
            return self._place_without_counters(op, rank)
        if counters is None or not op.seq or counters.issued < op.seq:
            return op.absent
        is_backed = counters.last_record or self._index.shows[rank].exact_counters
        if not is_backed and counters.issued > op.seq + PLAUSIBLE_LEAD:
            return op.absent
        if counters.completed >= op.seq:
            return op.completed
        if front is not None:
            return op.behind
        return op.absent if is_counted_wrongly(self._index, rank, channel, op.seq) else op.entered

    def _place_without_counters(self, op: PendingOp, rank: int) -> list[int]:
        """Returns where a rank belongs whose channel may have lost its slot, as only an idle one does."""
        if len(numbers := self._index.records_on(rank, op.channel)["seq"]):
            return op.completed if numbers.max() >= op.seq else op.absent
        # Had it done its part, an operation that a device has come to would have ended.
        return op.absent if any(self.has_entered(*waiter) for waiter in op.waiters.items()) else op.silent

    def _count_latecomers_as_absent(self, op: PendingOp) -> None:
        """A rank that came after the others had given up was missing, and has waited for nobody."""
        common = self._clocks.common
        gave_up = [
            common(rank, record.finished_ns)
            for rank, record in op.waiters.items()
            if record.outcome == _TIMED_OUT and record.finished_ns
        ]
        if not gave_up:
            return
        first_ns = min(gave_up)
        late = {rank for rank, record in op.waiters.items() if common(rank, record.created_ns) > first_ns}
        if len(late) == len(op.waiters):
            return
        # The others' kernels run until they are aborted, so a latecomer may even complete the operation.
        late |= {
            rank
            for rank in op.completed
            for record in self._index.find(rank, op.channel, op.seq)[:1]
            if common(rank, record.created_ns) > first_ns
        }
        self.set_back(op, late)
