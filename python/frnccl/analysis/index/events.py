"""What the job itself said while it ran, from the `events` note of its traces."""

from __future__ import annotations

import heapq
from contextlib import suppress
from typing import NamedTuple

from frnccl.analysis.index.run_index import RunIndex
from frnccl.analysis.thresholds import SAMPLED_RANKS
from frnccl.analysis.verdict import Kind


class Event(NamedTuple):
    name: str
    """Such as `stall`, `cleared` or `failure`."""
    kind: Kind
    culprits: tuple[int, ...]
    rank: int
    """Whose trace it is from."""
    time_ns: int
    last_record: int


def read_events(index: RunIndex) -> list[Event]:
    """Returns the events, oldest first, as the rank that heard of the most has them."""
    ranks = [rank for rank in index.processes if rank < index.own_size]
    # Of traces that were copied one after another, the one with the most records is likely the latest.
    furthest = heapq.nlargest(1, ranks, key=lambda rank: index.traces[rank].last_record)
    return max((events_of(index, rank) for rank in ranks[:SAMPLED_RANKS] + furthest), key=len, default=[])


def events_of(index: RunIndex, rank: int) -> list[Event]:
    """Returns the events that one rank has heard of."""
    note, events = index.traces[rank].notes().get("events"), []
    for entry in note if isinstance(note, list) else ():
        with suppress(LookupError, OverflowError, TypeError, ValueError):
            said = str(entry["event"]), Kind(entry["kind"]), tuple(map(int, entry["culprits"]))
            events.append(Event(*said, rank, int(entry["time_ns"]), int(entry["last_record"])))
    return events
