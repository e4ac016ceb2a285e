"""Hashes in DebugMode's log that can be filled in, or taken back, after their call."""

import itertools
import weakref
from typing import Any

import torch
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from frnccl.debug_mode._memory import Region


class _HashTree:
    """`call.log[key]`: the shape of a call's arguments or result, with a hash or None for each leaf."""

    def __init__(self, log: dict[str, Any], key: str, shape: TreeSpec) -> None:
        self._log, self._key, self._shape = log, key, shape
        self._hashes: list[object] = [None] * shape.num_leaves
        log[key] = tree_unflatten(self._hashes, shape)

    def set(self, index: int, value: object) -> None:
        self._hashes[index] = value
        self._log[self._key] = tree_unflatten(self._hashes, self._shape)


class Slot:
    """The place of one tensor's hash. It reads None until it is filled, and for good once it is erased."""

    def __init__(self, tree: _HashTree, index: int) -> None:
        self._tree, self._index = tree, index
        self._erased = False

    def fill(self, value: object) -> None:
        if not self._erased:
            self._tree.set(self._index, value)

    def erase(self) -> None:
        self._erased = True
        self._tree.set(self._index, None)


def add_slots(call: Any, key: str, tree: Any) -> list[tuple[torch.Tensor, Slot]]:
    """Makes room in a call's log for the hash of each tensor in the tree."""
    if call.log is None:
        call.log = {}
    leaves, shape = tree_flatten(tree)
    hashes = _HashTree(call.log, key, shape)
    return [(leaf, Slot(hashes, index)) for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]


class UnreadViews:
    """The hashes of views whose values nothing has read yet.

    Programs slice a buffer before they receive into it. The hashes of those slices describe whatever the buffer held,
    and would make equal runs differ, but only the later write shows that. No memory is kept alive here.
    """

    def __init__(self) -> None:
        self._slots: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[tuple[int, int], list[Slot]]]
        self._slots = weakref.WeakKeyDictionary()

    def add(self, region: Region, slot: Slot) -> None:
        if region.storage is not None:
            self._slots.setdefault(region.storage, {}).setdefault((region.start, region.stop), []).append(slot)

    def use(self, arguments: list[Region], overwritten: list[bool]) -> None:
        """An operator is about to read some of its arguments, and then to overwrite the others."""
        for region, is_overwritten in zip(arguments, overwritten, strict=True):
            if not is_overwritten:
                self._read(region)
        for region in itertools.compress(arguments, overwritten):
            self._overwrite(region)

    def _read(self, region: Region) -> None:
        """Views that lie wholly in the region have mattered, so their hashes stay."""
        views = self._views_of(region)
        for start, stop in list(views):
            if region.start <= start and stop <= region.stop:
                views.pop((start, stop), None)

    def _overwrite(self, region: Region) -> None:
        views = self._views_of(region)
        for start, stop in list(views):
            if max(start, region.start) < min(stop, region.stop):
                for slot in views.pop((start, stop), []):
                    slot.erase()

    def _views_of(self, region: Region) -> dict[tuple[int, int], list[Slot]]:
        return {} if region.storage is None else self._slots.get(region.storage, {})
