"""Rows of many ranks as one table, so that a step of the analysis costs one pass and not one call for each rank."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from frnccl.analysis.index.channels import COLLECTIVES, CONNECTS, IS_TRANSFER, SPLITS, TRANSFERS, Channel
from frnccl.trace.layout import Op, Table

Indices = npt.NDArray[np.intp]

MembersOf = Callable[[int], Sequence[int]]
"""Returns a group's global ranks in order of group rank, or none if that order is unknown."""

_ODD = np.uint64(0x9E3779B97F4A7C15)
_CHANNEL_KINDS = np.full(256, COLLECTIVES)
_CHANNEL_KINDS[[Op.SEND, Op.RECV, Op.SPLIT, Op.CONNECT]] = TRANSFERS, TRANSFERS, SPLITS, CONNECTS


class RankRows(NamedTuple):
    ranks: Indices
    """The rank of each row."""
    rows: Table

    def select(self, positions: Indices) -> RankRows:
        # NumPy copies rows that have named fields one field at a time, and opaque rows at once.
        opaque = self.rows.view((np.void, self.rows.itemsize))
        return RankRows(self.ranks.take(positions), opaque.take(positions).view(self.rows.dtype))


class Numbered(NamedTuple):
    """The channels of some rows."""

    numbers: Indices
    """For each row, a position in `channels`."""
    channels: list[Channel]
    """In order of their first rows."""

    def group_rows(self) -> tuple[Indices, Indices]:
        """Returns the rows' positions, channel after channel, and the edges between the channels in that order."""
        order = self.numbers.argsort(kind="stable")
        return order, self.numbers.take(order).searchsorted(np.arange(len(self.channels) + 1))


def stack(tables: Mapping[int, Table], row: np.dtype[np.void]) -> RankRows:
    """Returns the ranks' tables, one after the other."""
    ranks = np.repeat(np.array(list(tables), np.intp), list(map(len, tables.values())))
    return RankRows(ranks, np.frombuffer(b"".join(map(np.ndarray.tobytes, tables.values())), row))


def first_of_each(*columns: npt.NDArray[np.integer[Any]]) -> Indices:
    """Returns, in order, the positions of the rows that repeat no earlier one."""
    return np.sort(np.unique(_hash(*columns), return_index=True)[1])


def number_channels(calls: RankRows, members_of: MembersOf) -> Numbered:
    """Names each row's channel, as RunIndex.channel does, from its group, kind, device, peer and tag."""
    ranks, rows = calls
    kinds = rows["kind"]
    transfers = np.flatnonzero(IS_TRANSFER.take(kinds))
    own, sent = ranks.take(transfers), kinds.take(transfers) == Op.SEND
    peers = _global_ranks(rows["group"].take(transfers), rows["peer"].take(transfers), members_of)
    sources, destinations, tags = np.full(len(rows), -1), np.full(len(rows), -1), np.zeros(len(rows), np.intp)
    sources[transfers], destinations[transfers] = np.where(sent, own, peers), np.where(sent, peers, own)
    tags[transfers] = rows["tag"].take(transfers)

    names = rows["group"], rows["device"], _CHANNEL_KINDS.take(kinds), sources, destinations, tags
    _, firsts, numbers = np.unique(_hash(*names), return_index=True, return_inverse=True)
    order = firsts.argsort()
    channels = map(Channel._make, zip(*(name.take(firsts[order]).tolist() for name in names), strict=True))
    return Numbered(order.argsort().take(numbers), list(channels))


def _global_ranks(groups: npt.NDArray[np.uint64], group_ranks: npt.NDArray[np.int32], members_of: MembersOf) -> Indices:
    """-1 where there is none."""
    uids, which = np.unique(groups, return_inverse=True)
    members = [members_of(uid) for uid in uids.tolist()]
    sizes = np.array([len(ranks) for ranks in members], np.intp)
    everyone = np.fromiter(chain(chain.from_iterable(members), [-1]), np.intp)
    is_member = (group_ranks >= 0) & (group_ranks < sizes.take(which))
    return everyone.take(np.where(is_member, (sizes.cumsum() - sizes).take(which) + group_ranks, -1))


def _hash(*columns: npt.NDArray[np.integer[Any]]) -> npt.NDArray[np.uint64]:
    """Returns 64 bits for each row. Sorting those is many times as fast as sorting by all columns."""
    keys = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        keys += column.astype(np.uint64)
        keys *= _ODD
        keys ^= keys >> np.uint64(29)
    return keys
