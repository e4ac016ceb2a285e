"""From evidence to a diagnosis. It reads no clock and opens no file itself, so equal input gives equal output."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from frnccl.analysis import caveats
from frnccl.analysis.actions import recommend
from frnccl.analysis.causes import explain
from frnccl.analysis.findings import Diagnosis, Fact, Fault, Incident
from frnccl.analysis.hang.root_causes import find_root_causes
from frnccl.analysis.hang.rules import apply_rules
from frnccl.analysis.hang.scene import Scene
from frnccl.analysis.hang.stopping import unless_stopping
from frnccl.analysis.hang.wait_graph import PendingOp
from frnccl.analysis.hardware import add_hardware
from frnccl.analysis.index.clocks import Clocks
from frnccl.analysis.index.incidents import Incidents
from frnccl.analysis.index.replays import without_misnumbered
from frnccl.analysis.index.run_index import RunIndex
from frnccl.analysis.index.scan import Scan, scan
from frnccl.analysis.index.threads import Threads
from frnccl.analysis.index.witnesses import settle_silences
from frnccl.analysis.index.worlds import join_worlds
from frnccl.analysis.job_verdict import defer_to_job
from frnccl.analysis.mismatch.arguments import find_mismatches
from frnccl.analysis.mismatch.captures import weigh_captures
from frnccl.analysis.mismatch.digests import find_data_faults
from frnccl.analysis.mismatch.final_counts import find_uneven_counts
from frnccl.analysis.mismatch.nonfinite import add_nonfinite
from frnccl.analysis.rank_statuses import describe_ranks, describe_waits
from frnccl.analysis.straggler.detect import Lateness, find_stragglers, measure_lateness
from frnccl.analysis.thresholds import EARLIER_INCIDENTS, SAMPLED_RANKS, STRAGGLERS_EXAMINED
from frnccl.analysis.verdict import Kind
from frnccl.trace.model import Progress, Run

_STRAGGLERS_MENTIONED = 3


@contextmanager
def collector_paused() -> Iterator[None]:
    """A large job makes millions of lasting objects, and each collection would walk over all of them again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@collector_paused()
def diagnose(run: Run, progress: Progress | None = None, *, stall_known: bool = False) -> Diagnosis:
    """Returns the diagnosis of the world at fault, among a run and those that share processes with it.

    With `stall_known`, the job has seen a stall, so a wait need not reach the threshold to be explained.
    """

    def diagnose_as(name: str | None) -> Diagnosis:
        worlds = sorted((run, *run.other_worlds), key=lambda world: world.name != name)
        return _diagnose_world(worlds[0], worlds[1:], progress, stall_known)

    diagnosis = diagnose_as(run.name)
    at_fault = diagnosis.faults[0].world if diagnosis.faults else run.name
    # A job that asks is told of its own world, whose ranks it knows.
    if at_fault != run.name and not run.asked:
        diagnosis = diagnose_as(at_fault)
    elif not diagnosis.faults and not run.asked:
        # A world that lacks traces may still hold the verdict that its job gave.
        lacking = (diagnose_as(world.name) for world in run.other_worlds if len(world.traces) < world.world_size)
        diagnosis = next((found for found in lacking if found.culprits), diagnosis)
    attempts = filter(None, map(_end_of_attempt, run.earlier_attempts[-EARLIER_INCIDENTS:]))
    return replace(diagnosis, earlier=[*attempts, *diagnosis.earlier][-EARLIER_INCIDENTS:])


def survey(run: Run) -> Diagnosis:
    """Returns where every rank is now, with every wait however short. It scans the rings only if a wait is overdue."""
    scene = _set_scene(RunIndex(run), Scan(), stall_known=False)
    if find_root_causes(scene).ends:
        return _diagnose_world(run, run.other_worlds, None, stall_known=False)
    return _assemble(scene, [], scene.graph.ops, Lateness({}, ()))


def _end_of_attempt(run: Run) -> Incident | None:
    diagnosis = diagnose(run)
    if not diagnosis.faults or diagnosis.time_ns is None:
        return None
    return Incident(diagnosis.faults[0].reason.kind, tuple(diagnosis.culprits), diagnosis.time_ns)


