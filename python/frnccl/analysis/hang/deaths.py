"""Tells the processes that ended by themselves from those that a failure, the launcher or a scheduler took down."""

from __future__ import annotations

from functools import cached_property

from frnccl.analysis.hang.first_event import FirstEvent
from frnccl.analysis.hang.stop_requests import StopRequests
from frnccl.analysis.index.clocks import Clocks
from frnccl.analysis.index.run_index import RunIndex
from frnccl.analysis.thresholds import CROSS_HOST_ERROR_NS, OUTLIVED_NS, UNWINDING_NS, WAVE_NS
from frnccl.analysis.verdict import ProcessState
from frnccl.trace.exception_text import exception_type, place_of
from frnccl.trace.layout import End, Failure, FileFlag, GroupState, Op, Stage

# The classes that torch raises when a peer has gone, from a store or from a group that frnccl does not record.
_TORCH_ERRORS = frozenset({"RuntimeError", "DistError", "DistBackendError", "DistNetworkError", "DistStoreError"})


class Deaths:
    crashed: set[int]
    """Ranks whose end is a fault in itself."""
    departed: set[int]
    """Ranks that left before anything went wrong, which is a fault if another rank needed them."""
    unprompted: set[int]
    """Both."""
    stopped: list[int]
    """Ranks that ended because they were told to, before anything had failed."""
    common_status: int
    """The error status with which all ranks chose to exit, as a job does that asks to be queued again, or 0."""
    gave_up: set[int]
    """Ranks whose wait in a store or an unrecorded group failed. Whom they waited for is unknown."""

    def __init__(self, index: RunIndex, clocks: Clocks) -> None:
        self._index, self._clocks, self._processes = index, clocks, index.processes
        failures = [(rank, process) for rank, process in self._processes.items() if process.failure]
        self.timeouts = FirstEvent(clocks, ((r, p.failure_ns) for r, p in failures if p.failure is Failure.TIMEOUT))
        self._errors = FirstEvent(clocks, ((r, p.failure_ns) for r, p in failures if p.failure is Failure.TRANSPORT))
        self.requests = StopRequests(index, clocks, connections_broke=bool(self._errors))
        self.stopped = [rank for rank in self.requests.gave_way if self._was_stopped_first(rank)]

        first = [rank for rank in self._processes if self._ended_unprompted(rank)]
        vanished = [rank for rank in first if index.liveness[rank].state is ProcessState.GONE]
        exited = [rank for rank in first if self.exited_cleanly(rank)]
        self.crashed = self._without_followers(self._without_echoes(set(first).difference(vanished, exited), vanished))
        vanished = self._first_to_vanish(vanished)
        self.crashed |= self._killed_among(vanished)
        self.common_status = self._find_common_status()
        if self.common_status:
            exited, self.crashed, self.stopped = list(self.crashed), set(), []
        elif not self.crashed and not vanished:
            self.crashed = self.requests.singled_out(self.stopped)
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
        has_exited_0 = process is not None and process.end is End.EXIT and process.end_code == 0
        return has_exited_0 and rank not in self.requests.gave_way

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
            world, time_ns = self._index.home_world(rank), self._clocks.common(rank, self.requests.gave_way[rank])
            first[world] = min(time_ns, first.get(world, time_ns))
        return first

    def _was_stopped_first(self, rank: int) -> bool:
        ended_ns, asked_ns = self._index.liveness[rank].ended_ns, self.requests.asked[rank].time_ns
        return not self.timeouts.precedes(rank, ended_ns) and not self._errors.precedes(rank, asked_ns)

    def _ended_unprompted(self, rank: int) -> bool:
        liveness, process, stops = self._index.liveness[rank], self._processes[rank], self.requests.first_gave_way
        if not liveness.gone or rank in self.requests.gave_way:
            return False
        if process.end is End.AFTER_FAILURE or FileFlag.ENDED_BY_OWN_ERROR in process.flags:
            return False
        if liveness.state is ProcessState.GONE:
            earlier = (self.timeouts, self._errors, stops)
            return not process.failure and not any(event.precedes(rank, liveness.ended_ns) for event in earlier)
        if process.failure and process.failure_ns <= liveness.ended_ns:
            return False
        # A rank that has closed its groups breaks their connections, however long it then takes to exit.
        if process.stage is Stage.RUNNING and self._errors.precedes(rank, liveness.ended_ns - UNWINDING_NS):
            return False
        events = [event for event in (self.timeouts, stops) if event.precedes(rank, liveness.ended_ns)]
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
        places = {rank: place_of(self._processes[rank].end_message) for rank in doubtful}
        return crashes - {rank for rank in doubtful if places[rank] != places[first]}

    def _without_followers(self, crashes: set[int]) -> set[int]:
        """Returns the crashes, but for bare exits after one that has a cause, as when ranks agree to give up."""
        processes = self._processes
        bare = {rank for rank in crashes if processes[rank].end is End.EXIT}
        # An exit is noted only once the interpreter has wound down, and so after the waits that it broke.
        causes = (rank for rank in crashes - bare if FileFlag.ENDED_BY_UNRECORDED_WAIT not in processes[rank].flags)
        cause_ns = min(map(self._ended_ns, causes), default=None)
        return crashes - {rank for rank in bare if cause_ns is not None and cause_ns <= self._ended_ns(rank)}

    def _find_common_status(self) -> int:
        """Returns the status of the crashed ranks, if every rank had finished its work and was leaving with it too.

        The first to exit brings the launcher's signal, which may end the others before they have shown their status.
        """
        processes, asked = self._processes, self.requests.asked
        if not self.crashed or any(processes[rank].end is not End.EXIT for rank in self.crashed):
            return 0
        first = FirstEvent(self._clocks, ((rank, processes[rank].end_ns) for rank in self.crashed))

        def was_leaving(rank: int) -> bool:
            process = processes[rank]
            is_done = process.stage is Stage.EXITING and not process.failure and not len(self._index.unfinished[rank])
            was_told = (
                rank in asked and asked[rank].time_ns < process.end_ns and first.precedes(rank, asked[rank].time_ns)
            )
            return is_done and (process.end is End.SIGNAL or (process.end is End.EXIT and not was_told))

        statuses = [process.end_code for process in processes.values() if process.end is End.EXIT]
        are_alike = len(statuses) > 1 and len(set(statuses)) == 1 and len(processes) >= self._index.own_size
        return statuses[0] if are_alike and all(map(was_leaving, processes)) else 0

    def _first_to_vanish(self, vanished: list[int]) -> list[int]:
        """Returns those of them that died first. A launcher's SIGKILL leaves all alike, so that takes a clear lead."""
        if not vanished:
            return []
        liveness, look_alike = self._index.liveness, (ProcessState.GONE, ProcessState.FROZEN)
        some_were_spared = any(
            liveness[rank].state not in look_alike or rank in self.requests.gave_way
            for rank in liveness.keys() - self.crashed
        )
        if some_were_spared or (self._errors and not self.crashed):
            return vanished
        last_ns = max(map(self._ended_ns, self._processes))
        return [rank for rank in vanished if self._ended_ns(rank) + OUTLIVED_NS <= last_ns]

    def _killed_among(self, vanished: list[int]) -> set[int]:
        """Returns those of them whose death explains why the launcher ended the rest. Any other may have called _exit.

        The request counts, and not the answer: the job gives its verdict while the rest are still in their handlers.
        """
        running = {rank for rank in vanished if self._processes[rank].stage is Stage.RUNNING}
        asked, liveness = self.requests.first_asked, self._index.liveness
        if asked.time_ns is None:
            return running if self._rest_had_to_be_killed(vanished) else set()
        # A last heartbeat is only roughly the end, so a rank that has noted its own request outlived the first.
        unasked = running - self.requests.asked.keys()
        before = {rank for rank in unasked if not asked.precedes(rank, liveness[rank].ended_ns)}
        if self.crashed:
            return {rank for rank in before if asked.time_ns - self._ended_ns(rank) < WAVE_NS}
        return running if self._rest_ended_in_order(running) else before

    def _rest_ended_in_order(self, vanished: set[int]) -> bool:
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

    def _ended_ns(self, rank: int) -> int:
        return self._clocks.common(rank, self._index.liveness[rank].ended_ns)
