"""However a job's ranks are divided among hosts or cores, the verdict is the same."""

import json
import os
import random
import signal
from collections import defaultdict
from dataclasses import replace

import pytest
from jobgen import FAULTS, Layout, Spec, generate, lifelike_spec, random_spec

from frnccl.analysis import parallel, pipeline
from frnccl.analysis.index import scan, worlds
from frnccl.analysis.index.reduction import reduce_traces
from frnccl.analyzer import analyze_run
from frnccl.report.json import render_json
from frnccl.trace.discover.load import load_run
from frnccl.trace.model import Run, TraceError
from frnccl.trace.native import parse_trace
from frnccl.trace.summary import encode_summary, read_summary

LARGE = Layout(tp=4, dp=36, pp=2, ep=4, layers=1)


def refuse(rank):
    raise TraceError("no answer")


class Hosts:
    """A generated job, as the leader of a round gets it."""

    def __init__(self, spec, folder):
        self.answer = generate(spec, folder)
        files = [path.read_bytes() for path in folder.glob("*[0-9].frnccl")]
        self.snapshots = dict(sorted((parse_trace(file).rank, file) for file in files))
        self.size, self.fetched = spec.layout.size, set()
        by_host = defaultdict(list)
        for rank, snapshot in self.snapshots.items():
            by_host[rank // spec.ranks_per_host].append(snapshot)
        self.summaries = [encode_summary(own, reduce_traces(map(parse_trace, own))) for own in by_host.values()]
        random.Random(spec.seed).shuffle(self.summaries)

    def fetch(self, rank):
        self.fetched.add(rank)
        return self.snapshots[rank]

    def from_summaries(self, fetch=None):
        traces = [trace for summary in self.summaries for trace in read_summary(summary, "", fetch or self.fetch)]
        return analyze_run(Run({trace.rank: trace for trace in traces}, self.size))

    def from_snapshots(self):
        traces = {rank: parse_trace(data, f"rank {rank}'s trace") for rank, data in self.snapshots.items()}
        return analyze_run(Run(traces, self.size))


@pytest.mark.parametrize("make_spec", [random_spec, lifelike_spec])
def test_summaries_give_the_very_verdict_that_the_whole_traces_give(make_spec, tmp_path):
    for seed in range(25):
        spec = make_spec(seed)
        hosts = Hosts(replace(spec, traits=tuple(set(spec.traits) - {"damage"})), tmp_path / str(seed))
        assert json.loads(render_json(hosts.from_summaries())) == json.loads(render_json(hosts.from_snapshots())), spec


@pytest.mark.parametrize(
    "fault",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in ("missing", "killed"))) for name in sorted(FAULTS)],
)
def test_a_large_job_s_leader_reads_a_few_rings_and_a_small_part_of_the_bytes(fault, tmp_path):
    hosts = Hosts(Spec(LARGE, (fault,), records=300, skew_s=900), tmp_path)
    verdict = hosts.from_summaries()
    assert verdict.kind in hosts.answer.kinds
    assert set(verdict.culprits) == hosts.answer.culprits
    assert len(hosts.fetched) <= 40
    assert sum(map(len, hosts.summaries)) < 2000 * LARGE.size


def test_a_hang_is_still_explained_when_no_host_sends_a_ring(tmp_path):
    hosts = Hosts(Spec(Layout(tp=2, dp=4, pp=2), ("missing",)), tmp_path)
    verdict = hosts.from_summaries(refuse)
    assert (verdict.kind, set(verdict.culprits)) == ("missing_rank", hosts.answer.culprits)
    assert verdict.warnings == ["no answer"]


def explain_with_a_side_world(hosts, folder, fetch):
    own = {trace.rank: trace for summary in hosts.summaries for trace in read_summary(summary, "", fetch)}
    side = {(trace := parse_trace(path.read_bytes())).rank: trace for path in folder.glob("*.side.frnccl")}
    other = Run(side, len(side), asked=True, name=side[0].process.run)
    return analyze_run(Run(own, hosts.size, asked=True, name=own[0].process.run, other_worlds=(other,)))


def test_processes_in_several_worlds_need_no_ring_for_a_hang(tmp_path, monkeypatch):
    hosts = Hosts(Spec(Layout(tp=2, dp=8), ("missing",), traits=("side_world",)), tmp_path)
    assert set(explain_with_a_side_world(hosts, tmp_path, refuse).culprits) == hosts.answer.culprits

    monkeypatch.setattr(pipeline, "SAMPLED_RANKS", 0)  # Or it would look for stragglers.
    for module in (scan, worlds):
        monkeypatch.setattr(module, "RINGS_FETCHED", 0)
    assert set(explain_with_a_side_world(hosts, tmp_path, hosts.fetch).culprits) == hosts.answer.culprits
    assert len(hosts.fetched) < 8


def test_a_damaged_summary_is_refused(tmp_path):
    hosts, rng = Hosts(Spec(Layout(dp=4), ("dtype",), records=100), tmp_path), random.Random(0)
    (intact,) = hosts.summaries
    for at in [*range(8, 16), *rng.sample(range(16, len(intact)), 50)]:
        for rest in (b"", bytes([intact[at] ^ 16]) + intact[at + 1 :]):
            with pytest.raises(TraceError, match="damaged"):
                read_summary(intact[:at] + rest, "", refuse)


@pytest.mark.parametrize("workers_die", [False, True])
def test_workers_change_no_verdict_even_if_they_die(workers_die, tmp_path, monkeypatch):
    def reduce_in_worker(traces):
        (tmp_path / "worked").touch()
        return os.kill(os.getpid(), signal.SIGKILL) if workers_die else reduce_traces(traces)

    monkeypatch.setattr(parallel, "SHARE_RANKS", 5)
    monkeypatch.setattr(parallel, "_count_cores", lambda: 2)
    monkeypatch.setattr(parallel, "reduce_traces", reduce_in_worker)
    generate(Spec(Layout(tp=2, dp=4, pp=2, ep=2), ("dtype", "missing")), tmp_path / "run")
    with parallel.reducing_in_parallel(run := load_run([tmp_path / "run"])):
        verdict = analyze_run(run)
    assert (tmp_path / "worked").exists()
    assert verdict == analyze_run(load_run([tmp_path / "run"]))
