"""Training repeats itself, so a rank's own history says what it should have called next."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from frnccl.analysis.index.channels import IS_LIFECYCLE, IS_SYNCHRONIZING, IS_TRANSFER, Channel
from frnccl.analysis.index.run_index import RunIndex
from frnccl.analysis.thresholds import HISTORY, LEAST_REGULAR_CALLS, LOOK_BACK
from frnccl.trace.layout import Outcome, Table
from frnccl.trace.record import Record, record_at


class Departure(NamedTuple):
    actual: Record
    expected: Record

    @property
    def redirected(self) -> bool:
        """Whether it is the usual send or receive, with another peer or tag."""
        actual, expected = self.actual, self.expected
        return actual.is_transfer and actual.kind == expected.kind and actual.site == expected.site


def find_departure(index: RunIndex, rank: int, blocked: Record) -> Departure | None:
    """The call, at or shortly before `blocked`, that broke with what the rank had always done at that point."""
    history = _history(index, rank, blocked.batch + max(1, blocked.members) - 1)
    text = _spell(history)
    start = max(1, len(text) - LOOK_BACK - blocked.members, _last_in_step(index, rank, history, blocked) + 1)
    for position in range(start, len(text)):
        length, end = longest_echo(text, position)
        # The echo must cover a whole period, or all that there is.
        if not length or (length < position - end and length < end) or text[end] == text[position]:
            continue
        departure = Departure(record_at(history, position), record_at(history, end))
        turn = text[position - length : position + 1]
        habitual = text.find(turn) != text.rfind(turn)
        # A new call that completed is the program unfolding, except that a small send completes wherever it goes.
        unfolding = departure.actual.outcome == Outcome.COMPLETED and text[position] not in text[:position]
        if not habitual and (departure.redirected or not unfolding):
            return departure
    return None


def usual_next(index: RunIndex, rank: int) -> Record | None:
    """What followed the last time that the rank's calls were as they are now."""
    history = _history(index, rank, index.traces[rank].last_record)
    length, end = longest_echo(_spell(history), len(history))
    return record_at(history, end) if length else None


def skipped_once(index: RunIndex, rank: int, channel: Channel) -> bool:
    """Whether a rank that has finished left out one of its regular calls on a channel."""
    calls = index.records_on(rank, channel)["id"]
    history = _history(index, rank, index.traces[rank].last_record)
    if len(calls) < LEAST_REGULAR_CALLS or not len(history):
        return False
    positions = np.searchsorted(history["id"], calls)
    gaps = np.sort(np.diff(positions))
    tail = len(history) - 1 - int(positions[-1])
    return bool(gaps[-1] > gaps[-2] or tail >= gaps[-1] > 1)


def _history(index: RunIndex, rank: int, last_id: int) -> Table:
    ring = index.ring(rank)
    ring = ring.compress(ring["id"] <= np.uint64(last_id))
    if index.traces[rank].damaged_records:  # The gap that one leaves would read as a skipped call.
        ring = ring[np.flatnonzero(np.diff(ring["id"]) > 1).max(initial=-1) + 1 :]
    return ring.compress(~IS_LIFECYCLE[ring["kind"]])[-HISTORY:]


def _last_in_step(index: RunIndex, rank: int, history: Table, blocked: Record) -> int:
    """The position of the last collective that all ranks of `blocked` completed together. The mistake came later."""
    needed = index.members(index.channel_of(rank, blocked))
    met = IS_SYNCHRONIZING[history["kind"]] & (history["outcome"] == Outcome.COMPLETED)
    covering = [uid for uid in np.unique(history["group"][met]).tolist() if _covers(index.group(uid).ranks, needed)]
    return int(np.flatnonzero(met & np.isin(history["group"], np.array(covering, np.uint64))).max(initial=0))


def _covers(members: Sequence[int], needed: Sequence[int]) -> bool:
    return members == needed or (len(members) >= len(needed) and all(rank in members for rank in needed))


def _spell(records: Table) -> str:
    """One letter for each distinct call, so that repeats can be searched for as text."""
    peers = np.where(IS_TRANSFER[records["kind"]], records["peer"], -1)
    calls = zip(
        records["group"].tolist(), records["kind"].tolist(), peers.tolist(), records["tag"].tolist(), strict=True
    )
    letters: dict[tuple[int, int, int, int], str] = {}
    return "".join(letters.setdefault(call, chr(len(letters))) for call in calls)


def longest_echo(text: str, position: int) -> tuple[int, int]:
    """The longest run of calls before `position` that also came earlier: its length, and where it last ended."""
    shortest, longest, end = 0, position - 1, 0
    while shortest < longest:
        length = (shortest + longest + 1) // 2
        if (found := text.rfind(text[position - length : position], 0, position - 1)) < 0:
            longest = length - 1
        else:
            shortest, end = length, found + length
    return shortest, end
