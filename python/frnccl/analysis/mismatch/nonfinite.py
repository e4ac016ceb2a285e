"""Finds the rank and the operation with which a job's NaNs began.

An outbreak is an operation at which a call site began to hold a NaN or an Inf. The wave is the outbreaks that last to
the end of the traces and that began together with the one at the heaviest site, which carries the gradients. Its first
outbreak is the source. Outbreaks outside the wave are harmless, as a mean over no samples is, and make warnings.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from frnccl.analysis.findings import Fact, Fault, Moment, Reason
from frnccl.analysis.index.channels import ALL_TO_ALL
from frnccl.analysis.index.clocks import Clocks
from frnccl.analysis.index.run_index import RunIndex
from frnccl.analysis.index.sites import INF, NAN, weight
from frnccl.analysis.mismatch.episodes import Episode, Outbreak, find_outbreaks
from frnccl.analysis.thresholds import (
    LASTING_INF_PASSES,
    RUNNING_SCALER_FACTOR,
    SCALER_PASSES,
    SCALER_START_PASSES,
)
from frnccl.analysis.verdict import Basis, Kind, Operation, ProcessState
from frnccl.trace.exception_text import headline_of
from frnccl.trace.frames import user_frames
from frnccl.trace.layout import NO_REDUCTION, Digest, Op

PASSING_NAN = "passing_nan"
REASONS = ("first_nan", "first_inf", "nonfinite_result", PASSING_NAN)

_SPEAKS_OF_NAN = re.compile(
    r"(?<![a-z])((is)?(nan|inf)s?|(is|non|in)?finite|infinity|diverg\w*)(?![a-z])", re.IGNORECASE
)
_HANDS_OVER = ALL_TO_ALL | {Op.SEND, Op.RECV, Op.SCATTER, Op.REDUCE_SCATTER, Op.REDUCE_SCATTER_TENSOR}
_ABSENCES = (Kind.DEAD_RANK, Kind.MISSING_RANK)


def add_nonfinite(index: RunIndex, clocks: Clocks, in_ring: Container[int], faults: Sequence[Fault]) -> list[Fault]:
    """Returns `faults` with the source of the job's NaNs, and without the ranks that only stopped at the sight of one.

    A NaN that the job had long lived with does not explain its failure, and is then a warning.
    """
    outbreaks = find_outbreaks(index, in_ring)
    if not outbreaks:
        return list(faults)
    outbreaks.sort(key=lambda outbreak: clocks.common(outbreak.example.rank, outbreak.example.start.record.created_ns))
    wave = _Wave(index, clocks, outbreaks)
    if not wave.is_serious():
        wave = _Wave(index, clocks, [])
    others = [outbreak for outbreak in outbreaks if outbreak.place not in wave.places and _is_notable(outbreak)]
    remaining = [fault for fault in faults if not wave.explains(fault)]
    has_other_cause = any(fault.reason.kind not in (Kind.DATA_MISMATCH, Kind.HEALTHY) for fault in remaining)

    found = []
    if wave.outbreaks and has_other_cause and not wave.is_new():
        others.insert(0, wave.source)
    elif wave.outbreaks:
        found = [_report(index, wave.source, wave.notes())] if _is_fully_seen(index, wave.source) else []
    elif not faults and not _has_broken_off(index) and (first := next(filter(_is_passing_nan, others), None)):
        others.remove(first)
        found = [_report(index, first, [], PASSING_NAN)]
    for outbreak in others:
        code = "nonfinite_elsewhere" if outbreak.lasted or _is_passing_nan(outbreak) else "scaler_overflow"
        index.warn(Fact(code, ranks=_ranks(outbreak.feeders), lasted=outbreak.lasted, **_describe(index, outbreak)))
    return [*found, *remaining]


class _Wave:
    def __init__(self, index: RunIndex, clocks: Clocks, outbreaks: Sequence[Outbreak]) -> None:
        self._index, self._clocks = index, clocks
        self.outbreaks = _select_wave(index, outbreaks)
        self.places = {outbreak.place for outbreak in self.outbreaks}
        episodes = sorted((each for outbreak in self.outbreaks for each in outbreak.episodes), key=_record_id)
        self._first_on = {episode.rank: episode for episode in reversed(episodes)}
        self._heaviest = max(episodes, key=_importance, default=None)

    @cached_property
    def source(self) -> Outbreak:
        """The first outbreak with a feeder that had met no NaN before. A sum of finite inputs has no feeder at all."""
        fresh = [outbreak for outbreak in self.outbreaks if any(map(self._is_first, outbreak.feeders))]
        return min(fresh, key=self._end_ns) if fresh else self.outbreaks[0]

    def is_serious(self) -> bool:
        """Returns whether the wave is more than an overflow that may yet go away."""
        if not (heaviest := self._heaviest):
            return False
        if any(map(_SPEAKS_OF_NAN.search, self._last_words.values())):
            return True
        is_running = any(each.state is ProcessState.ALIVE for each in self._index.liveness.values())
        from_start = heaviest.start.pass_number == 1
        # A scaler that we cannot see also begins with overflows.
        if heaviest.is_scaled or (is_running and from_start and heaviest.seen & INF):
            routine = SCALER_START_PASSES if from_start else SCALER_PASSES
            return heaviest.lasted >= routine * (RUNNING_SCALER_FACTOR if is_running else 1)
        has_nan = any(outbreak.has_nan for outbreak in self.outbreaks)
        return has_nan or heaviest.lasted >= LASTING_INF_PASSES or bool(self._noticers)

    def is_new(self) -> bool:
        return any(map(self._is_new_on, self._first_on))

    def explains(self, fault: Fault) -> bool:
        """Returns whether a fault is only that ranks gave up when the wave reached them."""
        return fault.reason.kind in _ABSENCES and bool(self._noticers) and set(fault.culprits) <= set(self._noticers)

    def notes(self) -> list[Fact]:
        source, notes = self.source, []
        sites = {each.site.first.site: each for each in (outbreak.example for outbreak in (source, *self.outbreaks))}
        lines = dict.fromkeys(user_frames(_operation(self._index, each).stack)[:1] for each in sites.values())
        spread, turned = tuple(lines)[1:], source.has_nan and not source.example.start.record.digests & NAN
        if source.lasted > 1 or spread or turned:
            notes.append(Fact("nonfinite_lasted", passes=source.lasted, turned_to_nan=turned, spread=spread))
        if self._noticers:
            ending = self._index.liveness[self._noticers[0]].ending
            ending = ending or Fact("raised", message=self._last_words[self._noticers[0]])
            notes.append(Fact("nonfinite_noticed", ranks=tuple(self._noticers), ending=ending))
        return notes

    @cached_property
    def _last_words(self) -> dict[int, str]:
        """For each rank in the wave that has raised or exited with an error, the first line of any message."""
        words = {}
        for rank in sorted(self._first_on):
            liveness, process = self._index.liveness[rank], self._index.processes[rank]
            gave_up = liveness.state is ProcessState.RAISED or (
                liveness.state is ProcessState.EXITED and process.end_code
            )
            if gave_up and not liveness.stopped and not process.failure:
                words[rank] = headline_of(process.end_message)
            elif not liveness.gone and (raised := self._index.raised(rank)):
                words[rank] = headline_of(raised.message)
        return words

    @cached_property
    def _noticers(self) -> list[int]:
        """The ranks that gave up with a word about NaNs, or as soon as the wave came, or all alike."""
        words = self._last_words
        are_alike = len(words) == len(self._first_on) > 1 and len(set(words.values())) == 1
        return [rank for rank in words if are_alike or self._is_new_on(rank) or _SPEAKS_OF_NAN.search(words[rank])]

    def _is_new_on(self, rank: int) -> bool:
        episode, log = self._first_on[rank], self._index.traces[rank].digest_log()
        return log.settled < _record_id(episode) if log else episode.lasted <= 2

    def _is_first(self, episode: Episode) -> bool:
        return self._first_on[episode.rank] is episode

    def _end_ns(self, outbreak: Outbreak) -> int:
        """Hosts run ahead of their GPUs, so operations are in the order of their ends and not of their calls."""
        record = outbreak.example.start.record
        return self._clocks.common(outbreak.example.rank, record.finished_ns or record.created_ns)


def _select_wave(index: RunIndex, outbreaks: Sequence[Outbreak]) -> list[Outbreak]:
    """Returns the outbreaks that last, without those that came before a rank's heaviest and did not lead to it."""
    by_rank = defaultdict(list)
    for outbreak in outbreaks:
        for episode in outbreak.episodes:
            by_rank[episode.rank].append((episode, outbreak))
    apart, just_before = set(), {}
    for pairs in by_rank.values():
        heaviest, main = max(pairs, key=lambda pair: _importance(pair[0]))
        for episode, outbreak in pairs if heaviest.lasted else ():
            if _record_id(episode) <= heaviest.start.clean_until:
                apart.add(outbreak.place)
            elif _record_id(episode) < _record_id(heaviest):
                just_before[outbreak.place, main.place] = outbreak, main
    apart.update(earlier.place for earlier, main in just_before.values() if _have_other_sources(index, earlier, main))
    # One bad message is enough to spoil its receiver, which would otherwise pass for the source.
    messages = {each.place for each, _ in just_before.values() if each.example.site.first.kind in _HANDS_OVER}
    return [each for each in outbreaks if (each.lasted or each.place in messages) and each.place not in apart]


