"""A run's traces, joined: groups and counters across ranks, and look-ups into single rings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

from frnccl.analysis.findings import Fact
from frnccl.analysis.index.channels import (
    COLLECTIVES,
    CONNECTS,
    IS_LIFECYCLE,
    IS_TRANSFER,
    SPLITS,
    TRANSFERS,
    Channel,
)
from frnccl.analysis.index.counters import CALL_KINDS, Counters, CounterTable
from frnccl.analysis.index.liveness import Liveness, is_stop_exception, liveness_of
from frnccl.analysis.index.machines import Machines
from frnccl.analysis.index.worlds import JoinedRun, own_record_id
from frnccl.analysis.thresholds import BY_DESIGN_TIMEOUT_MS, SAMPLED_RANKS, SECOND
from frnccl.analysis.verdict import GroupInfo, Operation, ReplayInfo
from frnccl.trace.activity import follow_backward, other_thread
from frnccl.trace.capabilities import capabilities_of
from frnccl.trace.layout import (
    CHANNEL,
    RECORD,
    Device,
    End,
    GroupState,
    Op,
    Outcome,
    Phase,
    Table,
    as_struct,
    dtype_name,
    name_of,
    reduction_name,
)
from frnccl.trace.model import RECENT_RECORDS, Frame, Process, Raised, Run, Stack, TraceError, join_records
from frnccl.trace.purpose import purpose_of
from frnccl.trace.record import RECV, SEND, Record, record_at
from frnccl.trace.replays import graph_uses

_CHANNEL_KINDS: dict[int, int] = {Op.SPLIT: SPLITS, Op.CONNECT: CONNECTS}
_UNKNOWN_GROUP = GroupInfo("?", "", ())

_PENDING, _COMPLETED, _DESTROY = int(Outcome.PENDING), int(Outcome.COMPLETED), int(Op.DESTROY)
_CHANNEL_ROW = as_struct(CHANNEL)
_channel = Channel._make


@lru_cache(maxsize=1 << 16)
def _group_channel(group: int, device: int, kind: int) -> Channel:
    """Returns one object for all of a group's ranks."""
    return Channel(group, device, _CHANNEL_KINDS.get(kind, COLLECTIVES))


