"""Turns the bytes of a pickle or JSON dump into a Dump, trusting nothing in them.

This runs in the sandbox, which starts for every analysis, so it imports only the standard library.
"""

from __future__ import annotations

import io
import json
import marshal
import pickle
import re
from array import array
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, NoReturn

from frnccl.trace.limits import MAX_DIMENSIONS, MAX_FRAMES, MAX_GROUPS, MAX_RANKS, MAX_TEXT
from frnccl.trace.stock.dump import Counters, Dump, Entries, Form, GroupConfig, Tensors

_EXTRA_KEYS = ("device", "outcome", "group_root", "reduction")
# Those that differ most often come first, so that a comparison of two entries ends early.
_FORM_KEYS = (
    *("frames", "pg_id", "input_sizes", "output_sizes", "state", "retired", "input_dtypes", "output_dtypes"),
    *("process_group", "profiling_name", "timeout_ms", "thread_id", "thread_name", *_EXTRA_KEYS),
)
_RECENT_FORMS = 12


class DumpError(ValueError):
    """Says what is wrong with a file, without naming it."""


def decode_dump(data: bytes) -> Dump:
    document = _parse_json(data) if _is_json(data) else _parse_pickle(data)
    if isinstance(document, list):
        document = {"version": "0.0", "entries": document}
    if not isinstance(document, dict) or not document.keys() & {"entries", "pg_config", "pg_status"}:
        raise DumpError("not a flight recorder dump: it has neither entries nor process groups")

    entries = document.get("entries") or []
    if not isinstance(entries, list) or not set(map(type, entries)) <= {dict}:
        raise DumpError("damaged: `entries` is not a list of records")
    forms = _FormTable()
    columns = _read_columns(entries, forms)
    own = _mapping(document, "frnccl")
    return Dump(
        version=_read_version(document.get("version")),
        groups=_read_groups(_mapping(document, "pg_config")),
        status=_read_status(_mapping(document, "pg_status")),
        forms=forms.forms,
        entries=columns,
        status_from_zero=bool(entries)
        and not document.get("comm_lib_version")
        and entries[0].get("op_id") == columns.collective_seq[0] + columns.p2p_seq[0] - 1,
        rank=_integer(own["rank"], "rank", range(MAX_RANKS)) if "rank" in own else None,
    )


