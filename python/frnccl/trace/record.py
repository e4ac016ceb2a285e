"""Single records: a `Record` as the file holds it, and a `Row` with its references followed."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from frnccl.trace import layout
from frnccl.trace.layout import Digest, Op, Outcome, Phase, Table
from frnccl.trace.model import Group, Signature, Stack, TensorSpec, Trace

# Looking up an enum's member costs more than most of what the per-record loops do.
SEND, RECV = int(Op.SEND), int(Op.RECV)
_STRUCT = layout.as_struct(layout.RECORD)
_REPLAYED = int(layout.RecordFlag.REPLAYED)


class Replay(NamedTuple):
    """The place of an operation that a CUDA graph ran."""

    graph: int
    """In order of capture in its process, from 1."""
    number: int
    """Which of the graph's replays, from 1."""
    position: int
    """Among the graph's operations, from 1; 0 if the trace has lost their list."""
    capture: int
    """Among all operations ever captured on its channel, from 1. Ranks that capture together agree on it."""


class Record(NamedTuple):
    """A row of layout.RECORD. Its `count` is `elements` here, since tuples have a method of that name."""

    id: int
    group: int
    seq: int
    created_ns: int
    finished_ns: int
    signature: int
    stack: int
    input_digest: int
    output_digest: int
    elements: int
    shape: int
    site: int
    balance: int
    started_us: int
    peer: int
    tag: int
    member: int
    members: int
    part: int
    parts: int
    kind: int
    dtype: int
    reduction: int
    device: int
    route: int
    phase: int
    outcome: int
    flags: int
    digests: int
    call: int

    @property
    def is_transfer(self) -> bool:
        return self.kind == SEND or self.kind == RECV

    @property
    def batch(self) -> int:
        """The id of its batch's first member."""
        return self.id - self.member

    @property
    def replay(self) -> Replay | None:
        """None for an operation that was issued eagerly."""
        if not self.flags & _REPLAYED:
            return None
        graph, position = divmod(self.input_digest, 1 << 32)
        number, capture = divmod(self.output_digest, 1 << 32)
        return Replay(graph, number, position, capture)


def record_at(records: Table, index: int) -> Record:
    return Record._make(records.item(index))


def record_in(table: memoryview, index: int) -> Record:
    """As `record_at`, and faster, for a table's bytes."""
    return Record._make(_STRUCT.unpack_from(table, index * _STRUCT.size))


def to_records(records: Table) -> list[Record]:
    return list(map(Record._make, _STRUCT.iter_unpack(records.tobytes())))


class Row(NamedTuple):
    """A record with its references followed, for the code that shows or converts it."""

    record: Record
    group: Group
    signature: Signature | None
    stack: Stack | None
    capture_stack: Stack | None = None
    """Of a replayed operation, whose `stack` is that of the replay."""
    step: int | None = None

    @property
    def name(self) -> str:
        return layout.name_of(Op, self.record.kind)

    @property
    def device_name(self) -> str:
        return layout.name_of(layout.Device, self.record.device)

    @property
    def state(self) -> str:
        """The phase of a pending operation, else its outcome."""
        record = self.record
        return (
            layout.name_of(Phase, record.phase)
            if record.outcome == Outcome.PENDING
            else layout.name_of(Outcome, record.outcome)
        )

    @property
    def global_peer(self) -> int | None:
        """The root, or the other end of a send or receive."""
        return self.group.members[self.record.peer] if 0 <= self.record.peer < len(self.group.members) else None

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.signature.inputs if self.signature else ()

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.signature.outputs if self.signature else ()

    @property
    def duration_ms(self) -> float | None:
        """From the call until its outcome was known."""
        created_ns, finished_ns = self.record.created_ns, self.record.finished_ns
        return (finished_ns - created_ns) / 1e6 if 0 < created_ns <= finished_ns else None

    def details(self) -> dict[str, object]:
        """The fields that stock PyTorch does not record, under the names that all our JSON gives them."""
        record = self.record
        return {
            "device": self.device_name,
            "seq": record.seq or None,
            "root": None if record.is_transfer else self.global_peer,
            "peer": self.global_peer if record.is_transfer else None,
            "tag": record.tag,
            "reduction": layout.reduction_name(record.reduction),
            "input_splits": list(self.signature.input_splits) if self.signature else [],
            "output_splits": list(self.signature.output_splits) if self.signature else [],
            "route": layout.name_of(layout.Route, record.route),
            "phase": layout.name_of(Phase, record.phase),
            "outcome": layout.name_of(Outcome, record.outcome),
            "member": record.member if record.flags & layout.RecordFlag.COALESCED else None,
            "members": record.members,
            "input_digest": f"{record.input_digest:016x}" if record.digests & Digest.INPUT else None,
            "output_digest": f"{record.output_digest:016x}" if record.digests & Digest.OUTPUT else None,
            "replay": {"graph": replay.graph, "number": replay.number} if (replay := record.replay) else None,
            "non_finite": [flag.name.lower() for flag in _NON_FINITE if record.digests & flag],
        }


_NON_FINITE = (Digest.NAN_INPUT, Digest.INF_INPUT, Digest.NAN_OUTPUT, Digest.INF_OUTPUT)


def read_rows(trace: Trace, records: Table | None = None) -> Iterator[Row]:
    """All of the trace's records, or the given ones."""
    signature, stack = cache(trace.signature), cache(trace.stack)
    capture_stack = cache(trace.capture_stack)
    starts, steps = (trace.steps()[field].tolist() for field in ("first_record", "step"))
    steps.insert(0, None)
    for record in map(Record._make, (trace.records() if records is None else records).tolist()):
        # The slot of a long-destroyed group may have been reused.
        group = trace.groups.get(record.group) or Group(record.group, f"{record.group:016x}", "", ())
        captured_at = capture_stack(replay.graph, replay.position) if (replay := record.replay) else None
        step = steps[bisect_right(starts, record.id)]
        yield Row(record, group, signature(record.signature), stack(record.stack), captured_at, step)
