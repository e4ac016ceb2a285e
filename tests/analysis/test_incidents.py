"""Jobs that recover: what they survived is listed under `earlier`, and counts for nothing else."""

import json

import pytest
from jobgen.sketch import HEALTHY, Sketch, outcome

import frnccl
from frnccl.analyzer import analyze_run
from frnccl.report.json import render_json
from frnccl.trace.layout import End, FileFlag, GroupState, Observed, Op, Outcome, Phase, RecordFlag


def earlier(verdict):
    return [(incident.kind, list(incident.culprits)) for incident in verdict.earlier]


def timed_out(late=3, **options):
    job = Sketch(4, hosts=2, **options)
    job.steps(3)
    job.wait(30)
    job.call([rank for rank in range(4) if rank != late], waited_s=30, outcome=Outcome.TIMED_OUT)
    job.wait(5)
    return job


@pytest.mark.parametrize("options", [{}, {"skew_s": 100}, {"skew_s": -100}, {"cuda": True}, {"capacity": 3}], ids=str)
def test_a_timeout_that_was_caught_has_no_part_in_a_later_hang(options):
    job = timed_out(**options)
    again = job.group(range(4), "default_pg")
    job.steps(4, group=again)
    assert outcome(job.verdict()) == HEALTHY
    job.post([1, 2, 3], group=again)
    job.wait(20)
    assert outcome(job.verdict()) == ("missing_rank", [0])
    assert earlier(job.verdict()) == [("missing_rank", [3])]


def test_a_mismatch_that_was_caught_is_closed_too():
    job = Sketch(3)
    job.wait(30)
    job.call([0, 1], waited_s=30, outcome=Outcome.TIMED_OUT)
    job.call([2], Op.BARRIER, waited_s=30, outcome=Outcome.TIMED_OUT)
    assert outcome(job.verdict()) == ("op_mismatch", [2])
    job.steps(2, group=job.group(range(3), "default_pg"))
    assert outcome(job.verdict()) == HEALTHY


@pytest.mark.parametrize("ending", [{"end": End.EXIT}, {"end": End.EXCEPTION, "flags": FileFlag.ENDED_BY_OWN_ERROR}])
def test_cleaning_up_after_a_timeout_is_no_recovery(ending):
    job = timed_out()
    job.steps(2, group=job.group(range(3), "savers"))
    job.end([0, 1, 2], end_code=1, **ending)
    assert outcome(job.verdict()) == ("missing_rank", [3])
    assert earlier(job.verdict()) == []


def test_a_heartbeat_thread_s_work_is_no_recovery():
    job = timed_out()
    job.steps(20, group=job.group(range(4), "heartbeat"), thread=2)
    assert outcome(job.verdict()) == ("missing_rank", [3])


@pytest.mark.parametrize("header", [{}, {"end": End.EXIT, "end_code": 1}], ids=["os._exit", "sys.exit"])
@pytest.mark.parametrize(("later_s", "expected"), [(0, ("missing_rank", [1])), (60, ("dead_rank", [0]))])
def test_the_main_thread_s_work_is_no_recovery_if_another_s_failure_ends_the_process(header, later_s, expected):
    job = Sketch(2)
    metrics = job.group(range(2), "metrics")
    job.wait(30)
    job.call([0], group=metrics, thread=2, waited_s=30, outcome=Outcome.TIMED_OUT)
    job.steps(20)
    job.wait(later_s)
    job.steps(1)
    job.end([0], **header)
    job.wait(0.1)
    job.signal([1])
    assert outcome(job.verdict()) == expected


def test_a_death_that_the_others_went_on_without_is_closed():
    job = Sketch(4)
    job.steps(2)
    job.fail([3])
    job.wait(0.1)
    job.call([0, 1, 2], outcome=Outcome.FAILED)
    assert outcome(job.verdict()) == ("dead_rank", [3])
    survivors = job.group(range(3), "survivors")
    job.steps(2, group=survivors)
    assert (outcome(job.verdict()), earlier(job.verdict())) == (HEALTHY, [("dead_rank", [3])])
    job.post([0, 2], group=survivors)
    job.wait(20)
    assert outcome(job.verdict()) == ("missing_rank", [1])


def test_a_crash_after_a_recovery_is_named():
    job = timed_out()
    job.steps(2, group=job.group(range(4), "default_pg"))
    job.wait(3)
    job.fail([1])
    job.wait(0.1)
    job.signal([0, 2, 3])
    assert outcome(job.verdict()) == ("dead_rank", [1])


def test_a_probe_that_was_left_pending_closes_no_cycle():
    job = Sketch(3)
    job.post([0, 2], group=job.group(range(3), "probe", timeout_s=3600))
    job.wait(5)
    job.steps(3)
    job.post([0, 1])
    job.wait(20)
    assert outcome(job.verdict()) == ("missing_rank", [2])


