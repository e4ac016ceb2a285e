"""One rank's trace in memory, whether frnccl or stock PyTorch wrote it.

Records and channels are NumPy tables in the layout of our files. A stock dump knows less, and says so:

- `process` is None.
- A record's `peer` is -1 for a root, `reduction` is NO_REDUCTION, and `dtype` may be NO_DTYPE.
- `shape` is 0 where the sizes were not recorded, and then `count` means nothing.
- A send or receive has `seq` 0 and no channel, unless the dump reaches back to the start of the job.
- A channel that is not listed has unknown counters, where in our traces it was never used.
- A channel's `last_record` is 0 where its counters come from `pg_status` alone, which may be counting P2P calls.
- The phase `queued` does not rule out that the device has started the operation.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from frnccl.trace.layout import (
    STEP,
    UNFINISHED,
    End,
    Failure,
    FileFlag,
    GroupState,
    Observed,
    Sender,
    Stage,
    Table,
)

if TYPE_CHECKING:
    from frnccl.trace.digest_log import DigestLog
    from frnccl.trace.program_text import BlockReader

Progress = Callable[[str, int, int], None]
"""Called with a step's name, the traces done and their total."""

RECENT_RECORDS = 32


class TraceError(ValueError):
    """Input that cannot be used. The message names the file and the cause."""


@dataclass(frozen=True, slots=True)
class Frame:
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file.rpartition('/')[2]}:{self.line} in {self.function}"


@dataclass(frozen=True, slots=True)
class Raised:
    """An exception that a thread was dealing with."""

    message: str
    """In the form of a process's `end_message`."""
    uncaught: bool
    """It has ended the program. Otherwise the thread is in an `except` or `finally` block, or an `__exit__`."""
    own_error: bool
    """It is an error that frnccl raised after a failure, or it arose from one."""


@dataclass(frozen=True, slots=True)
class Stack:
    frames: tuple[Frame, ...]
    """Innermost first."""
    thread_id: int = 0
    thread_name: str = ""
    main: bool = False
    raised: Raised | None = None
    waits_for: str = ""
    """What the thread was blocked on in the kernel, such as `lock` or `file`."""
    wait_path: str = ""


class TensorSpec(NamedTuple):
    dtype: int
    sizes: tuple[int, ...]


class Signature(NamedTuple):
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    input_splits: tuple[int, ...] = ()
    output_splits: tuple[int, ...] = ()
    timeout_ms: int = 0
    device_index: int = -1
    label: str = ""
    """`bucket 2` for a call of DDP's, or `module layers.3` for one of FSDP's."""


class Group(NamedTuple):
    """A process group as one of its members sees it."""

    uid: int
    """Not 0, and the same on all members."""
    name: str
    desc: str
    members: Sequence[int]
    """Global ranks in order of group rank; empty if unknown. Ranks share one object, or use a range."""
    order: int = 0
    """Of creation, in this process."""
    timeout_ms: int = 0
    state: GroupState = GroupState.OPEN
    parent: int = 0
    connections: tuple[int, int] = (0, 0)
    """The Connection of its CPU and its CUDA route."""
    idle_allowed: bool = False
    """Waits on it are by design. Format 1 does not say."""


@dataclass(slots=True)  # Freezing it would make it four times as slow to build, for every rank.
class Process:
    """What the header says about the process that wrote a trace. docs/internals/file-format.md describes the fields."""

    host: str
    run: str
    job: str
    boot_id: str
    end_message: str
    failure_message: str
    torch_version: str
    frnccl_version: str

    pid: int
    attempt: int
    pid_space: int
    process_start: int
    started_ns: int
    heartbeat_ns: int
    polled_ns: int
    snapshot_ns: int
    threads_ns: int
    end_code: int
    end_ns: int
    observed_ns: int
    failure_ns: int
    failure_record: int
    signal: int
    signal_ns: int
    stall_ms: int
    startup_ms: int
    hash_every: int
    nccl_version: int

    stage: Stage
    end: End
    end_sender: Sender
    signal_sender: Sender
    observed: Observed
    failure: Failure
    flags: FileFlag
    snapshot: bool
    recording: bool
    format_version: int

    read_ns: int
    """When the header was read, on the reader's clock."""

    @property
    def identity(self) -> tuple[str, str, int, int, int]:
        """What all the traces of one process share, in whichever world."""
        return self.host, self.boot_id, self.pid_space, self.pid, self.process_start


