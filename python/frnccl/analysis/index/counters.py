"""How far each rank has come on each channel."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from frnccl.analysis.index.channels import Channel
from frnccl.analysis.index.rank_rows import MembersOf, number_channels, stack
from frnccl.trace.layout import CHANNEL, ChannelKind, Op, Table

CALL_KINDS = np.full(256, Op.ALL_REDUCE, np.uint8)
"""For each ChannelKind, a kind of record that is on such a channel."""
CALL_KINDS[[ChannelKind.SENDS, ChannelKind.RECEIVES, ChannelKind.SPLITS]] = Op.SEND, Op.RECV, Op.SPLIT


class Counters(NamedTuple):
    issued: int
    completed: int
    last_record: int


UNUSED = Counters(0, 0, 0)
"""Those of a rank that has never used a channel."""


class CounterTable(Mapping[Channel, Mapping[int, Counters]]):
    """For each channel, the counters of the ranks that have used it. They become objects only when asked for."""

    def __init__(self, tables: Mapping[int, Table], members_of: MembersOf) -> None:
        stacked = stack(tables, CHANNEL)
        calls = stacked.select(np.arange(len(stacked.ranks)))
        calls.rows["kind"] = CALL_KINDS.take(calls.rows["kind"])
        numbered = number_channels(calls, members_of)
        order, self._starts = numbered.group_rows()
        self._table = stacked.select(order)
        self._numbers = {channel: number for number, channel in enumerate(numbered.channels)}
        self._made: dict[Channel, dict[int, Counters]] = {}

    def __getitem__(self, channel: Channel) -> Mapping[int, Counters]:
        if channel not in self._made:
            number = self._numbers[channel]
            own = slice(*self._starts[number : number + 2].tolist())
            rows = zip(*(self._table.rows[name][own].tolist() for name in Counters._fields), strict=True)
            self._made[channel] = dict(zip(self._table.ranks[own].tolist(), map(Counters._make, rows), strict=True))
        return self._made[channel]

    def __iter__(self) -> Iterator[Channel]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)

    @cached_property
    def completed_by_all(self) -> dict[Channel, int]:
        return self._completed(np.minimum)

    @cached_property
    def completed_by_any(self) -> dict[Channel, int]:
        return self._completed(np.maximum)

    def _completed(self, extreme: np.ufunc) -> dict[Channel, int]:
        counts = extreme.reduceat(self._table.rows["completed"], self._starts[:-1])
        return dict(zip(self._numbers, counts.tolist(), strict=True))
