"""Goes from a finding to the mistake behind it, where the evidence shows one.

A cause takes a fault, and returns it with a more exact reason or with notes, or None if it does not apply.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from frnccl.analysis.causes import groups, launch, out_of_step, whereabouts
from frnccl.analysis.causes.handlers import raised_into_a_call
from frnccl.analysis.causes.shared_gpu import shared_gpu
from frnccl.analysis.causes.shifted_transfers import shifted_transfers
from frnccl.analysis.findings import Fault
from frnccl.analysis.hang.scene import Scene
from frnccl.analysis.thresholds import EXPLAINED

CAUSES: tuple[Callable[[Scene, Fault], Fault | None], ...] = (
    launch.duplicate_rank,
    shared_gpu,
    shifted_transfers,
    launch.world_too_large,
    whereabouts.ddp_refused_a_step,
    whereabouts.ddp_refused_the_models,
    raised_into_a_call,
    groups.wrong_group,
    out_of_step.disagreement,
    out_of_step.absence,
    out_of_step.crossed_waits,
    whereabouts.activity,
)


def explain(scene: Scene, faults: Sequence[Fault]) -> list[Fault]:
    """Returns each fault as the first cause that applies has it."""
    explained = [next(filter(None, (cause(scene, fault) for cause in CAUSES)), fault) for fault in faults[:EXPLAINED]]
    return [*explained, *faults[EXPLAINED:]]
