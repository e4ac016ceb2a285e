"""Whether a process lives, and if not how it ended, as far as the evidence tells."""

from __future__ import annotations

from typing import NamedTuple

from frnccl.analysis.findings import Fact
from frnccl.analysis.thresholds import SILENCE_NS
from frnccl.analysis.verdict import ProcessState
from frnccl.trace.exception_text import exception_type, headline_of
from frnccl.trace.layout import STOP_SIGNALS, End, Observed, Sender, Stage
from frnccl.trace.model import Process

GONE_STATES = frozenset({ProcessState.EXITED, ProcessState.RAISED, ProcessState.KILLED, ProcessState.GONE})

_STOP_EXCEPTIONS = ("KeyboardInterrupt", "SignalException")
_VANISHED, _AFTER_FAILURE = Fact("vanished"), Fact("exited_after_failure")


class Liveness(NamedTuple):
    state: ProcessState
    """UNKNOWN for a stock dump, and for a heartbeat that stopped with no witness: the file may just be a copy."""
    last_seen_ns: int = 0
    """The last sign of life, on the process's own clock."""
    ending: Fact | None = None
    stopped: bool = False
    """Whether the way in which it ended shows that it was asked to stop."""
    ended_ns: int = 0
    """When it raised, was signalled or was last seen. An interpreter can take many more seconds to wind down."""

    @property
    def gone(self) -> bool:
        return self.state in GONE_STATES

    def as_vanished(self) -> Liveness:
        return self._replace(state=ProcessState.GONE, ending=_VANISHED)


def liveness_of(process: Process | None, sighting: Observed | None) -> Liveness:
    """`sighting` is what /proc said of the process, if it ran on the host that read its trace."""
    if process is None:
        return Liveness(ProcessState.UNKNOWN)
    seen = signs_of_life(process)[0]
    if process.end is End.UNKNOWN:
        state = _state_without_ending(process, sighting)
        return Liveness(state, seen, _VANISHED if state is ProcessState.GONE else None, False, seen)
    state, ending, stopped = _ending_of(process)
    return Liveness(state, seen, ending, stopped, process.end_ns or seen)


def signs_of_life(process: Process) -> list[int]:
    """Returns the times that a process itself wrote into its header, the latest first."""
    times = (process.heartbeat_ns, process.polled_ns, process.threads_ns, process.end_ns, process.failure_ns)
    return sorted(times, reverse=True)


def is_stop_exception(message: str) -> bool:
    """Whether an exception is the form that Python or torch gives to a request to stop."""
    return exception_type(message) in _STOP_EXCEPTIONS


def _ending_of(process: Process) -> tuple[ProcessState, Fact, bool]:
    if process.end is End.SIGNAL:
        sender = process.end_sender
        code = "died_of_signal" if sender is Sender.UNKNOWN else f"signalled_by_{sender.name.lower()}"
        return ProcessState.KILLED, Fact(code, signal=process.end_code), process.end_code in STOP_SIGNALS
    if process.end is End.EXCEPTION:
        stopped = is_stop_exception(process.end_message)
        return ProcessState.RAISED, Fact("raised", message=headline_of(process.end_message)), stopped
    if process.end is End.AFTER_FAILURE:
        return ProcessState.EXITED, _AFTER_FAILURE, False
    # By convention, a handler that exits on a signal adds 128 to its number.
    return ProcessState.EXITED, Fact("exited", status=process.end_code), process.end_code - 128 in STOP_SIGNALS


def _state_without_ending(process: Process, sighting: Observed | None) -> ProcessState:
    running = ProcessState.ALIVE if process.stage is Stage.RUNNING else ProcessState.TEARING_DOWN
    if process.observed is Observed.STOPPED and process.observed_ns >= process.heartbeat_ns:
        return ProcessState.FROZEN  # It may have been killed since, but only with the rest of the job.
    if process.observed is Observed.RUNNING and process.observed_ns - process.heartbeat_ns > SILENCE_NS:
        return ProcessState.FROZEN
    if Observed.GONE in (process.observed, sighting):
        return ProcessState.GONE
    if process.snapshot:
        # Only another process can take a snapshot of one whose heart has stopped.
        silent = process.snapshot_ns - process.heartbeat_ns > SILENCE_NS and process.observed is Observed.NEVER
        return ProcessState.GONE if silent else running
    if sighting is Observed.STOPPED:
        return ProcessState.FROZEN
    return running if abs(process.read_ns - process.heartbeat_ns) < SILENCE_NS else ProcessState.UNKNOWN
