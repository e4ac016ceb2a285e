"""Grades what was said about a job against what was planted in it."""

from collections import Counter
from dataclasses import dataclass
from enum import IntEnum

import frnccl


class Grade(IntEnum):
    EXACT = 0
    """The right kind, and exactly the planted ranks."""
    UNDECIDED = 1
    """Less than that, but nothing harmful: no culprit, or the right one under another kind."""
    WRONG = 2
    """An innocent rank is named, a healthy job gets a verdict, or a faulty job is called healthy or misfiled."""


@dataclass(frozen=True, order=True)
class Score:
    grade: Grade
    why: str = ""


EXACT = Score(Grade.EXACT)


def score(kind, culprits, kinds, planted, source="analyze"):
    """`kinds` are the right kinds, and `planted` the ranks at fault."""
    why = f"{source} said {kind} {sorted(culprits)}, not {'/'.join(sorted(kinds))} {sorted(planted)}"
    if not set(culprits) <= set(planted):
        return Score(Grade.WRONG, why)
    if kind in kinds and set(culprits) == set(planted):
        return EXACT
    misleads = "healthy" in kinds or (kind not in kinds and kind != "undecided" and not culprits)
    return Score(Grade.WRONG if misleads else Grade.UNDECIDED, why)


def score_traces(folder, kinds, planted, copied_slowly=False):
    """Traces that were copied further apart than a stall lasts cannot show that a job is healthy."""
    try:
        verdict = frnccl.analyze(folder)
        str(verdict)
    except Exception as error:
        return Score(Grade.WRONG, f"analyze raised {error!r}")
    result = score(verdict.kind, verdict.culprits, kinds, planted)
    if verdict.kind == "healthy" and any(r.state == "no_trace" and r.rank in planted for r in verdict.ranks):
        return Score(Grade.UNDECIDED, f"{result.why}, and warned that the one trace with the evidence is unreadable")
    if copied_slowly and [finding.reason for finding in verdict.findings] == ["traces_lacking"]:
        return Score(Grade.UNDECIDED, f"{result.why}, since a rank was waited for long after its trace was copied")
    if [finding.reason for finding in verdict.findings] == ["few_traces"] and 2 * verdict.traces <= verdict.world_size:
        return Score(Grade.UNDECIDED, f"{result.why}, since half of the traces are lost or unreadable")
    return result


class Tally:
    """Counts grades, in all and for each fault."""

    def __init__(self):
        self._counts = Counter()

    def add(self, fault, grade):
        self._counts.update([(fault, grade), ("all", grade)])

    def __getitem__(self, grade):
        return self._counts["all", grade]

    def __str__(self):
        faults = [*sorted({fault for fault, _ in self._counts} - {"all"}), "all"]
        rows = [("fault", *(grade.name.lower() for grade in Grade))]
        rows += [(fault, *(self._counts[fault, grade] for grade in Grade)) for fault in faults]
        return "\n".join("{:20}{:>10}{:>10}{:>10}".format(*row) for row in rows)
