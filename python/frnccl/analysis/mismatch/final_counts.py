"""Counters that differ after all ranks have finished: calls that completed alone, and that nobody answered."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator

from frnccl.analysis.findings import Fact, Fault, Moment, RankSet
from frnccl.analysis.index.channels import COLLECTIVES, TRANSFERS, Channel
from frnccl.analysis.index.counters import UNUSED
from frnccl.analysis.index.run_index import RunIndex
from frnccl.analysis.mismatch.voting import by_size, by_vote, outvoted
from frnccl.analysis.verdict import Kind
from frnccl.trace.layout import End


def find_uneven_counts(index: RunIndex, explained: Collection[Channel]) -> Iterator[Fault]:
    finished = {
        rank
        for rank, process in index.processes.items()
        if process.end is End.EXIT and not (process.end_code or process.failure or process.signal)
    }
    for channel in index.counters if finished else ():
        members = index.members(channel)
        if channel in explained or not finished.issuperset(members):
            continue
        rows, issued = index.counters[channel], defaultdict(list)
        for rank in members:
            if rank in rows or index.shows[rank].unevicted:
                issued[rows.get(rank, UNUSED).issued].append(rank)
        if len(issued) < 2:
            continue
        if channel.kind == COLLECTIVES and all(row.issued == row.completed for row in rows.values()):
            if _counters_are_intact(index, channel, [ranks[0] for ranks in issued.values()]):
                yield _extra_collectives(index, channel, issued)
        elif channel.kind == TRANSFERS and min(channel.source, channel.destination) >= 0:
            sends, receives = (rows.get(rank, UNUSED).issued for rank in members)
            if receives == sends + 1 and rows[channel.destination].completed == sends:
                continue  # A listener's last receive is never answered.
            index.warn(
                Fact("unanswered", ranks=members, sends=sends, receives=receives, group=index.group(channel.group))
            )


def _counters_are_intact(index: RunIndex, channel: Channel, ranks: list[int]) -> bool:
    """Whether these ranks' counters agree with their own newest records. No checksum covers a counter."""
    for rank in ranks:
        numbers, row = index.records_on(rank, channel)["seq"], index.counters[channel].get(rank, UNUSED)
        # With no record on the channel, the one that its counters point to must have left the ring.
        disagrees = int(numbers[-1]) != row.issued if len(numbers) else row.last_record in index.ring(rank)["id"]
        if disagrees:
            index.warn(Fact("damaged", source=index.traces[rank].source))
            return False
    return True


def _extra_collectives(index: RunIndex, channel: Channel, issued: dict[int, list[int]]) -> Fault:
    sides = by_size(RankSet(tuple(ranks), Fact("collectives", count=count)) for count, ranks in issued.items())
    culprits, ahead = outvoted(sides), issued[max(issued)][0]
    records = index.find(ahead, channel, min(issued) + 1)
    return Fault(
        culprits,
        Moment(ahead, records[0].created_ns if records else index.liveness[ahead].last_seen_ns),
        index.describe_fully(ahead, records[0]) if records else None,
        sides,
        facts={"group": index.group(channel.group)},
        reason=by_vote("different_counts", Kind.OP_MISMATCH, culprits),
    )
