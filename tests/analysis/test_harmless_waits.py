"""Waits that accuse nobody: a listener's, one by design, one within its timeout, and one for a rank at work."""

import pytest
from jobgen.sketch import HEALTHY, Sketch, outcome

from frnccl.analyzer import analyze_run
from frnccl.trace.layout import GroupFlag, Op, Outcome, Phase

YEAR_S = 365 * 24 * 3600


@pytest.mark.parametrize("kind", [Op.RECV, Op.BROADCAST, Op.BARRIER])
@pytest.mark.parametrize("steps_since", [0, 2])
def test_a_listener_excuses_nothing_and_closes_no_cycle(kind, steps_since):
    job = Sketch(4)
    job.steps(2)
    job.post([1, 2, 3], kind, group=job.group(range(4), "control"), peer=-(kind == Op.BARRIER), thread=2)
    job.steps(steps_since)
    job.post([0, 1, 3])
    job.wait(20)
    assert outcome(job.verdict()) == ("missing_rank", [2])


def test_a_listener_is_no_stall_and_no_failure_when_its_peer_finishes():
    job = Sketch(3)
    control = job.group(range(3), "control")
    job.steps(2)
    job.post([1], Op.RECV, group=control, peer=0, thread=2)
    job.wait(60)
    assert outcome(analyze_run(job.run(), stall_known=True)) == HEALTHY
    job.exit([0])
    job.call([2], Op.RECV, group=control, peer=0, thread=2, waited_s=60, outcome=Outcome.FAILED)
    assert outcome(job.verdict()) == HEALTHY


def test_a_listener_that_times_out_first_does_not_take_the_blame_off_the_stuck_rank():
    job = Sketch(3)
    job.steps(2)
    job.post([0, 1])
    job.wait(20)
    job.call(
        [1, 2], Op.RECV, group=job.group(range(3), "control"), peer=0, thread=2, waited_s=30, outcome=Outcome.TIMED_OUT
    )
    assert outcome(job.verdict()) == ("missing_rank", [2])


def test_a_job_that_trains_in_a_worker_thread_is_followed_as_any_other():
    job = Sketch(3)
    job.steps(3, thread=2)
    job.post([0], Op.RECV, peer=1, thread=2)
    job.post([1], Op.RECV, peer=2, thread=2)
    job.wait(20)
    assert outcome(job.verdict()) == ("missing_rank", [2])


def test_a_background_save_that_the_main_threads_wait_for_is_a_hang():
    job = Sketch(3)
    job.post([0, 1], Op.BARRIER, group=job.group(range(3), "save"), thread=2)
    job.steps(2)
    job.wait(20)
    for rank in range(3):
        job.main_is_at(rank, "result", "/lib/python3.11/concurrent/futures/_base.py")
    assert outcome(job.verdict()) == ("missing_rank", [2])


@pytest.mark.parametrize("options", [{"timeout_s": YEAR_S}, {"flags": GroupFlag.IDLE_ALLOWED}], ids=str)
def test_a_server_may_idle_for_days_but_a_rank_behind_it_is_still_found(options):
    job = Sketch(3)
    job.post([1], Op.BROADCAST, group=job.group(range(2), "requests", **options), peer=0)
    job.wait(3 * 24 * 3600)
    assert (outcome(job.verdict()), job.verdict().warnings) == (HEALTHY, [])
    job.post([2], Op.RECV, peer=1)
    job.wait(20)
    assert outcome(job.verdict()) == ("missing_rank", [0])


@pytest.mark.parametrize("other_fault", ["stuck", "dead"])
def test_a_checkpoint_within_its_timeout_is_not_named_beside_a_fault(other_fault):
    job = Sketch(4)
    job.post([1], group=job.group(range(2), "patient", timeout_s=3600))
    job.wait(60)
    job.post([3], group=job.group(range(2, 4), "hasty"))
    if other_fault == "dead":
        job.fail([2])
    job.wait(20)
    assert job.verdict().culprits == [2]


