"""The channels on which ranks' records meet, and what each kind of operation promises."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from frnccl.trace.layout import LIFECYCLE, Op

SYNCHRONIZING = frozenset(
    {
        Op.ALL_REDUCE,
        Op.ALL_GATHER,
        Op.ALL_GATHER_INTO_TENSOR,
        Op.REDUCE_SCATTER,
        Op.REDUCE_SCATTER_TENSOR,
        Op.BARRIER,
        Op.MONITORED_BARRIER,
    }
)
"""Operations that no rank can finish before all have entered."""

SAME_EVERYWHERE = frozenset({Op.ALL_REDUCE, Op.ALL_GATHER, Op.ALL_GATHER_INTO_TENSOR, Op.BROADCAST, Op.SEND, Op.RECV})
"""Operations that leave the same bytes on all their ranks."""

ALL_TO_ALL = frozenset({Op.ALL_TO_ALL, Op.ALL_TO_ALL_SINGLE})

ALIASES: dict[int, int] = {
    Op.ALL_GATHER_INTO_TENSOR: Op.ALL_GATHER,
    Op.REDUCE_SCATTER_TENSOR: Op.REDUCE_SCATTER,
    Op.ALL_TO_ALL_SINGLE: Op.ALL_TO_ALL,
    Op.RECV: Op.SEND,
}
"""Kinds that rightly meet another kind."""

COLLECTIVES, TRANSFERS, SPLITS, CONNECTS = range(4)


class Channel(NamedTuple):
    """One sequence of numbers, named alike by all its ranks. A pair's sends and receives are one channel."""

    group: int
    device: int
    kind: int = COLLECTIVES
    source: int = -1
    """A global rank. Also -1 for a receive from any source."""
    destination: int = -1
    tag: int = 0


def kind_table(kinds: frozenset[Op]) -> npt.NDArray[np.bool_]:
    """Indexed by a column of kinds, says which are among `kinds`."""
    table = np.zeros(256, dtype=bool)
    table[list(kinds)] = True
    return table


IS_LIFECYCLE = kind_table(LIFECYCLE)
IS_TRANSFER = kind_table(frozenset({Op.SEND, Op.RECV}))
IS_SYNCHRONIZING = kind_table(SYNCHRONIZING)