def _importance(episode: Episode) -> tuple[bool, bool, int]:
    return episode.lasted > 0, *weight(episode.site)


def _have_other_sources(index: RunIndex, earlier: Outbreak, later: Outbreak) -> bool:
    """An all_reduce spoils all its ranks. It did not lead to a sum that only some, and not its own feeders, spoiled."""
    if earlier.example.site.first.kind != Op.ALL_REDUCE or later.example.site.first.reduction == NO_REDUCTION:
        return False
    shared = set(index.members(earlier.place.channel)).intersection(index.members(later.place.channel))
    feeders = set(_ranks(later.feeders))
    return bool(feeders) and feeders < shared and feeders.isdisjoint(_ranks(earlier.feeders))


def _has_broken_off(index: RunIndex) -> bool:
    return any(process.failure or process.signal for process in index.processes.values())


def _is_notable(outbreak: Outbreak) -> bool:
    """Returns whether an outbreak outside the wave deserves a word. An overflow that has just begun does not."""
    is_undecided = 0 < outbreak.lasted < LASTING_INF_PASSES and not outbreak.has_nan
    return bool(outbreak.feeders) and not outbreak.example.is_scaled and not is_undecided


def _is_passing_nan(outbreak: Outbreak) -> bool:
    """Returns whether it is over, and came with no Inf, and so from no overflow."""
    return not outbreak.lasted and not any(episode.site.history.seen & INF for episode in outbreak.episodes)


