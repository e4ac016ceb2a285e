"""Conditions of the rules for ranks that are gone, absent or unseen. rules.py has their order."""

from __future__ import annotations

import signal
from dataclasses import replace

from frnccl.analysis.findings import Fact, Fault, Moment, RankSet
from frnccl.analysis.hang.cycles import left_its_habit
from frnccl.analysis.hang.expected_call import find_departure, skipped_once
from frnccl.analysis.hang.scene import End, Scene
from frnccl.analysis.hang.wait_graph import PendingOp
from frnccl.analysis.index.channels import COLLECTIVES, TRANSFERS
from frnccl.analysis.mismatch.call_sites import find_parting
from frnccl.analysis.verdict import Kind, ProcessState
from frnccl.trace import layout
from frnccl.trace.exception_text import place_of
from frnccl.trace.layout import Device, FileFlag


def skipped_answer(scene: Scene, end: End) -> Fault | None:
    """A peer has finished, and left out one of its regular transfers on the way."""
    op, peer = _open_transfer(scene, end), end.ranks[0]
    if not op or op.channel.source < 0 or not scene.has_finished(peer, op.channel.group):
        return None
    return Fault((peer,), scene.since(op), scene.operation(op)) if skipped_once(scene.index, peer, op.channel) else None


def unusual_transfer(scene: Scene, end: End) -> Fault | None:
    """The waiting rank broke its own habit: with another peer or tag, or with a transfer after its peer's last."""
    if not (op := _open_transfer(scene, end)):
        return None
    waiter, record = scene.witness(op)
    departure = find_departure(scene.index, waiter, record)
    if departure is None:
        return None
    is_extra = departure.actual.id == record.id and scene.has_finished(end.ranks[0], op.channel.group)
    return left_its_habit(scene, {waiter: departure}, scene.since(op)) if departure.redirected or is_extra else None


def unexpected_transfer(scene: Scene, end: End) -> Fault | None:
    """The peer has finished without ever using the channel."""
    op, peer = _open_transfer(scene, end), end.ranks[0]
    if not op or not scene.has_finished(peer, op.channel.group):
        return None
    never_used = peer not in scene.index.counters.get(op.channel, ()) and scene.index.shows[peer].unevicted
    is_unexpected = never_used or op.channel.source < 0
    return Fault((scene.witness(op)[0],), scene.since(op), scene.operation(op)) if is_unexpected else None


def issued_after_others_finished(scene: Scene, end: End) -> Fault | None:
    """Most of a group has finished, so the collective is one too many."""
    if not (end.ops and end.in_depth) or (op := end.ops[0]).channel.kind != COLLECTIVES:
        return None
    finished = tuple(rank for rank in op.absent if scene.has_finished(rank, op.channel.group))
    if 2 * len(finished) <= len(scene.index.members(op.channel)) or end.ranks[0] not in finished:
        return None
    operation, extra = scene.operation(op), tuple(op.waiters)
    sides = finished_side(scene, finished), RankSet(extra, Fact("name", name=operation.name), operation)
    parted = find_parting(scene.index, op.channel, op.seq, scene.witness(op)[0], finished)
    return Fault(extra, scene.since(op), None, sides, parted, {"extra": operation, "finished": finished})


def exited_early(scene: Scene, end: End) -> Fault | None:
    """The process exited with status 0 while others still needed it."""
    return crashed(scene, end) if scene.deaths.exited_cleanly(end.ranks[0]) else None


def vanished(scene: Scene, end: End) -> Fault | None:
    """The process is gone, and its trace does not say how it ended."""
    return crashed(scene, end) if scene.index.liveness[end.ranks[0]].state is ProcessState.GONE else None


def crashed(scene: Scene, end: End) -> Fault:
    """The process raised, died of a signal or exited with an error."""
    index, rank = scene.index, end.ranks[0]
    liveness, process = index.liveness[rank], index.processes[rank]
    notes = where_raised(process.end_message) if liveness.state is ProcessState.RAISED else ()
    if rank in scene.deaths.stopped and liveness.state is not ProcessState.KILLED and process.signal:
        notes += (Fact("after_signal", signal=process.signal),)
    facts = {"ending": liveness.ending, "had_issued": bool(end.ops) and rank not in end.ops[0].absent}
    fault = Fault(end.ranks, Moment(rank, liveness.ended_ns), facts=facts, notes=notes)
    return _with_operation(scene, end, fault) if end.ops else fault


def stopped_with_its_job(scene: Scene, end: End) -> Fault | None:
    """The rank was stopped as part of another world, whose other ranks were not asked."""
    process = scene.index.processes.get(end.ranks[0])
    was_stopped = process and (process.signal or process.end is layout.End.AFTER_FAILURE)
    return _left_to_its_job(scene, end) if was_stopped else None


def aborted_in_its_job(scene: Scene, end: End) -> Fault | None:
    """The rank aborted as part of another world, whose other ranks were not asked. Gloo aborts innocent ranks too."""
    process = scene.index.processes[end.ranks[0]]
    has_aborted = process.end is layout.End.SIGNAL and process.end_code == signal.SIGABRT
    return _left_to_its_job(scene, end) if has_aborted and end.ops else None


def stopped_with_its_waiters(scene: Scene, end: End) -> Fault | None:
    """As `stopped_with_its_job`, and the job that asks is being stopped too, as when both are preempted."""
    index = scene.index
    are_stopping = all(rank in index.processes and index.processes[rank].signal for rank in end.ops[0].waiters)
    return stopped_with_its_job(scene, end) if index.run.asked and are_stopping else None


