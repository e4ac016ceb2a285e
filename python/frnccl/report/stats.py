"""Words and table cells for a job's statistics."""

from __future__ import annotations

import numpy as np

from frnccl.analysis.stats.model import Change, Comparison, Row, SlowGroup, Stats, Total
from frnccl.report.names import counted, format_group, format_names

COLUMNS = ("GROUP", "OPERATION", "SIZE", "COUNT", "MEDIAN", "P99", "WAIT", "BUS GB/S", "TOTAL", "WAITED", "CALL SITE")
NUMERIC_COLUMNS = frozenset(COLUMNS[2:-1])

_MOST_LISTED = 5
_POLLED_FROM_S = 0.001


def render_cells(row: Row | Total) -> list[str]:
    """Returns a line of the table, in the order of COLUMNS."""
    if isinstance(row, Row):
        group = format_group(row.group)
    else:
        group = row.dimension + f" ({row.groups:,} groups)" * (row.groups > 1)
    return [
        group,
        row.name,
        _size(row),
        f"{row.count:,}",
        *(_measured(seconds, row.precision_s) for seconds in (row.median_s, row.p99_s, row.median_wait_s)),
        "" if row.bus_gb_per_s is None else np.format_float_positional(row.bus_gb_per_s, 3, fractional=False, trim="-"),
        *(format_time(seconds) for seconds in (row.total_s, row.total_wait_s)),
        row.call_site or "",
    ]


def render_findings(stats: Stats) -> list[str]:
    """Returns the lines that come before the table, the most important first."""
    lines = _comparison(stats.against) if stats.against else []
    lines += [line for slow in stats.slow_groups[:_MOST_LISTED] for line in render_slow_group(slow)]
    if len(stats.slow_groups) > _MOST_LISTED:
        lines.append(f"and {counted(len(stats.slow_groups) - _MOST_LISTED, 'more slow group')}")
    operations = counted(sum(row.count for row in stats.rows), "operation")
    lines.append(f"{operations} on {counted(stats.traces, 'rank')}, over the last {format_time(stats.span_s)}")
    if stats.rows and (first := stats.rows[0]).last_rank is not None and first.name != "send":
        lines.append(
            f"The largest cost is {format_time(first.total_wait_s)} of waiting in {_call(first)} "
            f"on {format_group(first.group)}, mostly for rank {first.last_rank}."
        )
    return lines


def render_precision(stats: Stats) -> str | None:
    """Returns a sentence on how exact the times on CUDA are, if there are any."""
    precisions = [row.precision_s for row in stats.rows if row.device == "cuda"]
    if not precisions:
        return None
    if max(precisions) < _POLLED_FROM_S:
        return "Times on CUDA were measured on the device, to about 1 µs."
    return (
        f"Times on CUDA come from polls {format_time(max(precisions))} apart, and totals are estimates. "
        "For exact times, run under frnccl with TORCH_NCCL_ENABLE_TIMING=1."
    )


def format_time(seconds: float) -> str:
    for limit, scale, unit in ((0.9995e-3, 1e6, "µs"), (0.9995, 1e3, "ms")):
        if abs(seconds) < limit:
            return f"{seconds * scale:.3g} {unit}" if seconds else "0"
    return f"{seconds:.3g} s" if abs(seconds) < 100 else f"{seconds:,.0f} s"


def format_bytes(size: int) -> str:
    power = min(4, max(0, size.bit_length() - 1) // 10)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def _measured(seconds: float, precision_s: float) -> str:
    unseen = precision_s >= _POLLED_FROM_S and seconds < precision_s / 2
    return f"<{format_time(precision_s)}" if unseen else format_time(seconds)


def _size(row: Row | Total) -> str:
    return "" if not row.bytes else "~" * row.size_varies + format_bytes(row.bytes)


def _call(row: Row) -> str:
    size, site = _size(row), row.call_site
    return row.name + (f" of {size}" if size else "") + (f" at {site}" if site else "")


def render_slow_group(slow: SlowGroup) -> list[str]:
    row, siblings = slow.row, "its sibling" if slow.siblings == 1 else f"its {slow.siblings:,} siblings"
    return [
        f"slow group: {format_group(slow.group)} takes {slow.ratio:.1f} times as long as {siblings}, "
        f"which cost it {format_time(slow.extra_s)}",
        *([f"  hosts     {format_names(slow.hosts)}"] if slow.hosts else []),
        f"  mostly    {_call(row)}: {format_time(row.median_s)}, "
        f"against {_measured(slow.siblings_median_s, row.precision_s)}",
    ]


def _comparison(comparison: Comparison) -> list[str]:
    lines = []
    for word, changes in (("slower", comparison.slower), ("faster", comparison.faster)):
        lines += [line for change in changes[:_MOST_LISTED] for line in _change(word, change)]
        if len(changes) > _MOST_LISTED:
            lines.append(f"and {len(changes) - _MOST_LISTED:,} more that got {word}")
    if not comparison.slower:
        outcome = "nothing is slower than in" if comparison.compared else "no operation has a counterpart in"
        lines.insert(0, f"{outcome} the baseline")
    if comparison.later_s:
        order = "later" if comparison.later_s > 0 else "earlier"
        by = format_time(abs(comparison.later_s))
        lines.append(f"In the groups that span both sets of hosts, these came {by} {order} in all.")
    if comparison.compared and comparison.unmatched:
        lines.append(f"The baseline has no counterpart to {counted(comparison.unmatched, 'row')}.")
    return lines


def _change(word: str, change: Change) -> list[str]:
    row, others = change.row, len(change.groups) - 1
    where = format_group(row.group) + f" and {counted(others, 'other group')}" * bool(others)
    times = (change.before_s, row.median_s, change.before_wait_s, row.median_wait_s)
    before, now, before_wait, now_wait = (_measured(seconds, row.precision_s) for seconds in times)
    return [
        f"{word}: {_call(row)} on {where}, by {format_time(abs(change.extra_s))} in all",
        f"  time      {before} -> {now}",
        f"  wait      {before_wait} -> {now_wait}"
        + ("" if row.last_rank is None else f", mostly for rank {row.last_rank}"),
    ]
