"""Which ranks were asked to stop, by whom, and whether they did. It is worked out here, once."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from frnccl.analysis.hang.first_event import FirstEvent
from frnccl.analysis.index.clocks import Clocks
from frnccl.analysis.index.run_index import RunIndex
from frnccl.analysis.thresholds import OUTLIVED_NS, STOP_GRACE_NS, WAVE_NS
from frnccl.analysis.verdict import ProcessState
from frnccl.trace.exception_text import exception_type
from frnccl.trace.layout import STOP_SIGNALS, End, Sender


class Request(NamedTuple):
    time_ns: int
    sender: Sender


class StopRequests:
    """Times are on each rank's own clock."""

    asked: dict[int, Request]
    """The ranks that were lately signalled, or that ended as a process does when it is asked to stop."""
    gave_way: dict[int, int]
    """Those of them that have ceased to do their part because of it, and when."""

    def __init__(self, index: RunIndex, clocks: Clocks, connections_broke: bool) -> None:
        self._index, self._clocks, self._processes = index, clocks, index.processes
        gone = (rank for rank in self._processes if index.liveness[rank].gone)
        self.gave_way = {rank: time_ns for rank in gone if (time_ns := self._gave_way_ns(rank))}
        if connections_broke and self._all_were_asked:
            # Connections break as the ranks leave, and the job gives its verdict before they have ended.
            living = (rank for rank in sorted(self._processes) if not index.liveness[rank].gone)
            self.gave_way |= {rank: self._processes[rank].signal_ns for rank in living}
        self.asked = {rank: request for rank in self._processes if (request := self._read_request(rank)).time_ns}
        self.first_asked = FirstEvent(clocks, ((rank, request.time_ns) for rank, request in self.asked.items()))
        self.first_gave_way = FirstEvent(clocks, self.gave_way.items())

    def precedes(self, rank: int, time_ns: int) -> bool:
        """Returns whether a rank had been sent a signal that means stop by this time. SIGUSR1 may mean anything."""
        request = self.asked.get(rank)
        return request is not None and self._processes[rank].signal in STOP_SIGNALS and request.time_ns < time_ns

    def singled_out(self, stopped: Sequence[int]) -> set[int]:
        """Returns those of these ranks that were asked first, if the rest of their world was not asked with them."""
        if not stopped:
            return set()
        index, asked = self._index, self.asked
        times = {rank: self._clocks.common(rank, request.time_ns) for rank, request in asked.items()}
        first = min(stopped, key=times.__getitem__)
        world = {rank for rank in self._processes if index.home_world(rank) == index.home_world(first)}
        by_launcher = [times[rank] for rank in asked if asked[rank].sender is Sender.LAUNCHER]
        by_others = {rank for rank in asked if asked[rank].sender in (Sender.OTHER, Sender.SELF)}
        if by_launcher and first in by_others and times[first] < min(by_launcher):
            return by_others.intersection(stopped) if 2 * len(by_others) <= len(world) else set()
        in_wave = {rank for rank in asked if times[rank] <= times[first] + WAVE_NS}
        others = world - in_wave
        # Launchers and schedulers go on to signal the rest, which a trace from before the wave had passed cannot show.
        is_a_wave = asked[first].sender is Sender.LAUNCHER or 2 * len(in_wave) > len(world)
        others = {
            rank
            for rank in others
            if self._was_seen_after(rank, times[first] + WAVE_NS) or (self._processes[rank].failure and not is_a_wave)
        }
        return in_wave.intersection(stopped) if any(map(self._was_left_waiting, others)) else set()

    def _read_request(self, rank: int) -> Request:
        """Returns a rank's request, with a time of 0 if there was none."""
        process, gave_way_ns = self._processes[rank], self.gave_way.get(rank, 0)
        if process.signal:
            is_recent = self._index.liveness[rank].last_seen_ns - process.signal_ns < STOP_GRACE_NS
            if is_recent or gave_way_ns == process.signal_ns:
                return Request(process.signal_ns, process.signal_sender)
        return Request(gave_way_ns, process.end_sender)

    def _gave_way_ns(self, rank: int) -> int:
        """Returns when a process that has ended gave way to a request, or 0 if none explains its end."""
        process, liveness = self._processes[rank], self._index.liveness[rank]
        if not process.signal:
            return liveness.ended_ns if liveness.stopped else 0
        took_ns = liveness.ended_ns - process.signal_ns
        ended_at_once = took_ns < WAVE_NS and liveness.stopped and process.signal in STOP_SIGNALS
        if ended_at_once or not len(self._index.work_since(rank, process.signal_ns)):
            return process.signal_ns
        # The program handled the signal and went on, to finish its step or for good.
        in_grace = took_ns < STOP_GRACE_NS
        if in_grace and liveness.state is ProcessState.GONE and self._grace_ran_out:
            return process.signal_ns
        has_left = process.end is End.EXIT or (process.end is End.EXCEPTION and self._answers_by_raising)
        return liveness.ended_ns if liveness.stopped or (in_grace and has_left) else 0

    @cached_property
    def _answers_by_raising(self) -> bool:
        """Whether an exception is the program's way out: all ranks were signalled, and most then raised the same."""
        processes = self._processes.values()
        if any(process.failure or process.end is End.UNKNOWN or not process.signal for process in processes):
            return False
        raised = [exception_type(process.end_message) for process in processes if process.end is End.EXCEPTION]
        return len(set(raised)) == 1 and 2 * len(raised) > len(processes)

    @cached_property
    def _all_were_asked(self) -> bool:
        """Whether every rank has lately been sent a signal that means stop."""
        return all(
            process.signal in STOP_SIGNALS and self._index.liveness[rank].ended_ns - process.signal_ns < STOP_GRACE_NS
            for rank, process in self._processes.items()
        )

    @cached_property
    def _grace_ran_out(self) -> bool:
        """Whether all ranks were asked to stop, and those that had not were then killed together."""
        liveness, common = self._index.liveness, self._clocks.common
        if not self._all_were_asked or not all(liveness[rank].gone for rank in self._processes):
            return False
        ends = {rank: common(rank, liveness[rank].ended_ns) for rank in self._processes}
        killed_ns = min(time_ns for rank, time_ns in ends.items() if liveness[rank].state is ProcessState.GONE)
        asked_ns = max(common(rank, process.signal_ns) for rank, process in self._processes.items())
        return asked_ns < killed_ns and max(ends.values()) - killed_ns < OUTLIVED_NS

    def _was_seen_after(self, rank: int, time_ns: int) -> bool:
        """Returns whether a trace tells all that happened to its process up to a common time."""
        liveness = self._index.liveness[rank]
        return liveness.gone or self._clocks.common(rank, liveness.last_seen_ns) >= time_ns

    def _was_left_waiting(self, rank: int) -> bool:
        is_alive = self._index.liveness[rank].state is ProcessState.ALIVE
        return bool(self._processes[rank].failure or (is_alive and len(self._index.unfinished[rank])))
