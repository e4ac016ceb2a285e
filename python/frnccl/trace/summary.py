"""A host's summary: the parts of its ranks' snapshots that the analysis reads of every rank, in few bytes.

A summarized trace reads exactly as its snapshot does. What the summary left out is fetched when it is first asked for,
so a summary can make an analysis slow, and cannot make it wrong. docs/internals/file-format.md describes the encoding.
"""

from __future__ import annotations

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from frnccl.trace.blobs import join_blobs, split_blobs
from frnccl.trace.layout import RECORD, Table
from frnccl.trace.model import Reduced, TraceError
from frnccl.trace.native import NativeTrace
from frnccl.trace.readers import MemoryReader, Reader, Span
from frnccl.trace.record import record_at, to_records

MAGIC = b"\x89FRNSUM\n"

Fetch = Callable[[int], bytes]
"""Returns the snapshot that a rank's part of a summary was made from, or raises TraceError."""

_Pieces = dict[Span, bytes]

# These stand in the place of spans, for the two tables that are worked out from a ring.
_UNFINISHED, _RECENT = (0, -1), (0, -2)
_DESCRIBED_PER_CHANNEL = 2
_KEPT_UNPACKED = 512
_CHECKSUM_BYTES = 4


def encode_summary(snapshots: Sequence[bytes], reduction: bytes) -> bytes:
    """`reduction` is what the analysis has made of these snapshots' rings. Raises TraceError."""
    excerpts = dict(map(_excerpt, snapshots))
    ranks = np.array(list(zip(excerpts, map(len, snapshots), strict=True)), "<i4")
    tiers = (_pack_pieces(dict(zip(excerpts, tier, strict=True))) for tier in zip(*excerpts.values(), strict=True))
    parts = join_blobs([ranks.tobytes(), *tiers, zlib.compress(reduction)])
    return MAGIC + _checksum(parts) + parts


def read_summary(summary: bytes, source: str, fetch: Fetch) -> list[NativeTrace]:
    """Raises TraceError."""
    start = len(MAGIC) + _CHECKSUM_BYTES
    if summary[len(MAGIC) : start] != _checksum(summary[start:]) or len(summary) == start:
        raise TraceError(f"{source}: damaged: its checksum is wrong")
    table, opening, status, detail, reduction = split_blobs(summary[start:])
    sizes, at_hand = dict(np.frombuffer(table, "<i4").reshape(-1, 2).tolist()), _unpack_pieces(opening)
    traces: list[NativeTrace] = [
        _SummarizedTrace(_Excerpt(rank, size, at_hand[rank], (status, detail), fetch)) for rank, size in sizes.items()
    ]
    reduced = Reduced(list(sizes), partial(zlib.decompress, reduction))
    for trace in traces:
        trace.reduced = reduced
    return traces


def _excerpt(snapshot: bytes) -> tuple[int, list[_Pieces]]:
    """Returns the rank, and what is read of it if it is no suspect: to open it, for its status, and on occasion."""
    reader = _NotingReader(snapshot)
    trace = NativeTrace("a snapshot", lambda: reader)
    opening = reader.take_pieces() | {_UNFINISHED: _pack(trace.unfinished)}
    trace.notes(), trace.last_step()
    status = reader.take_pieces()
    recent = trace.recent_records()
    trace.threads()
    described = [record_at(recent, -1)] if len(recent) else []
    seen: Counter[tuple[int, int]] = Counter()
    for record in to_records(trace.unfinished):
        seen[channel := (record.group, record.peer if record.is_transfer else -1)] += 1
        described += [record] * (seen[channel] <= _DESCRIBED_PER_CHANNEL)
    if log := trace.digest_log():
        described += [site.first for site in log.sites if site.history.episodes]
    for record in described:
        trace.stack(record.stack), trace.signature(record.signature)
    return trace.rank, [opening, status, reader.take_pieces() | {_RECENT: _pack(recent)}]


class _NotingReader(MemoryReader):
    """Notes all that is read, but for the ring."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._pieces: _Pieces = {}

    def __call__(self, offset: int, size: int) -> bytes:
        return self._pieces.setdefault((offset, size), super().__call__(offset, size))

    def take_pieces(self) -> _Pieces:
        pieces, self._pieces = self._pieces, {}
        return pieces


@dataclass(slots=True)
class _Excerpt(Reader):
    """A snapshot of which some pieces are at hand, some are packed, and the rest must be fetched."""

    rank: int
    whole_size: int
    at_hand: _Pieces
    packed: Sequence[bytes]
    fetch: Fetch

    def __call__(self, offset: int, size: int) -> bytes:
        if (piece := self.at_hand.get((offset, size))) is not None:
            return piece
        for tier in self.packed:
            if (piece := _recall_pieces(tier)[self.rank].get((offset, size))) is not None:
                return piece
        return self.fetch(self.rank)[offset : offset + size]

    def size(self) -> int:
        return self.whole_size


class _SummarizedTrace(NativeTrace):
    def __init__(self, excerpt: _Excerpt) -> None:
        super().__init__(f"rank {excerpt.rank}'s trace", excerpt.__enter__)
        excerpt.at_hand.clear()

    def recent_records(self) -> Table:
        return _unpack(self._open()(*_RECENT))

    def _find_unfinished(self, read: Reader) -> Table:
        return _unpack(read(*_UNFINISHED))


def _pack_pieces(pieces: Mapping[int, _Pieces]) -> bytes:
    # Like pieces of different ranks have like sizes, and compress well side by side.
    distinct = sorted(dict.fromkeys(piece for own in pieces.values() for piece in own.values()), key=len)
    numbers = {piece: number for number, piece in enumerate(distinct)}
    places = [(rank, *span, numbers[piece]) for rank, own in pieces.items() for span, piece in own.items()]
    return zlib.compress(join_blobs([np.array(places, "<i4").T.tobytes(), *distinct]))


def _unpack_pieces(packed: bytes) -> dict[int, _Pieces]:
    """Returns each rank's pieces."""
    places, *distinct = split_blobs(zlib.decompress(packed))
    pieces: dict[int, _Pieces] = defaultdict(dict)
    for rank, offset, size, number in zip(*np.frombuffer(places, "<i4").reshape(4, -1).tolist(), strict=True):
        pieces[rank][offset, size] = distinct[number]
    return pieces


# The pieces of a whole job would take many times the memory of their packed form.
_recall_pieces = lru_cache(maxsize=_KEPT_UNPACKED)(_unpack_pieces)


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES, "little")


def _pack(records: Table) -> bytes:
    """Returns the records byte by byte down the columns, since neighbouring records differ in few bytes."""
    return np.frombuffer(records.tobytes(), np.uint8).reshape(-1, RECORD.itemsize).T.tobytes()


def _unpack(packed: bytes) -> Table:
    return np.frombuffer(np.frombuffer(packed, np.uint8).reshape(RECORD.itemsize, -1).T.tobytes(), RECORD)
