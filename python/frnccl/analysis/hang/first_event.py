"""Says whether anything of some kind had happened on any rank before a moment of one rank's."""

from __future__ import annotations

from collections.abc import Iterable

from frnccl.analysis.index.clocks import Clocks
from frnccl.analysis.thresholds import CROSS_HOST_ERROR_NS


class FirstEvent:
    """The earliest of some events. A time on an event's own host is compared with it more closely than any other."""

    time_ns: int | None
    """On the common clock, or None if there was no event."""

    def __init__(self, clocks: Clocks, events: Iterable[tuple[int, int]]) -> None:
        """Each event is a rank, and a time on that rank's clock."""
        self._clocks = clocks
        self._by_host: dict[tuple[str, str], int] = {}
        for rank, time_ns in events:
            host, time_ns = clocks.host(rank), clocks.common(rank, time_ns)
            self._by_host[host] = min(time_ns, self._by_host.get(host, time_ns))
        self.time_ns = min(self._by_host.values(), default=None)

    def __bool__(self) -> bool:
        return self.time_ns is not None

    def precedes(self, rank: int, time_ns: int) -> bool:
        if self.time_ns is None:
            return False
        time_ns = self._clocks.common(rank, time_ns)
        local_ns = self._by_host.get(self._clocks.host(rank), time_ns)
        return local_ns < time_ns or self.time_ns + CROSS_HOST_ERROR_NS < time_ns
