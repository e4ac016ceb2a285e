"""A process's own dump: `dump_trace`, `dump_trace_json` and `save_trace`."""

import json
import pickle
import sys
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import frnccl
from frnccl.trace.native import read_trace
from tests.trace import dumps

STOCK_KEYS = set(dumps.entry(0, 1))


def settled_dump(**options):
    while frnccl.dump_trace(only_active=True)["entries"]:
        time.sleep(0.01)
    return frnccl.dump_trace(**options)


@pytest.fixture(scope="module")
def ranks(module_jobs, device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("snapshots")

    def main(rank, device):
        def ones(*sizes):
            return torch.ones(sizes, device=device)

        before_init = frnccl.dump_trace()
        dist.init_process_group("frnccl")
        ends = dist.new_group([0, 2], group_desc="ends")
        dist.all_reduce(ones(2, 3).half(), op=dist.ReduceOp.MAX)
        dist.all_to_all_single(ones(3 * (rank + 1)), ones(6), [rank + 1] * 3, [1, 2, 3])
        with dist._coalescing_manager():
            dist.all_reduce(ones(2))
            dist.all_reduce(ones(5))
        if rank != 1:
            dist.broadcast(ones(4), 2, group=ends)
            for size in (7, 8):
                (dist.recv if rank else dist.send)(ones(size), 2 - rank, group=ends)
        whole, bare, text = settled_dump(), frnccl.dump_trace(include_stacks=False), frnccl.dump_trace_json()
        snapshots = [frnccl.save_trace(), frnccl.save_trace(folder), frnccl.save_trace(folder / f"named{rank}")]

        go = folder / "go"
        while rank == 1 and not go.exists():
            time.sleep(0.01)
        work = dist.all_reduce(ones(9), async_op=True)
        active = frnccl.dump_trace(only_active=True)
        if rank == 0:
            go.touch()
        work.wait()
        dist.destroy_process_group()
        after_destroy, loaded = frnccl.dump_trace(), set(sys.modules)
        return SimpleNamespace(
            before_init=before_init,
            whole=whole,
            bare=bare,
            text=text,
            snapshots=snapshots,
            active=active,
            after_destroy=after_destroy,
            loaded=loaded,
        )

    return module_jobs.run(main, 3, device).results


def columns(dump, *keys):
    return [tuple(entry[key] for key in keys) for entry in dump["entries"]]


def test_entries_have_stocks_keys_names_and_numbers(ranks):
    assert all(entry.keys() >= STOCK_KEYS for entry in ranks[2].whole["entries"])
    assert columns(ranks[2].whole, "profiling_name", "collective_seq_id", "p2p_seq_id", "input_sizes", "state") == [
        ("nccl:all_reduce", 1, 0, [[2, 3]], "completed"),
        ("nccl:all_to_all", 2, 0, [[6]], "completed"),
        ("nccl:all_reduce", 3, 0, [[2]], "completed"),
        ("nccl:all_reduce", 3, 0, [[5]], "completed"),
        ("nccl:coalesced", 3, 0, [], "completed"),
        ("nccl:broadcast", 1, 0, [[4]], "completed"),
        ("nccl:recv 1<-0", 1, 1, [[7]], "completed"),
        ("nccl:recv 1<-0", 1, 2, [[8]], "completed"),
    ]
    assert {group["desc"]: group["ranks"] for group in ranks[2].whole["pg_config"].values()} == {
        "default_pg": "[0, 1, 2]",
        "ends": "[0, 2]",
    }
    assert ranks[2].whole["pg_status"]["0"]["last_completed_collective"] == 3


def test_entries_have_what_stock_leaves_out(ranks, device):
    reduce, exchange, _, second_member, _, broadcast, send, _ = ranks[0].whole["entries"]
    assert (reduce["reduction"], reduce["input_dtypes"], reduce["device"]) == ("max", ["Half"], device)
    assert (exchange["input_splits"], exchange["output_splits"]) == ([1, 2, 3], [1, 1, 1])
    assert (second_member["member"], second_member["members"]) == (1, 2)
    assert (broadcast["root"], broadcast["group_root"], send["peer"], send["outcome"]) == (2, 1, 2, "completed")


def test_stacks_reach_the_caller_unless_they_are_declined(ranks):
    assert "main" in [frame["name"] for frame in ranks[0].whole["entries"][0]["frames"]]
    assert not any("frames" in entry for entry in ranks[0].bare["entries"])


def test_only_active_keeps_what_is_unfinished(ranks):
    assert columns(ranks[0].active, "input_sizes", "outcome", "retired") == [([[9]], "pending", False)]


def test_json_holds_the_same(ranks):
    assert json.loads(ranks[0].text) == json.loads(json.dumps(ranks[0].whole))


def test_a_dump_can_be_taken_before_init_and_after_destroy(ranks):
    assert ranks[0].before_init["entries"] == []
    assert "destroy" in [entry["op"] for entry in ranks[0].after_destroy["lifecycle"]]
    assert len(ranks[0].after_destroy["entries"]) == len(ranks[0].whole["entries"]) + 1


def test_snapshots_are_traces(ranks):
    assert ranks[1].snapshots[2].name == "named1"
    assert [read_trace(path).rank for path in ranks[1].snapshots] == [1, 1, 1]


def test_pickled_dumps_can_be_analyzed_under_any_names(ranks, tmp_path):
    for name, rank in zip("abc", ranks, strict=True):
        (tmp_path / name).write_bytes(pickle.dumps(rank.whole))
    verdict = frnccl.analyze(tmp_path)
    assert (verdict.kind, verdict.traces, verdict.warnings) == ("healthy", 3, [])


def test_training_never_loads_the_command_lines_libraries(ranks):
    assert not {"click", "rich"} & ranks[0].loaded