class RunIndex:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.traces = dict(sorted(run.traces.items()))
        self.own_size = (
            run.own_size if isinstance(run, JoinedRun) else max(run.world_size, max(self.traces, default=-1) + 1)
        )
        """Ranks from this number on are processes of other worlds."""
        self.warnings = [Fact("from_reader", text=text) for text in run.warnings]
        self.processes: dict[int, Process] = {rank: t.process for rank, t in self.traces.items() if t.process}
        self.shows = {rank: capabilities_of(trace) for rank, trace in self.traces.items()}
        self.unfinished = {rank: trace.unfinished for rank, trace in self.traces.items()}
        """Like `processes`, it tells only of the open incident, once incidents.py has closed the others."""
        self.groups = self._join_groups()
        self.unlisted_groups: frozenset[int] = frozenset()
        """Groups that no trace had a slot for. Only the members that have used them are known."""
        self.counters = CounterTable({rank: trace.channels for rank, trace in self.traces.items()}, self.listed_members)
        self._infer_unlisted_groups()
        self.misnumbered = self._find_misnumbered()
        """The channels on which equal numbers need not mean the same operation."""
        self.ring = lru_cache(maxsize=32)(self.read_ring)
        self.main_thread = lru_cache(maxsize=32)(self._read_main_thread)
        self.liveness: dict[int, Liveness] = {
            rank: liveness_of(trace.process, run.sightings.get(rank)) for rank, trace in self.traces.items()
        }
        self.outdated: set[int] = set()
        """Ranks whose trace is a copy from before the end. What they were doing at the end is unknown."""

    @cached_property
    def machines(self) -> Machines:
        return Machines(self.traces, self.own_size)

    def warn(self, fact: Fact) -> None:
        if fact not in self.warnings:
            self.warnings.append(fact)

    def in_world(self, world: str | None, ranks: Iterable[int]) -> tuple[int, ...]:
        """Processes by the ranks that they have in a world, or -1. With one world, those are the same numbers."""
        if not isinstance(self.run, JoinedRun):
            return tuple(ranks)
        return tuple(self.run.ranks_in.get(world or self.run.name, {}).get(rank, -1) for rank in ranks)

    def group(self, uid: int) -> GroupInfo:
        return self.groups.get(uid, _UNKNOWN_GROUP)

    def home_world(self, rank: int) -> str | None:
        """The first world that a process joined."""
        return self.processes[rank].run if isinstance(self.run, JoinedRun) and rank in self.processes else self.run.name

    def has_closed(self, rank: int, uid: int) -> bool:
        """Whether a rank has begun to destroy a group, and so will never use it again."""
        group = self.traces[rank].groups.get(uid)
        return group is not None and group.state in (GroupState.DESTROYING, GroupState.DESTROYED)

    def listed_members(self, group: int) -> Sequence[int]:
        """A group's global ranks in order of group rank, or none if no trace lists them."""
        return () if group in self.unlisted_groups else self.groups.get(group, _UNKNOWN_GROUP).ranks

    def global_rank(self, group: int, group_rank: int) -> int:
        """-1 if there is none."""
        members = self.listed_members(group)
        return members[group_rank] if 0 <= group_rank < len(members) else -1

    def channel(self, rank: int, group: int, kind: int, device: int, peer: int, tag: int) -> Channel:
        if kind == SEND:
            return _channel((group, device, TRANSFERS, rank, self.global_rank(group, peer), tag))
        if kind == RECV:
            return _channel((group, device, TRANSFERS, self.global_rank(group, peer), rank, tag))
        return _group_channel(group, device, kind)

    def channel_of(self, rank: int, record: Record) -> Channel:
        return self.channel(rank, record.group, record.kind, record.device, record.peer, record.tag)

    def channels_of(self, rank: int) -> dict[Channel, Counters]:
        rows = _CHANNEL_ROW.iter_unpack(self.traces[rank].channels.tobytes())
        return {
            self.channel(rank, group, CALL_KINDS.item(kind), device, peer, tag): Counters(issued, done, last)
            for group, issued, done, last, peer, tag, kind, device in rows
        }

    def members(self, channel: Channel) -> Sequence[int]:
        if channel.kind == TRANSFERS and min(channel.source, channel.destination) >= 0:
            return channel.source, channel.destination
        return self.group(channel.group).ranks

    def records_on(self, rank: int, channel: Channel) -> Table:
        """What is left in a rank's ring of one channel."""
        ring = self.ring(rank)
        ring = ring.compress((ring["group"] == np.uint64(channel.group)) & (ring["device"] == channel.device))
        if channel.kind == CONNECTS:
            return ring.compress(ring["kind"] == Op.CONNECT)
        if channel.kind != TRANSFERS:
            splits = ring["kind"] == Op.SPLIT
            wanted = splits if channel.kind == SPLITS else ~splits & ~IS_TRANSFER[ring["kind"]]
            return ring.compress(wanted & (ring["seq"] != 0))
        kind, peer = (SEND, channel.destination) if rank == channel.source else (RECV, channel.source)
        members = self.group(channel.group).ranks
        group_rank = members.index(peer) if peer in members else -1
        return ring.compress((ring["kind"] == kind) & (ring["peer"] == group_rank) & (ring["tag"] == channel.tag))

    def find(self, rank: int, channel: Channel, seq: int) -> list[Record]:
        """The records of one operation: several for coalesced collectives, none if the ring has lost it."""
        records = self.records_on(rank, channel)
        return [record_at(records, index) for index in np.flatnonzero(records["seq"] == np.uint64(seq)).tolist()]

    def has_wrapped(self, rank: int) -> bool:
        """Whether a rank's ring has lost its oldest records."""
        return len(self.ring(rank)) < self.traces[rank].last_record

    def records_since(self, rank: int, time_ns: int) -> Table:
        """At least the finished records that a rank issued after a time. It reads the whole ring only if it must."""
        recent = self.recent(rank)
        reaches_back = len(recent) < RECENT_RECORDS or recent["created_ns"][0] <= time_ns
        return recent if reaches_back else self.ring(rank)

    def recent(self, rank: int) -> Table:
        """A rank's newest finished records. Unlike its ring, they may be read of every rank of a large job."""
        try:
            return self.traces[rank].recent_records()
        except TraceError as error:
            self.warn(Fact("from_reader", text=str(error)))
            return np.zeros(0, RECORD)

    def work_since(self, rank: int, time_ns: int) -> Table:
        """The operations that a rank issued after a time on its own clock, and completed."""
        ring = self.records_since(rank, time_ns)
        done = (ring["outcome"] == _COMPLETED) & ~IS_LIFECYCLE[ring["kind"]]
        return ring.compress(done & (ring["created_ns"] > time_ns))

    def age_ns(self, rank: int, record: Record) -> int:
        """How long an operation has lasted, or did last. It needs only the rank's own clock."""
        return max(0, (record.finished_ns or self.liveness[rank].last_seen_ns) - record.created_ns)

    def timeout_ms(self, rank: int, uid: int) -> int:
        """A group's timeout, or 0 if it is unknown."""
        group = self.traces[rank].groups.get(uid)
        return max(0, group.timeout_ms) if group else 0

    def idles_by_design(self, rank: int, uid: int) -> bool:
        """Whether a group is meant to be waited on, by `allow_idle` or by a timeout far longer than the default."""
        groups = self.traces[rank].groups
        if (group := groups.get(uid)) is None:
            return False
        if group.idle_allowed or group.timeout_ms < BY_DESIGN_TIMEOUT_MS:
            return group.idle_allowed
        return any(other.desc == "default_pg" and other.timeout_ms < group.timeout_ms for other in groups.values())

    def untraced(self) -> set[int]:
        """The ranks that ran, but could not write a trace."""
        notes = (self.traces[rank].notes().get("untraced") for rank in list(self.processes)[:SAMPLED_RANKS])
        return {rank for note in notes if isinstance(note, list) for rank in note if isinstance(rank, int)}

    def may_hide_replays(self, rank: int) -> bool:
        """Whether a rank can launch CUDA graphs that leave no record."""
        if uses := graph_uses(self.traces[rank]):
            return bool(uses.unwatched)
        return bool((self.ring(rank)["outcome"] == Outcome.CAPTURED).any())

    def describe(self, rank: int, record: Record) -> Operation:
        seen_ns = self.liveness[rank].last_seen_ns
        pending = record.outcome == _PENDING
        peer, group = self.global_rank(record.group, record.peer), self.group(record.group)
        record_id = own_record_id(self.traces[rank], record.id)
        if group.world not in (None, self.run.name):
            rank, peer = self.in_world(group.world, (rank, peer))
            group = replace(group, ranks=self.in_world(group.world, group.ranks))
        return Operation(
            rank=rank,
            name=name_of(Op, record.kind),
            group=group,
            seq=record.seq or None,
            device=name_of(Device, record.device),
            state=name_of(Phase, record.phase) if pending else name_of(Outcome, record.outcome),
            peer=None if peer < 0 else peer,
            tag=record.tag,
            member=record.member if record.members > 1 else None,
            members=max(1, record.members),
            dtype=dtype_name(record.dtype),
            reduction=reduction_name(record.reduction),
            age_s=round(max(0, seen_ns - record.created_ns) / SECOND, 3) if seen_ns else None,
            replay=ReplayInfo(replay.graph, replay.number) if (replay := record.replay) else None,
            record=record_id,
        )

    def describe_fully(self, rank: int, record: Record) -> Operation:
        """As describe, with what only the catalogs hold."""
        trace, operation = self.traces[rank], self.describe(rank, record)
        if stack := trace.stack(record.stack):
            purpose = purpose_of(stack, record.kind, record.dtype)
            operation = replace(operation, stack=stack.frames, thread=other_thread(stack), purpose=purpose)
        if (replay := record.replay) and (captured := trace.capture_stack(replay.graph, replay.position)):
            operation = replace(operation, replay=ReplayInfo(replay.graph, replay.number, captured.frames))
        if signature := trace.signature(record.signature):
            operation = replace(
                operation,
                input_shapes=tuple(tensor.sizes for tensor in signature.inputs),
                output_shapes=tuple(tensor.sizes for tensor in signature.outputs),
                input_splits=signature.input_splits,
                output_splits=signature.output_splits,
                label=signature.label or None,
            )
        return replace(operation, step=trace.step_of(record.id))

    def last_operation(self, rank: int) -> Operation | None:
        """A rank's newest operation, other than the destruction of a group."""
        ring = self.ring(rank)
        ring = ring.compress(ring["kind"] != Op.DESTROY)
        return self.describe_fully(rank, record_at(ring, -1)) if len(ring) else None

    def whereabouts(self, rank: int) -> tuple[Frame, ...]:
        """Where a rank's main thread was last seen. After its program has ended, it is only in an exit handler."""
        process = self.processes.get(rank)
        if process and process.end is End.EXCEPTION and process.threads_ns >= process.end_ns:
            return ()
        return thread.frames if (thread := self.main_thread(rank)) else ()

    def raised(self, rank: int) -> Raised | None:
        """The exception that a rank's main thread was dealing with, unless it is frnccl's own error or a stop."""
        raised = thread.raised if (thread := self.main_thread(rank)) else None
        return raised if raised and not raised.own_error and not is_stop_exception(raised.message) else None

    def read_ring(self, rank: int) -> Table:
        """As `ring`, which keeps the last few."""
        try:
            return np.ascontiguousarray(self.traces[rank].records())
        except TraceError as error:
            self.warn(Fact("from_reader", text=str(error)))
            return self.last_records(rank)

    def last_records(self, rank: int) -> Table:
        """A rank's recent and unfinished records, in order of id."""
        return join_records(self.recent(rank), self.traces[rank].unfinished)

    def _read_main_thread(self, rank: int) -> Stack | None:
        """The main thread's stack, unless that thread has issued or completed an operation since it was taken."""
        trace = self.traces[rank]
        threads = trace.threads()
        main = next((thread for thread in threads if thread.main), None)
        if main is None:
            return None
        ring, taken_ns = self.last_records(rank), self.processes[rank].threads_ns
        moved_ns = np.where(ring["outcome"] == _COMPLETED, ring["finished_ns"], ring["created_ns"])
        if np.count_nonzero(moved_ns > taken_ns):
            ring = self.ring(rank)
            moved_ns = np.where(ring["outcome"] == _COMPLETED, ring["finished_ns"], ring["created_ns"])
        later = np.unique(ring["stack"][(moved_ns > taken_ns) & (ring["kind"] != _DESTROY)])
        callers = map(trace.stack, later.tolist())
        has_moved = any(not stack or stack.thread_id == main.thread_id for stack in callers)
        return None if has_moved else follow_backward(main, threads)

    def _world_of(self, group: int) -> str | None:
        return self.run.world_of_group.get(group) if isinstance(self.run, JoinedRun) else self.run.name

    def _join_groups(self) -> dict[int, GroupInfo]:
        groups: dict[int, GroupInfo] = {}
        seen_by = defaultdict(list)
        for rank, trace in self.traces.items():
            for uid, group in trace.groups.items():
                if uid in groups:
                    continue
                if group.members:
                    groups[uid] = GroupInfo(group.name, group.desc, group.members, self._world_of(uid))
                else:
                    seen_by[uid].append(rank)
        for uid, ranks in seen_by.items():
            group = self.traces[ranks[0]].groups[uid]
            groups.setdefault(uid, GroupInfo(group.name, group.desc, tuple(ranks), self._world_of(uid)))
        return groups

    def _find_misnumbered(self) -> frozenset[Channel]:
        """A launch that goes past torch takes no numbers. That matters only where other replays did take some."""
        uses = list(filter(None, map(graph_uses, self.traces.values())))
        if not (unwatched := {uid for use in uses for uid in use.unwatched}):
            return frozenset()
        self.warn(Fact("unwatched_graph", group=self.group(min(unwatched))))
        groups = unwatched.intersection(uid for use in uses for uid in use.replayed)
        return frozenset(
            channel for channel in self.counters if channel.device == Device.CUDA and channel.group in groups
        )

    def _infer_unlisted_groups(self) -> None:
        users: dict[int, set[int]] = defaultdict(set)
        for channel in self.counters:
            if channel.group not in self.groups:
                users[channel.group].update(self.counters[channel])
        self.groups |= {uid: GroupInfo("?", "", sorted(ranks), self.run.name) for uid, ranks in users.items()}
        self.unlisted_groups = frozenset(users)
