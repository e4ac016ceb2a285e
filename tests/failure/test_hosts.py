"""Two torchrun agents of two ranks each, in network namespaces, sharing nothing but a link, and with no settings."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import frnccl
from frnccl.trace.layout import End
from frnccl.trace.native import read_trace
from tests.failure import steps
from tests.harness import Jobs
from tests.harness.jobs import free_port

JOB = Path(__file__).with_name("two_hosts_job.py")
# Not with --start-method=fork: a worker can inherit a lock that the agent's store holds, and never start.
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


@pytest.fixture
def namespaces():
    names = [f"frnccl-test-{os.getpid()}-{host}" for host in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], check=False).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        ip(f"netns add {names[1]}")
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for host, name in enumerate(names):
            ip(f"-n {name} address add 10.77.0.{host + 1}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


@pytest.fixture
def run_on_two_hosts(namespaces, platforms, tmp_path):
    def agent(host, fault, device):
        enter = ["ip", "netns", "exec", namespaces[host], "unshare", "--uts"]
        enter += ["sh", "-c", 'hostname "$0" && exec "$@"', f"node{host}"]
        place = ["--nnodes=2", f"--node-rank={host}", "--nproc-per-node=2", "--master-addr=10.77.0.1"]
        (folder := tmp_path / f"node{host}").mkdir()
        with Jobs(platforms, folder) as jobs:
            env = {"GLOO_SOCKET_IFNAME": None, "FRNCCL_STALL_S": 1}  # The hosts' names resolve to nothing.
            return jobs.command([*enter, *TORCHRUN, *place, JOB, fault, device], device, env=env, check=False)

    def run(fault, device="cpu"):
        platforms[device]
        with ThreadPoolExecutor() as pool:
            return list(pool.map(agent, range(2), [fault] * 2, [device] * 2))

    return run


def ranks_in(host):
    return sorted(read_trace(path).rank for path in host.trace_dir.glob("*/*.frnccl"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.model])])
def test_the_first_hosts_log_shows_where_a_rank_of_the_second_is_stuck(run_on_two_hosts, device):
    first, second = run_on_two_hosts("stuck", device)
    stall, verdict = steps.verdicts(first.stdout)
    assert stall.startswith("[frnccl] stall: waiting for rank 3")
    assert verdict.startswith("[frnccl] missing_rank: rank 3 (node1")
    assert "in load_batch" in first.stdout
    assert steps.verdicts(second.stdout) == []
    assert (first.returncode, second.returncode) == (1, 1)
    assert (ranks_in(first), ranks_in(second)) == ([0, 1], [2, 3])
    assert frnccl.analyze(first.trace_dir, second.trace_dir).culprits == [3]


def test_a_rank_killed_on_another_host_is_named_and_its_neighbour_is_not(run_on_two_hosts):
    first, second = run_on_two_hosts("killed")
    (verdict,) = steps.verdicts(first.stdout + second.stdout)
    assert verdict.startswith("[frnccl] dead_rank: rank 3 (node1")
    assert frnccl.analyze(first.trace_dir, second.trace_dir).culprits == [3]


def test_a_cut_link_ends_both_hosts_with_their_evidence_and_blames_nobody(run_on_two_hosts):
    first, second = run_on_two_hosts("cut")
    assert (first.returncode, second.returncode) == (1, 1)
    assert (ranks_in(first), ranks_in(second)) == ([0, 1], [2, 3])
    assert all(steps.verdicts(host.stdout) for host in (first, second))
    verdict = frnccl.analyze(first.trace_dir, second.trace_dir)
    assert (verdict.kind, verdict.culprits) == ("transport", [])


def test_a_restart_keeps_the_failed_attempts_traces(jobs):
    place = ["--nproc-per-node=4", "--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    result = jobs.command([*TORCHRUN, *place, JOB, "killed", "cpu"])
    runs = {read_trace(next(run.glob("*.frnccl"))).process.attempt: run for run in result.trace_dir.iterdir()}
    assert frnccl.analyze(runs[0]).culprits == [3]
    restarted = [read_trace(path).process for path in runs[1].iterdir()]
    assert [(process.end, process.end_code) for process in restarted] == [(End.EXIT, 0)] * 4
    assert frnccl.analyze(runs[1]).kind == "healthy"