def test_a_checkpoint_that_makes_another_group_time_out_is_named():
    job = Sketch(3)
    job.post([1], group=job.group(range(2), "patient", timeout_s=3600))
    job.wait(30)
    job.call([2], group=job.group(range(1, 3), "hasty"), waited_s=30, outcome=Outcome.TIMED_OUT)
    assert outcome(job.verdict()) == ("missing_rank", [0])


@pytest.mark.parametrize("thread", [1, 2], ids=["main", "background"])
@pytest.mark.parametrize("timeout_s", [4, 600])
def test_a_patient_wait_has_lasted_too_long_once_a_call_that_is_queued_behind_it_times_out(thread, timeout_s):
    job = Sketch(4, cuda=True)
    patient, hasty = job.group(range(4), "patient", timeout_s=36_000), job.group(range(4), "hasty", timeout_s=timeout_s)
    job.steps(3)
    job.post([0, 1, 3], group=patient, thread=thread)
    job.wait(timeout_s + 0.1)
    job.call([0], group=hasty, waited_s=timeout_s, outcome=Outcome.TIMED_OUT, phase=Phase.QUEUED)
    verdict = job.verdict()
    assert (*outcome(verdict), verdict.warnings) == ("missing_rank", [2], [])


def test_a_rank_that_keeps_completing_other_work_is_not_stuck():
    job = Sketch(3)
    trainers = job.group(range(2), "trainers")
    job.post([2], Op.RECV, peer=0)
    for _ in range(20):
        job.wait(1)
        job.call(group=trainers)
    assert outcome(job.verdict()) == HEALTHY
    job.wait(20)
    assert outcome(job.verdict()) == ("missing_rank", [0])


def test_creating_a_communicator_may_take_as_long_as_start_up():
    job = Sketch(2, cuda=True)
    job.set_header(range(2), startup_ms=120_000)
    job.post([0], phase=Phase.CONNECTING)
    job.wait(60)
    assert outcome(job.verdict()) == HEALTHY
    job.wait(70)
    assert outcome(job.verdict()) == ("missing_rank", [1])


def test_a_listeners_call_is_not_taken_for_the_way_that_a_stuck_rank_went():
    job = Sketch(3)
    requests = job.group(range(3), "requests")
    job.post([1, 2], Op.BROADCAST, group=requests, peer=0, thread=2, line=50)
    job.steps(5)
    job.post([0, 1])
    job.wait(20)
    assert [(finding.reason, finding.culprits) for finding in job.verdict().findings] == [("never_issued", (2,))]


@pytest.mark.parametrize(("timeout_s", "expected"), [(365 * 86400, HEALTHY), (600, ("straggler", [0]))])
def test_a_server_that_waits_for_requests_by_design_is_no_straggler(timeout_s, expected):
    job = Sketch(3)
    requests = job.group(range(3), "requests", timeout_s=timeout_s)
    for _ in range(20):
        job.wait(1)
        job.call([0], Op.BROADCAST, group=requests, peer=0)
        job.call([1, 2], Op.BROADCAST, group=requests, peer=0, waited_s=0.99)
        job.steps(1)
    assert outcome(job.verdict()) == expected


def test_a_call_past_a_timeout_that_has_left_the_ring_does_not_lead_to_a_rank_that_saves():
    job = Sketch(5)
    hasty, patient = job.group(range(2, 5), "hasty", timeout_s=6), job.group(range(2), "patient", timeout_s=3600)
    job.steps(3)
    job.post([1], group=patient)
    job.wait(6)
    job.call([3, 4], group=hasty, outcome=Outcome.TIMED_OUT, waited_s=6)
    first_ns = job.run().traces[3].process.failure_ns
    job.wait(7)
    job.call([3], Op.RECV, peer=1, outcome=Outcome.TIMED_OUT, waited_s=6)
    job.set_header([3], failure_ns=first_ns)
    run = job.run()
    run.traces[3].unfinished = run.traces[3].unfinished[1:]
    assert outcome(analyze_run(run)) == ("missing_rank", [2])
