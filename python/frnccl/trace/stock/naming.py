"""Finds each dump's rank. No dump states it, and a file's name may hold a host, a date and a job id as well."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from frnccl.trace.limits import MAX_RANKS
from frnccl.trace.stock.dump import Dump
from frnccl.trace.stock.operations import own_group_rank

NUMBER = re.compile(r"[0-9]+")

_SAYS_RANK = re.compile(r"(?<!local)(?<!local[-_])(?<!node)(?<!node[-_])rank[-_=. ]?$", re.IGNORECASE)
_SUGGESTS_RANK = re.compile(r"(trace|dump|recorder|(?<![a-z])(fr|r))[-_. ]?$", re.IGNORECASE)
_SUGGESTS_OTHER = re.compile(
    r"(node|host|worker|pod|job|run|attempt|pid|step|of|\.bz|\(|[a-z]{2}v)[-_. ]?$", re.IGNORECASE
)


class Placement(NamedTuple):
    rank: int
    series: str
    """The path without the rank."""


def place_dumps(files: Sequence[tuple[str, Dump | None]]) -> list[Placement | None]:
    """Takes each file's name with its dump, if it could be read.

    Names that differ only in their numbers are judged together. The rank is the number that puts each dump inside its
    own groups, then the one called `rank`, then the one that varies most.
    """
    families: dict[str, list[int]] = defaultdict(list)
    for index, (name, _) in enumerate(files):
        families[NUMBER.sub("#", name)].append(index)
    placements: list[Placement | None] = [None] * len(files)
    for indices in families.values():
        family = [files[index] for index in indices]
        field = _choose_field(family)
        for index, (name, dump) in zip(indices, family, strict=True):
            placements[index] = _place(name, dump, field)
    return placements


def _choose_field(family: Sequence[tuple[str, Dump | None]]) -> int | None:
    example = family[0][0]
    numbers = [[int(digits[:20]) for digits in NUMBER.findall(name)] for name, _ in family]
    scores = []
    for field, match in enumerate(NUMBER.finditer(example)):
        values = [row[field] for row in numbers if field < len(row)]
        before, in_base_name = example[: match.start()], "/" not in example[match.end() :]
        says_rank = bool(_SAYS_RANK.search(before))
        if len(values) < len(family) or not (in_base_name or says_rank or len(set(values)) > 1):
            continue
        fitting = sum(_fits(value, dump) for value, (_, dump) in zip(values, family, strict=True))
        hint = bool(_SUGGESTS_RANK.search(before)) - bool(_SUGGESTS_OTHER.search(before))
        scores.append((fitting, says_rank and in_base_name, len(set(values)), says_rank, hint, field))
    return max(scores)[-1] if scores else None


def _place(name: str, dump: Dump | None, field: int | None) -> Placement | None:
    match = None if field is None else list(NUMBER.finditer(name))[field]
    named = int(match[0][:20]) if match else None
    series = f"{name[: match.start()]}*{name[match.end() :]}" if match else name
    if named is not None and _fits(named, dump):
        return Placement(named, series)
    stated = _rank_from_contents(dump) if dump else None
    return None if stated is None else Placement(stated, series)


def _memberships(dump: Dump) -> list[Sequence[int]]:
    # Up to torch 2.14, Gloo lists group ranks under an empty name.
    return [group.members for name, group in dump.groups.items() if name and group.members]


def _fits(rank: int, dump: Dump | None) -> bool:
    if dump is None:
        return rank < MAX_RANKS
    if dump.rank is not None:
        return rank == dump.rank
    return rank < MAX_RANKS and all(rank in members for members in _memberships(dump))


def _rank_from_contents(dump: Dump) -> int | None:
    """In a job with several kinds of parallelism, only one rank belongs to all the groups of a dump."""
    if dump.rank is not None:
        return dump.rank
    candidates = {rank for rank in min(_memberships(dump), key=len, default=()) if _fits(rank, dump)}
    for form in dump.forms:
        position, group = own_group_rank(form), dump.groups.get(form.group_name)
        if len(candidates) > 1 and group and position is not None and position < len(group.members):
            candidates &= {group.members[position]}
    return candidates.pop() if len(candidates) == 1 else None
