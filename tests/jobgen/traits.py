"""Traits of real jobs that must not change the verdict. Each edits one rank's trace before it is encoded.

Times here are on the job's own clock, whose training loop begins at 0.
"""

import json
import zlib
from dataclasses import dataclass, field

import numpy as np

from frnccl.trace.layout import (
    CHANNEL,
    GROUP,
    NO_REDUCTION,
    RECORD,
    ChannelKind,
    Device,
    End,
    Failure,
    FileFlag,
    GroupFlag,
    GroupState,
    Op,
    Outcome,
    Phase,
    RecordFlag,
    shape_hash,
)
from jobgen import tracefile
from jobgen.program import FLOAT32, SUM

SECOND = 10**9
HOUR_MS = 3_600_000
HARMLESS_STALL_NS = 20 * SECOND
SIDE_WORLD = {"run": "run-20231114-221319-51de00", "world_size": 2}
_FIRST_UID = 10**6  # Above those of the training loop's groups.


@dataclass
class Draft:
    """One trace."""

    header: dict
    groups: np.ndarray
    channels: np.ndarray
    records: np.ndarray
    signatures: tracefile.Catalog
    stacks: tracefile.Catalog
    threads: list = field(default_factory=list)
    events: list = field(default_factory=list)

    @property
    def rank(self):
        return self.header["rank"]

    def set_flag(self, flag):
        self.header["flags"] = self.header.get("flags", 0) | flag

    def add_group(self, number, desc, timeout_ms, **fields):
        """A group of all ranks, whose uid it returns."""
        row = np.zeros(1, GROUP)
        fields |= {"uid": _FIRST_UID + number, "timeout_ms": timeout_ms, "stride": 1, "rank": self.rank, "desc": desc}
        fields |= {"size": self.header["world_size"], "cpu_connection": 2, "cuda_connection": 2, "name": desc}
        for name, value in fields.items():
            row[name] = value
        self.groups = np.concatenate([row, self.groups], dtype=GROUP)
        self.groups["index"] = np.arange(len(self.groups))
        return fields["uid"]

    def add_earlier_calls(self, uid, calls, kind, device, stack, peer=-1):
        """Puts operations of one channel before all others. Each call is a start, an end or 0, and an outcome."""
        rows = np.zeros(len(calls), RECORD)
        rows["created_ns"], rows["finished_ns"], rows["outcome"] = zip(*calls, strict=True)
        rows["seq"] = rows["call"] = np.arange(1, len(calls) + 1)
        text = json.dumps(stack).encode()
        fields = {"group": uid, "kind": kind, "device": device, "peer": peer, "members": 1, "parts": 1}
        fields |= {"count": 16, "shape": shape_hash((16,)), "dtype": FLOAT32, "phase": Phase.STARTED}
        fields |= {"reduction": SUM if kind == Op.ALL_REDUCE else NO_REDUCTION, "site": zlib.crc32(text)}
        fields |= {
            "stack": self.stacks.add(text),
            "signature": self.signatures.add(tracefile.signature(FLOAT32, (16,))),
        }
        fields |= {"flags": RecordFlag.ASYNC | RecordFlag.AWAITED, "started_us": device == Device.CUDA}
        for name, value in fields.items():
            rows[name] = value
        self.records = np.concatenate([rows, self.records], dtype=RECORD)
        self.records["id"] = np.arange(1, len(self.records) + 1)
        self.channels["last_record"] += len(rows)
        if self.header.get("failure_record"):
            self.header["failure_record"] += len(rows)
        completed = np.count_nonzero(rows["outcome"] == Outcome.COMPLETED)
        channel_kind = ChannelKind.RECEIVES if kind == Op.RECV else ChannelKind.COLLECTIVES
        channel = (uid, len(rows), completed, len(rows), peer if kind == Op.RECV else -1, 0, channel_kind, device)
        self.channels = np.concatenate([np.array([channel], CHANNEL), self.channels], dtype=CHANNEL)

    def add_event(self, event, kind, culprits, time_ns):
        before = self.records["id"][self.records["created_ns"] <= time_ns]
        last_record = int(before.max(initial=0))
        when = {"time_ns": time_ns, "last_record": last_record}
        self.events.append({"event": event, "kind": kind, "culprits": culprits} | when)

    def keep_stacks_of(self, time_ns, stack):
        """The stacks of an incident stay in the file, unless later ones replace them."""
        if not self.threads:
            self.threads, self.header["threads_ns"] = [stack | {"main": True}], time_ns


def _stack(function, line, thread=1):
    frames = tracefile.stack(("/job/train.py", function, line), ("/job/train.py", "<module>", 150))
    return frames | {"thread": [thread, "MainThread" if thread == 1 else function]}


