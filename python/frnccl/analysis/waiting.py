"""How long a rank waited in its completed operations. Only its own clock is used, so skew cannot matter."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from frnccl.trace.layout import Device, Outcome, Table

Times = npt.NDArray[np.int64]

# A wait that came this often is part of the job's rhythm.
_RECURRING = 3


class Tempo(NamedTuple):
    span_ns: int = 0
    waited_ns: int = 0
    usual_wait_ns: int = 0
    """The longest wait that recurs."""


def waits(records: Table, stock: bool) -> Times:
    """For each record, a lower bound of the time between the rank's arrival and the end. 0 unless it completed."""
    created, finished, started_us = records["created_ns"], records["finished_ns"], records["started_us"]
    timed = (records["outcome"] == Outcome.COMPLETED.value) & (records["seq"] != 0 if not stock else True)
    lasted: Times = finished - created - started_us.astype(np.int64) * 1000
    if stock:
        # With no start times, a host that runs ahead is taken to arrive when its previous operation ends.
        lasted[1:] = np.minimum(lasted[1:], finished[1:] - np.maximum.accumulate(finished)[:-1])
    else:
        # What a device was never seen in took less than a poll, however late that poll came.
        timed &= (started_us != 0) | (records["device"] == Device.CPU.value)
    lasted *= timed
    return lasted.clip(min=0)


def tempo(records: Table, stock: bool) -> Tempo:
    if len(records) < _RECURRING:
        return Tempo()
    waited = waits(records, stock) * (records["member"] == 0)
    span_ns = int(records["finished_ns"].max()) - int(records["created_ns"][0])
    total_ns = int(waited.sum())
    waited.partition(-_RECURRING)
    return Tempo(max(0, span_ns), total_ns, int(waited[-_RECURRING]))


def waited_so_far(records: Table, stock: bool) -> Times:
    """For each record, the total time that the rank had spent waiting when it ended.

    A rank that goes on to another call is not waiting, so overlapped operations count only from the latest arrival.
    """
    ends = records["finished_ns"]
    lasted = waits(records, stock)
    arrivals = np.sort(ends - lasted)
    order = ends.argsort(kind="stable")
    ends = ends[order]
    latest_arrival = arrivals[np.maximum(np.searchsorted(arrivals, ends) - 1, 0)]
    since = np.maximum(latest_arrival, ends - lasted[order])
    since[1:] = np.maximum(since[1:], ends[:-1])
    totals = np.empty_like(ends)
    totals[order] = np.maximum(ends - since, 0).cumsum()
    return totals
