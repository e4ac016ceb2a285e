"""A diagnosis in words: the verdict that users get. Field names are those of the JSON in docs/verdicts.md."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta, timezone
from functools import cache

from frnccl.analysis.findings import Diagnosis, Fault, FaultyPart, RankSet
from frnccl.analysis.lazy_list import LazyList
from frnccl.analysis.verdict import Action, Basis, Kind, Operation, RankStatus, Wait
from frnccl.report.phrases import advise, say, summarize
from frnccl.report.text import render_text


@dataclass(frozen=True, slots=True)
class Side:
    """Ranks that did the same thing, with one of them as the example."""

    ranks: tuple[int, ...]
    value: str
    operation: Operation | None = None


@dataclass(frozen=True, slots=True)
class Component:
    """Hardware at fault."""

    type: str
    host: str | None
    id: str | None
    evidence: str


@dataclass(frozen=True, slots=True)
class Finding:
    kind: Kind
    culprits: tuple[int, ...]
    summary: str
    """What the culprits did, as a phrase with no subject. With no culprit, a sentence."""
    operation: Operation | None = None
    """Where it went wrong, as a rank that is not at fault recorded it, if there is one."""
    sides: tuple[Side, ...] = ()
    """For a disagreement: the largest side first."""
    parted: tuple[Side, ...] = ()
    """The first call at which a culprit's stack left the others', if that was earlier: theirs, then its own."""
    notes: tuple[str, ...] = ()
    advice: str = ""
    reason: str = "unexplained"
    basis: Basis = Basis.OBSERVED
    components: tuple[Component, ...] = ()
    world: str | None = None


@dataclass(frozen=True, slots=True)
class EarlierIncident:
    kind: Kind
    culprits: tuple[int, ...]
    time: str | None


@dataclass(frozen=True)
class Verdict:
    kind: Kind
    culprits: list[int]
    waiting: list[int]
    findings: list[Finding]
    """The earliest first."""
    warnings: list[str]
    waits: Sequence[Wait]
    ranks: Sequence[RankStatus]
    """One for each rank of the job, in order."""
    world_size: int
    traces: int
    """How many ranks' traces were read."""
    location: str
    action: Action = Action.NONE
    exclude_hosts: list[str] = field(default_factory=list)
    earlier: list[EarlierIncident] = field(default_factory=list)
    time: str | None = None
    world: str | None = None
    """The name of the run that these fields describe."""
    stragglers: list[int] = field(default_factory=list)
    """The ranks that were persistently late, even if something worse has happened since. The latest first."""

    def __str__(self) -> str:
        return render_text(self)


def put_into_words(diagnosis: Diagnosis, *, ongoing: bool = False) -> Verdict:
    """Returns the verdict, whose ranks and waits are lists. With `ongoing`, it speaks of a job that may carry on."""
    verdict = outline(diagnosis, ongoing=ongoing)
    return replace(verdict, waits=list(verdict.waits), ranks=list(verdict.ranks))


def outline(diagnosis: Diagnosis, *, ongoing: bool = False) -> Verdict:
    """As put_into_words, but each rank and each wait is described only when it is read."""
    say_once = cache(say)

    def status_of(rank: int) -> RankStatus:
        status, ending = diagnosis.ranks[rank], diagnosis.endings.get(rank)
        return replace(status, ending=say_once(ending)) if ending else status

    return Verdict(
        kind=diagnosis.faults[0].reason.kind if diagnosis.faults else Kind.HEALTHY,
        culprits=diagnosis.culprits,
        waiting=diagnosis.waiting,
        findings=[_finding(fault, ongoing) for fault in diagnosis.faults],
        warnings=list(map(say, diagnosis.warnings)),
        waits=diagnosis.waits,
        ranks=LazyList(len(diagnosis.ranks), status_of),
        world_size=len(diagnosis.ranks),
        traces=diagnosis.traces,
        location=diagnosis.location,
        action=diagnosis.action,
        exclude_hosts=diagnosis.exclude_hosts,
        earlier=[EarlierIncident(kind, culprits, iso_time(time_ns)) for kind, culprits, time_ns in diagnosis.earlier],
        time=iso_time(diagnosis.time_ns),
        world=diagnosis.world,
        stragglers=diagnosis.stragglers,
    )


def _finding(fault: Fault, ongoing: bool) -> Finding:
    return Finding(
        kind=fault.reason.kind,
        culprits=fault.culprits,
        summary=summarize(fault, ongoing=ongoing),
        operation=fault.operation,
        sides=tuple(map(_side, fault.sides)),
        parted=tuple(map(_side, fault.parted)),
        notes=tuple(map(say, fault.notes)),
        advice=advise(fault),
        reason=fault.reason.name,
        basis=fault.reason.basis,
        components=tuple(map(_component, fault.components)),
        world=fault.world,
    )


def _component(part: FaultyPart) -> Component:
    return Component(part.type, part.host, part.id, "; ".join(map(say, part.evidence)))


def _side(side: RankSet) -> Side:
    return Side(side.ranks, say(side.value), side.operation)


def iso_time(time_ns: int | None) -> str | None:
    """Returns None for a time that is unknown, or too large to be one."""
    if not time_ns or not 0 < time_ns < 2**63:
        return None
    moment = datetime.fromtimestamp(0, timezone.utc) + timedelta(microseconds=time_ns // 1000)
    return moment.isoformat(timespec="milliseconds")
