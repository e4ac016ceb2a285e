"""What `frnccl status` prints."""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from frnccl.analysis.status import count_behind, last_sign_of_life_ns, operations_per_s
from frnccl.analysis.verdict import ProcessState, RankStatus
from frnccl.analyzer import survey
from frnccl.cli import output
from frnccl.cli.output import Column, Line
from frnccl.report import labels
from frnccl.report.names import counted, name_ranks
from frnccl.report.terminal import printable
from frnccl.report.verdict import Verdict
from frnccl.trace.layout import UNFINISHED, Op, Outcome, Table
from frnccl.trace.model import Run
from frnccl.trace.record import read_rows

_TABLE_ROWS = 64
RUNNING = (ProcessState.ALIVE, ProcessState.FROZEN, ProcessState.TEARING_DOWN)
_COLUMNS = (
    *(Column("RANK", numeric=True), Column("HOST"), Column("PROCESS"), Column("NOW"), Column("FOR", numeric=True)),
    *(Column("OPS/S", numeric=True), Column("BEHIND BY"), Column("HOLDS UP"), Column("CALL SITE")),
)


@dataclass(frozen=True)
class Position:
    """Field names are those of the JSON."""

    rank: int
    host: str | None
    pid: int | None
    state: str
    behind: int
    """Collectives that a peer has issued and this rank has not."""
    awaited_by: int
    """Ranks that wait for it. Not counted while it waits itself."""
    operation: str | None = None
    """The one that it waits in, else the newest."""
    group: str | None = None
    seq: int | None = None
    in_operation: bool = False
    for_s: float | None = None
    """In that operation, or since it."""
    operations_per_s: float | None = None
    call_site: str | None = None
    step: int | None = None
    """The argument of its latest `set_step`."""
    replay: str | None = None
    """The replay of a CUDA graph that the operation belongs to."""
    activity: str | None = None
    """What it was doing when its threads were last read, if it has made no call since."""


class _View(NamedTuple):
    run: Run
    ranks: list[RankStatus]
    behind: dict[int, int]
    awaited_by: Counter[int]

    @property
    def running(self) -> int:
        return sum(status.state in RUNNING for status in self.ranks)


def print_status(runs: Iterable[Run], ranks: Container[int] | None, as_json: bool, interval_s: float | None) -> None:
    """Prints the first of `runs`, which are views of one job. With an interval, goes on until the job ends."""
    views = _watch(runs, ranks, interval_s)
    if interval_s and not as_json and (console := output.terminal()):
        from rich.console import Group
        from rich.live import Live
        from rich.text import Text

        views = chain([next(views)], views)  # The first progress bar and warnings come before the live display.
        with Live(console=console, auto_refresh=False) as live:
            for view in views:
                headline, lines = _tabulate(view, max(1, console.height - 5))
                live.update(Group(Text(headline, "bold"), output.build_table(_COLUMNS, lines)), refresh=True)
        return
    for view in views:
        if as_json:
            positions = [asdict(_locate(status, view)) for status in view.ranks]
            print(json.dumps({"location": view.run.location, "world_size": view.run.world_size, "ranks": positions}))
        else:
            headline, lines = _tabulate(view, _TABLE_ROWS if ranks is None else len(view.ranks))
            output.print_line(headline)
            output.print_table(_COLUMNS, lines)
        print(end="", flush=True)


def locate_ranks(run: Run, ranks: Container[int] | None) -> list[Position]:
    view = next(_watch([run], ranks, None))
    return [_locate(status, view) for status in view.ranks]


def _watch(runs: Iterable[Run], ranks: Container[int] | None, interval_s: float | None) -> Iterator[_View]:
    for run in runs:
        verdict = survey(run)
        wanted = [status for status in verdict.ranks if ranks is None or status.rank in ranks]
        yield _View(run, wanted, count_behind(run), _count_awaiting(verdict))
        if not interval_s or not any(status.state in RUNNING for status in verdict.ranks):
            return
        time.sleep(interval_s)


