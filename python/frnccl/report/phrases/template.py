"""Fills in a phrase's template, as `str.format` does, with the verdict's own formats.

| Field | Gives |
|---|---|
| An Operation, a GroupInfo, a Fact or a Fault | Its words |
| `{x:call}` | An operation without its group |
| `{x:purpose}` | An operation, after what DDP or FSDP made it for |
| `{x:place}` | Where a call was made |
| `{x:path}` | The same, with its callers |
| `{x:thread}` | The thread that made a call |
| `{x:line}` | `train.py:31`, of a frame or a block |
| `{x:places}` | The first of some merged stacks |
| `{x:ranks}` | `rank 3` or `ranks 0-7` |
| `{x:seconds}` | A duration, from nanoseconds |
| `{x:signal}` | `SIGTERM`, from its number |
| `{x:headline}` | The first line of a message, cut short |
| `{x:site}` | The innermost of the user's frames in a stack. Only autograd's calls have none. |
| `{x:names}` | The first few of some names |
| `{x:count call}` | `1 call` or `2 calls` |

Text from a job goes in as a field and never into the template, where a brace would break it.
"""

from __future__ import annotations

import signal
from collections.abc import Callable, Mapping
from string import Formatter
from typing import Any, NamedTuple

from frnccl.analysis.findings import Fact, Fault
from frnccl.analysis.verdict import GroupInfo, Operation
from frnccl.report import names, places
from frnccl.report.idle import describe_place
from frnccl.trace.frames import short_path, user_frames

FactPhrase = str | Callable[..., str]
"""A function gets the fact's values by name."""


class Phrase(NamedTuple):
    """Its fields are the fault's `operation`, `culprits`, `sides` and `facts`. `{never}` is `has not` in a stall."""

    summary: str | Callable[[Fault], str]
    advice: str | Callable[[Fault], str] = ""


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


_FORMATS: dict[str, Callable[[Any], str]] = {
    "call": names.format_call,
    "purpose": places.format_with_purpose,
    "place": places.format_place,
    "path": lambda operation: places.format_place(operation, callers=3),
    "thread": lambda operation: f"thread {operation.thread}" if operation.thread else "the main thread",
    "line": lambda place: f"{short_path(place.file)}:{place.line}",
    "places": lambda stacks: "; ".join(map(describe_place, stacks[:2])),
    "ranks": lambda ranks: names.name_ranks(ranks, 4),
    "seconds": lambda nanoseconds: names.format_seconds(nanoseconds / 1e9),
    "signal": _signal_name,
    "headline": names.headline_of,
    "site": lambda stack: names.format_frame(user_frames(stack)[0]) if stack else "backward()",
    "names": names.format_names,
}


class _Filler(Formatter):
    def __init__(self, nested: Callable[[Fact | Fault], str]) -> None:
        self._nested = nested

    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec in _FORMATS:
            return _FORMATS[format_spec](value)
        if format_spec.startswith("count "):
            return names.counted(value, format_spec.removeprefix("count "))
        if isinstance(value, Operation):
            return names.format_operation(value)
        if isinstance(value, GroupInfo):
            return names.format_group(value)
        return self._nested(value) if isinstance(value, Fact | Fault) else format(value, format_spec)


def fill(template: str, values: Mapping[str, Any], nested: Callable[[Fact | Fault], str]) -> str:
    """`nested` gives the words for a value that has a phrase of its own."""
    return _Filler(nested).vformat(template, (), values)
