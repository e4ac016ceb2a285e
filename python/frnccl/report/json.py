"""A verdict or a difference as JSON. docs/verdicts.md describes the fields."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from dataclasses import fields
from functools import cache
from operator import attrgetter
from typing import Any

from frnccl.analysis.diff import Difference
from frnccl.analysis.findings import Fact
from frnccl.analysis.stats.model import Stats
from frnccl.analysis.verdict import GroupInfo
from frnccl.report.names import format_ranks
from frnccl.report.phrases import say
from frnccl.report.verdict import Verdict


def render_json(result: Verdict | Difference | Stats) -> str:
    groups: dict[int, dict[str, Any]] = {}

    def plain(value: Any) -> object:
        if isinstance(value, Fact):
            return say(value)
        if isinstance(value, GroupInfo):
            # Every rank names a group, so a full list of members each time would grow with the square of the job.
            if id(value) not in groups:
                ranks = format_ranks(value.ranks)
                groups[id(value)] = {"name": value.name, "desc": value.desc, "size": len(value.ranks), "ranks": ranks}
            return groups[id(value)]
        names, values_of = _fields(value.__class__)
        return dict(zip(names, values_of(value), strict=True))

    return json.dumps(result, default=plain, check_circular=False)


@cache
def _fields(kind: Any) -> tuple[list[str], Callable[[object], Iterable[object]]]:
    """Returns the names of a dataclass's fields, and a getter of their values. Raises TypeError for any other class."""
    names = [field.name for field in fields(kind)]
    return names, attrgetter(*names)