class _DataUnpickler(pickle.Unpickler):
    """A pickle gets hold of something to call only through `find_class`."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise DumpError(f"refused: the pickle asks to run {module[:80]}.{name[:80]}, and a dump is plain data")


def _is_json(data: bytes) -> bool:
    return data[:4096].lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] in (b"{", b"[")


def _parse_pickle(data: bytes) -> object:
    try:
        return _DataUnpickler(io.BytesIO(data)).load()
    except (DumpError, MemoryError):
        raise
    except Exception as error:  # The unpickler reports damage with nearly any type.
        if isinstance(error, EOFError) or "truncated" in str(error):
            raise DumpError(f"truncated: the pickle breaks off, and the file has {len(data)} bytes") from None
        raise DumpError(f"damaged pickle: {str(error)[:200]}") from None


def _parse_json(data: bytes) -> object:
    try:
        return json.loads(data.decode(json.detect_encoding(data), errors="replace"))
    except json.JSONDecodeError as error:
        if error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated"):
            raise DumpError(f"truncated: the JSON breaks off after {len(data)} bytes") from None
        raise DumpError(f"damaged JSON: {error}") from None
    except ValueError as error:
        raise DumpError(f"damaged JSON: {error}") from None


def _mapping(document: dict[Any, Any], key: str) -> dict[Any, Any]:
    value = document.get(key) or {}
    if not isinstance(value, dict):
        raise DumpError(f"damaged: `{key}` is not a mapping")
    if len(value) > MAX_GROUPS:
        raise DumpError(f"`{key}` has {len(value)} items, and the limit is {MAX_GROUPS}")
    return value


def _integer(value: object, key: str, allowed: range = range(-1, 1 << 63)) -> int:
    """JSON dumps hold some numbers as strings, and tools that rewrite JSON turn large ones into floats."""
    try:
        if isinstance(value, (int, float, str)) and (number := int(value)) in allowed:
            return number
    except (ValueError, OverflowError):
        pass
    raise DumpError(f"damaged: `{key}` is not a number from {allowed.start} to {allowed.stop - 1}")


def _text(value: object, key: str) -> str:
    if not isinstance(value, (str, int)):
        raise DumpError(f"damaged: `{key}` is not text")
    return str(value)[:MAX_TEXT].encode(errors="replace").decode()


def _sequence(value: object, key: str, limit: int = MAX_RANKS) -> Sequence[Any]:
    if value is None:
        return ()
    if not isinstance(value, (list, tuple)):
        raise DumpError(f"damaged: `{key}` is not a list")
    if len(value) > limit:
        raise DumpError(f"`{key}` has {len(value)} items, and the limit is {limit}")
    return value


def _read_version(value: object) -> tuple[int, int]:
    match = re.match(r"(\d{1,4})\.(\d{1,4})", value) if isinstance(value, str) else None
    return (int(match[1]), int(match[2])) if match else (2, 10)


def _read_groups(config: dict[Any, Any]) -> dict[str, GroupConfig]:
    groups = {}
    for name, fields in config.items():
        # Format 1.4 has only the ranks.
        desc, ranks = (fields.get("desc"), fields.get("ranks")) if isinstance(fields, dict) else ("", fields)
        members = _parse_members(ranks) if isinstance(ranks, str) else _compact(_sequence(ranks, "ranks"))
        groups[_text(name, "pg_config")] = GroupConfig(_text(desc or "", "desc"), members)
    return groups


@lru_cache(maxsize=64)
def _parse_members(text: str) -> Sequence[int]:
    if text.count(",") >= MAX_RANKS:
        raise DumpError(f"a group has more than {MAX_RANKS} ranks, which is the limit")
    return _compact(text.strip("[]() ").replace(",", " ").split())


def _compact(items: Sequence[object]) -> Sequence[int]:
    """Every dump lists the whole world, so anything but a range would cost the square of the job's size."""
    ranks = [_integer(item, "ranks", range(MAX_RANKS)) for item in items]
    if len(set(ranks)) < len(ranks):
        raise DumpError("damaged: a group lists a rank twice")
    if len(ranks) > 1 and ranks[0] < ranks[1]:
        regular = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0])
        if len(regular) == len(ranks) and ranks == list(regular):
            return regular
    return tuple(ranks)


def _read_status(status: dict[Any, Any]) -> dict[int, Counters]:
    keys = ("last_enqueued_collective", "last_completed_collective")
    return {
        _integer(group_id, "pg_status"): Counters(*(_integer(fields[key], key) for key in keys))
        for group_id, fields in status.items()
        if isinstance(fields, dict) and all(key in fields for key in keys)
    }


def _read_columns(entries: list[dict[str, Any]], forms: _FormTable) -> Entries:
    first = entries[0] if entries else {}

    def column(key: str, required: bool = False) -> array[int]:
        values = _pick(entries, key)
        if required and None in values:
            raise DumpError(f"damaged: entry {values.index(None)} has no `{key}`")
        try:
            return array("Q", values)
        except (TypeError, OverflowError):
            pass
        if not any(values):
            return array("Q", bytes(8 * len(values)))
        return array("Q", [max(0, _integer(value or 0, key)) for value in values])

    if "time_created_us" in first:
        created_ns = array("Q", [min(1000 * time, (1 << 63) - 1) for time in column("time_created_us")])
    else:
        created_ns = column("time_created_ns")
    return Entries(
        form=array("I", forms.number(entries)),
        record_id=column("record_id") if "record_id" in first else array("Q", range(len(entries))),
        collective_seq=column("seq_id" if "seq_id" in first else "collective_seq_id", required=True),
        p2p_seq=column("p2p_seq_id"),
        created_ns=created_ns,
        started_ns=column("time_discovered_started_ns"),
        completed_ns=column("time_discovered_completed_ns"),
    )


def _pick(entries: list[dict[str, Any]], key: str) -> list[Any]:
    try:
        return list(map(itemgetter(key), entries))
    except KeyError:
        return [entry.get(key) for entry in entries]