@dataclass(frozen=True, eq=False)
class Reduced:
    """What another process has made of some ranks' rings, so that the analysis need not read them."""

    ranks: Sequence[int]
    read: Callable[[], bytes]
    """Returns the encoded reduction. May wait for it, and raise TraceError."""


class Trace(ABC):
    """A summary that is always in memory, and the rest on request, so that a large job's traces fit together."""

    source: str
    """Where it came from, for messages."""
    rank: int
    world_size: int
    """0 if unknown."""
    process: Process | None
    groups: Mapping[int, Group]
    """By uid."""
    channels: Table
    unfinished: Table
    """The records that are pending, timed out, failed or aborted, in order of id."""
    last_record: int
    """The id of the newest record. Ids count from 1."""
    damaged_records: int = 0
    """How many records failed their checksum, among those read so far. They are left out."""
    reduced: Reduced | None = None

    @abstractmethod
    def records(self) -> Table:
        """Every record that is left, in order of id. Treat it as read-only. May read the file, and raise TraceError."""

    def recent_records(self) -> Table:
        """The newest RECENT_RECORDS of those that are not in `unfinished`. Far cheaper than `records`."""
        return select_recent(self.records())

    @abstractmethod
    def signature(self, reference: int) -> Signature | None:
        """A record's sizes and splits, or None if they are gone."""

    @abstractmethod
    def stack(self, reference: int) -> Stack | None:
        """A record's call stack, or None if it is gone."""

    def capture_stack(self, graph: int, position: int) -> Stack | None:
        """Where a replayed operation was captured, or None if that is gone. The arguments are of `Record.replay`."""
        return None

    def digest_log(self) -> DigestLog | None:
        """What FRNCCL_HASH has kept outside the ring. Format 1 has none."""
        return None

    def threads(self) -> tuple[Stack, ...]:
        """Where each Python thread was at `process.threads_ns`."""
        return ()

    def notes(self) -> Mapping[str, Any]:
        """The process's notes, as JSON gave them: check their types. docs/internals/file-format.md lists them."""
        return {}

    def steps(self) -> Table:
        """The steps that `set_step` announced, oldest first, each with the id of the first record that it covers."""
        return np.zeros(0, STEP)

    def last_step(self) -> int | None:
        """The argument of the latest `set_step`."""
        return None

    def step_of(self, record_id: int) -> int | None:
        """The step in which a record was made."""
        steps = self.steps()
        position = int(steps["first_record"].searchsorted(record_id, side="right"))
        return int(steps["step"][position - 1]) if position else None


@dataclass(frozen=True)
class Run:
    """The traces of one attempt of one job, and all other evidence about it."""

    traces: Mapping[int, Trace]
    """By global rank."""
    world_size: int
    location: str = ""
    """What to pass to `frnccl analyze` to see this run again."""
    warnings: tuple[str, ...] = ()
    unreadable: frozenset[int] = frozenset()
    """Ranks that left a file which cannot be read. Unlike no file at all, that is no sign of a death."""
    partial: bool = False
    """Only some hosts were asked, so an absent trace is no evidence against its rank."""
    asked: bool = False
    """The traces are a running job's answers, and an absent one is a rank that gave none."""
    sightings: Mapping[int, Observed] = field(default_factory=dict)
    """What /proc said of the ranks that ran on the reader's host."""
    read_blocks: BlockReader | None = None
    """Looks into the program's source, on a host that may have it."""
    name: str | None = None
    """Of the run's folder. Stock dumps have none."""
    other_worlds: tuple[Run, ...] = ()
    """The runs that share processes with this one at the same time, as a side group with its own store does."""
    earlier_attempts: tuple[Run, ...] = ()
    """The runs that this one is a restart of, oldest first."""

    def world_named(self, name: str | None) -> Run:
        """Returns the one of `other_worlds` with this name, or else this run."""
        return next((world for world in self.other_worlds if world.name == name), self)


_IS_UNFINISHED = np.zeros(256, dtype=bool)
_IS_UNFINISHED[list(UNFINISHED)] = True


def select_unfinished(records: Table) -> Table:
    return records.compress(_IS_UNFINISHED.take(records["outcome"]))


def select_recent(records: Table) -> Table:
    return records.take(np.flatnonzero(~_IS_UNFINISHED.take(records["outcome"]))[-RECENT_RECORDS:])


def join_records(first: Table, second: Table) -> Table:
    """Returns the records of both tables, in order of id."""
    records = np.frombuffer(first.tobytes() + second.tobytes(), first.dtype)
    return records.take(records["id"].argsort(kind="stable"))
