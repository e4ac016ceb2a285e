"""Follows the waits that have lasted too long, or failed, to where they end. rules.py says what is there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from frnccl.analysis.graphs import dead_ends, reachable
from frnccl.analysis.hang.expected_call import usual_next
from frnccl.analysis.hang.rank_state import State
from frnccl.analysis.hang.scene import At, End, Scene
from frnccl.analysis.hang.unrecorded_waits import waiting_unrecorded
from frnccl.analysis.hang.wait_graph import PendingOp, is_awaited
from frnccl.analysis.index.channels import TRANSFERS
from frnccl.analysis.index.replays import end_together
from frnccl.analysis.index.threads import MAIN, ThreadRole
from frnccl.analysis.thresholds import COMPARABLE_SHARE, EXAMINED_IN_DEPTH, SETTLED_NS
from frnccl.analysis.verdict import ProcessState
from frnccl.trace.layout import Failure, Outcome
from frnccl.trace.record import Record

_Node = int | PendingOp
_Graph = Mapping[_Node, Sequence[_Node]]


class RootCauses(NamedTuple):
    ends: list[End]
    held_up: list[PendingOp]
    """The operations that these ends, or a mismatch, hold up."""
    set_aside: list[PendingOp]
    """Overdue operations that have nothing to do with those, and are far from their own timeout."""


def find_root_causes(scene: Scene) -> RootCauses:
    return _Search(scene).run()


class _Search:
    def __init__(self, scene: Scene) -> None:
        self._scene, self._index, self._graph = scene, scene.index, scene.graph
        self._deaths, self._states = scene.deaths, scene.states
        self._gone = {rank for rank in scene.deaths.unprompted if scene.states[rank].state is State.GONE}
        frozen = (rank for rank, liveness in scene.index.liveness.items() if liveness.state is ProcessState.FROZEN)
        self._halted = self._gone.union(rank for rank in frozen if scene.states[rank].state is State.FROZEN)
        self._alike: dict[tuple[At, PendingOp | None, Hashable], list[int]] = defaultdict(list)
        self._cycles: list[End] = []
        self._unexplained: list[PendingOp] = []

    def run(self) -> RootCauses:
        ops = self._graph.ops
        failed = [op for op in ops if _has_outcome(op, Outcome.FAILED)]
        doomed = [op for op in ops if self._is_doomed(op)]
        urgencies = {op: urgency for op in ops if (urgency := self._urgency(op))}
        everything = reachable(list[_Node](urgencies), self._successors)
        region = reachable(self._most_pressing(urgencies, doomed), everything.__getitem__)
        held_up = _ops(_leading_to(region, everything))
        for op in dict.fromkeys([*doomed, *held_up]):
            for rank in op.blockers + self._stuck_inside(op):
                self._scene.owed[rank].append(op)

        for rank in sorted(filter(self._is_missed, self._gone)):
            self._add_gone(rank)
        sinks = list(dead_ends(region))
        for nodes in sinks:
            self._add_sink([node for node in nodes if isinstance(node, int)], _ops(nodes))
        ends = [*self._cycles, *self._ends_at_ranks()]
        is_explained = bool(ends or self._unexplained or self._deaths.stopped_from_outside or self._deaths.gave_up)
        if not ends:
            ends += self._unseen(_ops(node for nodes in sinks for node in nodes), [] if is_explained else failed)
        if not (ends or is_explained or self._scene.spoiled):
            self._unexplained = failed or [op for op in ops if _has_outcome(op, Outcome.TIMED_OUT)]
        if self._unexplained:
            ends.append(End(At.NO_RANK, (), self._unexplained))

        if not ends and not self._scene.spoiled:
            return RootCauses([], [], [])
        if self._gone:
            return RootCauses(ends, ops, [])
        related = dict.fromkeys([*held_up, *failed, *self._unexplained])
        return RootCauses(ends, list(related), [op for op in urgencies if op not in related])

    def _is_missed(self, gone: int) -> bool:
        """Returns whether a rank's end is a fault. One that has done its part and left explains no wait."""
        if gone in self._deaths.crashed or gone in self._scene.owed:
            return True
        return not all(self._graph.left_unawares(gone, op) for op in self._graph.waits.get(gone, ()))

    def _urgency(self, op: PendingOp) -> float:
        if self._broken_by(op):
            return 1.0
        urgency = self._scene.overdue.urgency(op)
        return 0.0 if urgency and self._is_aftermath(op) else urgency

    def _broken_by(self, op: PendingOp) -> list[int]:
        """Returns the ranks that closed the group. What waits for them fails at once, long before any threshold."""
        if not _has_outcome(op, Outcome.FAILED) or self._gone or self._deaths.stopped_from_outside:
            return []
        left = (rank for rank in op.absent if self._scene.has_closed(rank, op.channel.group))
        return [rank for rank in left if rank not in self._graph.waits]

    def _is_aftermath(self, op: PendingOp) -> bool:
        """Returns whether ranks ran on to an operation past a timeout. The others are not late for that one."""

        def timed_out_before(rank: int, record: Record) -> bool:
            earlier = (other.waiters[rank] for other in self._graph.waits.get(rank, ()))
            if any(wait.outcome == Outcome.TIMED_OUT and 0 < wait.finished_ns < record.created_ns for wait in earlier):
                return True
            # The ring may have lost that record. It is enough if another rank's has it.
            return self._follows_a_timeout(rank, record) and self._shows_first_timeout

        return all(timed_out_before(*waiter) for waiter in op.waiters.items())

    def _follows_a_timeout(self, rank: int, record: Record) -> bool:
        process = self._index.processes.get(rank)
        return process is not None and process.failure is Failure.TIMEOUT and process.failure_ns < record.created_ns

    @cached_property
    def _shows_first_timeout(self) -> bool:
        waiters = (waiter for op in self._graph.ops for waiter in op.waiters.items())
        return any(r.outcome == Outcome.TIMED_OUT and not self._follows_a_timeout(rank, r) for rank, r in waiters)

    def _most_pressing(self, urgencies: Mapping[PendingOp, float], doomed: Sequence[PendingOp]) -> list[_Node]:
        """Returns the overdue operations to follow: those of main threads first, and the nearest to their timeouts."""
        in_background = self._scene.threads.in_background
        ops = [op for op in urgencies if not in_background(*self._scene.witness(op))] or list(urgencies)
        has_broken = doomed or self._gone & self._deaths.crashed
        highest = 1.0 if has_broken else max((urgencies[op] for op in ops), default=0.0)
        return [op for op in ops if urgencies[op] >= COMPARABLE_SHARE * highest]

    def _is_doomed(self, op: PendingOp) -> bool:
        """Returns whether a living rank waits in an operation that needs a dead one."""
        if not self._gone or op in self._scene.spoiled or self._gone.isdisjoint(op.blockers + op.entered):
            return False
        return any(
            is_awaited(record) or record.outcome == Outcome.TIMED_OUT
            for rank, record in op.waiters.items()
            if rank not in self._gone and not self._graph.left_unawares(rank, op)
        )

    def _stuck_inside(self, op: PendingOp) -> list[int]:
        return [rank for rank in op.entered if rank in self._halted]

    def _successors(self, node: _Node) -> Sequence[_Node]:
        if not isinstance(node, PendingOp):
            return self._states[node].waits
        if node in self._scene.spoiled:
            return []
        if left := self._broken_by(node):
            return left  # Any other rank that is absent may only be a moment late.
        if node.channel.kind == TRANSFERS and node.channel.source < 0:
            return [rank for rank in node.absent if not self._deaths.exited_cleanly(rank)] or node.absent
        if (holding_up := node.blockers + self._stuck_inside(node)) or node.silent:
            return holding_up
        # All are there. It may still be stuck with the rest of a batch, or behind an older operation.
        return [rank for rank in node.waiters if self._waits_elsewhere_first(rank, node)]

    def _waits_elsewhere_first(self, rank: int, op: PendingOp) -> bool:
        others = (other.waiters[rank] for other in self._graph.waits.get(rank, ()) if other is not op)
        own = op.waiters[rank]
        return any((record.batch < own.batch or end_together(record, own)) and is_awaited(record) for record in others)

    def _add_sink(self, ranks: list[int], ops: list[PendingOp]) -> None:
        """Takes in a set of ranks and operations that wait for nothing outside it."""
        if not ops:
            self._add_rank(ranks[0])
        elif not ranks and (ops[0] in self._scene.spoiled or ops[0].silent):
            return
        elif not any(op.blockers for op in ops):
            self._add_attended(ops)
        else:
            self._add_cycle(ranks, [op for op in ops if op.blockers])

    def _add_cycle(self, ranks: list[int], ops: list[PendingOp]) -> None:
        owed = defaultdict(list)
        for op in ops:
            for rank in op.blockers:
                owed[rank].append(op)
        behind = [rank for rank in ranks if self._states[rank].state is State.DEVICE_BEHIND]
        free = [rank for rank in ranks if rank in behind or not self._is_held_by_own_wait(rank, owed[rank])]
        if not behind and len(free) == len(ranks):
            # A background thread may be held up by its main thread, and hardly ever the reverse.
            free = [rank for rank in free if MAIN in self._owing_threads(owed[rank])]
        if free and (behind or len(free) < len(ranks)):
            for rank in free:
                self._add_rank(rank)
        else:
            self._cycles.append(End(At.CYCLE, tuple(sorted(ranks)), sorted(ops, key=lambda op: -len(op.waiters))))

    def _is_held_by_own_wait(self, rank: int, owed: Sequence[PendingOp]) -> bool:
        """Returns whether the thread that owes these operations is itself waiting. No other wait closes a cycle."""
        threads, graph = self._scene.threads, self._graph
        if not self._index.shows[rank].transfers:
            return True
        shares_stream = any(rank in op.behind for op in owed)
        owing, is_joining = self._owing_threads(owed), threads.is_joining(rank)
        for record in (op.waiters[rank] for op in graph.waits[rank]):
            role = threads.role(rank, record)
            is_owing = (
                shares_stream
                or (is_joining and role != MAIN)
                or role is None
                or not owing
                or not owing.isdisjoint((role, None))
            )
            if is_owing and graph.has_entered(rank, record) and is_awaited(record) and not self._gave_up(rank, record):
                return True
        return False

    def _owing_threads(self, owed: Sequence[PendingOp]) -> set[ThreadRole]:
        """Returns the threads that should issue these operations. Ranks run one program, so the waiters' show that."""
        return {self._scene.threads.role(*self._scene.witness(op)) for op in owed}

    def _gave_up(self, rank: int, record: Record) -> bool:
        """Returns whether the thread that made a call has long gone on to other work, as after a probe."""
        work = self._scene.threads.work(rank, self._scene.threads.role(rank, record))
        return bool((work["created_ns"] > record.created_ns + SETTLED_NS).any())

    def _add_rank(self, rank: int) -> None:
        state, owed = self._states[rank].state, self._scene.owed.get(rank)
        if not owed or state in (State.GONE, State.STOPPED):
            return
        issued = [op for op in owed if rank not in op.absent]
        if state is State.DEVICE_BEHIND:
            self._add_stuck(rank, self._graph.waits[rank][0])
        elif issued and state is not State.RUNNING:
            self._add_stuck(rank, issued[0])
        elif len(issued) < len(owed):
            raised = self._index.raised(rank) if len(self._alike) < EXAMINED_IN_DEPTH else None
            self._alike[At.ABSENT, self._first_owed(rank), raised and raised.message].append(rank)

    def _add_gone(self, rank: int) -> None:
        how = self._scene.devices.errors.get(rank) or self._index.liveness[rank].ending
        self._alike[At.GONE, self._first_owed(rank), how].append(rank)

    def _add_stuck(self, rank: int, op: PendingOp) -> None:
        self._alike[At.STUCK, op, self._states[rank].stale_poll].append(rank)

    def _add_attended(self, ops: list[PendingOp]) -> None:
        """Takes in operations from which nobody is absent or behind."""
        states = {rank: self._states[rank] for op in ops for rank in op.waiters}
        died = [rank for rank, state in states.items() if state.died_waiting]
        behind = [rank for rank, state in states.items() if state.state is State.DEVICE_BEHIND]
        stale = [rank for rank, state in states.items() if state.stale_poll]
        for rank in died:
            self._add_gone(rank)
        stuck = [] if died else behind or (stale if 2 * len(stale) < len(states) else [])
        for rank in stuck:
            self._add_stuck(rank, self._graph.waits[rank][0])
        if not (died or stuck or self._scene.spoiled or any(map(self._is_missed, self._gone))):
            self._unexplained += ops

    def _ends_at_ranks(self) -> Iterator[End]:
        absent = {rank for (at, _, _), ranks in self._alike.items() if at is At.ABSENT for rank in ranks}
        excused = waiting_unrecorded(self._index, absent)
        ends = ((at, op, set(ranks) - excused) for (at, op, _), ranks in self._alike.items())
        for number, (at, op, ranks) in enumerate(end for end in ends if end[2]):
            yield End(at, tuple(sorted(ranks)), [op] if op else [], number < EXAMINED_IN_DEPTH)

    def _first_owed(self, rank: int) -> PendingOp | None:
        """Returns what a rank should have issued next: by its world, its peers' order, its habit, or age."""
        index, owed = self._index, self._scene.owed.get(rank, ())
        in_depth = len(owed) > 1 and len(self._alike) < EXAMINED_IN_DEPTH
        peers = {waiter for op in owed for waiter in op.waiters} if in_depth else set()
        usual = usual_next(index, rank) if in_depth else None
        channel = usual and index.channel_of(rank, usual)
        return max(
            owed,
            key=lambda op: (
                index.group(op.channel.group).world == index.home_world(rank),
                not peers or peers.isdisjoint(op.absent),
                op.channel == channel,
                bool(op.entered),
                index.age_ns(*self._scene.witness(op)),
            ),
            default=None,
        )

    def _unseen(self, sinks: list[PendingOp], failed: Sequence[PendingOp]) -> Iterator[End]:
        """Yields the ranks with no usable trace. Beside any other cause, they may only be waiting for that."""
        ops = [op for op in sinks if op.silent and not op.blockers] or [op for op in failed if op.silent]
        if ops and not (self._scene.spoiled or self._unexplained):
            yield End(At.UNSEEN, tuple(sorted({rank for op in ops for rank in op.silent})), ops)


def _leading_to(region: _Graph, graph: _Graph) -> Iterable[_Node]:
    """Returns the nodes of `graph` from which `region` can be reached."""
    if len(region) == len(graph):
        return region
    predecessors = defaultdict(list)
    for node, successors in graph.items():
        for successor in successors:
            predecessors[successor].append(node)
    return reachable(region, predecessors.__getitem__)


def _has_outcome(op: PendingOp, outcome: Outcome) -> bool:
    return any(record.outcome == outcome for record in op.waiters.values())


def _ops(nodes: Iterable[_Node]) -> list[PendingOp]:
    return [node for node in nodes if isinstance(node, PendingOp)]
