"""Each rank's first unfinished record on each of its channels, found for all ranks at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np
import numpy.typing as npt

from frnccl.analysis.index.channels import Channel
from frnccl.analysis.index.rank_rows import RankRows, first_of_each, number_channels, stack
from frnccl.analysis.index.run_index import RunIndex
from frnccl.trace.layout import RECORD, Table
from frnccl.trace.record import Record, record_in

_CALL_FIELDS = ("group", "kind", "device", "peer", "tag")
_RANKS_AT_ONCE = 256


class Fronts:
    """A table in order of rank, and then of id. Its rows become objects only when asked for."""

    ranks: list[int]
    channels: list[Channel]
    records: Table

    def __init__(self, index: RunIndex, ranks: Iterable[int], wanted: Callable[[Table], npt.NDArray[np.bool_]]) -> None:
        calls = _first_calls({rank: index.unfinished[rank] for rank in ranks}, wanted)
        numbers, channels = number_channels(calls, index.listed_members)
        rows = first_of_each(calls.ranks, numbers)
        owners, records = calls.select(rows)
        self._bytes = records.tobytes()
        self.ranks, self.records = owners.tolist(), np.frombuffer(self._bytes, RECORD)
        self.channels = [channels[number] for number in numbers.take(rows).tolist()]

    def record(self, row: int) -> Record:
        return record_in(self._bytes, row)

    def find(self, channel: Channel, rank: int) -> Record | None:
        row = self._rows.get(channel, {}).get(rank)
        return None if row is None else self.record(row)

    def on(self, channel: Channel) -> dict[int, Record]:
        return {rank: self.record(row) for rank, row in self._rows[channel].items()}

    @cached_property
    def _rows(self) -> dict[Channel, dict[int, int]]:
        rows: dict[Channel, dict[int, int]] = {channel: {} for channel in dict.fromkeys(self.channels)}
        for row, (channel, rank) in enumerate(zip(self.channels, self.ranks, strict=True)):
            rows[channel][rank] = row
        return rows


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