def _is_fully_seen(index: RunIndex, outbreak: Outbreak) -> bool:
    """Returns False while a running rank, which may be the feeder, has yet to read its digests from the GPU."""
    rows = index.counters.get(outbreak.place.channel, {})
    behind = (rank for rank, row in rows.items() if row.completed < outbreak.place.seq <= row.issued)
    return bool(outbreak.feeders) or not any(index.liveness[rank].state is ProcessState.ALIVE for rank in behind)


def _report(index: RunIndex, outbreak: Outbreak, notes: list[Fact], name: str = "") -> Fault:
    episode, feeders = outbreak.example, _ranks(outbreak.feeders)
    record, every = episode.start.record, index.processes[episode.rank].hash_every
    culprits = () if len(feeders) == len(index.members(outbreak.place.channel)) > 1 else feeders
    if every > 1:
        notes.append(Fact("nan_sampled", every=every))
        # An operation without a digest may have brought the NaN, and only a sum's inputs are the rank's own work.
        culprits = culprits if record.reduction != NO_REDUCTION else ()
    if not episode.start.call and index.has_wrapped(episode.rank):
        notes.append(Fact("nan_forgotten"))
    facts = _describe(index, outbreak)
    name = name or (f"first_{facts['value'].lower()}" if feeders else "nonfinite_result")
    reason = Reason(name, Kind.DATA_MISMATCH, Basis.INFERRED if every > 1 else Basis.OBSERVED)
    since, operation = Moment(episode.rank, record.created_ns), facts.pop("operation")
    return Fault(culprits, since, operation, facts=facts | {"feeders": feeders}, notes=tuple(notes), reason=reason)


def _describe(index: RunIndex, outbreak: Outbreak) -> dict[str, Any]:
    episode = outbreak.example
    is_nan = episode.start.record.digests & (Digest.NAN_INPUT if outbreak.feeders else NAN)
    passes = episode.start.pass_number if episode.start.call else 0
    return {"operation": _operation(index, episode), "value": "NaN" if is_nan else "Inf", "pass_number": passes}


def _operation(index: RunIndex, episode: Episode) -> Operation:
    return replace(index.describe_fully(episode.rank, episode.start.record), step=episode.start.step)


def _ranks(episodes: Sequence[Episode]) -> tuple[int, ...]:
    return tuple(episode.rank for episode in episodes)


def _record_id(episode: Episode) -> int:
    return episode.start.record.id
