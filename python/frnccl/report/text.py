"""A verdict as text, which stays a screen long however large the job is.

Only the first line begins with `[frnccl]`, and there the kind is followed by `rank` only if it has culprits.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from frnccl.analysis.verdict import Kind, ProcessState, RankStatus
from frnccl.report.names import (
    counted,
    format_names,
    format_operation,
    format_ranks,
    format_seconds,
    group_name,
    headline_of,
    name_ranks,
)
from frnccl.report.places import format_place, format_purpose, format_stack
from frnccl.report.rows import (
    CALLERS_SHOWN,
    LABEL_WIDTH,
    Row,
    call_in_full,
    call_rows,
    join_lines,
    lay_out,
    warning_rows,
)
from frnccl.trace.frames import user_frames

if TYPE_CHECKING:
    from frnccl.report.verdict import Component, EarlierIncident, Finding, Side, Verdict


_CULPRITS_LISTED = 16
_FINDINGS_SHOWN = 3
_SIDES_SHOWN = 4
_COMPONENTS_SHOWN = 4
_WAITS_SHOWN = 4
_EARLIER_SHOWN = 3
_ABSENCES = (Kind.MISSING_RANK, Kind.DEAD_RANK, Kind.STALLED_RANK, Kind.DEVICE_FAULT)


def render_text(verdict: Verdict, *, stall: bool = False, label: str = "") -> str:
    """With `stall`, as a suspicion about a job that carries on. A `label` stands in the place of the kind."""
    findings = verdict.findings
    lines = [_stall_headline(verdict) if stall else f"[frnccl] {label or verdict.kind}: {_headline(verdict)}"]
    for number, finding in enumerate(findings[:_FINDINGS_SHOWN], 1):
        if len(findings) > 1:
            lines.append(f"  ({number}) {finding.kind}: {_statement(verdict, finding)}")
        lines += lay_out(finding_rows(verdict, finding, advise=number == 1))
    if len(findings) > _FINDINGS_SHOWN:
        lines.append(f"  and {len(findings) - _FINDINGS_SHOWN:,} more findings, in --json")
    return join_lines([*lines, *lay_out(_closing_rows(verdict))])


def _headline(verdict: Verdict) -> str:
    if not verdict.findings:
        return f"no fault in the traces of {counted(verdict.traces, 'rank')}"
    if len(verdict.findings) == 1 or not verdict.culprits:
        return _statement(verdict, verdict.findings[0])
    return f"{_subject(verdict, verdict.culprits)} at fault, in {len(verdict.findings):,} findings"


def _stall_headline(verdict: Verdict) -> str:
    finding = verdict.findings[0]
    if len(verdict.findings) == 1 and finding.kind in _ABSENCES:
        return f"[frnccl] stall: waiting for {_culprits(verdict, finding)}, which {finding.summary}"
    return f"[frnccl] stall: suspected {verdict.kind}; {_headline(verdict)}"


def _statement(verdict: Verdict, finding: Finding) -> str:
    if finding.culprits:
        return f"{_culprits(verdict, finding)} {finding.summary}"
    return finding.summary if finding.world == verdict.world else f"in the world {finding.world}, {finding.summary}"


def _culprits(verdict: Verdict, finding: Finding) -> str:
    if finding.world == verdict.world:
        return _subject(verdict, finding.culprits)
    return f"in the world {finding.world}, {name_ranks(finding.culprits)}"


def _subject(verdict: Verdict, ranks: Sequence[int]) -> str:
    """Ranks are listed one by one, without ranges, for the tools that read them from a log."""
    statuses = [verdict.ranks[rank] for rank in ranks if rank < len(verdict.ranks)]
    if len(ranks) == 1:
        facts = _process_facts(statuses[0]) if statuses else ""
        return f"rank {ranks[0]} ({facts})" if facts else f"rank {ranks[0]}"
    text = f"ranks {', '.join(map(str, ranks[:_CULPRITS_LISTED]))}"
    if len(ranks) > _CULPRITS_LISTED:
        text += f" and {len(ranks) - _CULPRITS_LISTED:,} more"
    hosts = format_names((status.host for status in statuses if status.host), 3)
    return f"{text} ({hosts})" if hosts else text


def _process_facts(status: RankStatus) -> str:
    if status.host is None:
        return ""
    state = "" if status.ending else f", {status.state.replace('_', ' ')}"
    return f"{status.host}, pid {status.pid}{state}"


def finding_rows(verdict: Verdict, finding: Finding, advise: bool) -> Iterator[Row]:
    """Yields what there is to say of a finding below its headline, as labels and values."""
    if finding.parted:
        theirs, own = finding.parted
        if theirs.operation and own.operation:
            yield "stacks parted", f"earlier, at {format_operation(theirs.operation)}: rank {own.ranks[0]} {own.value}"
            yield "", f"it called from {format_place(own.operation, [theirs.operation])}"
            yield "", f"the others from {format_place(theirs.operation, [own.operation])}"
    if finding.culprits and finding.world == verdict.world:
        status = verdict.ranks[finding.culprits[0]]
        if finding.kind in _ABSENCES:
            yield from _whereabouts(status, finding)
        yield from _exception_rows(status, finding)
    for side in finding.sides[:_SIDES_SHOWN]:
        yield describe_side(side, finding)
    if finding.operation and not any(side.operation for side in finding.sides):
        own_call = finding.operation.rank in finding.culprits or not finding.culprits
        yield from call_rows("called at" if own_call else "others call it", finding.operation)
    yield from _capture_rows(finding)
    yield from _component_rows(finding.components)
    for note in finding.notes:
        yield "note", note
    if finding.advice and advise:
        yield "try", finding.advice


def _exception_rows(status: RankStatus, finding: Finding) -> Iterator[Row]:
    """The culprit's own exception, unless another line has it. A call from an exit handler may be the fault's form."""
    if not status.raised or finding.reason == "raised_and_lives_on":
        return
    if status.state is not ProcessState.RAISED:
        yield "exception", f"rank {status.rank} is dealing with {headline_of(status.raised)}"
    elif finding.kind not in _ABSENCES:
        yield "exception", f"rank {status.rank} raised {headline_of(status.raised)}"


def _component_rows(components: Sequence[Component]) -> Iterator[Row]:
    """A link between hosts is listed once for each end, and its name has both."""
    places = {
        (part.type, part.id if "<->" in (part.id or "") else f"{part.id or ''} on {part.host}".lstrip()): part.evidence
        for part in components
    }
    for (label, place), evidence in list(places.items())[:_COMPONENTS_SHOWN]:
        yield label, f"{place}: {evidence}"
    if len(places) > _COMPONENTS_SHOWN:
        yield "", f"and {len(places) - _COMPONENTS_SHOWN:,} more, in --json"


def _capture_rows(finding: Finding) -> Iterator[Row]:
    """Where the replayed operations were captured. The rows above show where their graphs were replayed."""
    operations = [side.operation for side in finding.sides[:_SIDES_SHOWN]] or [finding.operation]
    for operation in filter(None, operations):
        if operation.replay and operation.replay.capture_stack:
            whose = f", on rank {operation.rank}" if finding.sides else ""
            yield "captured at", format_stack(operation.replay.capture_stack, callers=CALLERS_SHOWN) + whose


def _whereabouts(status: RankStatus, finding: Finding) -> Iterator[Row]:
    who = "it" if len(finding.culprits) == 1 else f"rank {status.rank}"
    last, running = status.last_operation, status.ending is None and status.state is not ProcessState.FROZEN
    idle = f", {format_seconds(last.age_s)} after its last call" if last and last.age_s and running else ""
    if status.stack:
        step = "" if status.step is None else f", in step {status.step:,}"
        place = format_stack(status.stack, callers=CALLERS_SHOWN)
        yield f"{who} is now at" if running else f"{who} was at", f"{place}{step}{idle}"
    if last:
        site = f", at {format_place(last)}" if last.stack and not status.stack else ""
        yield "its last op", f"{format_operation(last)}, {last.state.replace('_', ' ')}{site}"
    if status.ending and status.ending not in finding.summary:
        yield "afterwards", f"{who} {status.ending}"


def describe_side(side: Side, finding: Finding) -> Row:
    """A short label for its ranks, and what they did."""
    if len(label := name_ranks(side.ranks, 4)) <= LABEL_WIDTH:
        return label, _side_in_words(side, finding)
    return counted(len(side.ranks), "rank"), f"({format_ranks(side.ranks, 4)}) {_side_in_words(side, finding)}"


def _side_in_words(side: Side, finding: Finding) -> str:
    operation = side.operation
    if operation is None:
        return side.value
    if finding.kind in (Kind.DEADLOCK, Kind.P2P_UNMATCHED):
        text = f"in {format_operation(operation)}, {side.value}"
    elif finding.kind is Kind.DATA_MISMATCH:
        text = side.value
    else:
        text = call_in_full(operation)
    others = [other.operation for other in finding.sides[:_SIDES_SHOWN] if other.operation]
    text += f", {purpose}" if (purpose := format_purpose(operation)) else ""
    # A line that all sides share may be a helper's, and then only its callers say what the call is for.
    is_shared = all(user_frames(other.stack) == user_frames(operation.stack) for other in others)
    place = format_place(operation, others, CALLERS_SHOWN if is_shared else 0)
    return f"{text}, at {place}" if operation.stack else text


def _closing_rows(verdict: Verdict) -> Iterator[Row]:
    if verdict.waiting:
        yield "only waiting", _victims(verdict)
    if verdict.exclude_hosts:
        yield "action", f"restart without {', '.join(verdict.exclude_hosts)}"
    if verdict.earlier:
        yield "survived", "; ".join(map(_incident, verdict.earlier[-_EARLIER_SHOWN:]))
    yield from warning_rows(verdict.warnings)
    more = f"; more: frnccl analyze {verdict.location}" if verdict.location and verdict.findings else ""
    yield "evidence", f"{verdict.traces:,} of {verdict.world_size:,} ranks{more}"


def _incident(incident: EarlierIncident) -> str:
    culprits = f" of {name_ranks(incident.culprits, 4)}" if incident.culprits else ""
    return f"{incident.kind}{culprits}" + (f", at {incident.time}" if incident.time else "")


def _victims(verdict: Verdict) -> str:
    unlisted, parts = set(verdict.waiting), list[str]()
    for wait in verdict.waits:
        if len(parts) == _WAITS_SHOWN or not unlisted:
            break
        if ranks := [rank for rank in wait.ranks if rank in unlisted]:
            unlisted.difference_update(ranks)
            blockers = f"for {format_ranks(wait.waiting_for, 3)}, " if wait.waiting_for else ""
            parts.append(f"{format_ranks(ranks, 4)} ({blockers}on {group_name(wait.operation.group)})")
    if unlisted:
        parts.append(f"and {len(unlisted):,} more" if parts else format_ranks(sorted(unlisted)))
    return ", ".join(parts)
