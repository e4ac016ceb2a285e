"""Builds one dump's records, and repairs the states that stock PyTorch is known to leave stale."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

import numpy as np
import numpy.typing as npt

from frnccl.trace.layout import RECORD, Device, Op, Outcome, RecordFlag, Route, Table
from frnccl.trace.stock.dump import Dump, Form
from frnccl.trace.stock.operations import Role, interpret, site_hash

_Mask = npt.NDArray[np.bool_]
_Numbers = npt.NDArray[np.int64]

# NumPy copies rows that have named fields one field at a time, and opaque rows at once.
_OPAQUE = np.dtype((np.void, RECORD.itemsize))
_MAX_MEMBERS = 0xFFFF


def build_records(dump: Dump, uids: Mapping[str, int]) -> Table:
    """A record's `signature` and `stack` are both its form's number plus 1."""
    templates = np.frombuffer(bytearray().join(map(_template, dump.forms)), RECORD)
    templates["group"] = [uids[form.group_name] for form in dump.forms]
    templates["signature"] = np.arange(1, len(templates) + 1)
    # A gradient's call on CUDA has no frames, but its thread's name tells what it is.
    has_stack = [bool(form.frames) or form.thread_name.startswith("pt_autograd") for form in dump.forms]
    templates["stack"] = np.where(has_stack, templates["signature"], 0)

    forms = np.asarray(dump.entries.form)
    records: Table = templates.view(_OPAQUE).take(forms).view(RECORD)
    if not len(records):
        return records
    roles = np.array([interpret(form).role for form in dump.forms], np.uint8).take(forms)
    _fill_numbers(records, dump, roles)
    records = _merge_batches(records, dump, roles)
    if not (records["id"][1:] > records["id"][:-1]).all():
        records = _take(records, np.unique(records["id"], return_index=True)[1])
    _complete_overtaken(records)
    if is_whole(dump):
        _number_transfers(records)
    return records


def is_whole(dump: Dump) -> bool:
    """Whether the dump holds every entry since the job began."""
    ids = dump.entries.record_id
    return bool(ids) and dump.version > (0, 0) and ids[0] == 0 and ids[-1] == len(ids) - 1 and not _only_active(dump)


def is_transfer(records: Table) -> _Mask:
    mask: _Mask = (records["kind"] == Op.SEND.value) | (records["kind"] == Op.RECV.value)
    return mask


def _only_active(dump: Dump) -> bool:
    """Whether completed entries were left out. If the very first one is there and pending, nothing tells."""
    return all(form.state != "completed" and not form.retired for form in dump.forms) and (
        dump.entries.record_id[-1] >= len(dump.entries.record_id)
        or any(counters.completed > 0 for counters in dump.status.values())
    )


@lru_cache(maxsize=4096)
def _row(fields: tuple[tuple[str, int], ...], site: int) -> bytes:
    row = np.zeros(1, RECORD)
    for name, value in (*fields, ("site", site), ("members", 1), ("parts", 1)):
        row[name] = int(value)
    return row.tobytes()


def _template(form: Form) -> bytes:
    return _row(tuple(interpret(form).fields.items()), site_hash(form.frames))


def _take(records: Table, rows: npt.NDArray[np.intp]) -> Table:
    return records.view(_OPAQUE).take(rows).view(RECORD)


def _fill_numbers(records: Table, dump: Dump, roles: npt.NDArray[np.uint8]) -> None:
    entries = dump.entries
    created, started = np.asarray(entries.created_ns), np.asarray(entries.started_ns)
    records["id"] = np.asarray(entries.record_id) + 1
    records["seq"] = np.asarray(entries.collective_seq) * (roles != Role.TRANSFER.value)
    records["call"] = np.asarray(entries.collective_seq) + np.asarray(entries.p2p_seq)
    records["created_ns"] = created
    records["finished_ns"] = entries.completed_ns
    if started.any():
        records["started_us"] = np.where(started > created, np.minimum((started - created) // 1000, 0xFFFFFFFF), 0)
    if dump.version < (2, 4):  # Until then, the sizes of an all_to_all were not those of its buffers.
        records["balance"] = 0


def _merge_batches(records: Table, dump: Dump, roles: npt.NDArray[np.uint8]) -> Table:
    """A batch is a run of one group's entries with equal numbers. Its members take the state of its closer."""
    is_closer = roles == Role.CLOSER.value
    calls, groups = records["call"], records["group"]
    repeats = (calls[1:] == calls[:-1]) & (groups[1:] == groups[:-1])
    if not (is_closer.any() or repeats.any() or (records["outcome"][:-1] == Outcome.PENDING.value).any()):
        return records

    order = records["group"].argsort(kind="stable")
    is_closer, keys = is_closer[order], [records[field][order] for field in ("group", "device", "call")]
    begins = np.r_[True, np.any([is_closer[:-1], *(key[1:] != key[:-1] for key in keys)], axis=0)]
    batch, firsts = begins.cumsum() - 1, np.flatnonzero(begins)
    lasts = np.r_[firsts[1:], len(order)] - 1
    closed, length = is_closer[lasts], lasts - firsts + 1
    batched = closed | (length > 1)

    ends = order[lasts]
    finished = _closer_was_left_out(records, dump, ends, batched) & ~closed
    records["outcome"][order[finished[batch]]] = Outcome.COMPLETED
    for field in ("outcome", "phase", "finished_ns", "started_us"):
        records[field][order[closed[batch]]] = records[field][ends[batch[closed[batch]]]]

    is_member = batched[batch] & ~is_closer
    _number_members(records, order[is_member], batch[is_member])
    # A closer with no members is all that torch 2.14 records of some batches, so it stays, as an unknown operation.
    dropped = ends[closed & (length > 1)]
    return _take(records, np.delete(np.arange(len(records)), dropped)) if len(dropped) else records


