"""The one pass over every ring. It keeps only what disagrees, and a few numbers for each rank."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from frnccl.analysis.index.channels import Channel
from frnccl.analysis.index.reduction import Reduction, reduce_rings
from frnccl.analysis.index.run_index import RunIndex
from frnccl.analysis.index.stretches import compare
from frnccl.analysis.index.value_table import Dispute
from frnccl.analysis.index.wait_times import WaitSummary
from frnccl.analysis.thresholds import RINGS_FETCHED
from frnccl.trace.layout import Table
from frnccl.trace.model import Progress, Reduced, TraceError
from frnccl.trace.record import Record, record_at

SHARE_RANKS = 256
"""How many rings are reduced together. What their groups agree on is then forgotten, which bounds the memory."""


@dataclass
class Scan:
    arguments: list[Dispute] = field(default_factory=list)
    digests: list[Dispute] = field(default_factory=list)
    unbalanced: list[tuple[Channel, int]] = field(default_factory=list)
    first_nan: dict[int, Record] = field(default_factory=dict)
    """For each rank that met a NaN, the first record with one in its input or output."""
    wait_summaries: dict[int, WaitSummary] = field(default_factory=dict)
    clock_marks: dict[int, Table] = field(default_factory=dict)


def scan(index: RunIndex, progress: Progress | None = None) -> Scan:
    """Merges the reductions that come with the traces, and reduces the rings of the other ranks."""
    total = Reduction()

    def take(encoded: bytes) -> None:
        total.merge(encoded)
        if progress:
            progress("Comparing", len(total.wait_summaries), len(index.traces))

    for reduced in _usable_reductions(index):
        with suppress(TraceError):  # Its ranks are then read below, where a failure gets its warning.
            take(reduced.read())
    rest = [rank for rank in index.traces if rank not in total.wait_summaries]
    read = index.last_records if index.run.asked and len(rest) > RINGS_FETCHED else index.read_ring
    for first in range(0, len(rest), SHARE_RANKS):
        share = rest[first : first + SHARE_RANKS]
        take(reduce_rings((rank, index.traces[rank], read(rank)) for rank in share))

    for rank, count in total.damaged_records.items():
        index.traces[rank].damaged_records = count
    found = compare(*total.stretches.contents(), index.listed_members, lambda channel: len(index.members(channel)))
    first_nan = {rank: record_at(records, 0) for rank, records in sorted(total.first_nan.items())}
    return Scan(*found, first_nan, {rank: total.wait_summaries[rank] for rank in index.traces}, total.clock_marks)


def _usable_reductions(index: RunIndex) -> Iterator[Reduced]:
    """Yields those whose traces are all here, and unchanged."""
    for reduced in dict.fromkeys(trace.reduced for trace in index.traces.values()):
        if reduced and all(rank in index.traces and index.traces[rank].reduced is reduced for rank in reduced.ranks):
            yield reduced
