"""The binary layout of a trace file, as docs/internals/file-format.md describes it."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from enum import IntEnum, IntFlag
from functools import lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt

MAGIC = b"\x89FRNCCL\n"
VERSION = 2
"""The newest format. Each only adds to the one before, in bytes that were zero, so one reader opens them all."""
SUFFIX = ".frnccl"

Table = npt.NDArray[np.void]
"""Rows of one of the structured types below."""


def _structure(size: int, *fields: tuple[int, str, Any]) -> np.dtype[np.void]:
    offsets, names, formats = zip(*fields, strict=True)
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})


def as_struct(row: np.dtype[np.void]) -> struct.Struct:
    """Returns a quicker way to unpack a single row. Texts and arrays come as their bytes."""
    parts, end = ["<"], 0
    for field, offset, *_ in (row.fields or {}).values():
        code = {1: "b", 2: "h", 4: "i", 8: "q"}[field.itemsize] if field.kind in "iu" else f"{field.itemsize}s"
        parts += [f"{offset - end}x", code.upper() if field.kind == "u" else code]
        end = offset + field.itemsize
    return struct.Struct("".join([*parts, f"{row.itemsize - end}x"]))


HEADER = _structure(
    4096,
    (0, "magic", "S8"),
    (8, "version", "<u4"),
    (12, "flags", "<u4"),
    (16, "rank", "<i4"),
    (20, "world_size", "<i4"),
    (24, "pid", "<i4"),
    (28, "attempt", "<i4"),
    (32, "sections", ("<u8", (8, 2))),
    (160, "heads", ("<u8", (3,))),
    (184, "last_record", "<u8"),
    (192, "first_unfinished", "<u8"),
    (200, "groups_used", "<u4"),
    (204, "channels_used", "<u4"),
    (208, "started_ns", "<i8"),
    (216, "heartbeat_ns", "<i8"),
    (224, "polled_ns", "<i8"),
    (232, "snapshot_ns", "<i8"),
    (240, "stage", "<u4"),
    (244, "end", "<u4"),
    (248, "end_code", "<i4"),
    (252, "end_sender", "<i4"),
    (256, "end_ns", "<i8"),
    (264, "observed_ns", "<i8"),
    (272, "observed", "<u4"),
    (276, "failure", "<u4"),
    (280, "failure_ns", "<i8"),
    (288, "failure_record", "<u8"),
    (296, "process_start", "<u8"),
    (304, "pid_space", "<u8"),
    (312, "stall_ms", "<u4"),
    (316, "hash_every", "<u4"),
    (320, "nccl_version", "<u4"),
    (324, "answered_round", "<u4"),
    (328, "threads_ns", "<i8"),
    (336, "threads_size", "<u4"),
    (340, "startup_ms", "<u4"),
    (344, "signal_ns", "<i8"),
    (352, "signal", "<i4"),
    (356, "signal_sender", "<i4"),
    (360, "notes", "<u8"),
    (368, "steps", "<u8"),
    (384, "host", "S128"),
    (512, "run", "S64"),
    (576, "job", "S64"),
    (640, "boot_id", "S40"),
    (680, "torch_version", "S40"),
    (720, "frnccl_version", "S48"),
    (768, "more_sections", ("<u8", (8, 2))),
    (896, "graphs_head", "<u8"),
    (1024, "end_message", "S1024"),
    (2048, "failure_message", "S2048"),
)

RECORD = _structure(
    128,
    (0, "id", "<u8"),
    (8, "group", "<u8"),
    (16, "seq", "<u8"),
    (24, "created_ns", "<i8"),
    (32, "finished_ns", "<i8"),
    (40, "signature", "<u8"),
    (48, "stack", "<u8"),
    (56, "input_digest", "<u8"),
    (64, "output_digest", "<u8"),
    (72, "count", "<u8"),
    (80, "shape", "<u4"),
    (84, "site", "<u4"),
    (88, "balance", "<u4"),
    (92, "started_us", "<u4"),
    (96, "peer", "<i4"),
    (100, "tag", "<i4"),
    (104, "member", "<u2"),
    (106, "members", "<u2"),
    (108, "part", "<u2"),
    (110, "parts", "<u2"),
    (112, "kind", "u1"),
    (113, "dtype", "u1"),
    (114, "reduction", "u1"),
    (115, "device", "u1"),
    (116, "route", "u1"),
    (117, "phase", "u1"),
    (118, "outcome", "u1"),
    (119, "flags", "u1"),
    (120, "digests", "u1"),
    (124, "call", "<u4"),
)

CHECKSUM_OFFSET = 122
"""A record's checksum is no field of RECORD, since it says nothing about the operation. See `parity`."""