def _count_awaiting(verdict: Verdict) -> Counter[int]:
    waiting = {rank for wait in verdict.waits for rank in wait.ranks}
    counts = Counter[int]()
    for wait in verdict.waits:
        counts.update({rank: len(wait.ranks) for rank in wait.waiting_for if rank not in waiting})
    return counts


def _locate(status: RankStatus, view: _View) -> Position:
    rank = status.rank
    basics = rank, status.host, status.pid, str(status.state), view.behind.get(rank, 0), view.awaited_by[rank]
    trace = view.run.traces.get(rank)
    if trace is None or not len(records := trace.records()):
        return Position(*basics)
    (row,) = read_rows(trace, _current(status, records))
    in_operation = row.record.outcome in UNFINISHED
    now_ns = last_sign_of_life_ns(trace, records)
    since_ns = row.record.created_ns if in_operation else row.record.finished_ns or row.record.created_ns
    return Position(
        *basics,
        operation=labels.operation_label(row),
        group=labels.group_label(row.group),
        seq=row.record.seq or None,
        in_operation=in_operation,
        for_s=round(max(0, now_ns - since_ns) / 1e9, 3) if trace.process else None,
        operations_per_s=operations_per_s(records, now_ns),
        call_site=labels.site_label(row.stack) or None,
        replay=labels.replay_label(row) or None,
        step=status.step,
        activity=status.activity,
    )


def _current(status: RankStatus, records: Table) -> Table:
    """Returns the record that the analysis finds a rank waiting in, or else its newest."""
    rows = np.flatnonzero((records["kind"] != Op.DESTROY) | (records["outcome"] == Outcome.PENDING))[-1:]
    if waiting := status.blocked_in:
        is_it = (records["id"] == np.uint64(waiting.record or 0)) & (records["seq"] == np.uint64(waiting.seq or 0))
        rows = np.flatnonzero(is_it)[:1] if is_it.any() else rows
    return records.take(rows) if len(rows) else records[-1:]


def _tabulate(view: _View, max_rows: int) -> tuple[str, list[Line]]:
    def urgency(status: RankStatus) -> tuple[int, bool, int]:
        return view.awaited_by[status.rank], status.state is not ProcessState.ALIVE, view.behind.get(status.rank, 0)

    shown = sorted(sorted(view.ranks, key=urgency, reverse=True)[:max_rows], key=lambda status: status.rank)
    if any(trace.process for trace in view.run.traces.values()):
        facts = [f"{view.running} of {len(view.ranks)} ranks running"]
    else:
        facts = [f"stock dumps of {len(view.run.traces)} of {view.run.world_size} ranks"]
    if view.awaited_by:
        facts.append(f"waiting for {name_ranks(sorted(view.awaited_by))}")
    if len(shown) < len(view.ranks):
        facts.append(f"showing the {len(shown)} furthest behind (choose with --rank)")
    headline = printable(f"{view.run.location}: {', '.join(facts)}")
    return headline, [_line(_locate(status, view)) for status in shown]


def _line(position: Position) -> Line:
    number = f" #{position.seq}" if position.seq else ""
    place = position.replay or f"{position.operation}{number} on {position.group}"
    now = f"{'in' if position.in_operation else 'after'} {place}"
    step = "" if position.step is None else f"step {position.step}, "
    doing = f", {position.activity.replace('_', ' ')}" if position.activity else ""
    cells = (
        str(position.rank),
        position.host or "",
        position.state,
        f"{step}{now}{doing}" if position.operation else "",
        labels.duration_label(position.for_s),
        "" if position.operations_per_s is None else f"{position.operations_per_s:.1f}",
        _count(position.behind, "op"),
        _count(position.awaited_by, "rank"),
        position.call_site or "",
    )
    return Line(cells, "bold red" if position.awaited_by else "" if position.state == ProcessState.ALIVE else "dim")


def _count(number: int, noun: str) -> str:
    return counted(number, noun) if number else ""
