"""What each format and backend of stock PyTorch means."""

import json
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import frnccl
from frnccl.trace.discover.load import load_run
from frnccl.trace.layout import Outcome
from tests.trace.dumps import counters, dump, entry, group_config, hang, write

RECORDER_ON = {"TORCH_FR_BUFFER_SIZE": 2000}


def take_dumps(device):
    """As pickle and as JSON."""
    c10d = torch._C._distributed_c10d
    if device.type == "cpu":
        return c10d._dump_fr_trace(), c10d._dump_fr_trace_json()
    if torch.__version__ >= "2.16":
        return c10d._dump_fr_trace(backend="nccl2"), c10d._dump_fr_trace_json(backend="nccl2")
    return c10d._dump_nccl_trace(), c10d._dump_nccl_trace_json()


def entries_are_retired(device):
    """The NCCL backend before nccl2 never retires the members of a batch, so there each group's last entry must do."""
    entries = json.loads(take_dumps(device)[1])["entries"]
    if device.type == "cuda" and torch.__version__ < "2.16":
        entries = {entry["pg_id"]: entry for entry in entries}.values()
    return all(entry["retired"] for entry in entries)


def verdicts(tmp_path, results):
    for name, dumps in zip(("pickle", "json"), zip(*results, strict=True), strict=True):
        verdict = frnccl.analyze(write(tmp_path / name, dumps, encode=bytes))
        yield verdict.kind, verdict.culprits


def test_real_dumps_of_a_healthy_job_with_every_operation_accuse_nobody(jobs, device, stock, tmp_path):
    def main(rank, device):
        def ones(*sizes):
            return [torch.ones(size, device=device) for size in sizes]

        dist.init_process_group(stock)
        ends = dist.new_group([0, 2])
        dist.reduce(*ones(5), 1)
        dist.all_gather(ones(2, 2, 2), *ones(2))
        dist.reduce_scatter_tensor(*ones(2, 6))
        dist.gather(*ones(2), ones(2, 2, 2) if rank == 1 else None, 1)
        dist.scatter(*ones(2), ones(2, 2, 2) if rank == 1 else None, 1)
        dist.all_to_all_single(*ones(3 * (rank + 1), 6), [rank + 1] * 3, [1, 2, 3])
        if rank != 1:
            dist.all_reduce(*ones(7), group=ends)
            (dist.recv if rank else dist.send)(*ones(3), 2 - rank)
        ring = [dist.P2POp(dist.isend, *ones(3), (rank + 1) % 3), dist.P2POp(dist.irecv, *ones(3), (rank - 1) % 3)]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        with dist._coalescing_manager():
            for tensor in ones(2, 3):
                dist.all_reduce(tensor)
        if device.type == "cuda":
            dist.all_gather(ones(1, 2, 3), *ones(rank + 1))
        dist.barrier()
        while not entries_are_retired(device):
            time.sleep(0.05)
        dumps = take_dumps(device)
        dist.destroy_process_group()
        return dumps

    job = jobs.run(main, 3, device, env=RECORDER_ON)
    assert list(verdicts(tmp_path, job.results)) == [("healthy", [])] * 2


def test_real_gloo_dumps_taken_after_a_timeout_name_the_absent_rank(jobs, tmp_path):
    def main(rank, device):
        dist.init_process_group("gloo")
        dist.barrier()
        group = dist.new_group(timeout=timedelta(seconds=2))
        dist.all_reduce(torch.ones(4), group=group)
        if rank != 1:
            with pytest.raises(RuntimeError):
                dist.all_reduce(torch.ones(4), group=group)
            time.sleep(0.1)
        # Gloo retires an entry only after the call has returned. On torch 2.16 one that failed is never retired.
        while rank == 1 and not entries_are_retired(device):
            time.sleep(0.01)
        dumps = take_dumps(device)
        dist.barrier()
        return dumps

    job = jobs.run(main, 3, "cpu", env=RECORDER_ON)
    assert list(verdicts(tmp_path, job.results)) == [("missing_rank", [1])] * 2


def without(document, *keys):
    entries = [{key: value for key, value in fields.items() if key not in keys} for fields in document["entries"]]
    return {key: value for key, value in document.items() if key not in keys} | {"entries": entries}


def format_2_1(document):
    return without(document, "pg_status", "timeout_ms", "thread_id", "thread_name") | {"version": "2.1"}


def format_1_4(document):
    old = without(format_2_1(document), "process_group", "p2p_seq_id", "is_p2p", "input_dtypes", "output_dtypes")
    for fields in old["entries"]:
        fields["seq_id"] = fields.pop("collective_seq_id")
    return old | {"version": "1.4", "pg_config": {0: [0, 1, 2, 3]}}


def bare_list(document):
    entries = without(format_1_4(document), "record_id", "op_id", "retired")["entries"]
    for fields in entries:
        fields["time_created_us"] = fields.pop("time_created_ns") // 1000
    return entries


