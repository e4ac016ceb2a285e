"""Dismisses the mismatches of ranks that were being stopped. A signal handler runs at any point of a step."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from frnccl.analysis.findings import Fault
from frnccl.analysis.hang.deaths import Deaths
from frnccl.analysis.index.run_index import RunIndex
from frnccl.analysis.mismatch.arguments import Mismatch
from frnccl.analysis.thresholds import RANKS_WITH_HISTORY
from frnccl.analysis.verdict import Kind


def follows_a_timeout(index: RunIndex, deaths: Deaths, mismatch: Mismatch) -> bool:
    """Returns whether a mismatch arose only as the launcher cleared up after a timeout, and so explains no wait."""
    return bool(deaths.timeouts and deaths.requests.asked) and _agree_but_for(deaths.is_past_the_end, index, mismatch)


def unless_stopping(index: RunIndex, deaths: Deaths, mismatch: Mismatch) -> Fault:
    """Returns a mismatch's fault. It is only a warning if the calls that came before any request to stop agree."""
    fault = mismatch.fault
    if (deaths.stopped_from_outside or deaths.crashed) and _agree_but_for(deaths.requests.precedes, index, mismatch):
        return replace(fault, reason=fault.reason._replace(kind=Kind.HEALTHY))
    return fault


def _agree_but_for(is_late: Callable[[int, int], bool], index: RunIndex, mismatch: Mismatch) -> bool:
    """Returns whether all sides but one made their calls late. `is_late` takes a rank and a time on its clock."""

    def called_late(rank: int) -> bool:
        return any(is_late(rank, call.created_ns) for call in index.find(rank, mismatch.channel, mismatch.seq))

    are_late = [all(map(called_late, side.ranks[:RANKS_WITH_HISTORY])) for side in mismatch.fault.sides]
    return any(are_late) and are_late.count(False) < 2
