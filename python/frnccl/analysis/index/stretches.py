"""What ranks hold on their channels, as one table for all of them, and the comparison of its rows.

Nearly all ranks hold the same values as another, and nearly all channels repeat the pattern of another. So each value
is kept once, and each pattern is examined once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from frnccl.analysis.index.channels import COLLECTIVES, Channel
from frnccl.analysis.index.rank_rows import MembersOf, RankRows, number_channels
from frnccl.analysis.index.value_table import BalanceTable, Dispute, ValueTable
from frnccl.trace.layout import Table, as_struct

_VALUE_FIELDS = ("arguments", "digests", "balances")

STRETCH = np.dtype(
    [
        ("rank", "<i4"),
        ("group", "<u8"),
        ("kind", "u1"),
        ("device", "u1"),
        ("peer", "<i4"),
        ("tag", "<i4"),
        ("first_seq", "<u8"),
        *((name, "<u4") for name in _VALUE_FIELDS),
    ]
)
"""A rank's consecutive numbers on a channel, which the first record's fields name. The last three are positions in a
list of values: 64-bit words for the arguments and digests, and 32-bit words for the balances."""

_Indices = npt.NDArray[np.intp]
_OPAQUE = np.dtype((np.void, STRETCH.itemsize))
_ROW = as_struct(STRETCH)
_WORD = 8


class Disagreements(NamedTuple):
    arguments: list[Dispute]
    digests: list[Dispute]
    unbalanced: list[tuple[Channel, int]]


class Stretches:
    def __init__(self) -> None:
        self._tables: list[Table] = []
        self._rows = bytearray()
        self._positions: dict[bytes, int] = {b"": 0}

    def add(self, call: tuple[int, ...], arguments: bytes, digests: bytes, balances: bytes) -> None:
        """`call` has the fields of STRETCH up to `first_seq`. The digests and the balances may be empty."""
        self._rows += _ROW.pack(*call, self._keep(arguments), self._keep(digests), self._keep(balances))

    def extend(self, table: Table, values: Sequence[bytes]) -> None:
        """Takes in another's `contents`."""
        positions = np.array([self._keep(value) for value in values], np.uint32)
        table = table.view(_OPAQUE).copy().view(STRETCH)
        for name in _VALUE_FIELDS:
            table[name] = positions.take(table[name])
        self._tables.append(table)

    def contents(self) -> tuple[Table, list[bytes]]:
        tables = [table.view(_OPAQUE) for table in (*self._tables, np.frombuffer(bytes(self._rows), STRETCH))]
        return np.concatenate(tables).view(STRETCH), list(self._positions)

    def keep_only(self, wanted: npt.NDArray[np.bool_]) -> None:
        """Drops the other rows of `contents`, and the values that only they use."""
        table, values = self.contents()
        table = select_rows(table, wanted.nonzero()[0])
        used = set(np.concatenate([table[name] for name in _VALUE_FIELDS]).tolist())
        self._tables, self._rows, self._positions = [], bytearray(), {b"": 0}
        self.extend(table, [value if position in used else b"" for position, value in enumerate(values)])

    def _keep(self, value: bytes) -> int:
        return self._positions.setdefault(value, len(self._positions))


def select_rows(table: Table, positions: _Indices) -> Table:
    return table.view(_OPAQUE).take(positions).view(STRETCH)


def compare(
    table: Table, values: Sequence[bytes], members_of: MembersOf, size_of: Callable[[Channel], int]
) -> Disagreements:
    """Finds the numbers at which a channel's ranks differ. `size_of` counts the ranks that a channel should have."""
    ranks = table["rank"].astype(np.intp)
    numbers, channels = number_channels(RankRows(ranks, table), members_of)
    order = np.lexsort((ranks, numbers))
    starts = numbers[order].searchsorted(np.arange(len(channels) + 1))
    rows = _ByChannel(select_rows(table, order), values, channels, starts)
    return Disagreements(
        list(rows.disputes("arguments")), list(rows.disputes("digests")), list(rows.unbalanced(size_of))
    )


class _ByChannel(NamedTuple):
    """Stretches in order of their channels."""

    table: Table
    values: Sequence[bytes]
    channels: list[Channel]
    starts: _Indices
    """Of each channel's rows, and then their end."""

    def disputes(self, name: str) -> Iterator[Dispute]:
        patterns = np.stack([self.table["first_seq"], self.table[name]], axis=1)
        differs = np.zeros(len(patterns), bool)
        differs[1:] = (patterns[1:] != patterns[:-1]).any(axis=1)
        differs[self.starts[:-1]] = False
        agreeing = set()
        for channel, rows in self._channels_with(differs):
            if (pattern := patterns[rows].tobytes()) in agreeing:
                continue
            table = ValueTable()
            for rank, (first_seq, value) in zip(
                self.table["rank"][rows].tolist(), patterns[rows].tolist(), strict=True
            ):
                if value:
                    table.add(rank, first_seq, self.values[value])
            if disputes := table.disputes(channel):
                yield from disputes
            else:
                agreeing.add(pattern)

    def unbalanced(self, size_of: Callable[[Channel], int]) -> Iterator[tuple[Channel, int]]:
        patterns = np.stack([self.table[name] for name in ("first_seq", "arguments", "balances")], axis=1)
        known: dict[tuple[int, bytes], list[int]] = {}
        for channel, rows in self._channels_with(self.table["balances"] != 0):
            if channel.kind != COLLECTIVES:
                continue
            if (pattern := (size_of(channel), patterns[rows].tobytes())) not in known:
                table = BalanceTable()
                for first_seq, arguments, balances in patterns[rows].tolist():
                    length = len(self.values[arguments]) // _WORD
                    table.add(first_seq, length, np.frombuffer(self.values[balances], np.uint32))
                known[pattern] = table.unbalanced(pattern[0])
            yield from ((channel, seq) for seq in known[pattern])

    def _channels_with(self, marked: npt.NDArray[np.bool_]) -> Iterator[tuple[Channel, slice]]:
        """Yields each channel that has a marked row, with all its rows."""
        chosen = np.unique(self.starts.searchsorted(marked.nonzero()[0], "right") - 1)
        bounds = map(slice, self.starts[chosen].tolist(), self.starts[chosen + 1].tolist())
        return zip([self.channels[number] for number in chosen.tolist()], bounds, strict=True)
