"""The rules that say what is at each end of the wait graph. docs/internals/analyzer.md describes them.

A rule's condition returns a Fault if it holds. Of the rules for an end, the first that holds is the finding.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from frnccl.analysis.findings import Fault, Reason
from frnccl.analysis.hang import absences, cycles, deliveries, devices, replays, stalls, startup
from frnccl.analysis.hang.scene import At, End, Scene
from frnccl.analysis.verdict import Basis, Kind


class Rule(NamedTuple):
    ends: tuple[At, ...]
    condition: Callable[[Scene, End], Fault | None]
    """Its name is the finding's `reason`."""
    kind: Kind
    """HEALTHY dismisses the end, and leaves a warning."""
    basis: Basis

    @property
    def reason(self) -> Reason:
        return Reason(self.condition.__name__, self.kind, self.basis)


_AWAY = (At.ABSENT, At.GONE)
_INSIDE = (At.STUCK, At.NO_RANK)
_OBSERVED, _INFERRED = Basis.OBSERVED, Basis.INFERRED

RULES = (
    Rule(_AWAY, devices.gpu_error, Kind.DEVICE_FAULT, _OBSERVED),
    Rule(_AWAY, devices.nccl_out_of_memory, Kind.DEVICE_FAULT, _OBSERVED),
    Rule(_AWAY, devices.kernel_error, Kind.DEVICE_FAULT, _OBSERVED),
    Rule(_AWAY, devices.nvlink_error, Kind.DEVICE_FAULT, _INFERRED),
    Rule(_AWAY, devices.cuda_error, Kind.DEVICE_FAULT, _OBSERVED),
    Rule((*_AWAY, *_INSIDE), devices.gpu_failed, Kind.DEVICE_FAULT, _OBSERVED),
    Rule(tuple(At), replays.unrecorded_launches, Kind.UNDECIDED, _OBSERVED),
    Rule((At.ABSENT, At.STUCK), replays.unrecorded_replay, Kind.UNDECIDED, _OBSERVED),
    # A rank is right to stay away from an operation that should not have been issued.
    Rule(_AWAY, absences.skipped_answer, Kind.P2P_UNMATCHED, _INFERRED),
    Rule(_AWAY, absences.unusual_transfer, Kind.P2P_UNMATCHED, _INFERRED),
    Rule(_AWAY, absences.unexpected_transfer, Kind.P2P_UNMATCHED, _INFERRED),
    Rule(_AWAY, absences.issued_after_others_finished, Kind.OP_MISMATCH, _INFERRED),
    Rule((At.GONE,), absences.exited_early, Kind.DEAD_RANK, _OBSERVED),
    Rule((At.GONE,), absences.vanished, Kind.DEAD_RANK, _OBSERVED),
    Rule((At.GONE,), absences.aborted_in_its_job, Kind.UNDECIDED, _OBSERVED),
    Rule((At.GONE,), absences.crashed, Kind.DEAD_RANK, _OBSERVED),
    Rule((At.ABSENT,), absences.stopped_with_its_waiters, Kind.HEALTHY, _OBSERVED),
    Rule((At.ABSENT,), absences.stopped_with_its_job, Kind.UNDECIDED, _OBSERVED),
    Rule((At.ABSENT,), absences.raised_and_lives_on, Kind.MISSING_RANK, _OBSERVED),
    Rule((At.ABSENT,), absences.woken_by_a_signal, Kind.MISSING_RANK, _OBSERVED),
    Rule((At.ABSENT,), absences.never_answered, Kind.MISSING_RANK, _OBSERVED),
    Rule((At.ABSENT,), absences.issued_too_late, Kind.MISSING_RANK, _OBSERVED),
    Rule((At.ABSENT,), absences.never_issued, Kind.MISSING_RANK, _OBSERVED),
    Rule((At.UNSEEN,), absences.traces_lacking, Kind.UNDECIDED, _OBSERVED),
    Rule((At.UNSEEN,), startup.never_joined, Kind.DEAD_RANK, _INFERRED),
    Rule((At.UNSEEN,), absences.no_answer, Kind.DEAD_RANK, _INFERRED),
    Rule((At.UNSEEN,), absences.no_trace, Kind.DEAD_RANK, _INFERRED),
    Rule((At.STUCK,), stalls.froze_inside, Kind.STALLED_RANK, _OBSERVED),
    Rule(_INSIDE, startup.still_starting, Kind.HEALTHY, _INFERRED),
    Rule((At.STUCK,), stalls.older_dump, Kind.HEALTHY, _INFERRED),
    Rule((At.STUCK,), stalls.no_device_started, Kind.UNDECIDED, _OBSERVED),
    Rule((At.NO_RANK,), stalls.moving_backlog, Kind.UNDECIDED, _OBSERVED),
    Rule((*_INSIDE, At.CYCLE), replays.inside_replay, Kind.UNDECIDED, _OBSERVED),
    Rule(_INSIDE, deliveries.left_before_delivery, Kind.DEAD_RANK, _INFERRED),
    Rule(_INSIDE, deliveries.not_delivered, Kind.TRANSPORT, _INFERRED),
    Rule((At.STUCK,), stalls.never_finished, Kind.STALLED_RANK, _OBSERVED),
    Rule((At.STUCK,), startup.slow_to_connect, Kind.STALLED_RANK, _OBSERVED),
    Rule((At.STUCK,), stalls.never_started, Kind.STALLED_RANK, _OBSERVED),
    Rule((At.NO_RANK,), stalls.failed_without_cause, Kind.TRANSPORT, _INFERRED),
    Rule((At.NO_RANK,), stalls.ended_on_some, Kind.TRANSPORT, _INFERRED),
    Rule((At.NO_RANK,), startup.all_connecting, Kind.TRANSPORT, _INFERRED),
    Rule((At.NO_RANK,), stalls.all_entered, Kind.TRANSPORT, _INFERRED),
    Rule((At.CYCLE,), cycles.raised_into_a_wait, Kind.DEADLOCK, _OBSERVED),
    Rule((At.CYCLE,), cycles.different_devices, Kind.ARG_MISMATCH, _INFERRED),
    Rule((At.CYCLE,), cycles.different_calls_and_devices, Kind.OP_MISMATCH, _INFERRED),
    Rule((At.CYCLE,), cycles.against_majority_order, Kind.DEADLOCK, _INFERRED),
    Rule((At.CYCLE,), cycles.wrong_peer, Kind.P2P_UNMATCHED, _INFERRED),
    Rule((At.CYCLE,), cycles.stray_transfer, Kind.P2P_UNMATCHED, _INFERRED),
    Rule((At.CYCLE,), cycles.added_or_skipped_transfer, Kind.P2P_UNMATCHED, _INFERRED),
    Rule((At.CYCLE,), cycles.against_own_order, Kind.DEADLOCK, _INFERRED),
    Rule((At.CYCLE,), cycles.against_sibling_order, Kind.DEADLOCK, _INFERRED),
    Rule((At.CYCLE,), cycles.cycle, Kind.DEADLOCK, _OBSERVED),
)


def apply_rules(scene: Scene, ends: Iterable[End]) -> Iterator[Fault]:
    """Yields one fault for each end. The last rule for each sort of end always holds."""
    for end in ends:
        for rule in RULES:
            if end.at in rule.ends and (fault := rule.condition(scene, end)):
                yield replace(fault, reason=rule.reason)
                break
