"""The one pass over every ring. It keeps only what disagrees, and a few numbers for each rank.

A channel is settled and forgotten as soon as its last rank has been read, so memory follows the number of
channels that are open at once and not the size of the job.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import numpy.typing as npt

from frnccl.analysis.agreement import Ballot, Dispute, Ledger, Words
from frnccl.analysis.job import Job
from frnccl.analysis.records import (
    ALIASES,
    IS_TRANSFER,
    SAME_EVERYWHERE,
    SEND,
    Channel,
    Record,
    kind_table,
    record_at,
)
from frnccl.analysis.waiting import Tempo, tempo
from frnccl.trace.layout import Digest, Op, Outcome, Table
from frnccl.trace.model import Progress

_Indices = npt.NDArray[np.intp]
_Unsigned = TypeVar("_Unsigned", np.uint32, np.uint64)

_ODD = [np.uint64(n) for n in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0xD6E8FEB86659FD93)]
_HIGH_HALF = np.uint64(0xFFFFFFFF << 32)

# A record as 16 words: those that are read whole, and the parts of them that matter.
_GROUP, _SEQ, _COUNT, _SHAPE_SITE, _PEER_TAG, _BATCH, _DESCRIPTION = 1, 2, 9, 10, 12, 13, 14
_PART_PARTS = _HIGH_HALF
_DTYPE_REDUCTION_ROUTE = np.uint64(0xFF00FFFF00)
_DEVICE = np.uint64(0xFF000000)

_TRANSFER_MASK = np.where(IS_TRANSFER, ~np.uint64(0), np.uint64(0))
_LANES = np.array([kind if IS_TRANSFER[kind] or kind == Op.SPLIT else 0 for kind in range(256)], np.uint64)
_MEETS = np.array([ALIASES.get(kind, kind) + 1 for kind in range(256)], np.uint64)
_SAME_EVERYWHERE = kind_table(SAME_EVERYWHERE)


@dataclass
class Scan:
    arguments: list[Dispute] = field(default_factory=list)
    digests: list[Dispute] = field(default_factory=list)
    unbalanced: list[tuple[Channel, int]] = field(default_factory=list)
    first_nan: dict[int, Record] = field(default_factory=dict)
    """For each rank that met a NaN, the first record with one in its input or output."""
    tempos: dict[int, Tempo] = field(default_factory=dict)


@dataclass
class _OpenChannel:
    arguments: Ballot = field(default_factory=Ballot)
    digests: Ballot = field(default_factory=Ballot)
    balances: Ledger = field(default_factory=Ledger)


def scan(job: Job, progress: Progress | None = None) -> Scan:
    scanner = _Scanner(job)
    for done, rank in enumerate(job.traces, 1):
        scanner.read(rank)
        if progress:
            progress("Comparing", done, len(job.traces))
    return scanner.finish()


class _Scanner:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._result = Scan()
        self._open: dict[Channel, _OpenChannel] = {}
        self._closing: dict[int, list[Channel]] = defaultdict(list)

    def read(self, rank: int) -> None:
        ring = self._job.ring(rank)
        self._result.tempos[rank] = tempo(ring, self._job.is_stock(rank))
        if len(ring := _whole_batches(ring)):
            self._file(rank, ring)
        for channel in self._closing.pop(rank, ()):
            self._close(channel)

    def finish(self) -> Scan:
        for channel in list(self._open):
            self._close(channel)
        return self._result

    def _file(self, rank: int, ring: Table) -> None:
        words = ring.view(np.uint64).reshape(-1, 16)
        kinds = ring["kind"].astype(np.intp)
        peers = words[:, _PEER_TAG] * _ODD[0]
        transfer_peers = peers & _TRANSFER_MASK.take(kinds)
        keys = (words[:, _GROUP] + transfer_peers + (words[:, _DESCRIPTION] & _DEVICE) * _ODD[1]) * _ODD[2]
        keys += _LANES.take(kinds) * _ODD[3]
        columns = _Columns(keys, words[:, _SEQ], ring["part"])

        arguments = columns.gather(_fingerprints(words, kinds, peers ^ transfer_peers))
        digests = balances = None
        if ring["digests"].any():
            self._note_first_nan(rank, ring)
            digests = columns.gather(_shared_digests(ring))
        if ring["balance"].any():
            balances = columns.gather(ring["balance"])

        for start, end, first in columns.runs():
            record = record_at(ring, first)
            channel = self._job.channel_of(rank, record)
            state = self._open.get(channel) or self._begin(channel)
            state.arguments.add(rank, record.seq, arguments[start:end].tobytes())
            if digests is not None:
                state.digests.add(rank, record.seq, digests[start:end].tobytes())
            if not record.is_transfer:
                state.balances.add(record.seq, end - start, None if balances is None else balances[start:end])

    def _note_first_nan(self, rank: int, ring: Table) -> None:
        tainted = np.flatnonzero(ring["digests"] & (Digest.NAN_INPUT | Digest.NAN_OUTPUT))
        if len(tainted):
            self._result.first_nan[rank] = record_at(ring, int(tainted[0]))

    def _begin(self, channel: Channel) -> _OpenChannel:
        self._closing[max(self._job.members(channel), default=-1)].append(channel)
        return self._open.setdefault(channel, _OpenChannel())

    def _close(self, channel: Channel) -> None:
        state = self._open.pop(channel)
        self._result.arguments += state.arguments.disputes(channel)
        self._result.digests += state.digests.disputes(channel)
        size = len(self._job.members(channel))
        self._result.unbalanced += [(channel, seq) for seq in state.balances.unbalanced(size)]


class _Columns:
    """Rearranges a ring's columns by channel, with one value for each sequence number."""

    def __init__(self, keys: Words, seqs: Words, parts: npt.NDArray[np.uint16]) -> None:
        # Sixteen bits sort by radix. Should two channels share them, their runs are only cut shorter.
        self._order: _Indices = (keys >> np.uint64(48)).astype(np.uint16).argsort(kind="stable")
        if not seqs.all():
            self._order = self._order[seqs.take(self._order) != 0]
        self._firsts: _Indices | None = None
        self._leaders = self._order
        if parts.any():
            self._firsts = np.flatnonzero(parts.take(self._order) == 0)
            self._leaders = self._order.take(self._firsts)
        self._positions = (keys + seqs).take(self._leaders)

    def gather(self, values: npt.NDArray[_Unsigned]) -> npt.NDArray[_Unsigned]:
        """The values of coalesced collectives are summed."""
        values = values.take(self._order)
        return values if self._firsts is None else np.add.reduceat(values, self._firsts, dtype=values.dtype)

    def runs(self) -> list[tuple[int, int, int]]:
        """Stretches of consecutive numbers on one channel: start, end, and the ring's index of the first record."""
        if not len(self._leaders):
            return []
        starts = [0, *(np.flatnonzero(self._positions[1:] - self._positions[:-1] != 1) + 1).tolist()]
        return list(zip(starts, [*starts[1:], len(self._leaders)], self._leaders[starts].tolist(), strict=True))


