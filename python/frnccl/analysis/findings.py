"""What the analysis finds, as data. report/phrases has the words for each reason and each fact."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from frnccl.analysis.verdict import Action, Basis, Kind, Operation, RankStatus, Wait


@dataclass(frozen=True, init=False)
class Fact:
    """Something to tell the user: a code, and the values that its phrase needs. Equal facts compare equal."""

    code: str
    values: tuple[tuple[str, Any], ...]

    def __init__(self, code: str, **values: Any) -> None:
        object.__setattr__(self, "code", code)
        object.__setattr__(self, "values", tuple(values.items()))


class Reason(NamedTuple):
    """Why a finding was made."""

    name: str
    """The JSON's `reason`. Programs match on it, so it never changes."""
    kind: Kind
    basis: Basis = Basis.OBSERVED


UNEXPLAINED = Reason("unexplained", Kind.UNDECIDED)


class Moment(NamedTuple):
    """A time on the clock of one rank's host."""

    rank: int
    time_ns: int


class RankSet(NamedTuple):
    """Ranks that did the same thing, with one rank's operation as the example."""

    ranks: tuple[int, ...]
    value: Fact
    operation: Operation | None = None


class FaultyPart(NamedTuple):
    """A piece of hardware."""

    type: str
    """`gpu`, `nic` or `link`."""
    host: str | None
    id: str | None
    evidence: tuple[Fact, ...]
    broken: bool = False
    """It was seen to fail, so its host is to be left out. Otherwise it is only a suspect."""


@dataclass(frozen=True)
class Fault:
    """A finding before it is put into words."""

    culprits: tuple[int, ...]
    since: Moment
    operation: Operation | None = None
    """Where it went wrong, as a rank that is not at fault recorded it, if there is one."""
    sides: tuple[RankSet, ...] = ()
    """For a disagreement: the largest side first."""
    parted: tuple[RankSet, ...] = ()
    """The first call at which a culprit's stack left the others', if that was earlier: theirs, then its own."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """What the reason's phrase needs, beyond the fields above."""
    notes: tuple[Fact, ...] = ()
    reason: Reason = UNEXPLAINED
    """For a hang, the table of rules puts it in."""
    components: tuple[FaultyPart, ...] = ()
    lost_hosts: tuple[str, ...] = ()
    """The hosts of which no rank answered the job."""
    world: str | None = None
    """The run whose ranks `culprits` are. The pipeline puts it in."""


class Incident(NamedTuple):
    """Trouble that the job survived."""

    kind: Kind
    culprits: tuple[int, ...]
    time_ns: int


@dataclass(frozen=True)
class Diagnosis:
    """A verdict before it is put into words."""

    faults: list[Fault]
    """The earliest first."""
    culprits: list[int]
    waiting: list[int]
    stragglers: list[int]
    """The ranks that were persistently late, even if something worse has happened since. The latest first."""
    warnings: list[Fact]
    waits: Sequence[Wait]
    ranks: Sequence[RankStatus]
    """These two make an item when it is read. What a large job prints has only a few."""
    endings: Mapping[int, Fact]
    """How each process ended, if it has."""
    traces: int
    location: str
    world: str | None
    """The world that all but `faults` describe."""
    earlier: list[Incident]
    """The oldest first."""
    time_ns: int | None
    """When the trouble began."""
    action: Action
    exclude_hosts: list[str]
