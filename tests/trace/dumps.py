"""Small stock dumps, as plain data."""

import json
import pickle

EPOCH_NS = 1_700_000_000 * 10**9
DAY_NS = 86_400 * 10**9


def entry(record_id, seq, name="all_reduce", *, done=True, sizes=(4,), group=("0", "default_pg"), start_ns=0, **fields):
    created_ns = EPOCH_NS + start_ns + record_id * 10**6
    return {
        "frames": [{"name": "step", "filename": "/src/train.py", "line": 24}],
        "record_id": record_id,
        "pg_id": 0,
        "process_group": group,
        "thread_name": "python",
        "thread_id": "1",
        "collective_seq_id": seq,
        "p2p_seq_id": 0,
        "op_id": record_id + 1,
        "profiling_name": f"nccl:{name}",
        "time_created_ns": created_ns,
        "input_sizes": [list(sizes)] if sizes else [],
        "input_dtypes": ["Float"] if sizes else [],
        "output_sizes": [list(sizes)] if sizes else [],
        "output_dtypes": ["Float"] if sizes else [],
        "state": "completed" if done else "scheduled",
        "time_discovered_started_ns": None,
        "time_discovered_completed_ns": created_ns + 1000 if done else None,
        "retired": done,
        "timeout_ms": 600_000,
        "is_p2p": name.startswith(("send", "recv")),
    } | fields


def dump(entries, world=4, status=None, **fields):
    issued = max((e["collective_seq_id"] for e in entries), default=-1)
    completed = max((e["collective_seq_id"] for e in entries if e["state"] == "completed"), default=-1)
    return {
        "version": "2.10",
        "pg_config": {"0": group_config("0", "default_pg", range(world))},
        "comm_lib_version": "2.27.5",
        "pg_status": {"0": counters(*(status or (issued, completed)))},
        "entries": entries,
    } | fields


def group_config(name, desc, ranks):
    return {"name": name, "desc": desc, "ranks": str(list(ranks))}


def counters(enqueued, completed):
    return {"last_enqueued_collective": enqueued, "last_started_collective": -1, "last_completed_collective": completed}


def hang(culprit=2, world=4, steps=5, **fields):
    """A dump for each rank. `culprit` never issues the last all_reduce; None is a healthy job."""
    return [
        dump(
            [
                entry(index, index + 1, done=culprit is None or index < steps - 1, **fields)
                for index in range(steps - (rank == culprit))
            ],
            world,
        )
        for rank in range(world)
    ]


def as_pickle(document):
    return pickle.dumps(document, protocol=2)


def as_json(document):
    """As PyTorch writes it: no frames, 0 for an unknown time, counters as strings, and no empty list of entries."""
    entries = [
        {key: value or 0 if key.startswith("time_") else value for key, value in fields.items() if key != "frames"}
        for fields in document["entries"]
    ]
    status = {key: {name: str(n) for name, n in numbers.items()} for key, numbers in document["pg_status"].items()}
    converted = document | {"pg_status": status, "entries": entries}
    return json.dumps({key: value for key, value in converted.items() if value != []}, sort_keys=True).encode()


def write(folder, documents, name="trace_{rank}", encode=as_pickle):
    """`name` may use {rank}, and {host} for a host of two ranks."""
    for rank, document in enumerate(documents):
        if document is not None:
            path = folder / name.format(rank=rank, host=7 + rank // 2)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(encode(document))
    return folder