def _closer_was_left_out(records: Table, dump: Dump, ends: npt.NDArray[np.intp], batched: _Mask) -> _Mask:
    """Members stay `scheduled` for ever, so a dump of active entries keeps them when their closer has completed."""
    if not _only_active(dump):
        return np.zeros(len(ends), bool)
    ids, groups = records["id"], records["group"][ends]
    gap_follows = np.r_[ids[1:] != ids[:-1] + 1, False][ends]
    idle_forms = np.array([len(set(dump.status.get(form.group_id, (0, 1)))) == 1 for form in dump.forms])
    idle = idle_forms[records["signature"][ends] - 1] & (records["device"][ends] == Device.CUDA.value)
    group_uses_batches = np.isin(groups, groups[batched]) & is_transfer(_take(records, ends))
    mask: _Mask = gap_follows & (batched | group_uses_batches | idle) | (ends == len(ids) - 1) & batched & idle
    return mask


def _positions(keys: npt.NDArray[np.integer]) -> tuple[_Numbers, _Numbers]:
    """For sorted keys: each one's position among its equals, and their number."""
    first = keys.searchsorted(keys)
    return np.arange(len(keys)) - first, keys.searchsorted(keys, side="right") - first


def _number_members(records: Table, rows: npt.NDArray[np.intp], batch: _Numbers) -> None:
    records["flags"][rows] |= RecordFlag.COALESCED.value
    records["route"][rows] = Route.GROUP
    records["member"][rows], records["members"][rows] = np.minimum(_positions(batch), _MAX_MEMBERS)
    collective = ~is_transfer(records)[rows]
    rows, batch = rows[collective], batch[collective]
    records["part"][rows], records["parts"][rows] = np.minimum(_positions(batch), _MAX_MEMBERS)


def _complete_overtaken(records: Table) -> None:
    """Completes the pending collectives that a later one of their group cannot have passed.

    A communicator runs its collectives in order. Gloo runs several at once, but its barrier waits for those before it.
    """
    pending = (records["seq"] > 0) & (records["outcome"] == Outcome.PENDING.value)
    ordered = (records["device"] == Device.CUDA.value) | (records["kind"] == Op.BARRIER.value)
    completed = ordered & (records["seq"] > 0) & (records["outcome"] == Outcome.COMPLETED.value)
    if not completed[pending.argmax() :].any() or not pending.any():
        return
    for group, device in set(records[["group", "device"]][pending].tolist()):
        alike = (records["group"] == group) & (records["device"] == device)
        newest = records["seq"][alike & completed].max(initial=0)
        records["outcome"][alike & pending & (records["seq"] < newest)] = Outcome.COMPLETED


def _number_transfers(records: Table) -> None:
    """Stock counts all of a rank's peers together. Only from the start can each pair be counted by itself."""
    rows = np.flatnonzero(is_transfer(records) & (records["peer"] >= 0))
    keys = np.stack([records[field][rows].astype(np.uint64) for field in ("group", "kind", "peer")], axis=1)
    channels = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
    order = channels.argsort(kind="stable")
    records["seq"][rows[order]] = _positions(channels[order])[0] + 1
