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
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from frnccl.trace.layout import End, Failure, GroupState, Observed, Outcome, Sender, Stage, Table

Progress = Callable[[str, int, int], None]
"""Called with a step's name, the traces done and their total."""


class TraceError(ValueError):
    """Input that cannot be used. The message names the file and the cause."""


@dataclass(frozen=True, slots=True)
class Frame:
    file: str
    line: int
    function: str


@dataclass(frozen=True, slots=True)
class Stack:
    frames: tuple[Frame, ...]
    """Innermost first."""
    thread_id: int = 0
    thread_name: str = ""
    main: bool = False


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


@dataclass(frozen=True, slots=True)
class Process:
    """What the header says about the process that wrote a trace. docs/file-format.md describes the fields."""

    host: str
    pid: int
    run: str
    job: str
    attempt: int
    boot_id: str
    pid_space: int
    process_start: int
    snapshot: bool
    recording: bool
    started_ns: int
    heartbeat_ns: int
    polled_ns: int
    snapshot_ns: int
    threads_ns: int
    stage: Stage
    end: End
    end_code: int
    end_sender: Sender
    end_ns: int
    end_message: str
    observed: Observed
    observed_ns: int
    failure: Failure
    failure_ns: int
    failure_record: int
    failure_message: str
    stall_ms: int
    hash_every: int
    nccl_version: int
    torch_version: str
    frnccl_version: str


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

    @abstractmethod
    def records(self) -> Table:
        """Every record that is left, in order of id. Treat it as read-only. May read the file, and raise TraceError."""

    @abstractmethod
    def signature(self, reference: int) -> Signature | None:
        """A record's sizes and splits, or None if they are gone."""

    @abstractmethod
    def stack(self, reference: int) -> Stack | None:
        """A record's call stack, or None if it is gone."""

    def threads(self) -> tuple[Stack, ...]:
        """Where each Python thread was at `process.threads_ns`."""
        return ()


@dataclass(frozen=True)
class Run:
    """The traces of one attempt of one job."""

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


_IS_UNFINISHED = np.zeros(256, dtype=bool)
_IS_UNFINISHED[[Outcome.PENDING, Outcome.TIMED_OUT, Outcome.FAILED, Outcome.ABORTED]] = True


def select_unfinished(records: Table) -> Table:
    return records.compress(_IS_UNFINISHED.take(records["outcome"]))
