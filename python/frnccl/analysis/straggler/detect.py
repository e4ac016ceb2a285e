"""Finds ranks that are persistently the last to arrive.

Being late is not enough, since a rank that has waited for a straggler in one group is late in the next. Between
two operations of a group the same time passes for all its ranks, so the straggler is the one that waited least.
"""

from __future__ import annotations

import heapq
from collections import defaultdict, deque
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from frnccl.analysis.findings import Fact, Fault, Moment, Reason
from frnccl.analysis.graphs import reachable
from frnccl.analysis.index.channels import COLLECTIVES, TRANSFERS, Channel
from frnccl.analysis.index.run_index import RunIndex
from frnccl.analysis.index.wait_times import Times, WaitSummary, waited_so_far
from frnccl.analysis.straggler.occasions import is_occasional
from frnccl.analysis.thresholds import (
    ABOVE_JITTER,
    GROSS,
    LEAST_COST_NS,
    LEAST_WINDOWS,
    MATTERS,
    MATTERS_BETWEEN_STAGES,
    ONE_OFF_SHARE,
    PEERS_COMPARED,
    PEERS_PER_EXCEPTION,
    PERSISTENT,
    SECOND,
    WINDOWS,
    WORTH_A_LOOK,
)
from frnccl.analysis.verdict import Basis, Kind
from frnccl.trace.layout import Outcome, Table
from frnccl.trace.record import record_at

_PERSISTENTLY_LATE = Reason("persistently_late", Kind.STRAGGLER, Basis.INFERRED)


class Lateness(NamedTuple):
    seconds: Mapping[int, float]
    stragglers: Sequence[int]
    """The latest first."""


class _Lag(NamedTuple):
    cost_ns: int
    elapsed_ns: int
    late_windows: int
    windows: int


class _Timeline(NamedTuple):
    """A rank's completed operations on one channel."""

    records: Table
    waited_ns: Times
    ring: Table
    """Its completed operations on all channels, but those whose waits are by design."""


def measure_lateness(wait_summaries: Mapping[int, WaitSummary], stragglers: Sequence[Fault]) -> Lateness:
    """Returns how late each rank is. A straggler has the amount that its finding names."""
    shares = {rank: each.steady_waited_ns / each.span_ns for rank, each in wait_summaries.items() if each.span_ns}
    typical = float(np.median(list(shares.values()))) if shares else 0.0
    seconds = {
        rank: round(max(0.0, typical - share) * wait_summaries[rank].span_ns / SECOND, 3)
        for rank, share in shares.items()
    }
    costs = {rank: fault.facts["cost_ns"] / SECOND for fault in stragglers for rank in fault.culprits}
    return Lateness(seconds | costs, sorted(costs, key=costs.__getitem__, reverse=True))


def find_stragglers(index: RunIndex, wait_summaries: Mapping[int, WaitSummary], examined: int) -> list[Fault]:
    """Returns the stragglers among the `examined` ranks that waited least."""
    shares = _waiting_shares({rank: _without_pause(summary) for rank, summary in wait_summaries.items()})
    pipelines = _pipelines(index)
    timeline = lru_cache(maxsize=256)(lambda rank, channel: _timeline(index, rank, channel))
    candidates = set(heapq.nsmallest(examined, shares, key=shares.__getitem__))
    found: dict[int, Fault] = {}
    for channel in index.counters:
        if channel.kind != COLLECTIVES or candidates.isdisjoint(index.members(channel)):
            continue
        members = [rank for rank in index.members(channel) if rank in shares]
        stages = [pipelines[rank] for rank in members if rank in pipelines]
        across_stages = len(set(stages)) < len(stages)
        for rank, peers in _suspects(members, shares, across_stages, candidates, found):
            if rank not in found and wait_summaries[rank].span_ns >= LEAST_COST_NS:
                timelines = [timeline(member, channel) for member in (rank, *peers)]
                if judged := _judge(timelines, across_stages):
                    found[rank] = _report(index, rank, *judged)
    return list((dict(_slow_stages(index, pipelines, shares, candidates)) | found).values())


