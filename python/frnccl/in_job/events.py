"""What the job says at each event, given the traces of all its ranks."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import chain

from frnccl.analysis.findings import Fact
from frnccl.analysis.idleness import find_idleness
from frnccl.analysis.mismatch import nonfinite
from frnccl.analysis.pipeline import diagnose, survey
from frnccl.analysis.thresholds import IDLE_SHARE, MATTERS, SECOND
from frnccl.analysis.verdict import Kind, Operation
from frnccl.in_job.answer import Answer
from frnccl.in_job.event_json import as_event
from frnccl.report.idle import render_idle
from frnccl.report.phrases import say
from frnccl.report.text import render_text
from frnccl.report.verdict import Verdict, outline
from frnccl.trace.activity import Activity
from frnccl.trace.frames import user_frames
from frnccl.trace.layout import Device, Op, Outcome, name_of
from frnccl.trace.model import Run
from frnccl.trace.program_text import read_blocks


def _judge(run: Run, *, stall_known: bool = False) -> Verdict:
    return outline(diagnose(replace(run, read_blocks=read_blocks), stall_known=stall_known), ongoing=stall_known)


def _stall(run: Run, waited_s: float) -> Answer | None:
    verdict = _judge(run, stall_known=True)
    if not verdict.findings or not (verdict.waiting or verdict.waits):
        return None
    waiter, record = _find_waiter(run, verdict)
    text = render_text(verdict, stall=True)
    return Answer(text, as_event(verdict), _subject(verdict), _likeness(verdict), waiter, record)


def _failure(run: Run, waited_s: float) -> Answer | None:
    verdict = _judge(run)
    if verdict.kind in (Kind.HEALTHY, Kind.STRAGGLER):
        return None  # What ended was a rank, a listener or the whole job, and that is no fault.
    return Answer(render_text(verdict), as_event(verdict), _subject(verdict))


def _slow(run: Run, waited_s: float) -> Answer | None:
    diagnosis = diagnose(run)
    verdict = outline(diagnosis)
    if verdict.kind is not Kind.STRAGGLER:
        return None
    # The same ranks are news again once their cost has about doubled.
    doublings = round(math.log2(max(MATTERS, *(fault.facts["share"] for fault in diagnosis.faults))))
    return Answer(render_text(verdict, label="slow"), as_event(verdict), (verdict.culprits, doublings))


def _idle(run: Run, waited_s: float) -> Answer | None:
    """One rank has been idle for `waited_s`. It is news only if no rank of any host has been at work since."""
    idleness = None if run.partial else find_idleness(run.traces, int(waited_s * SECOND * IDLE_SHARE))
    if idleness is None:
        return None
    verdict = as_event(outline(survey(run))) | {"warnings": [say(Fact("idle", idleness=idleness))]}
    last_records = [trace.last_record for _, trace in sorted(run.traces.items())]
    return Answer(render_idle(idleness, run.location), verdict, subject=last_records)


def _nonfinite(run: Run, waited_s: float) -> Answer | None:
    verdict = _judge(run)
    finding = next((finding for finding in verdict.findings if finding.reason in nonfinite.REASONS), None)
    if finding is None:
        return None  # It is an overflow that may yet go away.
    verdict = replace(verdict, kind=finding.kind, culprits=list(finding.culprits), findings=[finding])
    return Answer(render_text(verdict, label="nonfinite"), as_event(verdict), _subject(verdict))


EVENTS: dict[str, Callable[[Run, float], Answer | None]] = {
    "stall": _stall,
    "failure": _failure,
    "slow": _slow,
    "idle": _idle,
    "nonfinite": _nonfinite,
}
"""For each event: a function of the run, and of how long its cause has lasted. It returns None to say nothing."""


def _subject(verdict: Verdict) -> object:
    """Returns who is at fault, and in which operation."""
    operation = verdict.findings[0].operation if verdict.findings else None
    return verdict.culprits, operation and (tuple(operation.group.ranks), operation.name, operation.seq)


def _likeness(verdict: Verdict) -> object:
    """Returns who is late, in which function, and at which line the others wait. Each checkpoint gives the same."""
    operation = verdict.findings[0].operation
    # A checkpoint may be caught in any of its helper functions.
    late = [verdict.ranks[rank] for rank in verdict.culprits]
    places = [user_frames(status.stack)[:1] for status in late if status.activity != Activity.SAVING_CHECKPOINT]
    functions = [(frame.file, frame.function) for frames in places for frame in frames]
    return verdict.kind, verdict.culprits, functions, operation and user_frames(operation.stack)


def _find_waiter(run: Run, verdict: Verdict) -> tuple[int, int]:
    """Returns a rank that waits for the culprits, and the id of its record."""
    first = (finding.operation for finding in verdict.findings[:1])
    for operation in filter(None, chain(first, (wait.operation for wait in verdict.waits))):
        if record := _pending_record(run, operation):
            return operation.rank, record
    return -1, 0


def _pending_record(run: Run, operation: Operation) -> int:
    if operation.rank not in run.traces:
        return 0
    for record in run.traces[operation.rank].unfinished:
        call = (name_of(Op, record["kind"]), record["seq"], name_of(Device, record["device"]))
        if record["outcome"] == Outcome.PENDING and call == (operation.name, operation.seq or 0, operation.device):
            return int(record["id"])
    return 0
