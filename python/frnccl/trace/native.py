"""Reads frnccl's own trace files and snapshots."""

from __future__ import annotations

import json
import os
import struct
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import islice
from typing import Any

import numpy as np
import numpy.typing as npt

from frnccl.trace import layout
from frnccl.trace.digest_log import DigestLog
from frnccl.trace.header import parse_groups, parse_header
from frnccl.trace.layout import (
    CHANNEL,
    GROUP,
    HEADER,
    RECORD,
    STEP,
    ChannelKind,
    FileFlag,
    Section,
    Table,
)
from frnccl.trace.model import (
    RECENT_RECORDS,
    Frame,
    Process,
    Raised,
    Signature,
    Stack,
    TensorSpec,
    Trace,
    TraceError,
    select_recent,
    select_unfinished,
)
from frnccl.trace.readers import FileReader, MemoryReader, Reader
from frnccl.trace.record import RECV, SEND
from frnccl.trace.replays import GraphLists

_ENTRY_PREFIX = struct.Struct("<QI4x")
_CHANNEL = layout.as_struct(CHANNEL)
_CALL = layout.as_struct(RECORD[["group", "seq", "peer", "tag", "kind", "device"]])
_TRANSFER_KINDS = {int(ChannelKind.SENDS): SEND, int(ChannelKind.RECEIVES): RECV}
_TRANSFERS = frozenset(_TRANSFER_KINDS.values())
# Plain numbers, since an enum's attributes are slow for code that runs for every rank.
_CHECKSUMS, _CAPTURED_GRAPH = int(FileFlag.CHECKSUMS), int(FileFlag.CAPTURED_GRAPH)
_REPLAYED = int(layout.RecordFlag.REPLAYED)
# NumPy copies rows that have named fields one field at a time, and opaque rows at once.
_OPAQUE_RECORD = np.dtype((np.void, RECORD.itemsize))
# A file whose heartbeat is older than this has no writer, and one reading of it is consistent.
_WRITER_GONE_NS = 10 * 10**9
_TAIL_RECORDS = 32
_NOWHERE = np.empty(0, np.intp)


def read_trace(path: str | os.PathLike[str], source: str | None = None) -> NativeTrace:
    """Reads a file's summary now, and the rest when it is asked for. Raises TraceError."""
    source = source or os.fspath(path)
    return NativeTrace(source, partial(FileReader, path, source))


def parse_trace(data: bytes, source: str = "<memory>") -> NativeTrace:
    """As read_trace, for a file's bytes."""
    return NativeTrace(source, partial(MemoryReader, data))