def _slow_stages(
    index: RunIndex, pipelines: Mapping[int, int], shares: Mapping[int, float], candidates: set[int]
) -> Iterator[tuple[int, Fault]]:
    """Stages may share no collective. Then a suspect is compared with each neighbour on their own transfers."""
    chains = defaultdict(list)
    for rank in pipelines.keys() & shares.keys():
        chains[pipelines[rank]].append(rank)
    for chain in filter(candidates.intersection, chains.values()):
        for rank, _ in _suspects(chain, shares, True, candidates, ()):
            links = [c for c in index.channels_of(rank) if c.kind == TRANSFERS and len(index.counters[c]) == 2]
            lags = [
                _judge([_timeline(index, end, link) for end in sorted(index.counters[link], key=rank.__ne__)], True)
                for link in links[:PEERS_COMPARED]
            ]
            if lags and all(lags) and lags[0]:
                yield rank, _report(index, rank, *lags[0])


def _without_pause(summary: WaitSummary) -> WaitSummary:
    if not summary.span_ns * ONE_OFF_SHARE < summary.pause_ns < summary.span_ns:
        return summary
    return WaitSummary(summary.span_ns - summary.pause_ns, summary.waited_ns - summary.pause_waited_ns)


def _waiting_shares(wait_summaries: Mapping[int, WaitSummary]) -> dict[int, float]:
    return {rank: summary.waited_ns / summary.span_ns for rank, summary in wait_summaries.items() if summary.span_ns}


def _pipelines(index: RunIndex) -> dict[int, int]:
    """For each rank that regularly sends or receives, one rank that stands for all that it is chained to."""
    neighbours = defaultdict(list)
    for channel, completed in index.counters.completed_by_any.items():
        if channel.kind == TRANSFERS and completed >= LEAST_WINDOWS:
            neighbours[channel.source].append(channel.destination)
            neighbours[channel.destination].append(channel.source)
    pipelines: dict[int, int] = {}
    for rank in neighbours:
        if rank not in pipelines:
            pipelines |= dict.fromkeys(reachable([rank], neighbours.__getitem__), rank)
    return pipelines


def _suspects(
    members: list[int],
    shares: Mapping[int, float],
    across_stages: bool,
    candidates: set[int],
    stragglers: Container[int],
) -> Iterator[tuple[int, list[int]]]:
    """Each candidate that waited clearly less than most, the mildest first, with its closest rivals.

    A suspect that is not among `stragglers` once it has been judged is a rival of the next.
    """
    if len(members) < (3 if across_stages else 2):
        return
    ordered = sorted(members, key=shares.__getitem__)
    if across_stages:
        busiest, next_busiest = (1 - shares[rank] for rank in ordered[:2])
        if busiest - next_busiest >= MATTERS_BETWEEN_STAGES / 2 and busiest >= GROSS / 2 * next_busiest:
            yield ordered[0], ordered[1 : 1 + PEERS_COMPARED]
        return
    middle = len(ordered) // 2
    rivals = deque(ordered[middle : middle + PEERS_COMPARED], PEERS_COMPARED)
    for rank in reversed(ordered[:middle]):
        if shares[ordered[middle]] - shares[rank] >= WORTH_A_LOOK:
            if rank not in candidates:
                continue
            yield rank, list(rivals)
        if rank not in stragglers:
            rivals.appendleft(rank)


def _timeline(index: RunIndex, rank: int, channel: Channel) -> _Timeline:
    ring = index.ring(rank)
    ring = ring.compress((ring["outcome"] == Outcome.COMPLETED) & (ring["finished_ns"] != 0))
    by_design = [uid for uid in index.traces[rank].groups if index.idles_by_design(rank, uid)]
    ring = ring.compress(~np.isin(ring["group"], np.array(by_design, np.uint64)))
    records = index.records_on(rank, channel)
    records = records.compress((records["part"] == 0) & np.isin(records["id"], ring["id"]))
    if not len(records):
        return _Timeline(records, np.zeros(0, np.int64), ring)
    waited_ns = waited_so_far(ring, index.shows[rank].device_starts)
    return _Timeline(records, waited_ns[np.searchsorted(ring["id"], records["id"])], ring)


