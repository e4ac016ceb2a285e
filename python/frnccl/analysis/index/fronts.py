"""Each rank's first unfinished record on each of its channels, found for all ranks at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np
import numpy.typing as npt

from frnccl.analysis.index.channels import Channel
from frnccl.analysis.index.rank_rows import Numbered, RankRows, first_of_each, number_channels, stack
from frnccl.analysis.index.run_index import RunIndex
from frnccl.trace.layout import RECORD, Table
from frnccl.trace.record import Record, record_in

_CALL_FIELDS = ("group", "kind", "device", "peer", "tag")
_RANKS_AT_ONCE = 256


class Fronts:
    """A table in order of rank, and then of id. Its rows become objects only when asked for."""

    ranks: list[int]
    records: Table

    def __init__(self, index: RunIndex, ranks: Iterable[int], wanted: Callable[[Table], npt.NDArray[np.bool_]]) -> None:
        calls = _first_calls({rank: index.unfinished[rank] for rank in ranks}, wanted)
        numbers, self._channels = number_channels(calls, index.listed_members)
        rows = first_of_each(calls.ranks, numbers)
        owners, self.records = calls.select(rows)
        self.ranks, self._bytes = owners.tolist(), self.records.view(np.uint8).data
        self._numbers = numbers.take(rows)
        self._order, self._edges = Numbered(self._numbers, self._channels).group_rows()
        self._number_of = {channel: number for number, channel in enumerate(self._channels)}
        self._rows_on: dict[Channel, dict[int, int]] = {}

    def record(self, row: int) -> Record:
        return record_in(self._bytes, row)

    def channel(self, row: int) -> Channel:
        return self._channels[self._numbers.item(row)]

    def find(self, channel: Channel, rank: int) -> Record | None:
        row = self._rows(channel).get(rank)
        return None if row is None else self.record(row)

    def on(self, channel: Channel) -> dict[int, Record]:
        return {rank: self.record(row) for rank, row in self._rows(channel).items()}

    def channels_by(self, field: str) -> list[Channel]:
        """Returns the channels, in order of the least value that their records have in a field."""
        numbers = self._numbers.take(self.records[field].argsort(kind="stable"))
        return [self._channels[number] for number in numbers.take(first_of_each(numbers)).tolist()]

    def _rows(self, channel: Channel) -> dict[int, int]:
        """Returns each rank's row."""
        if (number := self._number_of.get(channel)) is None:
            return {}
        if channel not in self._rows_on:
            rows = self._order[self._edges.item(number) : self._edges.item(number + 1)].tolist()
            self._rows_on[channel] = {self.ranks[row]: row for row in rows}
        return self._rows_on[channel]


def _first_calls(tables: dict[int, Table], wanted: Callable[[Table], npt.NDArray[np.bool_]]) -> RankRows:
    """Returns each rank's first wanted record of each call. A few ranks at a time bound the memory."""
    ranks, parts = list(tables), []
    for first in range(0, len(ranks) + 1, _RANKS_AT_ONCE):
        some = stack({rank: tables[rank] for rank in ranks[first : first + _RANKS_AT_ONCE]}, RECORD)
        rows = np.flatnonzero(wanted(some.rows))
        columns = (some.ranks, *(some.rows[name] for name in _CALL_FIELDS))
        parts.append(some.select(rows.take(first_of_each(*(column[rows] for column in columns)))))
    records = np.frombuffer(b"".join([part.rows.tobytes() for part in parts]), RECORD)
    return RankRows(np.concatenate([part.ranks for part in parts]), records)