class NativeTrace(Trace):
    process: Process

    def __init__(self, source: str, open_reader: Callable[[], Reader]) -> None:
        self.source = source
        self._open = open_reader
        with self._open() as read:
            self._read_description(read)
            # Counters come before records, so that every number that they promise has been committed.
            channels = self._read_table(read, Section.CHANNELS, CHANNEL, self._contents.channels_used)
            used = channels["group"]
            self.channels = channels if np.count_nonzero(used) == len(used) else channels[used != 0]
            self.unfinished = self._find_unfinished(read)

    def records(self) -> Table:
        with self._open() as read:
            records = self._with_held(read, self._read_tail(read, self._capacity))
        return self._with_replays(records)

    def recent_records(self) -> Table:
        with self._open() as read:
            records = self._read_tail(read, len(self.unfinished) + RECENT_RECORDS)
        return select_recent(self._with_replays(records))

    def signature(self, reference: int) -> Signature | None:
        payload = self._look_up(Section.SIGNATURES, reference)
        return None if payload is None else _parse_signature(payload)

    def stack(self, reference: int) -> Stack | None:
        payload = self._look_up(Section.STACKS, reference)
        return None if payload is None else _parse_stack(payload)

    def capture_stack(self, graph: int, position: int) -> Stack | None:
        return self.stack(self._graphs.capture_stack(graph, position))

    def digest_log(self) -> DigestLog | None:
        return self._digest_log if self._sections[Section.DIGESTS][1] else None

    def threads(self) -> tuple[Stack, ...]:
        if not self.process.threads_ns:
            return ()
        offset, size = self._sections[Section.THREADS]
        try:
            with self._open() as read:
                return tuple(map(_build_stack, _parse_json(read(offset, min(size, self._contents.threads_size)))))
        except _MALFORMED:
            return ()

    def notes(self) -> Mapping[str, Any]:
        version, used = divmod(self._contents.notes, 1 << 32)
        if not used:
            return {}
        offset, size = self._sections[Section.NOTES]
        try:
            with self._open() as read:
                return dict(_parse_json(read(offset + version % 2 * (size // 2), min(size, used))))
        except _MALFORMED:
            return {}

    def steps(self) -> Table:
        steps = self._read_steps(0, self._contents.steps)
        steps = steps.compress(steps["first_record"] != 0)
        return np.sort(steps, order="first_record")

    def last_step(self) -> int | None:
        if not self._contents.steps:
            return None
        slots = self._sections[Section.STEPS][1] // STEP.itemsize
        newest = self._read_steps((self._contents.steps - 1) % max(1, slots), 1)
        return int(newest["step"][0]) if len(newest) else None

    def _read_steps(self, first: int, count: int) -> Table:
        offset, size = self._sections[Section.STEPS]
        data = b""
        if wanted := min(count, size // STEP.itemsize) * STEP.itemsize:
            with suppress(TraceError), self._open() as read:
                data = read(offset + first * STEP.itemsize, wanted)
        return np.frombuffer(data, STEP, len(data) // STEP.itemsize)

    @property
    def _capacity(self) -> int:
        return self._sections[Section.RING][1] // RECORD.itemsize

    @cached_property
    def _graphs(self) -> GraphLists:
        return GraphLists(partial(self._look_up, Section.GRAPHS))

    def _with_replays(self, records: Table) -> Table:
        """The header's flag would not do, since a live trace may have captured its first graph after that was read."""
        return self._graphs.expand(records) if np.count_nonzero(records["flags"] & _REPLAYED) else records

    @cached_property
    def _digest_log(self) -> DigestLog:
        start, size = self._sections[Section.DIGESTS]

        def read_section(offset: int, count: int) -> bytes:
            with suppress(TraceError), self._open() as read:
                return read(start + offset, count)
            return b""

        return DigestLog(read_section, size)

    def _error(self, cause: str) -> TraceError:
        return TraceError(f"{self.source}: {cause}")

    def _read_description(self, read: Reader) -> None:
        """Reads the header and the groups."""
        try:
            contents, (self._sections, needed), self.process = parse_header(read(0, HEADER.itemsize))
            if needed > read.size():
                raise ValueError(f"truncated: {read.size()} of {needed} bytes")
            slots = self._read_rows(read, Section.GROUPS, GROUP.itemsize, contents.groups_used)
            self.groups = parse_groups(slots, contents.world_size, partial(self._read_entry, read, Section.MEMBERS))
        except TraceError:
            raise
        except ValueError as error:
            raise self._error(str(error)) from None
        self._contents = contents
        self.rank, self.world_size, self.last_record = contents.rank, contents.world_size, contents.last_record

    def _read_table(self, read: Reader, section: Section, row: np.dtype[np.void], rows: int) -> Table:
        return np.frombuffer(self._read_rows(read, section, row.itemsize, rows), row)

    def _read_rows(self, read: Reader, section: Section, row_size: int, rows: int) -> bytes:
        offset, size = self._sections[section]
        wanted = min(rows, size // row_size) * row_size
        data = read(offset, wanted) if wanted else b""
        if len(data) < wanted:
            raise self._error("truncated while it was being read")
        return data

    def _read_tail(self, read: Reader, count: int) -> Table:
        """The committed records in the `count` slots that were written last, in order of id."""
        records = self._read_slots(read, count)
        ids = records["id"].copy()
        broken = self._find_broken(records)
        if self._may_be_changing(read):
            again = self._read_slots(read, count)
            ids[ids != again["id"]] = 0
            if len(broken):  # The writer may have been in the middle of an update.
                records, broken = again, np.intersect1d(broken, self._find_broken(again))
        if len(broken):
            self.damaged_records = max(self.damaged_records, len(broken))
            # Among a mass of garbage, as when a section's offset is wrong, some passes a short checksum by chance.
            ids[slice(None) if len(broken) > max(_FEW_BROKEN, int(np.count_nonzero(ids)) // 2) else broken] = 0
        if not len(ids) or (ids[0] and not np.count_nonzero(ids[1:] <= ids[:-1])):
            return records
        order = ids.argsort(kind="stable")[len(ids) - np.count_nonzero(ids) :]
        return records.view(_OPAQUE_RECORD).take(order).view(RECORD)

    def _find_broken(self, records: Table) -> npt.NDArray[np.intp]:
        """The positions of the committed records whose checksum is wrong."""
        if not self._contents.flags & _CHECKSUMS:
            return _NOWHERE
        broken = layout.parity(records).nonzero()[0]
        return broken.compress(records["id"][broken] != 0)

    def _read_slots(self, read: Reader, count: int) -> Table:
        capacity, offset = self._capacity, self._sections[Section.RING][0]
        end = capacity if self.process.snapshot or not capacity else self.last_record % capacity
        if count < capacity and not self.process.snapshot:
            if self._may_be_changing(read):
                count = capacity
            elif int.from_bytes(read(offset + end * RECORD.itemsize, 8), "little") > self.last_record:
                end, count = end + 1, count + 1  # A kill fell between this record's commit and `last_record`.
        count = min(count, capacity)
        spans = [(end - count, count)] if count <= end else [(capacity - (count - end), count - end), (0, end)]
        data = read.gather([(offset + first * RECORD.itemsize, slots * RECORD.itemsize) for first, slots in spans])
        if len(data) < count * RECORD.itemsize:
            raise self._error("truncated while it was being read")
        return np.frombuffer(data, RECORD)

    def _may_be_changing(self, read: Reader) -> bool:
        mapped = read.is_file and not self.process.snapshot
        return mapped and abs(time.time_ns() - self.process.heartbeat_ns) < _WRITER_GONE_NS

    def _with_held(self, read: Reader, ring: Table) -> Table:
        if not self._sections[Section.HELD][1]:
            return ring
        held = self._read_table(read, Section.HELD, RECORD, self._sections[Section.HELD][1])
        if not np.count_nonzero(held["id"]):
            return ring
        intact = held["id"] != 0
        intact[self._find_broken(held)] = False
        records = _concatenate(ring, held.view(_OPAQUE_RECORD)[intact].view(RECORD))
        return records[np.unique(records["id"], return_index=True)[1]]

    def _find_unfinished(self, read: Reader) -> Table:
        """Reads only the end of the ring, unless the counters tell of an unfinished operation further back."""
        first_pending = self._contents.first_unfinished
        oldest = min(first_pending, self.process.failure_record or first_pending)
        tail = self._read_tail(read, max(0, self.last_record - oldest) + _TAIL_RECORDS)
        unfinished = select_unfinished(self._with_held(read, tail))
        if len(tail) < min(self._capacity, self.last_record) and lacks_a_front(self.channels, unfinished):
            unfinished = select_unfinished(self._with_held(read, self._read_tail(read, self._capacity)))
        has_graphs = self._contents.flags & _CAPTURED_GRAPH
        return self._graphs.expand(unfinished, only_fronts=True) if has_graphs else unfinished

    def _look_up(self, catalog: Section, reference: int) -> bytes | None:
        try:
            with self._open() as read:
                return self._read_entry(read, catalog, int(reference))
        except TraceError:
            return None

    def _read_entry(self, read: Reader, catalog: Section, reference: int) -> bytes | None:
        offset, size = self._sections[catalog]
        if not reference or not size:
            return None
        position = (reference - 1) % size
        prefix = read(offset + position, _ENTRY_PREFIX.size)
        if len(prefix) < _ENTRY_PREFIX.size:
            return None
        stored, length = _ENTRY_PREFIX.unpack(prefix)
        if stored != reference or position + _ENTRY_PREFIX.size + length > size:
            return None
        payload = read(offset + position + _ENTRY_PREFIX.size, length)
        # The head is read last, since a live writer may have overwritten the entry meanwhile.
        head = int.from_bytes(read(_HEAD_OFFSETS[catalog], 8), "little")
        return payload if head - (reference - 1) <= size else None


_HEADS_OFFSET: int = dict(HEADER.fields or ())["heads"][1]
_HEAD_OFFSETS = {
    Section.SIGNATURES: _HEADS_OFFSET,
    Section.STACKS: _HEADS_OFFSET + 8,
    Section.MEMBERS: _HEADS_OFFSET + 16,
    Section.GRAPHS: dict(HEADER.fields or ())["graphs_head"][1],
}
_FEW_BROKEN = 16
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


def lacks_a_front(channels: Table, unfinished: Table) -> bool:
    """Returns whether the counters tell of a channel's oldest unfinished operation, and the records do not."""
    found = {
        (group, device, seq, kind, peer, tag) if kind in _TRANSFERS else (group, device, seq)
        for group, seq, peer, tag, kind, device in _CALL.iter_unpack(unfinished.tobytes())
    }
    for group, issued, completed, _, peer, tag, kind, device in _CHANNEL.iter_unpack(channels.tobytes()):
        transfer = (_TRANSFER_KINDS[kind], peer, tag) if kind in _TRANSFER_KINDS else ()
        if issued > completed and (group, device, completed + 1, *transfer) not in found:
            return True
    return False


def _concatenate(first: Table, second: Table) -> Table:
    return np.concatenate((first.view(_OPAQUE_RECORD), second.view(_OPAQUE_RECORD))).view(RECORD)


# The caches below also make equal values of different ranks one object.


@lru_cache(maxsize=1024)
def _parse_signature(payload: bytes) -> Signature | None:
    values = iter(struct.unpack_from(f"<{len(payload) // 8}q", payload))

    def take_list() -> tuple[int, ...]:
        length = next(values)
        items = tuple(islice(values, length))
        if len(items) != length:
            raise ValueError("the signature ends early")
        return items

    try:
        timeout_ms, device_index, inputs, outputs = islice(values, 4)
        tensors = [TensorSpec(next(values), take_list()) for _ in range(inputs + outputs)]
        splits = take_list(), take_list()
        label_size, *words = [*values] or [0]
        label = struct.pack(f"<{len(words)}q", *words)[:label_size].decode(errors="replace")
        return Signature(tuple(tensors[:inputs]), tuple(tensors[inputs:]), *splits, timeout_ms, device_index, label)
    except (StopIteration, ValueError):
        return None


@lru_cache(maxsize=1024)
def _parse_stack(payload: bytes) -> Stack | None:
    try:
        return _build_stack(_parse_json(payload))
    except _MALFORMED:
        return None


def _parse_json(payload: bytes) -> Any:
    return json.loads(payload.rstrip(b"\0").decode(errors="replace"))


def _build_stack(fields: Any) -> Stack:
    text = [str(item).encode(errors="replace").decode() for item in fields["text"]]
    frames = tuple(Frame(text[file], int(line), text[function]) for file, function, line in fields["frames"])
    thread_id, thread_name = fields.get("thread") or (0, "")
    waits_for, path = (str(item).encode(errors="replace").decode() for item in fields.get("waits") or ("", ""))
    raised = _build_raised(fields.get("raised"))
    return Stack(frames, int(thread_id), str(thread_name), bool(fields.get("main")), raised, waits_for, path)


def _build_raised(fields: Any) -> Raised | None:
    if not fields:
        return None
    message = str(fields["message"]).encode(errors="replace").decode()
    return Raised(message, bool(fields.get("uncaught")), bool(fields.get("own_error")))
