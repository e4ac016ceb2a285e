"""A list whose items are made when they are read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar, overload

_Item = TypeVar("_Item")


class LazyList(Sequence[_Item]):
    def __init__(self, length: int, make: Callable[[int], _Item]) -> None:
        self._positions, self._make = range(length), make

    def __len__(self) -> int:
        return len(self._positions)

    def __iter__(self) -> Iterator[_Item]:
        return map(self._make, self._positions)

    @overload
    def __getitem__(self, where: int) -> _Item: ...

    @overload
    def __getitem__(self, where: slice) -> list[_Item]: ...

    def __getitem__(self, where: int | slice) -> _Item | list[_Item]:
        if isinstance(where, slice):
            return list(map(self._make, self._positions[where]))
        return self._make(self._positions[where])
