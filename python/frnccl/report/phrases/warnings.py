"""Words for the warnings of a verdict or a difference, and for the doubts in analysis/caveats.py."""

from __future__ import annotations

from collections.abc import Sequence

from frnccl.analysis.findings import Fault
from frnccl.report.phrases.template import FactPhrase, Phrase
from frnccl.trace.frames import user_frames
from frnccl.trace.model import Frame


def _unexplained(fault: Fault) -> str:
    cause = "{message:headline}" if fault.facts["message"] else "no message"
    return f"no record explains the failure on rank {{rank}}: {cause}"


def _bystanders(ranks: Sequence[int], stack: Sequence[Frame]) -> str:
    place = f"; rank {ranks[0]} is at {{stack:site}}" if user_frames(stack) else ""
    return "{ranks:ranks} made no call for long either, though nobody waits there" + place


REASONS = {
    "unexplained": Phrase(_unexplained),
    "recording_off": Phrase("recording was off on {ranks:ranks}", "Run again without FRNCCL_BUFFER_SIZE=0."),
    "unrecorded_wait": Phrase(
        "a wait that frnccl does not record failed on {ranks:ranks}: {message:headline}",
        "See why the other ranks did not come. An frnccl group takes CPU tensors too, and is recorded.",
    ),
    "few_traces": Phrase(
        "the job broke off, and the {traces:count trace} of its {size:,} ranks do not show why",
        "Analyze the traces of all hosts together.",
    ),
}

FACTS: dict[str, FactPhrase] = {
    "from_reader": "{text}",
    "lesser_finding": "{fault}",
    "before_this": "before this, {fault.culprits:ranks} {fault}",
    "no_trace_from": "no trace from {ranks:ranks}",
    "damaged": "{source} is damaged, and what it claims in that place is left out",
    "damaged_balance": "a record of {operation} is damaged: its splits agree with its peers', and their sum does not",
    "early_copies": "the traces of {ranks:ranks} were copied before the others, while the job ran",
    "stopped_from_outside": "the job was stopped from outside: rank {rank} {ending}",
    "common_status": "the ranks finished their operations, and then exited together with status {status}",
    "died_waiting": "rank {rank} {ending}, while it waited. If that wait was harmless, this is what ended the job",
    "cut_short": "the traces of {ranks:ranks} end with operations in flight: killed, or copied while running",
    "harmless_wait": "rank {operation.rank} has been in {operation} for {age_ns:seconds}, which is no stall so far",
    "within_timeout": (
        "apart from this, rank {operation.rank} has been in {operation} for {age_ns:seconds}, well within its timeout"
    ),
    "idle": "no rank has issued or awaited an operation for {idleness.quiet_ns:seconds}: {idleness.places:places}",
    "bystanders": _bystanders,
    "elsewhere": lambda ranks, stack: (
        "Not in that wait: {ranks:ranks}." + " Rank {ranks[0]} was at {stack:site}." * bool(stack)
    ),
    "unanswered": (
        "rank {ranks[0]} issued {sends} sends to rank {ranks[1]} on {group}, which issued {receives} receives"
    ),
    "groups_not_whole": "some groups have ranks whose records are not here, so their times include waiting for those",
    "replays_not_timed": "operations inside CUDA graphs are not timed",
}
