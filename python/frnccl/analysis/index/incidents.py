"""Closes the failures and deaths that the job survived, so that only the open incident reaches the rules.

An incident is closed once the job has completed later work: all the ranks of the failed operation, or the rest
without those that were missing.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import numpy.typing as npt

from frnccl.analysis.findings import Incident
from frnccl.analysis.index.channels import IS_SYNCHRONIZING, Channel
from frnccl.analysis.index.clocks import Clocks
from frnccl.analysis.index.events import Event, read_events
from frnccl.analysis.index.fronts import Fronts
from frnccl.analysis.index.run_index import RunIndex
from frnccl.analysis.index.threads import MAIN, ThreadRole, Threads
from frnccl.analysis.thresholds import CARRIED_ON_CALLS, SAMPLED_RANKS, WAVE_NS
from frnccl.analysis.verdict import Kind, ProcessState
from frnccl.trace.layout import End, Failure, FileFlag, Op, Outcome, Table
from frnccl.trace.record import Record

_PENDING, _DESTROY = int(Outcome.PENDING), int(Op.DESTROY)
_NEVER = np.iinfo(np.int64).max


def _has_failed(unfinished: Table) -> npt.NDArray[np.bool_]:
    failed: npt.NDArray[np.bool_] = (unfinished["outcome"] != _PENDING) & (unfinished["kind"] != _DESTROY)
    return failed


class Incidents:
    """Making one takes what is closed out of the index's `unfinished` and `processes`."""

    closed_channels: set[Channel]
    """Those whose failure was survived."""
    open_event: Event | None
    """The stall or failure that the job reported last, unless it is over."""

    def __init__(self, index: RunIndex, clocks: Clocks, threads: Threads) -> None:
        self._index, self._clocks, self._threads = index, clocks, threads
        self.closed_channels = set()
        self._from_records: list[Incident] = []
        self._vouched_for: set[int] = set()
        self._events = read_events(index)
        self._close_failures()
        self._reported: list[Event] = []
        self.open_event = None
        self._sort_events()

    def earlier(self) -> list[Incident]:
        """Returns the closed incidents, oldest first. What the job said at the time is preferred to what is left."""
        reported = [Incident(event.kind, event.culprits, event.time_ns) for event in self._reported]
        has_failures = any(event.name == "failure" for event in self._reported)
        return sorted(reported + ([] if has_failures else self._from_records), key=lambda incident: incident.time_ns)

    def close_death(self, rank: int) -> bool:
        """Closes a rank's death if most of the job has since worked together without it. Returns whether it did."""
        index, clocks = self._index, self._clocks
        died_ns = clocks.common(rank, index.liveness[rank].ended_ns)
        blamed = any(rank in incident.culprits for incident in self.earlier())
        # The others run on for a moment before the launcher stops them.
        since_ns = died_ns if blamed else died_ns + WAVE_NS
        survivors = [
            other for other in index.processes if index.liveness[other].ended_ns > clocks.local(other, since_ns)
        ]
        later = (self._work(other, MAIN, clocks.local(other, since_ns)) for other in survivors[:SAMPLED_RANKS])
        if not any(self._regrouped(work, without=rank) for work in later):
            return False
        if not blamed:
            self._from_records.append(Incident(Kind.DEAD_RANK, (rank,), index.liveness[rank].ended_ns))
        return True

    def _close_failures(self) -> None:
        index = self._index
        failures, still_open = Fronts(index, index.processes, _has_failed), 0
        for channel in failures.channels_by("finished_ns"):
            failed = failures.on(channel)
            if self._was_survived(channel, failed):
                self._close(channel, failed)
            elif (still_open := still_open + 1) == SAMPLED_RANKS:
                break  # Incidents come in a series, so what failed after these is open too.
        if self.closed_channels:
            failures = Fronts(index, index.processes, _has_failed)
        oldest_ns = np.full(max(index.processes, default=0) + 1, _NEVER)
        np.minimum.at(oldest_ns, np.array(failures.ranks, np.intp), failures.records["created_ns"])
        for rank, process in index.processes.items():
            if process.failure and oldest_ns[rank] > process.failure_ns and self._is_past_failure(rank):
                index.processes[rank] = replace(process, failure=Failure.NONE, failure_ns=0, failure_message="")

    def _was_survived(self, channel: Channel, failed: Mapping[int, Record]) -> bool:
        index, work = self._index, {}
        for rank, record in list(failed.items())[:SAMPLED_RANKS]:
            work[rank] = self._work(rank, self._threads.role(rank, record), record.finished_ns)
            if self._ended_by_failure_at(rank, record.finished_ns):
                return False
        # A rank that dies at full speed has not seen its device finish the last calls, but its peers have.
        took_part = {rank for done in work.values() for rank in self._took_part_in(done)}
        if not all(len(done) or rank in took_part for rank, done in work.items()):
            return False
        work = {rank: done for rank, done in work.items() if len(done)}
        if all(self._gave_up(rank, failed[rank], len(done)) for rank, done in work.items()):
            return False
        witness, record = next(iter(failed.items()))
        role, failed_ns = self._threads.role(witness, record), self._clocks.common(witness, record.finished_ns)
        others = [rank for rank in index.members(channel) if rank in index.processes and rank not in failed]
        return all(
            len(self._work(rank, role, self._clocks.local(rank, failed_ns))) for rank in others[:SAMPLED_RANKS]
        ) or all(len(done) >= CARRIED_ON_CALLS or self._regrouped(done) for done in work.values())

    def _work(self, rank: int, role: ThreadRole, since_ns: int) -> Table:
        work = self._threads.work(rank, role)
        return work.compress(work["created_ns"] > since_ns)

    def _took_part_in(self, work: Table) -> set[int]:
        """Returns the ranks without which this work could not have been completed."""
        groups = np.unique(work["group"][IS_SYNCHRONIZING[work["kind"]]]).tolist()
        return {rank for uid in groups for rank in self._index.group(uid).ranks}

    def _regrouped(self, work: Table, without: int = -1) -> bool:
        """Returns whether any of this work was a collective of most of the job."""
        collectives = work.compress((work["kind"] != Op.SEND) & (work["kind"] != Op.RECV))
        groups = (self._index.group(uid).ranks for uid in np.unique(collectives["group"]).tolist())
        return any(2 * len(ranks) > self._index.own_size and without not in ranks for ranks in groups)

    def _is_latest_failure(self, rank: int, time_ns: int) -> bool:
        """Returns whether the failure in a rank's header is the one at that time, with no work between the two."""
        process = self._index.processes[rank]
        between = self._index.work_since(rank, time_ns)["created_ns"] < process.failure_ns
        return bool(process.failure) and not between.any()

    def _ended_by_failure_at(self, rank: int, time_ns: int) -> bool:
        """Returns whether frnccl's error for that failure ended the process, whatever it did in between."""
        process = self._index.processes[rank]
        by_failure = process.end is End.AFTER_FAILURE or FileFlag.ENDED_BY_OWN_ERROR in process.flags
        return by_failure and self._is_latest_failure(rank, time_ns)

    def _gave_up(self, rank: int, failed: Record, later_calls: int) -> bool:
        """Returns whether a rank only cleaned up after a failure, and then ended with an error."""
        process, liveness = self._index.processes[rank], self._index.liveness[rank]
        if process.signal or not self._is_latest_failure(rank, failed.finished_ns):
            return False
        ended_badly = process.end in (End.EXIT, End.EXCEPTION) and process.end_code != 0
        if ended_badly and later_calls < CARRIED_ON_CALLS:
            return True
        # The main thread works on for as long as a background thread takes to end the process, which os._exit may do.
        has_ended = ended_badly or liveness.state in (ProcessState.GONE, ProcessState.UNKNOWN)
        is_prompt = liveness.ended_ns - self._told_ns(rank, failed) < WAVE_NS
        return has_ended and is_prompt and self._threads.in_background(rank, failed)

    def _told_ns(self, rank: int, failed: Record) -> int:
        """Returns when the program heard of a failure. Its error waits for the job's verdict, if there is one."""
        clocks = self._clocks
        verdicts = (event for event in self._events if event.name == "failure")
        times = (clocks.local(rank, clocks.common(event.rank, event.time_ns)) for event in verdicts)
        return next((time_ns for time_ns in times if time_ns >= failed.finished_ns), failed.finished_ns)

    def _close(self, channel: Channel, failed: Mapping[int, Record]) -> None:
        index = self._index
        self.closed_channels.add(channel)
        for rank, first in failed.items():
            resumed_ns = self._threads.work(rank, self._threads.role(rank, first))["created_ns"].max(initial=0)
            records = index.unfinished[rank]
            if resumed_ns <= first.finished_ns:  # Only its peers have seen it go on.
                self._vouched_for.add(rank)
                resumed_ns = records["created_ns"].max()
            on_channel = np.isin(records["id"], [*index.records_on(rank, channel)["id"].tolist(), first.id])
            index.unfinished[rank] = records.compress(
                ~on_channel | (np.maximum(records["created_ns"], records["finished_ns"]) >= resumed_ns)
            )
        self._remember(channel, failed)

    def _remember(self, channel: Channel, failed: Mapping[int, Record]) -> None:
        """Notes an incident for a channel's failure, unless the program aborted it or another channel tells of it."""
        index = self._index
        witness, record = min(failed.items(), key=lambda item: item[1].finished_ns)
        if record.outcome == Outcome.ABORTED or any(
            abs(record.created_ns - known.time_ns) < WAVE_NS for known in self._from_records
        ):
            return
        issued = index.counters.get(channel, {})
        absent = [rank for rank in index.members(channel) if rank in index.traces and rank not in failed]
        absent = [rank for rank in absent if rank not in issued or issued[rank].issued < record.seq]
        died = [rank for rank in absent if index.liveness[rank].gone and self._ended_before(rank, witness, record)]
        kind = Kind.DEAD_RANK if died else Kind.MISSING_RANK if absent else Kind.UNDECIDED
        self._from_records.append(Incident(kind, tuple(died or absent), record.created_ns))

    def _ended_before(self, rank: int, witness: int, record: Record) -> bool:
        common = self._clocks.common
        return common(rank, self._index.liveness[rank].ended_ns) <= common(witness, record.finished_ns)

    def _is_past_failure(self, rank: int) -> bool:
        """Returns whether the failure in a rank's header, of which no record is open, is closed."""
        failed_ns = self._index.processes[rank].failure_ns
        went_on = rank in self._vouched_for or bool(len(self._index.work_since(rank, failed_ns)))
        return went_on and not self._ended_by_failure_at(rank, failed_ns)

    def _sort_events(self) -> None:
        for event in self._events:
            last = self.open_event
            if event.name == "cleared" and last and last.name == "stall":
                self._reported.append(last)
                self.open_event = None
            elif event.name == "failure" and self._went_on_after(event):
                self._reported.append(event)
                self.open_event = None
            elif event.name in ("stall", "failure"):
                self.open_event = event

    def _went_on_after(self, event: Event) -> bool:
        common, processes = self._clocks.common, self._index.processes
        if not len(self._index.work_since(event.rank, event.time_ns)):
            return False
        still_failed = (common(rank, process.failure_ns) for rank, process in processes.items() if process.failure)
        return all(failed_ns > common(event.rank, event.time_ns) for failed_ns in still_failed)
