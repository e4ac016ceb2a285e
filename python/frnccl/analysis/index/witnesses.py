"""Decides what a heartbeat that has stopped means. A live file that was copied looks just like a killed rank's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from frnccl.analysis.index.channels import SYNCHRONIZING, Channel, kind_table
from frnccl.analysis.index.clocks import Clocks
from frnccl.analysis.index.events import events_of, read_events
from frnccl.analysis.index.liveness import signs_of_life
from frnccl.analysis.index.run_index import RunIndex
from frnccl.analysis.thresholds import CROSS_HOST_ERROR_NS, OUTLIVED_NS, SETTLED_NS, SILENCE_NS, STALE_POLL_NS
from frnccl.analysis.verdict import Kind, ProcessState
from frnccl.trace.layout import STOP_SIGNALS, End, Observed, Op, Outcome
from frnccl.trace.model import Process

_NEEDS_ALL = kind_table(SYNCHRONIZING | {Op.RECV})


class _Proof(NamedTuple):
    """An operation that one rank has completed, and that no rank completes alone."""

    seq: int
    finished_ns: int


def settle_silences(index: RunIndex, clocks: Clocks) -> None:
    """Marks as gone the silent ranks whose death has a witness, and as outdated those whose trace is an early copy."""
    silent = [
        rank
        for rank, process in index.processes.items()
        if index.liveness[rank].state in (ProcessState.UNKNOWN, ProcessState.GONE)
        if not process.snapshot and process.observed is not Observed.GONE
    ]
    saved = [] if index.run.asked else [rank for rank, process in index.processes.items() if process.snapshot]
    if not (silent or saved):
        return
    proof = cache(lambda channel: _find_proof(index, clocks, channel))
    index.outdated = {rank for rank in (*silent, *saved) if _was_overtaken(index, clocks, rank, proof, strict=True)}
    index.outdated |= _copied_in_a_past_stall(index, (*silent, *saved))
    index.outdated = index.outdated or _job_that_ended_first(index, clocks, silent)
    if index.outdated:
        seen_ns = {rank: clocks.common(rank, index.liveness[rank].last_seen_ns) for rank in (*silent, *saved)}
        newest_ns = max(seen_ns.values())
        # The traces are known to be copies now, so less is needed to show that another is an early one.
        index.outdated.update(
            rank
            for rank in seen_ns
            if seen_ns[rank] + CROSS_HOST_ERROR_NS < newest_ns
            or _was_overtaken(index, clocks, rank, proof, strict=False)
        )
        for rank in silent:
            index.liveness[rank] = index.liveness[rank]._replace(state=ProcessState.UNKNOWN, ending=None)
        return
    for rank in _witnessed(index, silent):
        index.liveness[rank] = index.liveness[rank].as_vanished()


def _was_overtaken(
    index: RunIndex, clocks: Clocks, rank: int, proof: Callable[[Channel], _Proof], *, strict: bool
) -> bool:
    """Returns whether a peer has completed an operation that, by this rank's trace, it had not got through.

    A stalled device can be left inside what its peers complete. With `strict`, that counts only if they did so after
    the rank's trace ends.
    """
    process, waits = index.processes[rank], index.unfinished[rank]
    # A rank that is killed at full speed has not seen its device's last few operations end.
    is_at_rest = len(waits) > 0 and process.polled_ns - int(waits["created_ns"][-1]) > SETTLED_NS
    is_current = is_at_rest and process.heartbeat_ns - process.polled_ns < STALE_POLL_NS
    for channel, row in index.channels_of(rank).items():
        seq, finished_ns = proof(channel)
        if row.issued < seq or (is_current and row.completed + 1 < seq):
            return True
        if is_current and row.completed < seq and (not strict or finished_ns > clocks.common(rank, process.polled_ns)):
            return True
    return False


def _copied_in_a_past_stall(index: RunIndex, ranks: Sequence[int]) -> set[int]:
    """Returns the ranks whose trace ends in a stall that by another's has cleared, if the late rank is among them."""
    events = read_events(index)
    if [event.name for event in events[-2:]] != ["stall", "cleared"] or events[-2].kind is not Kind.MISSING_RANK:
        return set()

    def ends_in_it(rank: int) -> bool:
        own = events_of(index, rank)
        return len(own) == len(events) - 1 and own[-1].last_record == index.traces[rank].last_record

    is_past = any(rank in ranks and ends_in_it(rank) for rank in events[-2].culprits[:1])
    return set(filter(ends_in_it, ranks)) if is_past else set()


def _job_that_ended_first(index: RunIndex, clocks: Clocks, silent: list[int]) -> set[int]:
    """Returns the ranks of a job that fell silent as one, before a linked job did, with no sign of trouble in either.

    It was copied first, or killed as a whole. Either way none of its ranks died by itself.
    """
    if len(silent) < len(index.processes) or any(map(_broke_off, index.processes.values())):
        return set()
    seen_ns = {rank: clocks.common(rank, index.liveness[rank].last_seen_ns) for rank in silent}
    first = min(silent, key=seen_ns.__getitem__)
    job = {rank for rank in silent if index.home_world(rank) == index.home_world(first)}
    early = {rank for rank in silent if seen_ns[rank] - seen_ns[first] < OUTLIVED_NS}
    return job if job == early and 1 < len(job) < len(silent) else set()


def _witnessed(index: RunIndex, silent: list[int]) -> list[int]:
    """Returns the silent ranks that a host-mate outlived, or all of them if the job has broken off."""
    if not silent or any(map(_broke_off, index.processes.values())):
        return silent
    last_seen_ns: dict[tuple[str, str], int] = {}
    places = {rank: (process.host, process.run) for rank, process in index.processes.items()}
    for rank, place in places.items():
        # A header has no checksum, so it takes two of its times to accuse other ranks.
        last_seen_ns[place] = max(signs_of_life(index.processes[rank])[1], last_seen_ns.get(place, 0))
    return [rank for rank in silent if last_seen_ns[places[rank]] - index.liveness[rank].last_seen_ns >= SILENCE_NS]


def _broke_off(process: Process) -> bool:
    return bool(process.failure or process.end_code or process.end is End.EXCEPTION or process.signal in STOP_SIGNALS)


def _find_proof(index: RunIndex, clocks: Clocks, channel: Channel) -> _Proof:
    """Returns the newest operation that all ranks of a channel must have come to, or zeros if their traces agree."""
    rows = index.counters[channel]
    leader = max(rows, key=lambda rank: rows[rank].completed)
    if all(row.completed == rows[leader].completed for row in rows.values()):
        return _Proof(0, 0)
    records = index.records_on(leader, channel)
    proofs = records.compress((records["outcome"] == Outcome.COMPLETED) & _NEEDS_ALL[records["kind"]])
    if not len(proofs):
        return _Proof(0, 0)
    return _Proof(int(proofs["seq"][-1]), clocks.common(leader, int(proofs["finished_ns"][-1])))
