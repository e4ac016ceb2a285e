"""Rearranges a ring by channel, with one value for each sequence number, so that ranks can be compared in bulk."""

from __future__ import annotations

from typing import NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt

from frnccl.analysis.index.channels import ALIASES, IS_TRANSFER
from frnccl.analysis.index.value_table import Words
from frnccl.trace.layout import Op, RecordFlag, Table
from frnccl.trace.record import Record, record_at
from frnccl.trace.replays import capture_numbers

_Indices = npt.NDArray[np.intp]
_Unsigned = TypeVar("_Unsigned", np.uint32, np.uint64)

_ODD = [np.uint64(n) for n in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0xD6E8FEB86659FD93)]
_HIGH_HALF = np.uint64(0xFFFFFFFF << 32)

# Of a record's 16 words, those that say what was called, and the bits of them that matter.
_CALL_WORDS = np.array([2, 9, 10, 12, 13, 14])
_SEQ, _COUNT, _SHAPE_SITE, _PEER_TAG, _BATCH, _DESCRIPTION = range(6)
_KIND_TO_ROUTE = np.uint64(0xFFFFFFFFFF)
_DTYPE_REDUCTION_ROUTE = np.uint64(0xFF00FFFF00)
_DEVICE = np.uint64(0xFF000000)
_REPLAYED = np.uint64(RecordFlag.REPLAYED << 56)

_TRANSFER_MASK = np.where(IS_TRANSFER, ~np.uint64(0), np.uint64(0))
_LANES = np.array([kind if IS_TRANSFER[kind] or kind == Op.SPLIT else 0 for kind in range(256)], np.uint64)
_MEETS = np.array([ALIASES.get(kind, kind) + 1 for kind in range(256)], np.uint64)


class Stretch(NamedTuple):
    """Consecutive numbers on one channel."""

    start: int
    end: int
    """Its bounds in what Columns.gather returns."""
    position: int
    """Of its first record, in the ring."""
    first: Record
    fingerprints: bytes


def whole_batches(ring: Table) -> Table:
    """Drops the coalesced collectives that the ring's start has cut, or that were still being written."""
    if not len(ring) or (ring["member"].item(0) == 0 and ring["members"].item(-1) <= 1):
        return ring
    first, last = record_at(ring, 0), record_at(ring, -1)
    last_member = min(last.id, max(first.id, first.batch + first.members - 1))
    start = int(np.searchsorted(ring["id"], np.uint64(last_member), "right")) if first.member else 0
    return ring[start : len(ring) - (last.member + 1 if last.member + 1 < last.members else 0)]


def arrange(ring: Table, previous: Columns | None) -> Columns:
    """Neighbouring ranks mostly make the very same calls on other groups, and then share one arrangement."""
    calls = ring.view(np.uint64).reshape(-1, 16).take(_CALL_WORDS, axis=1)
    if np.bitwise_or.reduce(calls[:, _DESCRIPTION]) & _REPLAYED:
        # Like a shape, the capture that an operation comes from is a difference that need not be the fault.
        calls[:, _SHAPE_SITE] ^= capture_numbers(ring) * _ODD[0] >> np.uint64(32)
    calls[:, _DESCRIPTION] &= _KIND_TO_ROUTE
    return previous if previous is not None and previous.fits(ring, calls) else Columns(ring, calls)


class Columns:
    stretches: list[Stretch]
    """A `first` record may be that of another ring which this one fits, and so name another group."""
    leaders: _Indices
    """The position in the ring of each operation's first record, in the order of the stretches."""

    def __init__(self, ring: Table, calls: Words) -> None:
        self._calls = calls.tobytes()
        kinds, seqs = ring["kind"].astype(np.intp), calls[:, _SEQ]
        peers = calls[:, _PEER_TAG] * _ODD[0]
        transfer_peers = peers & _TRANSFER_MASK.take(kinds)
        keys = (ring["group"] + transfer_peers + (calls[:, _DESCRIPTION] & _DEVICE) * _ODD[1]) * _ODD[2]
        keys += _LANES.take(kinds) * _ODD[3]

        # Sixteen bits sort by radix. Should two channels share them, their stretches are only cut shorter.
        self._order: _Indices = (keys >> np.uint64(48)).astype(np.uint16).argsort(kind="stable")
        if not seqs.all():
            self._order = self._order[seqs.take(self._order) != 0]
        leads = ring["part"].take(self._order) == 0
        self.leaders = leaders = self._order[leads]
        # The further parts of coalesced collectives, and the place of each one's leader.
        led_by = leads.cumsum() - 1
        follows = ~leads & (led_by >= 0)
        self._followers, self._led_by = self._order[follows], led_by[follows]

        positions = (keys + seqs).take(leaders)
        starts = [0, *(np.flatnonzero(positions[1:] - positions[:-1] != 1) + 1).tolist()] if len(leaders) else []
        fingerprints = self.gather(_fingerprints(calls, kinds, peers ^ transfer_peers))
        self.stretches = [
            Stretch(start, end, index, record_at(ring, index), fingerprints[start:end].tobytes())
            for start, end, index in zip(starts, [*starts[1:], len(leaders)], leaders[starts].tolist(), strict=False)
        ]
        self._group_changes = self._find_group_changes(ring)

    def fits(self, ring: Table, calls: Words) -> bool:
        return calls.tobytes() == self._calls and self._find_group_changes(ring) == self._group_changes

    def gather(self, values: npt.NDArray[_Unsigned]) -> npt.NDArray[_Unsigned]:
        """A column in the order of the stretches. The values of coalesced collectives are summed."""
        gathered = values.take(self.leaders)
        if len(self._followers):
            np.add.at(gathered, self._led_by, values.take(self._followers))
        return gathered

    def _find_group_changes(self, ring: Table) -> bytes:
        groups = ring["group"].take(self._order)
        return bytes((groups[1:] != groups[:-1]).data)


def _fingerprints(calls: Words, kinds: _Indices, roots: Words) -> Words:
    """The high half covers the arguments that must be equal. The low half covers the shape, which may differ."""
    position = calls[:, _BATCH] & _HIGH_HALF
    mixed = ((calls[:, _DESCRIPTION] & _DTYPE_REDUCTION_ROUTE) + _MEETS.take(kinds)) * _ODD[1]
    mixed += calls[:, _COUNT] * _ODD[2] + roots
    mixed ^= mixed >> np.uint64(29)
    weight = (position >> np.uint64(31)) + np.uint64(1)
    # A shape keeps 24 bits, so that the sum over a batch rarely carries into the high half.
    shapes = (calls[:, _SHAPE_SITE] * weight >> np.uint64(8)) & np.uint64(0xFFFFFF)
    return (mixed * weight * _ODD[3] & _HIGH_HALF) | shapes