GROUP = _structure(
    192,
    (0, "uid", "<u8"),
    (8, "parent", "<u8"),
    (16, "timeout_ms", "<i8"),
    (24, "members", "<u8"),
    (32, "first", "<i4"),
    (36, "stride", "<i4"),
    (40, "size", "<i4"),
    (44, "rank", "<i4"),
    (48, "index", "<u4"),
    (52, "state", "u1"),
    (53, "cpu_connection", "u1"),
    (54, "cuda_connection", "u1"),
    (55, "flags", "u1"),
    (64, "name", "S64"),
    (128, "desc", "S64"),
)

STEP = _structure(16, (0, "first_record", "<u8"), (8, "step", "<i8"))

CHANNEL = _structure(
    64,
    (0, "group", "<u8"),
    (8, "issued", "<u8"),
    (16, "completed", "<u8"),
    (24, "last_record", "<u8"),
    (32, "peer", "<i4"),
    (36, "tag", "<i4"),
    (40, "kind", "u1"),
    (41, "device", "u1"),
)


class Section(IntEnum):
    GROUPS = 0
    CHANNELS = 1
    HELD = 2
    RING = 3
    SIGNATURES = 4
    STACKS = 5
    MEMBERS = 6
    THREADS = 7
    NOTES = 8
    STEPS = 9
    GRAPHS = 10
    DIGESTS = 11


class FileFlag(IntFlag):
    SNAPSHOT = 1
    RECORDING_OFF = 2
    ABRIDGED = 4
    CHECKSUMS = 8
    GROUPS_EVICTED = 16
    CHANNELS_EVICTED = 32
    CAPTURED_GRAPH = 64
    ENDED_BY_OWN_ERROR = 128
    SIDE_WORLD = 256
    IGNORES_SIGTERM = 512
    ENDED_BY_UNRECORDED_WAIT = 1024


class Stage(IntEnum):
    RUNNING = 0
    DESTROYING = 1
    DESTROYED = 2
    EXITING = 3


class End(IntEnum):
    UNKNOWN = 0
    EXIT = 1
    EXCEPTION = 2
    SIGNAL = 3
    AFTER_FAILURE = 4


class Sender(IntEnum):
    UNKNOWN = 0
    LAUNCHER = 1
    OTHER = 2
    SELF = 3


class Observed(IntEnum):
    NEVER = 0
    RUNNING = 1
    STOPPED = 2
    GONE = 3


class Failure(IntEnum):
    NONE = 0
    TIMEOUT = 1
    TRANSPORT = 2


class GroupState(IntEnum):
    OPEN = 0
    DESTROYING = 1
    DESTROYED = 2
    ABORTED = 3


class GroupFlag(IntFlag):
    IDLE_ALLOWED = 1


class Connection(IntEnum):
    NOT_BEGUN = 0
    CONNECTING = 1
    READY = 2


class ChannelKind(IntEnum):
    COLLECTIVES = 0
    SENDS = 1
    RECEIVES = 2
    SPLITS = 3


class Op(IntEnum):
    """A record's `kind`. UNKNOWN is never in our files: it stands for a stock name that we cannot place."""

    ALL_REDUCE = 0
    BROADCAST = 1
    REDUCE = 2
    ALL_GATHER = 3
    ALL_GATHER_INTO_TENSOR = 4
    REDUCE_SCATTER = 5
    REDUCE_SCATTER_TENSOR = 6
    ALL_TO_ALL = 7
    ALL_TO_ALL_SINGLE = 8
    GATHER = 9
    SCATTER = 10
    SEND = 11
    RECV = 12
    BARRIER = 13
    MONITORED_BARRIER = 14
    CONNECT = 15
    SPLIT = 16
    DESTROY = 17
    REGISTER_WINDOW = 18
    SUSPEND = 19
    RESUME = 20
    UNKNOWN = 255


class Device(IntEnum):
    CPU = 0
    CUDA = 1


class Route(IntEnum):
    GROUP = 0
    PAIR = 1


class Phase(IntEnum):
    CONNECTING = 0
    LAUNCHING = 1
    QUEUED = 2
    STARTED = 3


class Outcome(IntEnum):
    PENDING = 0
    COMPLETED = 1
    TIMED_OUT = 2
    FAILED = 3
    ABORTED = 4
    CAPTURED = 5
    DROPPED = 6
    REJECTED = 7


class RecordFlag(IntEnum):
    """Bits of a record's `flags`."""

    COALESCED = 1
    ASYNC = 2
    AWAITED = 4
    CREATED_COMMUNICATOR = 8
    UNEVEN = 16
    TIMED = 32
    REPLAYED = 64


