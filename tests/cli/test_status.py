"""A running job, seen from outside."""

import json
import re
import signal
import subprocess
import time

import pytest
import torch
import torch.distributed as dist
from jobgen.sketch import Sketch

from frnccl.trace.layout import Op, Outcome
from tests.cli.command import COMMAND, invoke, on_terminal
from tests.trace.dumps import dump, entry, hang, write


@pytest.fixture
def waiting_job(jobs, tmp_path):
    """Ranks 0 and 2 wait for rank 1, until the file `go` appears."""

    def main(rank, device):
        dist.init_process_group("frnccl")
        for step in range(21):
            while rank == 1 and step == 20 and not (tmp_path / "go").exists():
                time.sleep(0.01)
            dist.all_reduce(torch.ones(4))
        dist.destroy_process_group()

    job = jobs.start(main, 3, env={"FRNCCL_STALL_S": 600})
    job.wait_until(
        lambda: [rank["awaited_by"] for rank in positions(job)] == [0, 2, 0] and positions(job)[1]["seq"] == 20
    )
    return job


def positions(job):
    result = invoke("status", job.trace_dir, "--json")
    return json.loads(result.stdout)["ranks"] if result.exit_code == 0 else []


def test_status_tells_who_is_behind_and_leaves_the_job_alone(waiting_job, tmp_path):
    waiting_job.wait_until(lambda: positions(waiting_job)[0]["for_s"] > 0.3)
    first, late, _ = positions(waiting_job)
    assert (first["state"], first["in_operation"], first["operation"], first["seq"]) == (
        "alive",
        True,
        "all_reduce",
        21,
    )
    assert (late["in_operation"], late["behind"], late["pid"]) == (False, 1, waiting_job.pids[1])
    assert first["operations_per_s"] > 0

    headline, _, *rows = invoke("status", waiting_job.trace_dir).stdout.splitlines()
    assert headline.endswith("3 of 3 ranks running, waiting for rank 1")
    assert "in all_reduce #21 on default_pg" in rows[0]
    assert re.search(r" 1 op +2 ranks ", rows[1])

    (tmp_path / "go").touch()
    waiting_job.wait()
    waiting_job.check()


def test_status_tells_a_frozen_rank_from_a_killed_one(waiting_job):
    waiting_job.send_signal(1, signal.SIGSTOP)
    waiting_job.wait_until(lambda: positions(waiting_job)[1]["state"] == "frozen")
    waiting_job.send_signal(1, signal.SIGKILL)
    waiting_job.wait_until(lambda: positions(waiting_job)[1]["state"] in ("gone", "killed"))


def test_watch_follows_the_job_and_ends_with_it(waiting_job, tmp_path):
    command = [*COMMAND, "status", waiting_job.trace_dir, "--watch", "--interval", "0.1", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
        first = json.loads(watcher.stdout.readline())
        (tmp_path / "go").touch()
        waiting_job.wait()
        last = json.loads(watcher.stdout.readlines()[-1])
    assert [frame["ranks"][1]["seq"] for frame in (first, last)] == [20, 21]
    assert watcher.returncode == 0
    assert "0 of 3 ranks running" in on_terminal("status", waiting_job.trace_dir, "--watch")


@pytest.mark.parametrize(("counter", "behind"), [(9003, 0), (2, 0), (4998, 2)])
def test_a_stock_counter_that_may_count_transfers_puts_nobody_behind(tmp_path, counter, behind):
    documents = [dump([entry(0, 5000)], world=3), dump([entry(0, 5000)], world=3), dump([], 3, (counter, counter))]
    ranks = json.loads(invoke("status", write(tmp_path, documents), "--json").stdout)["ranks"]
    assert [rank["behind"] for rank in ranks] == [0, 0, behind]


def test_stock_dumps_do_not_say_whether_a_rank_runs(tmp_path):
    headline = invoke("status", write(tmp_path, hang(culprit=2))).stdout.splitlines()[0]
    assert headline.endswith(": stock dumps of 4 of 4 ranks, waiting for rank 2")


def test_a_rank_is_not_in_its_listeners_receive_or_in_a_timeout_that_it_survived(tmp_path):
    job = Sketch(3)
    job.wait(30)
    job.call([0, 1], waited_s=30, outcome=Outcome.TIMED_OUT)
    again = job.group(range(3), "default_pg")
    job.post([1], Op.RECV, peer=0, group=job.group(range(3), "commands"), thread=2)
    job.steps(4, group=again)
    job.post([0], Op.BARRIER, group=again)
    job.write(tmp_path)
    ranks = json.loads(invoke("status", tmp_path, "--json").stdout)["ranks"]
    said = [(rank["in_operation"], rank["operation"]) for rank in ranks]
    assert said == [(True, "barrier"), (False, "all_reduce"), (False, "all_reduce")]