def test_a_stack_from_before_a_rank_s_last_operation_is_not_where_it_is():
    job = Sketch(2)
    job.main_is_at(1, "save_checkpoint")
    job.steps(3)
    job.freeze(1)
    job.post([0])
    job.wait(20)
    assert job.verdict().ranks[1].stack == ()


def test_a_stall_that_cleared_is_listed_with_its_time():
    job = Sketch(2)
    job.steps(2)
    said = {"kind": "missing_rank", "culprits": [1], "time_ns": 1_700_000_000 * 10**9, "last_record": 1}
    job.notes[0]["events"] = [said | {"event": "stall"}, "damaged", said | {"event": "cleared"}]
    verdict = json.loads(render_json(job.verdict()))
    assert verdict["earlier"] == [{"kind": "missing_rank", "culprits": [1], "time": "2023-11-14T22:13:20.000+00:00"}]
    assert (verdict["kind"], verdict["action"], verdict["time"]) == ("healthy", "none", None)


@pytest.mark.parametrize("given", [True, False], ids=["path", "FRNCCL_DIR"])
def test_the_attempts_before_an_elastic_restart_are_listed(tmp_path, monkeypatch, given):
    first, second = Sketch(2, name="run-1"), Sketch(2, name="run-2", pids=(2000, 2001))
    first.fail([1])
    first.signal([0])
    second.started_s = second.now_s = 10
    second.set_header(range(2), attempt=1)
    second.steps(2)
    first.write(tmp_path / "run-1")
    second.write(tmp_path / "run-2")
    monkeypatch.setenv("FRNCCL_DIR", str(tmp_path))
    verdict = frnccl.analyze(*[tmp_path] * given)
    assert (outcome(verdict), earlier(verdict)) == (HEALTHY, [("dead_rank", [1])])


def test_a_rank_that_dies_before_it_has_seen_its_recovery_complete_is_named():
    job = timed_out(cuda=True)
    again = job.group(range(4), "default_pg")
    job.wait(0.01)
    job.call([0, 2, 3], group=again)
    job.post([1], group=again, phase=Phase.QUEUED)
    job.end([1], observed=Observed.GONE)
    job.wait(0.1)
    job.post([0, 2, 3], group=again)
    job.wait(20)
    assert (outcome(job.verdict()), earlier(job.verdict())) == (("dead_rank", [1]), [("missing_rank", [3])])


def test_nobody_is_late_for_what_a_rank_runs_on_to_after_its_timeout():
    job = Sketch(3, cuda=True)
    hasty = job.group(range(2), "hasty")
    job.steps(3)
    job.wait(30)
    job.call([0], group=hasty, waited_s=30, outcome=Outcome.TIMED_OUT)
    job.wait(31)
    job.call([0], waited_s=30, outcome=Outcome.TIMED_OUT)
    assert outcome(job.verdict()) == ("missing_rank", [1])


def test_a_transfer_that_fails_as_it_is_posted_names_the_peer_that_had_died():
    job = Sketch(3)
    job.steps(3)
    job.end([1], observed=Observed.GONE)
    job.wait(2)
    job.call([0], Op.SEND, peer=1, flags=RecordFlag.ASYNC, outcome=Outcome.FAILED)
    job.wait(1)
    assert outcome(job.verdict()) == ("dead_rank", [1])


def test_a_rank_that_is_a_moment_late_is_not_named_beside_one_that_closed_the_group():
    job = Sketch(4)
    job.steps(3)
    job.call([0, 2], outcome=Outcome.FAILED)
    job.wait(0.1)
    run = job.run(asked=True)
    groups = run.traces[1].groups
    groups.update({uid: group._replace(state=GroupState.DESTROYED) for uid, group in groups.items()})
    assert outcome(analyze_run(run)) == ("missing_rank", [1])


def test_a_group_that_a_signal_handler_destroyed_later_is_not_why_an_operation_failed():
    job = Sketch(3, cuda=True)
    job.steps(3)
    job.wait(30)
    job.call([2], group=job.group(range(0, 3, 2), "pair"), waited_s=30, outcome=Outcome.TIMED_OUT)
    job.wait(1)
    job.call([2], outcome=Outcome.FAILED)
    job.wait(1)
    job.handle_signal([0, 1])
    job.wait(0.1)
    job.call([1], Op.DESTROY, seq=0)
    run = job.run()
    groups = run.traces[1].groups
    groups.update({uid: group._replace(state=GroupState.DESTROYED) for uid, group in groups.items()})
    assert outcome(analyze_run(run)) == ("missing_rank", [0])
