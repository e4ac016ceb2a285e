"""The JSON of an event, for verdict.json and FRNCCL_ON_VERDICT."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

from frnccl.report.json import render_json
from frnccl.report.verdict import Verdict

_MOST_RANKS_IN_FULL = 1024
_MOST_DESCRIBED, _LONGEST_LIST = 4, 64
_NEVER_CUT = ("culprits", "exclude_hosts")


def as_event(verdict: Verdict) -> dict[str, Any]:
    """Returns a verdict's JSON. That of a large job is cut, since it goes through the store to every host."""
    if verdict.world_size <= _MOST_RANKS_IN_FULL:
        return dict(json.loads(render_json(replace(verdict, ranks=verdict.ranks[:], waits=verdict.waits[:]))))
    ranks = [verdict.ranks[rank] for rank in verdict.culprits[:_MOST_DESCRIBED]]
    brief = replace(verdict, ranks=ranks, waits=verdict.waits[:_MOST_DESCRIBED])
    return dict(json.loads(render_json(brief), object_hook=_cut_lists), abridged=True)


def _cut_lists(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value[:_LONGEST_LIST] if isinstance(value, list) and name not in _NEVER_CUT else value
        for name, value in fields.items()
    }
