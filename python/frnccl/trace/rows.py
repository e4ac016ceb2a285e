"""A trace's records one by one, for the code that shows or converts them. The analysis works on columns instead."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from frnccl.trace import layout
from frnccl.trace.layout import Digest, Op, Outcome, Phase, Table
from frnccl.trace.model import Group, Signature, Stack, TensorSpec, Trace

UNFINISHED = frozenset({Outcome.PENDING, Outcome.TIMED_OUT, Outcome.FAILED, Outcome.ABORTED})


class Row(NamedTuple):
    """A record with its references followed. docs/file-format.md describes the fields."""

    id: int
    group: Group
    seq: int
    created_ns: int
    finished_ns: int
    signature: Signature | None
    stack: Stack | None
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
    def name(self) -> str:
        return _name(Op, self.kind)

    @property
    def device_name(self) -> str:
        return _name(layout.Device, self.device)

    @property
    def state(self) -> str:
        """The phase of a pending operation, else its outcome."""
        return _name(Phase, self.phase) if self.outcome == Outcome.PENDING else _name(Outcome, self.outcome)

    @property
    def is_transfer(self) -> bool:
        return self.kind in (Op.SEND, Op.RECV)

    @property
    def global_peer(self) -> int | None:
        """The root, or the other end of a send or receive."""
        return self.group.members[self.peer] if 0 <= self.peer < len(self.group.members) else None

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.signature.inputs if self.signature else ()

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.signature.outputs if self.signature else ()

    @property
    def duration_ms(self) -> float | None:
        """From the call until its outcome was known."""
        return (self.finished_ns - self.created_ns) / 1e6 if 0 < self.created_ns <= self.finished_ns else None

    def details(self) -> dict[str, object]:
        """The fields that stock PyTorch does not record, under the names that all our JSON gives them."""
        return {
            "device": self.device_name,
            "seq": self.seq or None,
            "root": None if self.is_transfer else self.global_peer,
            "peer": self.global_peer if self.is_transfer else None,
            "tag": self.tag,
            "reduction": layout.reduction_name(self.reduction),
            "input_splits": list(self.signature.input_splits) if self.signature else [],
            "output_splits": list(self.signature.output_splits) if self.signature else [],
            "route": _name(layout.Route, self.route),
            "phase": _name(Phase, self.phase),
            "outcome": _name(Outcome, self.outcome),
            "member": self.member if self.flags & layout.RecordFlag.COALESCED else None,
            "members": self.members,
            "input_digest": f"{self.input_digest:016x}" if self.digests & Digest.INPUT else None,
            "output_digest": f"{self.output_digest:016x}" if self.digests & Digest.OUTPUT else None,
            "non_finite": [flag.name.lower() for flag in _NON_FINITE if self.digests & flag],
        }


_NON_FINITE = (Digest.NAN_INPUT, Digest.INF_INPUT, Digest.NAN_OUTPUT, Digest.INF_OUTPUT)
_name = cache(layout.name_of)


def read_rows(trace: Trace, records: Table | None = None) -> Iterator[Row]:
    """All of the trace's records, or the given ones."""
    signature, stack = cache(trace.signature), cache(trace.stack)
    for fields in (trace.records() if records is None else records).tolist():
        record_id, uid, seq, created_ns, finished_ns, signature_reference, stack_reference, *rest = fields
        # The slot of a long-destroyed group may have been reused.
        group = trace.groups.get(uid) or Group(uid, f"{uid:016x}", "", ())
        yield Row(
            record_id,
            group,
            seq,
            created_ns,
            finished_ns,
            signature(signature_reference),
            stack(stack_reference),
            *rest,
        )
