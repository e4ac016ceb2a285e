"""Puts the times of different hosts on one clock.

An operation ends at nearly the same moment on all its ranks, so the times at which two hosts saw it end give
the offset between their clocks, to within the poller's delay.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from statistics import median_low

import numpy as np

from frnccl.analysis.index.clock_marks import MARK, Host, ends_together, host_of, to_marks
from frnccl.analysis.index.rank_rows import number_channels, stack
from frnccl.analysis.index.run_index import RunIndex
from frnccl.analysis.thresholds import CLOCK_EVENTS_PER_CHANNEL, CLOCK_HOSTS_IN_FULL, CLOCK_RESOLUTION_NS
from frnccl.trace.layout import Op, Table

_Event = tuple[int, int]
"""The number of a channel, and of an operation on it."""


class Clocks:
    def __init__(self, index: RunIndex, marks: Mapping[int, Table]) -> None:
        """`marks` are the scan's, if there was one."""
        self._index, self._marks = index, marks
        self._hosts = {rank: host_of(trace) for rank, trace in index.traces.items()}

    def host(self, rank: int) -> Host:
        return self._hosts[rank]

    def common(self, rank: int, time_ns: int) -> int:
        return time_ns - self._rank_offsets[rank]

    def local(self, rank: int, common_ns: int) -> int:
        return common_ns + self._rank_offsets[rank]

    @cached_property
    def _rank_offsets(self) -> dict[int, int]:
        offsets = self._find_offsets()
        return {rank: offsets.get(host, 0) for rank, host in self._hosts.items()}

    def _find_offsets(self) -> dict[Host, int]:
        speakers = {host: rank for rank, host in reversed(self._hosts.items())}
        if len(speakers) < 2:
            return {}
        seen = self._events(list(reversed(speakers.values())))
        witnesses = defaultdict(list)
        for host, events in seen.items():
            for event in events:
                witnesses[event].append(host)

        offsets: dict[Host, int] = {}
        times: dict[_Event, int] = {}
        for start in seen:
            queue = [start]
            for host in queue:
                if host in offsets:
                    continue
                offset = median_low([ns - times[event] for event, ns in seen[host].items() if event in times] or [0])
                offsets[host] = offset if abs(offset) > CLOCK_RESOLUTION_NS else 0
                for event, ns in seen[host].items():
                    times.setdefault(event, ns - offsets[host])
                    queue += witnesses.pop(event, ())
        return offsets

    def _events(self, speakers: Sequence[int]) -> dict[Host, dict[_Event, int]]:
        """Returns when each of these ranks saw the end of the last few operations that all their ranks completed."""
        marked = self._marks if len(speakers) > CLOCK_HOSTS_IN_FULL else {}
        marks = stack({rank: marked[rank] if rank in marked else self._search_ring(rank) for rank in speakers}, MARK)
        numbers, channels = number_channels(marks, self._index.listed_members)
        completed = self._index.counters.completed_by_all
        last_shared = np.array([completed.get(channel, 0) for channel in channels], np.uint64).take(numbers)
        is_shared = (last_shared - marks.rows["seq"] < CLOCK_EVENTS_PER_CHANNEL) | ~np.isin(marks.ranks, list(marked))
        columns = marks.ranks, numbers, marks.rows["seq"], marks.rows["finished_ns"]
        seen: dict[Host, dict[_Event, int]] = {self._hosts[rank]: {} for rank in speakers}
        for rank, number, seq, finished_ns in zip(*(column[is_shared].tolist() for column in columns), strict=True):
            seen[self._hosts[rank]][number, seq] = finished_ns
        return seen

    def _search_ring(self, rank: int) -> Table:
        last_shared = self._index.counters.completed_by_all
        ring = self._index.ring(rank)
        wanted = ring["kind"] == Op.CONNECT
        channels = list(self._index.channels_of(rank))
        if not self._index.shows[rank].unevicted:
            groups = set(ring["group"].tolist())
            channels = [channel for channel in last_shared if channel.group in groups]
        for channel in channels:
            recent = np.uint64(last_shared[channel]) - ring["seq"] < CLOCK_EVENTS_PER_CHANNEL
            wanted |= recent & (ring["group"] == np.uint64(channel.group))
        return to_marks(ring.compress(ends_together(ring) & wanted))
