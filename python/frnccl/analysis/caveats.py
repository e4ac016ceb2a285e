"""What a reader should know beside the findings, and the reasons why finding nothing may prove nothing."""

from __future__ import annotations

from collections.abc import Sequence

from frnccl.analysis.findings import UNEXPLAINED, Fact, Fault, Moment, Reason
from frnccl.analysis.hang.absences import where_raised
from frnccl.analysis.hang.root_causes import RootCauses
from frnccl.analysis.hang.scene import Scene
from frnccl.analysis.hang.wait_graph import PendingOp, is_awaited
from frnccl.analysis.idleness import find_idleness
from frnccl.analysis.index.events import read_events
from frnccl.analysis.thresholds import BYSTANDER_SHARE, DEFAULT_IDLE_NS, NOTABLE_WAIT_NS
from frnccl.analysis.verdict import Kind, ProcessState
from frnccl.trace.layout import End, Outcome, Stage
from frnccl.trace.record import record_at

_RECORDING_OFF = Reason("recording_off", Kind.UNDECIDED)
_UNRECORDED_WAIT = Reason("unrecorded_wait", Kind.UNDECIDED)
_FEW_TRACES = Reason("few_traces", Kind.UNDECIDED)


def find_doubts(scene: Scene) -> list[Fault]:
    """Returns an undecided finding if a run with no fault cannot be called healthy."""
    index, deaths = scene.index, scene.deaths
    if unrecorded := [rank for rank, process in index.processes.items() if not process.recording]:
        return [Fault((), Moment(unrecorded[0], 0), facts={"ranks": unrecorded}, reason=_RECORDING_OFF)]
    if deaths.gave_up:
        return [_describe_unrecorded_wait(scene)]
    own = [rank for rank in index.traces if rank < index.own_size]
    ended = [rank for rank in own if index.liveness[rank].gone and not deaths.exited_cleanly(rank)]
    if ended and 2 * len(own) <= index.own_size:
        since = Moment(ended[0], index.liveness[ended[0]].ended_ns)
        return [Fault((), since, facts={"traces": len(own), "size": index.own_size}, reason=_FEW_TRACES)]
    if deaths.stopped_from_outside:
        return []
    # The job has gone on since an early copy was made, and so has survived any failure in it.
    failed = [rank for rank, process in index.processes.items() if process.failure and rank not in index.outdated]
    if unexplained := [rank for rank in failed if not _only_listeners_failed(scene, rank)]:
        process = index.processes[unexplained[0]]
        facts = {"rank": unexplained[0], "message": process.failure_message}
        return [Fault((), Moment(unexplained[0], process.failure_ns), facts=facts, reason=UNEXPLAINED)]
    return []


def add_warnings(scene: Scene, faults: Sequence[Fault], root_causes: RootCauses) -> None:
    index = scene.index
    if not faults:
        _warn_of_open_ends(scene)
        _warn_of_idleness(scene)
    elif root_causes.held_up and any(fault.reason.kind is Kind.MISSING_RANK for fault in faults):
        _warn_of_bystanders(scene, faults, root_causes)
        _warn_of_death_in_the_wait(scene, faults)
    for op in root_causes.set_aside[:1]:
        index.warn(Fact("within_timeout", operation=scene.operation(op), age_ns=index.age_ns(*scene.witness(op))))
    for trace in index.traces.values():
        if trace.damaged_records:
            index.warn(Fact("damaged", source=trace.source))
    if index.outdated:
        index.warn(Fact("early_copies", ranks=sorted(index.outdated)))
    culprits = {rank for fault in faults for rank in fault.culprits}
    if silent := [rank for rank in range(index.own_size) if rank not in index.traces and rank not in culprits]:
        index.warn(Fact("no_trace_from", ranks=silent))


def _describe_unrecorded_wait(scene: Scene) -> Fault:
    index, waiting = scene.index, scene.deaths.gave_up
    first = min(waiting, key=lambda rank: (index.processes[rank].end is not End.EXCEPTION, rank))
    message = index.processes[first].end_message
    elsewhere = [rank for rank in range(index.own_size) if rank not in waiting and rank not in scene.graph.waits]
    stack = index.whereabouts(elsewhere[0]) if elsewhere and elsewhere[0] in index.traces else ()
    notes = (*where_raised(message), Fact("elsewhere", ranks=elsewhere, stack=stack))
    facts = {"ranks": sorted(waiting), "message": message}
    return Fault((), Moment(first, index.liveness[first].ended_ns), facts=facts, notes=notes, reason=_UNRECORDED_WAIT)


