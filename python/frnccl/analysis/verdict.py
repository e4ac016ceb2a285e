"""What the analyzer concludes. Field names are those of the JSON, and docs/verdicts.md describes them.

Every rank here is a global rank.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from frnccl.trace.model import Frame


class _Word(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class Kind(_Word):
    HEALTHY = "healthy"
    MISSING_RANK = "missing_rank"
    DEAD_RANK = "dead_rank"
    STALLED_RANK = "stalled_rank"
    OP_MISMATCH = "op_mismatch"
    SHAPE_MISMATCH = "shape_mismatch"
    DTYPE_MISMATCH = "dtype_mismatch"
    ARG_MISMATCH = "arg_mismatch"
    P2P_UNMATCHED = "p2p_unmatched"
    DEADLOCK = "deadlock"
    TRANSPORT = "transport"
    STRAGGLER = "straggler"
    DATA_MISMATCH = "data_mismatch"
    UNDECIDED = "undecided"


class Role(_Word):
    CULPRIT = "culprit"
    WAITING = "waiting"
    NONE = "none"


class ProcessState(_Word):
    ALIVE = "alive"
    FROZEN = "frozen"
    TEARING_DOWN = "tearing_down"
    EXITED = "exited"
    RAISED = "raised"
    KILLED = "killed"
    GONE = "gone"
    NO_TRACE = "no_trace"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class GroupInfo:
    name: str
    desc: str
    ranks: Sequence[int]


@dataclass(frozen=True, slots=True)
class Operation:
    """One rank's record of an operation. Only findings fill in the shapes, splits and stack."""

    rank: int
    name: str
    group: GroupInfo
    seq: int | None
    device: str
    state: str
    """The phase of a pending operation, else its outcome."""
    peer: int | None = None
    """The root, or the other end of a send or receive."""
    tag: int = 0
    member: int | None = None
    """Its position in a batch, from 0."""
    members: int = 1
    dtype: str | None = None
    reduction: str | None = None
    age_s: float | None = None
    """From the call until the end of its rank's trace."""
    input_shapes: tuple[tuple[int, ...], ...] = ()
    output_shapes: tuple[tuple[int, ...], ...] = ()
    input_splits: tuple[int, ...] = ()
    output_splits: tuple[int, ...] = ()
    stack: tuple[Frame, ...] = ()
    """Innermost first."""


@dataclass(frozen=True, slots=True)
class Side:
    """Ranks that did the same thing, with one of them as the example."""

    ranks: tuple[int, ...]
    value: str
    operation: Operation | None = None


@dataclass(frozen=True, slots=True)
class Finding:
    kind: Kind
    culprits: tuple[int, ...]
    summary: str
    """What the culprits did, as a phrase with no subject. With no culprit, a sentence."""
    operation: Operation | None = None
    """Where it went wrong, as a rank that is not at fault recorded it, if there is one."""
    sides: tuple[Side, ...] = ()
    """For a disagreement: the largest side first."""
    parted: tuple[Side, ...] = ()
    """The first call at which a culprit's stack left the others', if that was earlier: theirs, then its own."""
    notes: tuple[str, ...] = ()
    advice: str = ""


@dataclass(frozen=True, slots=True)
class Wait:
    """An edge of the wait graph: `ranks` wait in `operation`, which `waiting_for` have not reached."""

    ranks: tuple[int, ...]
    waiting_for: tuple[int, ...]
    operation: Operation


@dataclass(frozen=True, slots=True)
class RankStatus:
    rank: int
    role: Role
    state: ProcessState
    host: str | None = None
    pid: int | None = None
    ending: str | None = None
    """How the process ended, in words."""
    blocked_in: Operation | None = None
    """Its oldest unfinished operation."""
    last_operation: Operation | None = None
    """Its newest. Only for the first culprits."""
    stack: tuple[Frame, ...] = ()
    """Where its main thread was last seen, innermost first. Only for the first culprits."""
    late_s: float = 0.0
    """How much less it waited for others than the median rank did, over the span of its ring."""


@dataclass(frozen=True)
class Verdict:
    kind: Kind
    culprits: list[int]
    waiting: list[int]
    findings: list[Finding]
    """The earliest first."""
    warnings: list[str]
    waits: list[Wait]
    ranks: list[RankStatus]
    """One for each rank of the job, in order."""
    world_size: int
    traces: int
    """How many ranks' traces were read."""
    location: str

    def __str__(self) -> str:
        # Renderers depend on the analysis, so this convenience must not load one at import.
        from frnccl.report.text import render_text

        return render_text(self)