def _diagnose_world(run: Run, others: Sequence[Run], progress: Progress | None, stall_known: bool) -> Diagnosis:
    index = RunIndex(join_worlds(run, others) if others else run)
    scanned = without_misnumbered(index, scan(index, progress))
    scene = _set_scene(index, scanned, stall_known)
    mismatches, root_causes = scene.mismatches, find_root_causes(scene)
    disputed = {mismatch.channel for mismatch in mismatches} | scene.incidents.closed_channels | index.misnumbered
    faults = [
        *(unless_stopping(index, scene.deaths, mismatch) for mismatch in mismatches),
        *find_data_faults(index, scanned, mismatches),
        *apply_rules(scene, root_causes.ends),
        *find_uneven_counts(index, disputed),
    ]
    if not mismatches:  # They make garbage, in which a NaN says nothing new.
        faults = add_nonfinite(index, scene.clocks, scanned.first_nan, faults)
    faults = weigh_captures(index, scanned, _essential(scene, faults), stall_known) or caveats.find_doubts(scene)
    stragglers = find_stragglers(index, scanned.wait_summaries, SAMPLED_RANKS if faults else STRAGGLERS_EXAMINED)
    for straggler in stragglers[:_STRAGGLERS_MENTIONED] if faults else ():
        index.warn(Fact("before_this", fault=straggler))
    # Several faults may turn out to have one cause.
    faults = _essential(scene, explain(scene, faults or _essential(scene, stragglers)))
    faults = add_hardware(scene, defer_to_job(scene, faults))
    caveats.add_warnings(scene, faults, root_causes)
    return _assemble(scene, faults, root_causes.held_up, measure_lateness(scanned.wait_summaries, stragglers))


def _set_scene(index: RunIndex, scanned: Scan, stall_known: bool) -> Scene:
    clocks, threads = Clocks(index, scanned.clock_marks), Threads(index)
    incidents = Incidents(index, clocks, threads)
    settle_silences(index, clocks)
    mismatches = [
        mismatch
        for mismatch in find_mismatches(index, scanned)
        if not (mismatch.disruptive and mismatch.channel in incidents.closed_channels)
    ]
    return Scene(index, clocks, threads, incidents, mismatches, scanned.wait_summaries, stall_known)


def _essential(scene: Scene, found: list[Fault]) -> list[Fault]:
    """Returns the faults in order of time, without those that repeat an earlier one's culprits or follow from them."""
    if len(found) > 1:
        found = sorted(found, key=lambda fault: scene.clocks.common(*fault.since))
    decided = [fault for fault in found if fault.reason.kind not in (Kind.UNDECIDED, Kind.HEALTHY)]
    for fault in found:
        if fault.reason.kind is Kind.HEALTHY or (decided and fault.reason.kind is Kind.UNDECIDED):
            scene.index.warn(Fact("lesser_finding", fault=fault))
    if not decided:
        return [fault for fault in found if fault.reason.kind is Kind.UNDECIDED][:1]

    all_culprits = {rank for fault in decided for rank in fault.culprits}
    kept: list[Fault] = []
    blamed: set[int] = set()
    tied: set[int] = set()
    for fault in decided:
        involved = {rank for side in fault.sides for rank in side.ranks}
        repeats = blamed.issuperset(fault.culprits) if fault.culprits else not involved.isdisjoint(all_culprits | tied)
        if not repeats:
            kept.append(fault)
            blamed.update(fault.culprits)
            tied.update(() if fault.culprits else involved)
    return kept


def _assemble(scene: Scene, faults: list[Fault], ops: Sequence[PendingOp], lateness: Lateness) -> Diagnosis:
    index = scene.index
    culprits = list(dict.fromkeys(rank for fault in faults for rank in fault.culprits))
    waiting = {rank for op in ops for rank in op.waiters if rank < index.own_size}.difference(culprits)
    own_culprits = [rank for rank in culprits if rank < index.own_size]
    action, exclude_hosts = recommend(index, faults)
    return Diagnosis(
        faults=[_in_its_world(index, fault) for fault in faults],
        culprits=sorted(own_culprits),
        waiting=sorted(waiting),
        stragglers=[rank for rank in lateness.stragglers if rank < index.own_size],
        warnings=index.warnings,
        waits=describe_waits(scene, ops, faults),
        ranks=describe_ranks(scene, ops, own_culprits, waiting, lateness.seconds),
        endings={rank: liveness.ending for rank, liveness in index.liveness.items() if liveness.ending},
        traces=sum(rank < index.own_size for rank in index.traces),
        location=index.run.location,
        world=index.run.name,
        earlier=scene.incidents.earlier(),
        time_ns=faults[0].since.time_ns or None if faults else None,
        action=action,
        exclude_hosts=exclude_hosts,
    )


def _in_its_world(index: RunIndex, fault: Fault) -> Fault:
    """Returns a fault with its world, and with the ranks that its processes have there."""
    operation = fault.operation or next((side.operation for side in fault.sides if side.operation), None)
    world = operation.group.world if operation else index.home_world(fault.since.rank)
    if index.in_world(world, fault.culprits).count(-1) == len(fault.culprits) > 0:
        world = index.home_world(fault.culprits[0])
    sides, parted = (
        tuple(
            side._replace(ranks=index.in_world(side.operation.group.world if side.operation else world, side.ranks))
            for side in group
        )
        for group in (fault.sides, fault.parted)
    )
    culprits = tuple(rank for rank in index.in_world(world, fault.culprits) if rank >= 0)
    return replace(fault, culprits=culprits, sides=sides, parted=parted, world=world)