def raised_and_lives_on(scene: Scene, end: End) -> Fault | None:
    """An exception has ended the rank's program, and a thread or a `finally` block keeps its process up."""
    raised = scene.index.raised(end.ranks[0])
    if raised is None or not raised.uncaught:
        return None
    fault = never_issued(scene, end)
    return replace(fault, facts={**fault.facts, "message": raised.message}, notes=where_raised(raised.message))


def never_answered(scene: Scene, end: End) -> Fault | None:
    """A peer waits in a send or receive."""
    return never_issued(scene, end) if end.ops[0].channel.kind == TRANSFERS else None


def woken_by_a_signal(scene: Scene, end: End) -> Fault | None:
    """The rank was stuck until it was asked to stop, and then made a call, as a signal handler does."""
    index, rank = scene.index, end.ranks[0]
    if (call := scene.woken.get(rank)) is None:
        return None
    note = Fact("called_after_signal", signal=index.processes[rank].signal, call=index.describe_fully(rank, call))
    return replace(never_issued(scene, end), parted=(), notes=(note,))


def issued_too_late(scene: Scene, end: End) -> Fault | None:
    """The rank came to the operation, but only after the others had timed out."""
    op = end.ops[0]
    return never_issued(scene, end) if op.seq and scene.index.find(end.ranks[0], op.channel, op.seq) else None


def never_issued(scene: Scene, end: End) -> Fault:
    """The rank waits for nobody, and has not issued what the others wait in."""
    index, rank, op = scene.index, end.ranks[0], end.ops[0]
    hides_waits = not index.shows[rank].transfers and op.channel.device == Device.CPU
    facts = {
        "frozen": index.liveness[rank].state is ProcessState.FROZEN,
        "finished": scene.has_finished(rank, op.channel.group),
        "has_threads": index.shows[rank].threads,
    }
    notes = (Fact("may_wait_in_transfer"),) if hides_waits else ()
    return _with_operation(scene, end, Fault(end.ranks, scene.since(op), facts=facts, notes=notes))


def traces_lacking(scene: Scene, end: End) -> Fault | None:
    """The traces that would tell were not gathered or cannot be used, so their absence is no evidence."""
    index, run, event = scene.index, scene.index.run, scene.incidents.open_event
    were_gathered = not run.partial and 2 * sum(rank < index.own_size for rank in index.traces) >= index.own_size
    have_files = not run.unreadable.isdisjoint(end.ranks) or not index.traces.keys().isdisjoint(end.ranks)
    # The job's own verdict had every rank's answer, or named those that gave none.
    answered = (
        event is not None
        and not run.asked
        and (event.kind is not Kind.DEAD_RANK or not set(end.ranks) <= set(event.culprits))
    )
    # The peers in a side world are another job's, which keeps its traces where it likes.
    world = index.group(end.ops[0].channel.group).world
    are_elsewhere = not run.asked and world != index.home_world(scene.witness(end.ops[0])[0])
    if were_gathered and not (have_files or answered or are_elsewhere or index.untraced().intersection(end.ranks)):
        return None
    unseen = index.in_world(world, end.ranks)
    return replace(
        no_trace(scene, end), culprits=(), facts={"unseen": [rank for rank in unseen if rank >= 0]}, notes=()
    )


def no_answer(scene: Scene, end: End) -> Fault | None:
    """The job asked the rank for its trace, and got none."""
    return replace(no_trace(scene, end), notes=()) if scene.index.run.asked else None


def no_trace(scene: Scene, end: End) -> Fault:
    """The rank left no file, and nothing else explains the wait."""
    return Fault(end.ranks, scene.since(end.ops[0]), scene.operation(end.ops[0]), notes=(Fact("may_be_cut_off"),))


def finished_side(scene: Scene, ranks: tuple[int, ...]) -> RankSet:
    """Returns the side of ranks that made no further call, with the first one's last."""
    return RankSet(ranks, Fact("no_further_call", last=scene.index.last_operation(ranks[0])))


def _left_to_its_job(scene: Scene, end: End) -> Fault | None:
    """Returns a fault with no culprit, if an end's ranks belong to a job that the evidence does not cover."""
    index, rank = scene.index, end.ranks[0]
    is_guest = index.run.asked and index.home_world(rank) != index.run.name
    if not is_guest and FileFlag.SIDE_WORLD not in index.processes[rank].flags:
        return None
    return Fault((), scene.since(end.ops[0]), scene.operation(end.ops[0]), facts={"ranks": end.ranks})


def _open_transfer(scene: Scene, end: End) -> PendingOp | None:
    """Returns the send or receive that an end holds up, unless a crash explains that."""
    if not (end.ops and end.in_depth) or end.ranks[0] in scene.deaths.crashed or scene.index.raised(end.ranks[0]):
        return None
    return end.ops[0] if end.ops[0].channel.kind == TRANSFERS else None


def _with_operation(scene: Scene, end: End, fault: Fault) -> Fault:
    op = end.ops[0]
    parted = find_parting(scene.index, op.channel, op.seq, end.ranks[0], (scene.witness(op)[0],))
    return replace(fault, operation=scene.operation(op), parted=parted)


def where_raised(message: str) -> tuple[Fact, ...]:
    """Returns a note with the place of an exception, if its message has one."""
    return (Fact("raised_at", place=place),) if (place := place_of(message)) else ()