def _judge(timelines: Sequence[_Timeline], across_stages: bool) -> tuple[_Lag, Table] | None:
    """`timelines` has the suspect's first. Returns its lag, and the record at which it was furthest behind."""
    shared = timelines[0].records["seq"]
    for timeline in timelines[1:]:
        shared = np.intersect1d(shared, timeline.records["seq"])
    if len(shared) <= LEAST_WINDOWS:
        return None
    picks = [
        np.searchsorted(timeline.records["seq"], shared).clip(max=len(timeline.records) - 1) for timeline in timelines
    ]
    records = timelines[0].records[picks[0]]
    waited = np.stack([timeline.waited_ns[pick] for timeline, pick in zip(timelines, picks, strict=True)])
    leads = np.diff(waited[1:] - waited[0], axis=1)
    excess = leads.min(axis=0) if across_stages else np.median(leads, axis=0)
    elapsed = np.diff(records["finished_ns"])
    if is_occasional(timelines[0].ring, elapsed, excess, elapsed - np.median(np.diff(waited[1:]), axis=0)):
        return None
    sites, which = np.unique(records["site"][1:], return_inverse=True)
    worst = np.flatnonzero(records["site"] == sites[np.bincount(which, excess).argmax()])

    everything = np.arange(len(shared))
    later_half = everything[len(shared) // 2 :]
    # A step may hold many operations, but passes its worst call site a fixed number of times. And a rank may
    # have slowed down only lately.
    for cuts, least in ((everything, LEAST_WINDOWS), (worst, LEAST_WINDOWS + 1), (later_half, WINDOWS - 2)):
        if len(cuts) > least and (lag := _lag(records["finished_ns"][cuts], waited[:, cuts], across_stages)):
            return lag, records[worst[-1:]]
    return None


def _lag(finished_ns: Times, waited: npt.NDArray[np.int64], across_stages: bool) -> _Lag | None:
    windows = min(WINDOWS, len(finished_ns) - 1)
    cuts = np.linspace(0, len(finished_ns) - 1, windows + 1).round().astype(np.intp)
    elapsed = np.diff(finished_ns[cuts])
    leads = np.diff(waited[1:, cuts] - waited[0, cuts], axis=1)
    excess = leads.min(axis=0) if across_stages else np.median(leads, axis=0)
    late = excess >= (MATTERS_BETWEEN_STAGES if across_stages else MATTERS) * np.maximum(elapsed, 1)
    late &= (leads <= 0).sum(axis=0) <= len(leads) // PEERS_PER_EXCEPTION
    late &= excess >= ABOVE_JITTER * _jitter_ns(leads)
    if across_stages:
        busy = elapsed - np.diff(waited[0, cuts])
        late &= busy >= GROSS * (busy - excess)
    # The median leaves out what one slow checkpoint adds to a lag that is otherwise too small to matter.
    if late.sum() < PERSISTENT * windows or np.median(excess) * windows < LEAST_COST_NS:
        return None
    return _Lag(int(excess.sum()), int(elapsed.sum()), int(late.sum()), windows)


def _jitter_ns(leads: npt.NDArray[np.int64]) -> float:
    """How much the waits of two ranks differ by chance: among the peers if there are several."""
    gaps = np.diff(leads, axis=0) if len(leads) > 1 else leads
    return float(np.median(np.abs(gaps - np.median(gaps, axis=1, keepdims=True))))


def _report(index: RunIndex, rank: int, lag: _Lag, worst: Table) -> Fault:
    record = record_at(worst, 0)
    operation = index.describe_fully(rank, record)
    facts = {
        "cost_ns": lag.cost_ns,
        "elapsed_ns": lag.elapsed_ns,
        "share": min(1, lag.cost_ns / max(1, lag.elapsed_ns)),
    }
    note = Fact("late_windows", late=lag.late_windows, windows=lag.windows, operation=operation)
    since = Moment(rank, record.created_ns)
    return Fault((rank,), since, operation, facts=facts, notes=(note,), reason=_PERSISTENTLY_LATE)