@pytest.mark.parametrize("convert", [format_2_1, format_1_4, bare_list])
def test_old_formats_give_the_same_verdict(tmp_path, convert):
    verdict = frnccl.analyze(write(tmp_path, list(map(convert, hang()))))
    assert (verdict.kind, verdict.culprits) == ("missing_rank", [2])


def batch(first_id, p2p_seq, done):
    members = [
        entry(first_id + index, 1, name, done=False, p2p_seq_id=p2p_seq)
        for index, name in enumerate(("send 0->1", "recv 0<-1"))
    ]
    return [*members, entry(first_id + 2, 1, "coalesced", done=done, sizes=(), p2p_seq_id=p2p_seq)]


def test_members_of_a_batch_take_the_state_of_its_closer(tmp_path):
    entries = [entry(0, 1), *batch(1, 1, done=True), *batch(4, 2, done=False)]
    records = load_run([write(tmp_path, [dump(entries, world=2)])]).traces[0].records()
    assert records[["id", "seq", "member", "members", "outcome"]].tolist() == [
        (1, 1, 0, 1, Outcome.COMPLETED),
        (2, 1, 0, 2, Outcome.COMPLETED),
        (3, 1, 1, 2, Outcome.COMPLETED),
        (5, 2, 0, 2, Outcome.PENDING),
        (6, 2, 1, 2, Outcome.PENDING),
    ]


@pytest.mark.parametrize(
    ("later", "unfinished"),
    [("nccl:all_reduce", []), ("gloo:barrier", []), ("gloo:all_reduce", [1])],
)
def test_an_entry_that_is_not_yet_retired_has_ended_if_one_that_runs_after_it_has(tmp_path, later, unfinished):
    library = later.partition(":")[0]
    entries = [entry(0, 1, done=False, profiling_name=f"{library}:all_reduce"), entry(1, 2, profiling_name=later)]
    assert load_run([write(tmp_path, [dump(entries, world=1)])]).traces[0].unfinished["id"].tolist() == unfinished


def test_a_dump_of_active_entries_does_not_revive_finished_batches(tmp_path):
    entries = [*batch(1, 1, done=True), *batch(4, 2, done=False)]
    active = dump([fields for fields in entries if fields["state"] != "completed"], world=2, status=(2, 1))
    assert load_run([write(tmp_path, [active])]).traces[0].unfinished["id"].tolist() == [5, 6]


@pytest.mark.parametrize("counts_from", [0, 1])
def test_a_culprit_with_no_entries_is_found_by_its_counters(tmp_path, counts_from):
    """The counters go by the rank's own numbers for its groups, and start at 0 in torch 2.16."""
    documents = []
    for rank in range(4):
        entries = [entry(900, 41, done=False, group=("7", "tp"), pg_id=1, op_id=40 + counts_from)] if rank != 2 else []
        document = dump(entries, status=(9, 9), comm_lib_version="2.27.5" * counts_from)
        document["pg_config"]["7"] = group_config("7", "tp", range(4))
        document["pg_status"]["1"] = counters(39 + counts_from + len(entries), 39 + counts_from)
        documents.append(document)
    assert load_run([write(tmp_path, documents)]).traces[2].channels[["issued", "completed"]].tolist()[1] == (40, 40)
    assert frnccl.analyze(tmp_path).culprits == [2]


def test_groups_of_one_split_share_a_name_but_are_not_compared(tmp_path):
    documents = [dump([entry(0, 1, group=("1", "tp"), sizes=(8 if rank < 3 else 5,), pg_id=1)], 5) for rank in range(5)]
    for rank, document in enumerate(documents):
        document["pg_config"]["1"] = group_config("1", "tp", range(3) if rank < 3 else range(3, 5))
    assert frnccl.analyze(write(tmp_path, documents)).kind == "healthy"


def test_one_wrong_size_among_those_of_a_coalesced_entry_is_a_mismatch(tmp_path):
    def coalesced(rank):
        sizes = [[2], [4 if rank == 3 else 3]]
        fields = {"input_sizes": sizes, "output_sizes": sizes, "input_dtypes": ["Float"] * 2}
        return dump([entry(0, 1, "allreduce_coalesced", done=False, **fields)])

    verdict = frnccl.analyze(write(tmp_path, list(map(coalesced, range(4)))))
    assert (verdict.kind, verdict.culprits) == ("shape_mismatch", [3])


def test_numbers_that_begin_anew_after_a_second_init_are_not_mixed_up(tmp_path):
    first_life = [entry(index, index + 1, sizes=(9,)) for index in range(8)]
    documents = hang(pg_id=1, start_ns=10**9)
    for document in documents:
        document["entries"] = first_life + [e | {"record_id": e["record_id"] + 8} for e in document["entries"]]
    verdict = frnccl.analyze(write(tmp_path, documents))
    assert (verdict.kind, verdict.culprits, verdict.warnings) == ("missing_rank", [2], [])
