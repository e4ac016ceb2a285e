"""Checks what a record claims against the rest of its trace, before it may accuse anyone.

Where there are no checksums, it finds most flipped bits, but none in a root, a reduction or a digest that
leaves a valid value.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from frnccl.analysis.findings import Fact
from frnccl.analysis.index.channels import Channel
from frnccl.analysis.index.run_index import RunIndex
from frnccl.trace import layout
from frnccl.trace.layout import Op, RecordFlag, Route, shape_hash
from frnccl.trace.model import Signature
from frnccl.trace.native import lacks_a_front
from frnccl.trace.record import Record

_KINDS, _ROUTES = frozenset(Op) - {Op.UNKNOWN}, frozenset(Route)
_REDUCING = frozenset({Op.ALL_REDUCE, Op.REDUCE, Op.REDUCE_SCATTER, Op.REDUCE_SCATTER_TENSOR})
_WITH_PEER = frozenset({Op.BROADCAST, Op.REDUCE, Op.GATHER, Op.SCATTER, Op.SEND, Op.RECV})


def find_intact(index: RunIndex, rank: int, channel: Channel, seq: int) -> list[Record]:
    """As RunIndex.find, but a damaged operation gives no records and a warning."""
    records, shows = index.find(rank, channel, seq), index.shows[rank]
    if not records or not shows.arguments or (shows.checksums and not index.traces[rank].damaged_records):
        return records
    if _is_in_sequence(index, rank, channel, records) and all(_is_possible(index, rank, one) for one in records):
        return records
    index.warn(Fact("damaged", source=index.traces[rank].source))
    return []


def has_lost_a_wait(index: RunIndex, rank: int) -> bool:
    """Returns whether a record that failed its checksum may be what a rank waits in."""
    trace = index.traces[rank]
    return bool(trace.damaged_records) and lacks_a_front(trace.channels, trace.unfinished)


def is_counted_wrongly(index: RunIndex, rank: int, channel: Channel, seq: int) -> bool:
    """Returns whether a rank's records end before an operation that its counter, which has no checksum, claims."""
    if not index.shows[rank].exact_counters:
        return False
    numbers = index.records_on(rank, channel)["seq"]
    if not len(numbers) or int(numbers[-1]) >= seq:
        return False
    index.warn(Fact("damaged", source=index.traces[rank].source))
    return True


def _is_in_sequence(index: RunIndex, rank: int, channel: Channel, records: Sequence[Record]) -> bool:
    """Whether an operation has all its parts, and the number that follows the one before it."""
    if [(record.part, max(1, record.parts)) for record in records] != [(n, len(records)) for n in range(len(records))]:
        return False
    neighbours = index.records_on(rank, channel)
    before = neighbours["seq"][neighbours["id"] < np.uint64(records[0].id)]
    return not len(before) or int(before[-1]) < records[0].seq


def _is_possible(index: RunIndex, rank: int, record: Record) -> bool:
    signature = index.traces[rank].signature(record.signature)
    return (
        record.kind in _KINDS
        and record.route in _ROUTES
        and (record.reduction < len(layout.REDUCTIONS)) == (record.kind in _REDUCING)
        and (record.reduction < len(layout.REDUCTIONS) or record.reduction == layout.NO_REDUCTION)
        and (index.global_rank(record.group, record.peer) >= 0 if record.kind in _WITH_PEER else record.peer == -1)
        and (signature is None or _fits(record, signature))
    )


def _fits(record: Record, signature: Signature) -> bool:
    """Whether a record's dtype and size are those of one of its own tensors."""
    tensors = signature.inputs + signature.outputs
    if tensors and record.dtype != layout.NO_DTYPE and all(tensor.dtype != record.dtype for tensor in tensors):
        return False
    if not record.shape:
        return not record.elements
    described = ((shape_hash(tensor.sizes), prod(tensor.sizes)) for tensor in tensors)
    return bool(record.flags & RecordFlag.UNEVEN) or (record.shape, record.elements) in described