class _FormTable:
    """Numbers the distinct forms of one dump, so that each is checked and converted once."""

    def __init__(self) -> None:
        self.forms: list[Form] = []
        self._numbers: dict[tuple[bytes, int], int] = {}
        self._stacks: dict[tuple[int, ...], tuple[tuple[str, int, str], ...]] = {}
        self._distinct_stacks: dict[tuple[tuple[str, int, str], ...], tuple[tuple[str, int, str], ...]] = {}

    def number(self, entries: list[dict[str, Any]]) -> Iterator[int]:
        """Lists cannot be hashed, but comparing them with the last few of the same name is quicker still."""
        names = _pick(entries, "profiling_name")
        if not set(map(type, names)) <= {str}:
            raise DumpError("damaged: an entry has no `profiling_name`")
        recent: dict[str, deque[tuple[object, int]]] = defaultdict(lambda: deque(maxlen=_RECENT_FORMS))
        for entry, name, fields in zip(entries, names, _pick_forms(entries), strict=True):
            for known, number in recent[name]:  # noqa: B007
                if fields == known:
                    break
            else:
                number = self._look_up(entry)
                recent[name].appendleft((fields, number))
            yield number

    def _look_up(self, entry: dict[str, Any]) -> int:
        frames = self._read_frames(entry.get("frames"))
        key = marshal.dumps(tuple(map(entry.get, _FORM_KEYS[1:])), 2), id(frames)
        if key not in self._numbers:
            self._numbers[key] = len(self.forms)
            self.forms.append(_read_form(entry, frames))
        return self._numbers[key]

    def _read_frames(self, value: object) -> tuple[tuple[str, int, str], ...]:
        raw = _sequence(value, "frames")[:MAX_FRAMES]
        identity = tuple(map(id, raw))  # PyTorch pickles each distinct frame once.
        if identity not in self._stacks:
            frames = tuple(map(_read_frame, raw))
            self._stacks[identity] = self._distinct_stacks.setdefault(frames, frames)
        return self._stacks[identity]


def _pick_forms(entries: list[dict[str, Any]]) -> list[object]:
    try:
        return list(map(itemgetter(*(key for key in _FORM_KEYS if key in entries[0])), entries))
    except LookupError:
        return [tuple(map(entry.get, _FORM_KEYS)) for entry in entries]


def _read_frame(frame: object) -> tuple[str, int, str]:
    if not isinstance(frame, dict):
        raise DumpError("damaged: `frames` is not a list of frames")
    file, line, function = frame.get("filename") or "", frame.get("line") or 0, frame.get("name") or ""
    return _text(file, "filename"), _integer(line, "line", range(-(1 << 63), 1 << 64)), _text(function, "name")


def _read_tensors(entry: dict[str, Any], side: str) -> Tensors:
    sizes, dtypes = f"{side}_sizes", f"{side}_dtypes"
    return Tensors(
        tuple(
            tuple(_integer(size, sizes, range(1 << 63)) for size in _sequence(shape, sizes, MAX_DIMENSIONS))
            for shape in _sequence(entry.get(sizes), sizes)
        ),
        tuple(_text(dtype, dtypes) for dtype in _sequence(entry.get(dtypes), dtypes)),
    )


def _read_form(entry: dict[str, Any], frames: tuple[tuple[str, int, str], ...]) -> Form:
    library, _, name = _text(entry["profiling_name"], "profiling_name").rpartition(":")
    group_id = _integer(entry.get("pg_id") or 0, "pg_id")
    group = entry.get("process_group", group_id)
    group_name, group_desc = group if isinstance(group, (list, tuple)) and len(group) == 2 else (group, "")
    thread_id = _text(entry.get("thread_id") or "", "thread_id")
    return Form(
        library=library,
        name=name,
        group_name=_text(group_name, "process_group"),
        group_desc=_text(group_desc or "", "process_group"),
        group_id=group_id,
        inputs=_read_tensors(entry, "input"),
        outputs=_read_tensors(entry, "output"),
        state=_text(entry.get("state") or "scheduled", "state").strip().lower(),
        retired=entry.get("retired") in (True, "true", "True"),
        timeout_ms=_integer(entry.get("timeout_ms") or 0, "timeout_ms"),
        frames=frames,
        thread_id=int(thread_id) if thread_id.isdecimal() else 0,
        thread_name=_text(entry.get("thread_name") or "", "thread_name"),
        extras=tuple((key, _text(entry[key], key)) for key in _EXTRA_KEYS if entry.get(key) is not None),
    )
