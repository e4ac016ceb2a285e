"""Tells the processes that ended by themselves from those that a failure, the launcher or a scheduler took down."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from frnccl.analysis.index.clocks import Clocks
from frnccl.analysis.index.liveness import exception_type
from frnccl.analysis.index.run_index import RunIndex
from frnccl.analysis.thresholds import CROSS_HOST_ERROR_NS, OUTLIVED_NS, STOP_GRACE_NS, UNWINDING_NS, WAVE_NS
from frnccl.analysis.verdict import ProcessState
from frnccl.trace.layout import STOP_SIGNALS, End, Failure, FileFlag, GroupState, Op, Sender, Stage

# The classes that torch raises when a peer has gone, from a store or from a group that frnccl does not record.
_TORCH_ERRORS = frozenset({"RuntimeError", "DistError", "DistBackendError", "DistNetworkError", "DistStoreError"})


class _Signal(NamedTuple):
    """A request to stop."""

    time_ns: int
    sender: Sender


class _FirstEvent:
    """The earliest of some events, which times on the same host are compared with more closely than others."""

    def __init__(self, clocks: Clocks, events: Iterable[tuple[int, int]]) -> None:
        self._clocks = clocks
        self._by_host: dict[tuple[str, str], int] = {}
        for rank, time_ns in events:
            host, time_ns = clocks.host(rank), clocks.common(rank, time_ns)
            self._by_host[host] = min(time_ns, self._by_host.get(host, time_ns))
        self.time_ns = min(self._by_host.values(), default=None)

    def precedes(self, rank: int, time_ns: int) -> bool:
        if self.time_ns is None:
            return False
        time_ns = self._clocks.common(rank, time_ns)
        local_ns = self._by_host.get(self._clocks.host(rank), time_ns)
        return local_ns < time_ns or self.time_ns + CROSS_HOST_ERROR_NS < time_ns


class Deaths:
    crashed: set[int]
    """Ranks whose end is a fault in itself."""
    departed: set[int]
    """Ranks that left before anything went wrong, which is a fault if another rank needed them."""
    unprompted: set[int]
    """Both."""
    stopped: list[int]
    """Ranks that ended because they were told to, before anything had failed."""
    gave_up: set[int]
    """Ranks whose wait in a store or an unrecorded group failed. Whom they waited for is unknown."""

    def __init__(self, index: RunIndex, clocks: Clocks) -> None:
        self._index, self._clocks, self._processes = index, clocks, index.processes
        failures = [(rank, process) for rank, process in self._processes.items() if process.failure]
        self.timeouts = _FirstEvent(clocks, ((r, p.failure_ns) for r, p in failures if p.failure is Failure.TIMEOUT))
        self._errors = _FirstEvent(clocks, ((r, p.failure_ns) for r, p in failures if p.failure is Failure.TRANSPORT))
        gone = [rank for rank in self._processes if index.liveness[rank].gone]
        self._stop_ns = {rank: time_ns for rank in gone if (time_ns := self._stopped_at(rank))}
        if self._errors.time_ns is not None and self._all_were_asked:
            # Connections break as the ranks leave, and the job gives its verdict before they have ended.
            living = self._processes.keys() - set(gone)
            self._stop_ns |= {rank: self._processes[rank].signal_ns for rank in sorted(living)}
        self._stops = _FirstEvent(clocks, self._stop_ns.items())

        self.stopped = [rank for rank in self._stop_ns if self._was_stopped_first(rank)]
        first = [rank for rank in gone if rank not in self._stop_ns and self._ended_unprompted(rank)]
        vanished = [rank for rank in first if index.liveness[rank].state is ProcessState.GONE]
        exited = [rank for rank in first if self.exited_cleanly(rank)]
        self.crashed = self._without_echoes(set(first).difference(vanished, exited), vanished)
        vanished = self._first_to_vanish(vanished)
        # The job's own verdict is given while the ranks that were told to stop are still in their handlers.
        requests = _FirstEvent(clocks, ((r, time_ns) for r in self._processes if (time_ns := self._signal(r).time_ns)))
        if (stop_ns := requests.time_ns) is not None:
            # Short of another crash, only such a death explains why the launcher stopped the rest.
            running = [rank for rank in vanished if self._processes[rank].stage is Stage.RUNNING]
            if self.crashed or not self._rest_ended_in_order(running):
                running = [rank for rank in running if not requests.precedes(rank, index.liveness[rank].ended_ns)]
            self.crashed |= {rank for rank in running if not self.crashed or stop_ns - self._ended_ns(rank) < WAVE_NS}
        elif self._rest_had_to_be_killed(vanished):
            self.crashed |= {rank for rank in vanished if self._processes[rank].stage is Stage.RUNNING}
        if not self.crashed and not vanished:
            self.crashed = self._singled_out()
        self.departed = {*vanished, *exited}
        self.unprompted = self.crashed | self.departed
        self.gave_up = set()

    @property
    def stopped_from_outside(self) -> bool:
        """Whether the job as a whole was told to stop."""
        return bool(self.stopped) and not self.crashed and not self.gave_up

    def forgive(self, ranks: set[int]) -> None:
        """Makes these crashes a fault only where a rank is still needed, because the job went on without them."""
        self.crashed -= ranks
        self.departed |= ranks
        self.stopped = [rank for rank in self.stopped if rank not in ranks]

    def revise(self, crashed: set[int], spared: set[int]) -> None:
        """Takes in what other evidence says: that some ranks failed by themselves, and that some did not."""
        self.crashed = (self.crashed - spared) | crashed
        self.departed -= crashed | spared
        self.unprompted = self.crashed | self.departed

    def exited_cleanly(self, rank: int) -> bool:
        process = self._processes.get(rank)
        return process is not None and process.end is End.EXIT and process.end_code == 0 and rank not in self._stop_ns

    def stop_ns(self, rank: int, group: int) -> int | None:
        """Returns when a rank's waits on a group ceased to mean anything, because ranks were being stopped.

        The time is on the rank's clock, or None. A side group is hit by a stop in any of the jobs that it joins.
        """
        home, first = self._index.home_world(rank), self._first_stops
        time_ns = first.get(home) if self._index.group(group).world == home else min(first.values(), default=None)
        return None if time_ns is None else self._clocks.local(rank, time_ns)

    @cached_property
    def _first_stops(self) -> dict[str | None, int]:
        """The first stop in each world, on the common clock."""
        first: dict[str | None, int] = {}
        for rank in self.stopped:
            world, time_ns = self._index.home_world(rank), self._clocks.common(rank, self._stop_ns[rank])
            first[world] = min(time_ns, first.get(world, time_ns))
        return first

    def _stopped_at(self, rank: int) -> int:
        """Returns when a process that has ended gave way to a request to stop, or 0 if none explains its end."""
        process, liveness = self._processes[rank], self._index.liveness[rank]
        if not process.signal:
            return liveness.ended_ns * liveness.stopped
        if liveness.ended_ns - process.signal_ns < WAVE_NS and liveness.stopped and process.signal in STOP_SIGNALS:
            return process.signal_ns
        if not len(self._index.work_since(rank, process.signal_ns)):
            return process.signal_ns
        # The program handled the signal and went on, to finish its step or for good.
        in_grace = liveness.ended_ns - process.signal_ns < STOP_GRACE_NS
        if in_grace and liveness.state is ProcessState.GONE and self._grace_ran_out:
            return process.signal_ns
        return liveness.ended_ns * (liveness.stopped or (in_grace and process.end is End.EXIT))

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
        liveness = self._index.liveness
        if not self._all_were_asked or not all(liveness[rank].gone for rank in self._processes):
            return False
        killed_ns = min(self._ended_ns(rank) for rank in self._processes if liveness[rank].state is ProcessState.GONE)
        asked_ns = max(self._clocks.common(rank, process.signal_ns) for rank, process in self._processes.items())
        return asked_ns < killed_ns and max(map(self._ended_ns, self._processes)) - killed_ns < OUTLIVED_NS

    def _was_stopped_first(self, rank: int) -> bool:
        ended_ns = self._index.liveness[rank].ended_ns
        return not self.timeouts.precedes(rank, ended_ns) and not self._errors.precedes(rank, self._signal(rank)[0])

    def _ended_unprompted(self, rank: int) -> bool:
        liveness, process = self._index.liveness[rank], self._processes[rank]
        if process.end is End.AFTER_FAILURE or FileFlag.ENDED_BY_OWN_ERROR in process.flags:
            return False
        if liveness.state is ProcessState.GONE:
            earlier = (self.timeouts, self._errors, self._stops)
            return not process.failure and not any(event.precedes(rank, liveness.ended_ns) for event in earlier)
        if process.failure and process.failure_ns <= liveness.ended_ns:
            return False
        # A rank that has closed its groups breaks their connections, however long it then takes to exit.
        if process.stage is Stage.RUNNING and self._errors.precedes(rank, liveness.ended_ns - UNWINDING_NS):
            return False
        events = [event for event in (self.timeouts, self._stops) if event.precedes(rank, liveness.ended_ns)]
        return not any(event.precedes(rank, self._began_to_leave_ns(rank)) for event in events)

    def _began_to_leave_ns(self, rank: int) -> int:
        """Returns when a rank ended or, if earlier, began to close its groups, as a `finally` block does."""
        ring = self._index.last_records(rank)
        if (ring["kind"] == Op.DESTROY).all():
            ring = self._index.ring(rank)
        closing = ring["created_ns"][ring["id"] > ring["id"][ring["kind"] != Op.DESTROY].max(initial=0)]
        closed_all = all(group.state is not GroupState.OPEN for group in self._index.traces[rank].groups.values())
        return int(closing[0]) if len(closing) and closed_all else self._index.liveness[rank].ended_ns

    def _without_echoes(self, crashes: set[int], vanished: list[int]) -> set[int]:
        """Returns the crashes, but for errors of torch's classes that came after another rank's death.

        Only the class and the order count. A message says nothing, since a data loader's connection is reset too.
        """
        doubtful = {rank for rank in crashes if exception_type(self._processes[rank].end_message) in _TORCH_ERRORS}
        if not doubtful:
            return crashes
        first = min(doubtful, key=lambda rank: self._clocks.common(rank, self._began_to_leave_ns(rank)))
        # Where most ranks vanished, it was the launcher that killed them.
        deaths = (crashes - doubtful).union(vanished if 2 * len(vanished) <= len(self._processes) else ())
        if any(self._ended_ns(rank) <= self._ended_ns(first) + CROSS_HOST_ERROR_NS for rank in deaths):
            return crashes - doubtful
        place = self._processes[first].end_message.rpartition("\n")[2]
        return (crashes - doubtful) | {rank for rank in doubtful if self._processes[rank].end_message.endswith(place)}

    def _first_to_vanish(self, vanished: list[int]) -> list[int]:
        """Returns those of them that died first. A launcher's SIGKILL leaves all alike, so that takes a clear lead."""
        if not vanished:
            return []
        liveness, look_alike = self._index.liveness, (ProcessState.GONE, ProcessState.FROZEN)
        some_were_spared = any(
            liveness[rank].state not in look_alike or rank in self._stop_ns for rank in liveness.keys() - self.crashed
        )
        if some_were_spared or (self._errors.time_ns is not None and not self.crashed):
            return vanished
        last_ns = max(map(self._ended_ns, self._processes))
        return [rank for rank in vanished if self._ended_ns(rank) + OUTLIVED_NS <= last_ns]

    def _rest_ended_in_order(self, vanished: list[int]) -> bool:
        """Returns whether most ranks exited by their program's own way out, so that to vanish is not that way."""
        exited = sum(process.end is not End.UNKNOWN for process in self._processes.values())
        return 2 * len(vanished) < len(self._processes) < 2 * exited

    def _rest_had_to_be_killed(self, first: list[int]) -> bool:
        """Returns whether all other ranks ignore SIGTERM, which then leaves no mark, and vanished later."""
        rest = self._processes.keys() - set(first) if first else set()
        if not rest or any(self._index.liveness[rank].state is not ProcessState.GONE for rank in rest):
            return False
        are_deaf = all(FileFlag.IGNORES_SIGTERM in self._processes[rank].flags for rank in rest)
        return are_deaf and 2 * len(first) <= len(self._processes)

    def _singled_out(self) -> set[int]:
        """Returns the ranks that were signalled first, if the rest of their world was not signalled with them."""
        if not self.stopped:
            return set()
        signals = {rank: self._signal(rank) for rank in self._processes}
        times = {rank: self._clocks.common(rank, signal.time_ns) for rank, signal in signals.items() if signal.time_ns}
        first = min(self.stopped, key=times.__getitem__)
        world = {rank for rank in self._processes if self._index.home_world(rank) == self._index.home_world(first)}
        by_launcher = [times[rank] for rank in times if signals[rank].sender is Sender.LAUNCHER]
        by_others = {rank for rank in times if signals[rank].sender in (Sender.OTHER, Sender.SELF)}
        if by_launcher and first in by_others and times[first] < min(by_launcher):
            return by_others.intersection(self.stopped) if 2 * len(by_others) <= len(world) else set()
        in_wave = {rank for rank in times if times[rank] <= times[first] + WAVE_NS}
        others = world - in_wave
        if signals[first].sender is Sender.LAUNCHER:
            # A launcher goes on to signal the rest. A trace that was taken before the wave had passed cannot show that.
            others = {rank for rank in others if self._was_seen_after(rank, times[first] + WAVE_NS)}
        return in_wave.intersection(self.stopped) if any(map(self._was_left_waiting, others)) else set()

    def _signal(self, rank: int) -> _Signal:
        """Returns the request to stop that a process got, with a time of 0 if there was none."""
        process, liveness = self._processes[rank], self._index.liveness[rank]
        is_recent = liveness.last_seen_ns - process.signal_ns < STOP_GRACE_NS
        if process.signal and (is_recent or self._stop_ns.get(rank) == process.signal_ns):
            return _Signal(process.signal_ns, process.signal_sender)
        return _Signal(self._stop_ns.get(rank, 0), process.end_sender)

    def _was_seen_after(self, rank: int, time_ns: int) -> bool:
        """Returns whether a trace tells all that happened to its process up to a common time."""
        liveness = self._index.liveness[rank]
        return liveness.gone or self._clocks.common(rank, liveness.last_seen_ns) >= time_ns

    def _was_left_waiting(self, rank: int) -> bool:
        is_alive = self._index.liveness[rank].state is ProcessState.ALIVE
        return bool(self._processes[rank].failure or (is_alive and len(self._index.unfinished[rank])))

    def _ended_ns(self, rank: int) -> int:
        return self._clocks.common(rank, self._index.liveness[rank].ended_ns)
