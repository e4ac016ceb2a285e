"""Explains a missing rank by what its threads are doing, or by the error that DDP raised in it."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace

from frnccl.analysis.findings import Fact, Fault, Moment, RankSet, Reason
from frnccl.analysis.hang.scene import Scene
from frnccl.analysis.hang.wait_graph import PendingOp
from frnccl.analysis.index.channels import COLLECTIVES
from frnccl.analysis.index.threads import ThreadRole, role_of
from frnccl.analysis.mismatch.voting import by_size, by_vote, outvoted
from frnccl.analysis.thresholds import SAMPLED_RANKS
from frnccl.analysis.verdict import Basis, Kind
from frnccl.trace.activity import Activity, activity_of
from frnccl.trace.frames import Owner, owner_of
from frnccl.trace.model import Stack

_MISSING = ("never_issued", "never_answered")
_UNFINISHED_REDUCTION = "Expected to have finished reduction in the prior iteration"
_PARAMETER_COUNT = re.compile(r"[Rr]ank (\d{1,9}) has (?:inconsistent )?(\d{1,9}) params")
# These say how a rank waits, and nothing of why.
_NO_CAUSES = (None, Activity.SLEEPING, Activity.WAITING_FOR_THREAD)
_WAITS_FOR_THREADS = (Activity.WAITING_FOR_THREAD, Activity.WAITING_FOR_QUEUE, Activity.WAITING_FOR_LOCK)


def activity(scene: Scene, fault: Fault) -> Fault | None:
    """The reason is what the first of the missing ranks is doing, in the thread from which the call is due."""
    if fault.reason.name not in _MISSING or fault.facts["frozen"] or fault.facts["finished"] or fault.parted:
        return None
    rank = fault.culprits[0]
    op = max(scene.owed[rank], key=lambda owed: scene.since(owed) == fault.since)
    if thread := _owing_thread(scene, rank, op):
        notes = [Fact("owing_thread", name=thread.thread_name, stack=thread.frames)]
    elif thread := scene.index.main_thread(rank):
        notes = _lost_threads(scene, rank, op) if activity_of(thread) in _WAITS_FOR_THREADS else []
    else:
        return None
    fault = replace(fault, notes=(*fault.notes, *notes))
    if (doing := activity_of(thread)) in _NO_CAUSES:
        return fault
    facts = {"symptom": fault, "activity": doing, "path": thread.wait_path}
    return replace(fault, facts=facts, reason=fault.reason._replace(name=str(doing)))


def _owing_thread(scene: Scene, rank: int, op: PendingOp) -> Stack | None:
    """Returns a rank's counterpart of the background thread that waits on the other ranks."""
    waiter, record = scene.witness(op)
    if op.channel.kind != COLLECTIVES or not scene.threads.in_background(waiter, record):
        return None
    return _busy_threads(scene, rank, since=scene.since(op)).get(scene.threads.role(waiter, record))


def _lost_threads(scene: Scene, rank: int, op: PendingOp) -> list[Fact]:
    """Returns a note on a thread that the waiting ranks have, and this one lacks."""
    own = {role_of(thread) for thread in scene.index.traces[rank].threads()}
    first, *others = (_busy_threads(scene, peer, scene.since(op)) for peer in list(op.waiters)[:SAMPLED_RANKS])
    lost = (role for role in first if role not in own and all(role in theirs for theirs in others))
    return [Fact("lost_thread", name=first[role].thread_name) for role in lost][:1]


def _busy_threads(scene: Scene, rank: int, since: Moment) -> dict[ThreadRole, Stack]:
    """Returns the background threads that are in the program's code, if they were seen after that moment."""
    process, common = scene.index.processes.get(rank), scene.clocks.common
    if process is None or common(rank, process.threads_ns) < common(*since):
        return {}
    threads = (thread for thread in scene.index.traces[rank].threads() if not thread.main and role_of(thread))
    return {
        role_of(thread): thread
        for thread in threads
        if any(owner_of(frame.file) is not Owner.PYTHON for frame in thread.frames)
    }


def ddp_refused_a_step(scene: Scene, fault: Fault) -> Fault | None:
    """DDP checks at each forward pass that the last backward pass gave every parameter a gradient."""
    if fault.reason.name not in ("crashed", "raised_and_lives_on"):
        return None
    message = fault.facts.get("message") or scene.index.processes[fault.culprits[0]].end_message
    if _UNFINISHED_REDUCTION not in message:
        return None
    facts = {"subject": fault.culprits, "call": fault.operation, "raised": True}
    return replace(fault, facts=facts, reason=Reason("unused_parameters", fault.reason.kind, Basis.OBSERVED))


def ddp_refused_the_models(scene: Scene, fault: Fault) -> Fault | None:
    """DDP raises on every rank if one has another number of parameters, so to have raised is no fault."""
    processes = scene.index.processes
    if fault.reason.name != "crashed" or "DDP expects same model" not in processes[fault.culprits[0]].end_message:
        return None
    counts = {
        int(rank): int(count)
        for process in processes.values()
        for rank, count in _PARAMETER_COUNT.findall(process.end_message)
        if int(rank) < scene.index.own_size
    }
    ranks = defaultdict(list)
    for rank, count in sorted(counts.items()):
        ranks[count].append(rank)
    if len(ranks) < 2:
        return None
    sides = by_size(RankSet(tuple(alike), Fact("parameters", count=count)) for count, alike in ranks.items())
    # The launcher may have stopped some ranks before they raised.
    culprits = outvoted(sides) if 2 * len(sides[0].ranks) > scene.index.own_size else ()
    reason = by_vote("different_models", Kind.SHAPE_MISMATCH, culprits)
    facts = {"subject": culprits or sides[1].ranks, "others": sides[0].ranks, "call": None}
    return replace(fault, culprits=culprits, operation=None, sides=sides, parted=(), facts=facts, reason=reason)