def _only_listeners_failed(scene: Scene, rank: int) -> bool:
    """Returns whether all that failed on a rank is what listeners idled in, as it does when their peer finishes."""
    records = scene.index.unfinished[rank]
    failed = records.compress(records["outcome"] != Outcome.PENDING)
    return len(failed) > 0 and all(scene.threads.is_listening(rank, record_at(failed, n)) for n in range(len(failed)))


def _warn_of_open_ends(scene: Scene) -> None:
    index, graph = scene.index, scene.graph
    if scene.deaths.common_status:
        index.warn(Fact("common_status", status=scene.deaths.common_status))
    elif stopped := scene.deaths.stopped:
        signal, ending = index.processes[stopped[0]].signal, index.liveness[stopped[0]].ending
        if ending is None:
            ending = Fact("got_signal", signal=signal)
        elif signal and index.liveness[stopped[0]].state is not ProcessState.KILLED:
            ending = Fact("handled_signal", signal=signal, ending=ending)
        index.warn(Fact("stopped_from_outside", rank=stopped[0], ending=ending))
    elif cut := [
        rank
        for rank in graph.waits
        if rank in index.processes and index.liveness[rank].state in (ProcessState.GONE, ProcessState.UNKNOWN)
    ]:
        index.warn(Fact("cut_short", ranks=cut))
    oldest = ((rank, graph.oldest(rank)) for rank in graph.waits)
    waits = [(rank, r) for rank, r in oldest if is_awaited(r) and not index.idles_by_design(rank, r.group)]
    longest = max(waits, key=lambda wait: index.age_ns(*wait), default=None)
    if longest and (age_ns := index.age_ns(*longest)) >= NOTABLE_WAIT_NS:
        index.warn(Fact("harmless_wait", operation=index.describe(*longest), age_ns=age_ns))


def _warn_of_idleness(scene: Scene) -> None:
    index = scene.index
    said = [event for event in read_events(index) if event.name == "idle"]
    is_known = bool(said) and said[-1].last_record == index.traces[said[-1].rank].last_record
    if idleness := find_idleness(index.traces, 1 if is_known else DEFAULT_IDLE_NS):
        index.warn(Fact("idle", idleness=idleness))


def _warn_of_bystanders(scene: Scene, faults: Sequence[Fault], root_causes: RootCauses) -> None:
    """Warns of ranks that have long made no call. One may be stuck too, while the first culprit holds up its peers."""
    index = scene.index
    idle_ns = _longest_ns(scene, root_causes.held_up) * BYSTANDER_SHARE
    involved = {*scene.graph.waits, *(rank for fault in faults for rank in fault.culprits)}
    involved.update(rank for op in root_causes.set_aside for rank in op.blockers)
    idle = [
        rank
        for rank, process in index.processes.items()
        if rank < index.own_size and rank not in involved and process.stage is Stage.RUNNING
        if index.liveness[rank].last_seen_ns - index.last_records(rank)["created_ns"].max(initial=0) > idle_ns
    ]
    if idle:
        index.warn(Fact("bystanders", ranks=idle, stack=index.whereabouts(idle[0])))


def _warn_of_death_in_the_wait(scene: Scene, faults: Sequence[Fault]) -> None:
    """Warns of a rank that died after a long wait. No trace says whether a watchdog ended it, or a fault of its own."""
    culprits = {rank for fault in faults for rank in fault.culprits}
    died = (rank for rank in sorted(scene.deaths.crashed - culprits) if scene.states[rank].died_waiting)
    if (rank := next(died, None)) is not None:
        scene.index.warn(Fact("died_waiting", rank=rank, ending=scene.index.liveness[rank].ending))


def _longest_ns(scene: Scene, ops: Sequence[PendingOp]) -> int:
    return max(scene.index.age_ns(*waiter) for op in ops for waiter in op.waiters.items())
