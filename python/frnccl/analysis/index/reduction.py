"""All that the analysis needs of every ring, in a form that is small and that merges.

A host of a running job reduces its own ranks' rings, and each core of `frnccl analyze` reduces a share of the files.
However the ranks are divided, the merged result is the same.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import numpy.typing as npt

from frnccl.analysis.index.channels import IS_TRANSFER, SAME_EVERYWHERE, kind_table
from frnccl.analysis.index.clock_marks import MARK, find_marks, host_of
from frnccl.analysis.index.columns import Columns, arrange, whole_batches
from frnccl.analysis.index.rank_rows import first_of_each
from frnccl.analysis.index.stretches import STRETCH, Stretches, compare, select_rows
from frnccl.analysis.index.value_table import Words
from frnccl.analysis.index.wait_times import WaitSummary, summarize_waits
from frnccl.trace.blobs import join_blobs, split_blobs
from frnccl.trace.capabilities import capabilities_of
from frnccl.trace.layout import RECORD, Digest, Op, Outcome, Table
from frnccl.trace.model import Trace, TraceError
from frnccl.trace.record import SEND

_SAME_EVERYWHERE = kind_table(SAME_EVERYWHERE)
_RANK_COLUMNS = 2 + len(WaitSummary._fields)


class Reduction:
    def __init__(self) -> None:
        self.stretches = Stretches()
        self.wait_summaries: dict[int, WaitSummary] = {}
        """It has every rank that was reduced."""
        self.damaged_records: dict[int, int] = {}
        self.first_nan: dict[int, Table] = {}
        """For each rank that met a NaN, the first record with one in its input or output."""
        self.clock_marks: dict[int, Table] = {}
        """Of at least the lowest rank of each host."""

    def encode(self) -> bytes:
        ranks = [(rank, self.damaged_records.get(rank, 0), *waits) for rank, waits in self.wait_summaries.items()]
        by_rank = _encode_tables(self.first_nan), _encode_tables(self.clock_marks)
        table, values = self.stretches.contents()
        return join_blobs([np.array(ranks, "<i8").tobytes(), *by_rank, table.tobytes(), *values])

    def merge(self, encoded: bytes) -> None:
        """Takes in the reduction of other ranks. Raises TraceError, and then takes nothing."""
        try:
            ranks, nans, marks, table, *values = split_blobs(encoded)
            rows = np.frombuffer(ranks, "<i8").reshape(-1, _RANK_COLUMNS).tolist()
            first_nan, clock_marks = _decode_tables(nans, RECORD), _decode_tables(marks, MARK)
            self.stretches.extend(np.frombuffer(table, STRETCH), values)
        except (ValueError, IndexError) as error:
            raise TraceError(f"a damaged reduction: {error}") from error
        self.first_nan |= first_nan
        self.clock_marks |= clock_marks
        for rank, damaged, *waits in rows:
            self.wait_summaries[rank] = WaitSummary(*waits)
            if damaged:
                self.damaged_records[rank] = damaged

    def _add(self, rank: int, ring: Table, columns: Columns) -> None:
        digests = balances = b""
        if np.count_nonzero(ring["digests"]):
            tainted = np.flatnonzero(ring["digests"] & (Digest.NAN_INPUT | Digest.NAN_OUTPUT))
            if len(tainted):
                self.first_nan[rank] = ring.take(tainted[:1])
            digests = columns.gather(_shared_digests(ring)).tobytes()
        if np.count_nonzero(ring["balance"]):
            balances = columns.gather(ring["balance"]).tobytes()
        groups = ring["group"]
        for start, end, row, first, fingerprints in columns.stretches:
            call = (rank, groups.item(row), first.kind, first.device, first.peer, first.tag, first.seq)
            own_digests = digests and _unless_zero(digests[8 * start : 8 * end])
            own_balances = balances and _unless_zero(balances[4 * start : 4 * end])
            self.stretches.add(call, fingerprints, own_digests, own_balances)

    def _drop_settled(self, group_sizes: dict[int, int]) -> None:
        """Drops the collectives of each group whose ranks are all here and agree. No other rank can add to those."""
        table, values = self.stretches.contents()
        is_collective = ~IS_TRANSFER[table["kind"]] & (table["kind"] != Op.SPLIT)
        groups = table["group"].take(first_of_each(table["group"], table["rank"]))
        present = zip(*(column.tolist() for column in np.unique(groups, return_counts=True)), strict=True)
        whole = {group for group, ranks in present if ranks == group_sizes.get(group)}
        found = compare(
            select_rows(table, np.flatnonzero(is_collective & _among(table["group"], whole))),
            values,
            lambda _group: (),
            lambda channel: group_sizes[channel.group],
        )
        whole -= {disagreement[0].group for disagreements in found for disagreement in disagreements}
        self.stretches.keep_only(~(is_collective & _among(table["group"], whole)))


def reduce_rings(rings: Iterable[tuple[int, Trace, Table]]) -> bytes:
    """Returns the encoded reduction of these ranks, which come in order, each with its trace and its ring."""
    reduction, columns, hosts = Reduction(), None, set()
    group_sizes: dict[int, int] = {}
    for rank, trace, ring in rings:
        reduction.wait_summaries[rank] = summarize_waits(ring, capabilities_of(trace).device_starts)
        reduction.damaged_records[rank] = trace.damaged_records
        group_sizes |= {uid: len(group.members) for uid, group in trace.groups.items()}
        if len(ring := whole_batches(ring)):
            columns = arrange(ring, columns)
            reduction._add(rank, ring, columns)
            if (host := host_of(trace)) not in hosts:
                hosts.add(host)
                reduction.clock_marks[rank] = find_marks(ring, columns)
    reduction._drop_settled(group_sizes)
    return reduction.encode()


def reduce_traces(traces: Iterable[Trace]) -> bytes:
    """As reduce_rings. Raises TraceError if a ring cannot be read."""
    return reduce_rings((trace.rank, trace, np.ascontiguousarray(trace.records())) for trace in traces)


def _encode_tables(tables: dict[int, Table]) -> bytes:
    return join_blobs([rank.to_bytes(4, "little") + table.tobytes() for rank, table in tables.items()])


def _decode_tables(encoded: bytes, row: np.dtype[np.void]) -> dict[int, Table]:
    return {int.from_bytes(blob[:4], "little"): np.frombuffer(blob[4:], row) for blob in split_blobs(encoded)}


def _among(groups: Words, chosen: set[int]) -> npt.NDArray[np.bool_]:
    return np.isin(groups, np.array(list(chosen), np.uint64))


def _unless_zero(words: bytes) -> bytes:
    return b"" if words == bytes(len(words)) else words


def _shared_digests(ring: Table) -> Words:
    """The digest that each record has in common with its peers' records, or 0."""
    sent = ring["kind"] == SEND
    valid = np.where(sent, ring["digests"] & Digest.INPUT, ring["digests"] & Digest.OUTPUT) != 0
    valid &= _SAME_EVERYWHERE[ring["kind"]] & (ring["outcome"] == Outcome.COMPLETED)
    digests: Words = np.where(sent, ring["input_digest"], ring["output_digest"])
    digests *= (ring["part"].astype(np.uint64) * np.uint64(2) + np.uint64(1)) * valid
    return digests