class Digest(IntEnum):
    """Bits of a record's `digests`."""

    INPUT = 1
    OUTPUT = 2
    NAN_INPUT = 4
    INF_INPUT = 8
    NAN_OUTPUT = 16
    INF_OUTPUT = 32


LIFECYCLE = frozenset({Op.CONNECT, Op.SPLIT, Op.DESTROY})
"""Kinds that set a group up or tear it down, and move none of the program's data."""
UNFINISHED = frozenset({Outcome.PENDING, Outcome.TIMED_OUT, Outcome.FAILED, Outcome.ABORTED})
STOP_SIGNALS = frozenset({1, 2, 3, 15})
"""Linux's numbers for SIGHUP, SIGINT, SIGQUIT and SIGTERM. They ask a process to stop; any other signal is a crash."""

NO_DTYPE = 255
NO_REDUCTION = 255
REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")

# In the order of c10::ScalarType, which only ever grows: torch's name, then the name in stock dumps.
DTYPES = (
    ("uint8", "Byte"),
    ("int8", "Char"),
    ("int16", "Short"),
    ("int32", "Int"),
    ("int64", "Long"),
    ("float16", "Half"),
    ("float32", "Float"),
    ("float64", "Double"),
    ("complex32", "ComplexHalf"),
    ("complex64", "ComplexFloat"),
    ("complex128", "ComplexDouble"),
    ("bool", "Bool"),
    ("qint8", "QInt8"),
    ("quint8", "QUInt8"),
    ("qint32", "QInt32"),
    ("bfloat16", "BFloat16"),
    ("quint4x2", "QUInt4x2"),
    ("quint2x4", "QUInt2x4"),
    ("bits1x8", "Bits1x8"),
    ("bits2x4", "Bits2x4"),
    ("bits4x2", "Bits4x2"),
    ("bits8", "Bits8"),
    ("bits16", "Bits16"),
    ("float8_e5m2", "Float8_e5m2"),
    ("float8_e4m3fn", "Float8_e4m3fn"),
    ("float8_e5m2fnuz", "Float8_e5m2fnuz"),
    ("float8_e4m3fnuz", "Float8_e4m3fnuz"),
    ("uint16", "UInt16"),
    ("uint32", "UInt32"),
    ("uint64", "UInt64"),
    *((f"uint{bits}", f"UInt{bits}") for bits in range(1, 8)),
    *((f"int{bits}", f"Int{bits}") for bits in range(1, 8)),
    ("float8_e8m0fnu", "Float8_e8m0fnu"),
    ("float4_e2m1fn_x2", "Float4_e2m1fn_x2"),
)


@lru_cache(maxsize=1024)
def name_of(names: type[IntEnum], code: int) -> str:
    """The lower-case name of an enumerated field, even for a value that a newer or damaged file holds."""
    try:
        return names(code).name.lower()
    except ValueError:
        return f"{names.__name__.lower()}_{code}"


def dtype_name(code: int) -> str | None:
    if code == NO_DTYPE:
        return None
    return DTYPES[code][0] if 0 <= code < len(DTYPES) else f"dtype_{code}"


def reduction_name(code: int) -> str | None:
    if code == NO_REDUCTION:
        return None
    return REDUCTIONS[code] if code < len(REDUCTIONS) else f"reduction_{code}"


def parity(records: Table) -> npt.NDArray[np.uint16]:
    """For each record, the exclusive or of its 16-bit words but for its catalog references. It is 0 if intact."""
    words = records.view("<u8")
    words = np.bitwise_xor.reduceat(words, np.arange(0, len(words), RECORD.itemsize // 8))
    words ^= records["signature"] ^ records["stack"]
    words ^= words >> np.uint64(32)
    folded: npt.NDArray[np.uint16] = (words ^ words >> np.uint64(16)).astype(np.uint16)
    return folded


def shape_hash(sizes: Iterable[int]) -> int:
    """A record's `shape`."""
    value = 2166136261
    for size in sizes:
        value = (value ^ (size & 0xFFFFFFFF)) * 16777619 & 0xFFFFFFFF
    return value | 1


def pair_hash(source: int, destination: int, elements: int) -> int:
    """What one transfer of an all_to_all adds to its sender's `balance`, and takes from its receiver's."""
    mask = (1 << 64) - 1
    value = (((source << 32 | destination) + 1) * 0x9E3779B97F4A7C15 + elements * 0x94D049BB133111EB) & mask
    value ^= value >> 32
    return (value * 0xBF58476D1CE4E5B9 & mask) >> 32