def _whole_batches(ring: Table) -> Table:
    """Drops the coalesced collectives that the ring's start has cut, or that were still being written."""
    if not len(ring):
        return ring
    first, last = record_at(ring, 0), record_at(ring, -1)
    start = int(np.searchsorted(ring["id"], np.uint64(first.id + first.members - first.member))) if first.member else 0
    return ring[start : len(ring) - (last.member + 1 if last.member + 1 < last.members else 0)]


def _fingerprints(words: Words, kinds: _Indices, roots: Words) -> Words:
    """The high half covers the arguments that must be equal. The low half covers the shape, which may differ."""
    position = words[:, _BATCH] & _PART_PARTS
    mixed = ((words[:, _DESCRIPTION] & _DTYPE_REDUCTION_ROUTE) + _MEETS.take(kinds)) * _ODD[1]
    mixed += words[:, _COUNT] * _ODD[2] + roots
    mixed ^= mixed >> np.uint64(29)
    weight = (position >> np.uint64(31)) + np.uint64(1)
    # A shape keeps 24 bits, so that the sum over a batch rarely carries into the high half.
    shapes = (words[:, _SHAPE_SITE] * weight >> np.uint64(8)) & np.uint64(0xFFFFFF)
    return (mixed * weight * _ODD[3] & _HIGH_HALF) | shapes


def _shared_digests(ring: Table) -> Words:
    """The digest that each record has in common with its peers' records, or 0."""
    sent = ring["kind"] == SEND
    valid = np.where(sent, ring["digests"] & Digest.INPUT, ring["digests"] & Digest.OUTPUT) != 0
    valid &= _SAME_EVERYWHERE[ring["kind"]] & (ring["outcome"] == Outcome.COMPLETED)
    digests: Words = np.where(sent, ring["input_digest"], ring["output_digest"])
    digests *= (ring["part"].astype(np.uint64) * np.uint64(2) + np.uint64(1)) * valid
    return digests
