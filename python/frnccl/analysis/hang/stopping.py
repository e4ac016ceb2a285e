"""Discounts the calls of ranks that were being stopped. A signal handler runs at any point of a step."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from dataclasses import replace

from frnccl.analysis.findings import Fault
from frnccl.analysis.hang.deaths import Deaths
from frnccl.analysis.hang.first_event import FirstEvent
from frnccl.analysis.hang.stop_requests import StopRequests
from frnccl.analysis.hang.wait_graph import PendingOp, WaitGraph
from frnccl.analysis.index.clocks import Clocks
from frnccl.analysis.index.run_index import RunIndex
from frnccl.analysis.mismatch.arguments import Mismatch
from frnccl.analysis.thresholds import RANKS_WITH_HISTORY
from frnccl.analysis.verdict import Kind
from frnccl.trace.layout import Outcome
from frnccl.trace.record import Record, to_records


def set_back_woken(index: RunIndex, clocks: Clocks, graph: WaitGraph, requests: StopRequests) -> dict[int, Record]:
    """Takes out of the graph what stuck ranks called once a request to stop had woken them.

    Returns each such rank with its first call. It is stuck if others had waited too long for it when it was asked.
    """
    free = {
        rank
        for rank in requests.asked
        if rank not in graph.waits or requests.precedes(rank, graph.oldest(rank).created_ns)
    }
    stuck: set[int] = set()
    for op in graph.ops if free else ():
        if owing := free.intersection((*op.absent, *op.waiters)):
            stalled = FirstEvent(clocks, _stall_times(index, op))
            stuck.update(rank for rank in owing if stalled.precedes(rank, requests.asked[rank].time_ns))
    woken = {rank: call for rank in stuck if (call := _first_call_since_request(index, requests, rank))}
    if woken:
        for op in graph.ops:
            graph.set_back(op, woken.keys() & op.waiters.keys())
        graph.ops = [op for op in graph.ops if op.waiters]
    return woken


def comes_from_woken(index: RunIndex, requests: StopRequests, woken: Container[int], mismatch: Mismatch) -> bool:
    """Returns whether a mismatch lies only in calls that `set_back_woken` took out, and so explains no wait."""
    return _agree_but_for(lambda rank, time_ns: rank in woken and requests.precedes(rank, time_ns), index, mismatch)


def unless_stopping(index: RunIndex, deaths: Deaths, mismatch: Mismatch) -> Fault:
    """Returns a mismatch's fault. It is only a warning if the calls that came before any request to stop agree."""
    fault = mismatch.fault
    if (deaths.stopped_from_outside or deaths.crashed) and _agree_but_for(deaths.requests.precedes, index, mismatch):
        return replace(fault, reason=fault.reason._replace(kind=Kind.HEALTHY))
    return fault


def _first_call_since_request(index: RunIndex, requests: StopRequests, rank: int) -> Record | None:
    calls = to_records(index.last_records(rank))
    return next((call for call in calls if requests.precedes(rank, call.created_ns)), None)


def _stall_times(index: RunIndex, op: PendingOp) -> Iterator[tuple[int, int]]:
    """Yields the ranks that wait in an operation, with the times at which that became a stall or timed out."""
    for rank, record in op.waiters.items():
        yield rank, record.created_ns + index.processes[rank].stall_ms * 10**6
        if record.outcome == Outcome.TIMED_OUT:
            yield rank, record.finished_ns


def _agree_but_for(is_late: Callable[[int, int], bool], index: RunIndex, mismatch: Mismatch) -> bool:
    """Returns whether all sides but one made their calls late. `is_late` takes a rank and a time on its clock."""

    def called_late(rank: int) -> bool:
        return any(is_late(rank, call.created_ns) for call in index.find(rank, mismatch.channel, mismatch.seq))

    are_late = [all(map(called_late, side.ranks[:RANKS_WITH_HISTORY])) for side in mismatch.fault.sides]
    return any(are_late) and are_late.count(False) < 2
