"""How long a rank waited in its completed operations. Only its own clock is used, so skew cannot matter."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from frnccl.analysis.thresholds import ONE_POLL_PASS_NS, RHYTHM_PARTS, WINDOWS
from frnccl.trace.layout import Device, Op, Outcome, Table

Times = npt.NDArray[np.int64]

_COMPLETED, _CPU = int(Outcome.COMPLETED), int(Device.CPU)


class WaitSummary(NamedTuple):
    span_ns: int = 0
    waited_ns: int = 0
    usual_wait_ns: int = 0
    """The longest wait that recurs."""
    pause_ns: int = 0
    pause_waited_ns: int = 0
    """The longest gap between two operations, and the part of it spent waiting. One such stall hides no straggler."""
    steady_waited_ns: int = 0
    """What `waited_ns` would be if the whole span were like its median window, and so held no checkpoint."""


def waits(records: Table, device_starts: bool) -> Times:
    """For each record, a lower bound of the time between the rank's arrival and the end. 0 unless it completed."""
    finished, started_us = records["finished_ns"], records["started_us"].astype(np.int64)
    lasted: Times = finished - records["created_ns"]
    lasted -= started_us * 1000
    timed = records["outcome"] == _COMPLETED
    if not device_starts:
        # With no start times, a host that runs ahead is taken to arrive when its previous operation ends.
        lasted[1:] = np.minimum(lasted[1:], finished[1:] - np.maximum.accumulate(finished)[:-1])
    else:
        # What a device was never seen in took less than a poll, however late that poll came.
        timed &= (started_us != 0) | (records["device"] == _CPU)
    timed &= lasted > 0
    lasted *= timed
    return lasted


def summarize_waits(records: Table, device_starts: bool) -> WaitSummary:
    # Setting up connections says nothing about the pace of the job.
    while len(records) and records["kind"].item(0) == Op.CONNECT:
        records = records[1:]
    if len(records) < RHYTHM_PARTS:
        return WaitSummary()
    waited = waits(records, device_starts)
    ends = np.maximum.accumulate(records["finished_ns"])
    gaps = ends[1:] - ends[:-1]
    pause = int(gaps.argmax())
    pause_ns, pause_waited_ns = int(gaps[pause]), min(int(gaps[pause]), int(waited[pause + 1]))
    if np.count_nonzero(records["device"]) == len(records):  # On CUDA a batch's members end together.
        waited *= records["member"] == 0
    elif RHYTHM_PARTS <= len(batches := np.flatnonzero(records["member"] == 0)) < len(records):
        waited, ends = np.maximum.reduceat(waited, batches), np.maximum.reduceat(ends, batches)
    longest = np.maximum.reduceat(waited, _cuts(len(waited), RHYTHM_PARTS)[:-1])
    span_ns = max(0, ends.item(-1) - records["created_ns"].item(0))
    steady_ns = int(_median_share(waited, ends) * span_ns)
    return WaitSummary(span_ns, int(waited.sum()), min(longest.tolist()), pause_ns, pause_waited_ns, steady_ns)


def _median_share(waited: Times, ends: Times) -> float:
    """Returns the share of its time that a rank spent waiting, in the median window of its records."""
    cuts = _cuts(len(waited) - 1, min(WINDOWS, len(waited) - 1))
    times = ends.take(cuts)
    shares = np.add.reduceat(waited[1:], cuts[:-1]) / np.maximum(times[1:] - times[:-1], 1)
    shares.sort()
    return min(1.0, float(shares.item(len(shares) // 2)))


@lru_cache(maxsize=64)
def _cuts(length: int, parts: int) -> npt.NDArray[np.intp]:
    """Returns the edges of equal parts."""
    return np.arange(parts + 1) * length // parts


def waited_so_far(records: Table, device_starts: bool) -> Times:
    """For each record, the total time that the rank had spent waiting when it ended.

    A rank that goes on to another call is not waiting, so overlapped operations count only from the latest arrival.
    """
    ends = records["finished_ns"]
    lasted = waits(records, device_starts)
    arrivals = np.sort(ends - lasted)
    order = ends.argsort(kind="stable")
    ends = ends[order]
    lasted = lasted[order]
    # One pass of the poller sees an operation end and the next one start or end, in either order.
    surely_before = ends - ONE_POLL_PASS_NS * (records["device"][order] != _CPU)
    since = np.maximum(arrivals[np.maximum(np.searchsorted(arrivals, surely_before) - 1, 0)], ends - lasted)
    since[1:] = np.maximum(since[1:], np.maximum.accumulate(ends * (lasted > 0))[:-1])
    totals = np.empty_like(ends)
    totals[order] = np.maximum(ends - since, 0).cumsum()
    return totals
