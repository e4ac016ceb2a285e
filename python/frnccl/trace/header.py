"""Reads the parts of a trace that describe its process and its groups. It runs for every rank of a large job."""

from __future__ import annotations

import struct
import time
from collections.abc import Callable, Sequence
from dataclasses import fields
from enum import IntEnum
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from frnccl.trace import layout
from frnccl.trace.layout import GROUP, HEADER, FileFlag, GroupFlag
from frnccl.trace.limits import MAX_RANKS
from frnccl.trace.model import Group, Process
from frnccl.trace.readers import Span

_Enum = TypeVar("_Enum", bound=IntEnum)


class Contents(NamedTuple):
    """What a header says of the rest of its trace."""

    rank: int
    world_size: int
    flags: int
    last_record: int
    first_unfinished: int
    groups_used: int
    channels_used: int
    notes: int
    steps: int
    threads_size: int


class Sections(NamedTuple):
    spans: list[Span]
    """In the order of layout.Section."""
    end: int


def _getter(*names: str) -> Callable[[tuple[Any, ...]], Any]:
    return itemgetter(*map((HEADER.names or ()).index, names))


_HEADER, _GROUP = layout.as_struct(HEADER), layout.as_struct(GROUP)
_ENUMS: dict[str, type[IntEnum]] = {
    "stage": layout.Stage,
    "end": layout.End,
    "end_sender": layout.Sender,
    "signal_sender": layout.Sender,
    "observed": layout.Observed,
    "failure": layout.Failure,
}
# A Process has first its texts, then its numbers, and then what _decode returns. It is slow to build from keywords.
_IN_HEADER = [field for field in fields(Process) if field.name in (HEADER.names or ())]
_TEXTS, _NUMBERS = (_getter(*(field.name for field in _IN_HEADER if field.type == kind)) for kind in ("str", "int"))
_CODES = _getter("version", "flags", *_ENUMS)
_CONTENTS, _SECTIONS, _VERSION = _getter(*Contents._fields), _getter("sections", "more_sections"), _getter("version")
_GROUP_RANK_AT: int = dict(GROUP.fields or ())["rank"][1]
_LAST_SIGNAL = 64
_IDLE_ALLOWED = int(GroupFlag.IDLE_ALLOWED)


def parse_header(data: bytes) -> tuple[Contents, Sections, Process]:
    """Raises ValueError, whose message says what is wrong with the file."""
    if not data:
        raise ValueError("the file is empty")
    if not layout.MAGIC.startswith(data[: len(layout.MAGIC)]):
        raise ValueError("not an frnccl trace")
    if len(data) < HEADER.itemsize:
        raise ValueError(f"truncated inside its header, at {len(data)} bytes")
    values = _HEADER.unpack(data)
    if not 1 <= _VERSION(values) <= layout.VERSION:
        raise ValueError(f"format version {_VERSION(values)}, but this frnccl reads {layout.VERSION}: upgrade it")
    contents = Contents._make(_CONTENTS(values))
    if not 0 <= contents.rank < contents.world_size <= MAX_RANKS:
        raise ValueError(f"damaged: it claims rank {contents.rank} of {contents.world_size}")
    described: Any = (*map(_text, _TEXTS(values)), *_NUMBERS(values), *_decode(*_CODES(values)), time.time_ns())
    process = Process(*described)
    if process.end is layout.End.SIGNAL and not 0 < process.end_code <= _LAST_SIGNAL:
        raise ValueError(f"damaged: {process.end_code} is no signal")
    return contents, _parse_sections(*_SECTIONS(values)), process


def parse_groups(slots: bytes, world_size: int, read_members: Callable[[int], bytes | None]) -> dict[int, Group]:
    """Returns the groups by uid. `read_members` looks into the catalog of members. Raises ValueError."""
    groups = {}
    for start in range(0, len(slots), GROUP.itemsize):
        # Without the rank's own place in the group, a slot is the same on most members.
        own = start + _GROUP_RANK_AT
        group, listed = _parse_group(slots[start:own], slots[own + 4 : start + GROUP.itemsize], world_size)
        if listed:
            group = group._replace(members=_parse_members(read_members(listed) or b"", world_size))
        if group.uid:
            groups[group.uid] = group
    return groups


def _text(field: bytes) -> str:
    return _decode_text(field.partition(b"\0")[0]) if field[0] else ""


# The caches below also make equal values of different ranks one object.


@lru_cache(maxsize=256)
def _member(names: type[_Enum], code: int) -> _Enum:
    try:
        return names(code)
    except ValueError:
        raise ValueError(f"damaged: {code} is no {names.__name__}") from None


@lru_cache(maxsize=256)
def _decode(version: int, flags: int, *codes: int) -> tuple[Any, ...]:
    """Returns those fields of a Process that the header holds as codes."""
    known = FileFlag(flags)
    switches = FileFlag.SNAPSHOT in known, FileFlag.RECORDING_OFF not in known
    return *map(_member, _ENUMS.values(), codes), known, *switches, version


@lru_cache(maxsize=256)
def _parse_sections(first: bytes, more: bytes) -> Sections:
    spans = list(struct.iter_unpack("<QQ", first + more))
    return Sections(spans, max([offset + size for offset, size in spans]))


@lru_cache(maxsize=1 << 14)
def _parse_group(before_rank: bytes, after_rank: bytes, world_size: int) -> tuple[Group, int]:
    """Returns the group, and the reference of its members if the catalog lists them."""
    slot = _GROUP.unpack(before_rank + bytes(4) + after_rank)
    uid, parent, timeout_ms, listed, first, stride, size, _, order, state, cpu, cuda, flags, name, desc = slot
    if not uid:
        return Group(0, "", "", ()), 0
    members: Sequence[int] = ()
    if not listed:
        last = first + (size - 1) * stride
        if not (0 < size <= world_size and 0 <= first < world_size and 0 <= last < world_size):
            raise ValueError(f"damaged: a group of {size} ranks, from {first} to {last}")
        members = range(first, first + size * stride, stride) if stride else range(first, first + 1)
    state, idle_allowed = _member(layout.GroupState, state), bool(flags & _IDLE_ALLOWED)
    names = _text(name), _text(desc)
    return Group(uid, *names, members, order, timeout_ms, state, parent, (cpu, cuda), idle_allowed), listed


@lru_cache(maxsize=4096)
def _decode_text(text: bytes) -> str:
    return text.decode(errors="replace")


@lru_cache(maxsize=4096)
def _parse_members(payload: bytes, world_size: int) -> tuple[int, ...]:
    members = struct.unpack_from(f"<{len(payload) // 4}i", payload)
    return members if all(0 <= rank < world_size for rank in members) else ()