def _survive_timeout(job, draft, uid, start_ns):
    """All ranks but the late one time out in a group's second operation, and catch the error."""
    failed_ns = start_ns + 31 * SECOND
    calls = [(start_ns, start_ns + SECOND // 100, Outcome.COMPLETED)]
    if draft.rank != job.late:
        calls.append((start_ns + SECOND, failed_ns, Outcome.TIMED_OUT))
    draft.add_earlier_calls(uid, calls, Op.ALL_REDUCE, Device(job.spec.cuda), _stack("warm_up", 110))
    if draft.rank != job.late and "failure" not in draft.header:
        draft.header |= {"failure": Failure.TIMEOUT, "failure_ns": failed_ns, "failure_record": 2}
    draft.add_event("failure", "missing_rank", [job.late], failed_ns)
    draft.keep_stacks_of(failed_ns, _stack("compile_model", 105) if draft.rank == job.late else _stack("warm_up", 110))


def recovered(job, draft):
    _survive_timeout(job, draft, draft.add_group(0, "default_pg", 30_000, state=GroupState.DESTROYED), -100 * SECOND)


def failed_probe(job, draft):
    state = job.choose("probe", (GroupState.OPEN, GroupState.ABORTED, GroupState.DESTROYED))
    _survive_timeout(job, draft, draft.add_group(1, "probe", 30_000, state=state), -50 * SECOND)


def harmless_stall(job, draft):
    """The pause itself is in the simulation."""
    draft.add_event("stall", "missing_rank", [job.late], job.pause_ns + HARMLESS_STALL_NS // 2)
    draft.add_event("cleared", "healthy", [], job.pause_ns + HARMLESS_STALL_NS + SECOND // 100)
    if draft.rank == job.late:
        draft.keep_stacks_of(job.pause_ns + HARMLESS_STALL_NS // 2, _stack("compile_model", 105))


def _wait_in_a_thread(draft, uid, kind, stack):
    if draft.rank:
        draft.add_earlier_calls(uid, [(-2 * SECOND, 0, Outcome.PENDING)], kind, Device.CPU, stack, peer=0)
        draft.threads += [stack | {"main": False}] * bool(draft.threads)


def listener(_, draft):
    _wait_in_a_thread(draft, draft.add_group(2, "control", HOUR_MS), Op.RECV, _stack("listen", 120, thread=2))


def idle_group(job, draft):
    if job.choose("allow_idle", (True, False)):
        uid = draft.add_group(3, "requests", HOUR_MS, flags=GroupFlag.IDLE_ALLOWED)
    else:
        uid = draft.add_group(3, "requests", 365 * 24 * HOUR_MS)
    _wait_in_a_thread(draft, uid, Op.BROADCAST, _stack("serve", 130, thread=3))


def evictions(job, draft):
    """Full tables have lost some channels and groups that have nothing pending."""
    busy = draft.records["group"][draft.records["outcome"] != Outcome.COMPLETED]
    for name, column, flag in (("channels", "group", "CHANNELS_EVICTED"), ("groups", "uid", "GROUPS_EVICTED")):
        table = getattr(draft, name)
        if job.rng.random() < 0.5:
            setattr(draft, name, table[np.isin(table[column], busy) | (job.noise.random(len(table)) < 0.6)])
            draft.set_flag(FileFlag[flag])


def signal_handler(job, draft):
    """The program handles the SIGTERM that would have ended it, unless it is blocked and gets a SIGKILL later."""
    header = draft.header
    if header.get("end") != End.SIGNAL:
        return
    blocked = job.spec.cuda and (draft.records["outcome"] == Outcome.PENDING).any() and job.hangs
    ended_ns = header["end_ns"] + (30 * SECOND if blocked else job.rng.randrange(2 * SECOND))
    end, code = job.choose("handler", ((End.EXIT, 0), (End.EXIT, 1), (End.EXIT, 143), (End.EXCEPTION, 1)))
    header |= {"heartbeat_ns": ended_ns, "end": end, "end_code": code, "end_ns": ended_ns, "end_sender": 0}
    if blocked:
        header |= {"end": 0, "end_code": 0, "end_ns": 0}
    elif end == End.EXCEPTION:
        header["end_message"] = "RuntimeError: preempted\nat /job/train.py:40 in on_sigterm"


def side_world(job, draft):
    """The traces of a world in which rank 0 has sent weights to one more process, which waits for the next."""
    if draft.rank:
        return []
    drafts = []
    for rank in range(2):
        header = {name: value for name, value in draft.header.items() if not name.startswith(("failure", "threads"))}
        header |= SIDE_WORLD | {"rank": rank}
        if rank:
            header = {name: header[name] for name in ("rank", "host", "boot_id", "pid_space", "stall_ms", *SIDE_WORLD)}
            header |= {"pid": 999, "process_start": 1, "heartbeat_ns": job.last_ns + 40 * SECOND}
        empty = (np.zeros(0, table) for table in (GROUP, CHANNEL, RECORD))
        drafts.append(side := Draft(header | {"started_ns": -SECOND}, *empty, tracefile.Catalog(), tracefile.Catalog()))
        calls = [(-SECOND // 2, -SECOND // 3, Outcome.COMPLETED)]
        calls += [(-SECOND // 4, 0, Outcome.PENDING)] * (rank and bool(job.spec.faults) and job.hangs)
        if not rank:
            side.set_flag(FileFlag.SIDE_WORLD)
        uid = side.add_group(4, "weights", HOUR_MS)
        side.add_earlier_calls(uid, calls, Op.BROADCAST, Device(job.spec.cuda), _stack("sync_weights", 140), peer=0)
    return drafts


# Those that add earlier calls come latest first.
EDITS = (listener, idle_group, harmless_stall, failed_probe, recovered, evictions, signal_handler)
# How often each is drawn. job.py has those that are no edit.
TRAITS = dict.fromkeys((edit.__name__ for edit in EDITS), 0.2) | {
    "signal_handler": 0.5,
    "raises": 0.5,  # A missing rank has raised, and lives on. An exception may read like a fault of the network.
    "young": 0.4,  # The rings have not wrapped.
    "side_world": 0.15,
    "copied": 0.3,  # The traces of a running job were copied host by host.
    "damage": 0.15,
    "lost_trace": 0.1,
}
