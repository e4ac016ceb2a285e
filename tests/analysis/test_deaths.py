import signal

import pytest
from jobgen.sketch import HEALTHY, Sketch, outcome

from frnccl.trace.layout import Device, End, FileFlag, Observed, Op, Outcome, Phase, Sender, Stage


@pytest.fixture(params=[0, 60, -60], ids=lambda skew: f"skew{skew}")
def job(request):
    job = Sketch(4, hosts=2, skew_s=request.param)
    job.steps(3)
    job.wait(0.1)
    return job


def test_the_ranks_that_the_launcher_stops_after_a_crash_are_not_blamed(job):
    job.fail([3])
    job.wait(0.1)
    job.post([0])
    job.signal([0, 1, 2])
    assert outcome(job.verdict()) == ("dead_rank", [3])
    assert "ValueError: corrupt sample" in str(job.verdict())


def test_the_ranks_whose_connections_break_are_not_blamed(job):
    job.end([2])
    job.wait(0.1)
    job.call([0, 3], outcome=Outcome.FAILED)
    job.fail([0, 3], "DistBackendError: Connection closed by peer")
    job.wait(0.1)
    job.signal([1])
    assert outcome(job.verdict()) == ("dead_rank", [2])
    assert job.verdict().waiting == [0, 3]


def test_an_error_from_an_unrecorded_group_is_an_echo_of_the_death(job):
    job.signal([1], signal.SIGSEGV, Sender.UNKNOWN)
    job.wait(0.01)
    job.fail([0, 2, 3], "RuntimeError: Connection closed by peer [10.0.0.1]:4000")
    assert outcome(job.verdict()) == ("dead_rank", [1])


def test_a_rank_that_raises_is_dead_though_its_interpreter_outlasts_the_timeout(job):
    job.fail([3])
    job.wait(30)
    job.call([0, 1, 2], waited_s=30, outcome=Outcome.TIMED_OUT)
    job.wait(5)
    job.end([3])
    assert outcome(job.verdict()) == ("dead_rank", [3])


def test_an_operation_that_the_program_aborted_before_it_carried_on_is_no_fault(job):
    job.call([0, 1, 2], outcome=Outcome.ABORTED)
    job.wait(1)
    job.call(group=job.group(range(3), "survivors"))
    job.exit(range(4))
    assert outcome(job.verdict()) == HEALTHY


def test_two_ranks_that_crash_together_are_both_named(job):
    job.fail([0])
    job.end([3])
    job.wait(0.2)
    job.signal([1, 2])
    assert outcome(job.verdict()) == ("dead_rank", [0, 3])


def test_a_launcher_that_stops_ranks_with_sigkill_does_not_make_them_culprits(job):
    job.end([0, 2, 3])
    job.wait(0.1)
    job.fail([1])
    assert outcome(job.verdict()) == ("dead_rank", [1])


def test_a_rank_that_is_killed_inside_the_operation_is_dead(job):
    job.post()
    job.end([2])
    job.wait(4)
    assert outcome(job.verdict()) == ("dead_rank", [2])


def test_an_early_exit_is_a_death_only_if_someone_needs_the_rank(job):
    job.exit([3])
    job.wait(20)
    assert outcome(job.verdict()) == HEALTHY
    job.post([0, 1, 2])
    assert outcome(job.verdict()) == ("dead_rank", [3])


@pytest.mark.parametrize("ending", ["signal", "exit", "end"])
def test_a_missing_rank_that_the_launcher_then_stops_is_missing(job, ending):
    job.wait(8)
    job.call([0, 1, 2], waited_s=8, outcome=Outcome.TIMED_OUT)
    job.fail([0, 1, 2], "DistBackendError: timed out")
    job.wait(1)
    getattr(job, ending)([3])
    assert outcome(job.verdict()) == ("missing_rank", [3])


def test_a_frozen_rank_is_missing(job):
    job.freeze(3)
    job.post([0, 1, 2])
    job.wait(20)
    job.signal([0, 1, 2])
    assert outcome(job.verdict()) == ("missing_rank", [3])
    assert job.verdict(sightings={3: Observed.GONE}).ranks[3].state == "frozen"


def test_killing_a_victim_of_a_hang_does_not_make_it_a_culprit(job):
    job.post([0, 1, 2])
    job.wait(60)
    job.end([0])
    job.wait(0.2)
    job.signal([1, 2, 3])
    assert outcome(job.verdict()) == ("missing_rank", [3])


def test_a_hang_that_is_ended_before_the_stall_threshold_is_still_explained(job):
    job.post([0, 1, 2])
    job.wait(4)
    job.end(range(4))
    assert outcome(job.verdict(sightings=dict.fromkeys(range(4), Observed.GONE))) == ("missing_rank", [3])


def test_a_job_that_is_stopped_from_outside_is_healthy_though_connections_break(job):
    job.signal([0])
    job.wait(0.01)
    job.call([1], outcome=Outcome.FAILED)
    job.post([2])
    job.signal([1, 2, 3])
    assert outcome(job.verdict()) == HEALTHY
    assert "stopped from outside" in job.verdict().warnings[0]


def test_a_host_that_alone_is_stopped_is_named(job):
    job.signal([2, 3])
    job.wait(0.1)
    job.call([0, 1], outcome=Outcome.FAILED)
    job.wait(1)
    job.fail([0, 1], "DistBackendError: Connection closed by peer")
    assert outcome(job.verdict()) == ("dead_rank", [2, 3])


def test_a_rank_that_another_process_stops_is_named(job):
    job.signal([1], sender=Sender.OTHER)
    job.wait(0.1)
    job.signal([0, 2, 3])
    assert outcome(job.verdict()) == ("dead_rank", [1])


def test_a_rank_that_a_mismatch_aborts_is_innocent(job):
    job.post([0])
    job.post([1], shape=(8,))
    job.signal([0], signal.SIGABRT, Sender.SELF)
    job.wait(0.1)
    job.call([2, 3], outcome=Outcome.FAILED)
    job.signal([1, 2, 3])
    assert outcome(job.verdict()) == ("shape_mismatch", [1])


def test_an_error_with_no_death_is_the_transport_s(job):
    job.post([0, 1, 2])
    job.call([3], outcome=Outcome.FAILED)
    job.wait(1)
    job.fail([3], "DistBackendError: NCCL error")
    job.wait(0.1)
    job.signal([0, 1, 2])
    assert outcome(job.verdict()) == ("transport", [])


def test_a_rank_that_crashes_before_it_has_seen_its_device_finish_is_dead_and_not_stalled():
    job = Sketch(3, cuda=True)
    job.steps(3)
    job.post([2], Op.RECV, peer=1, phase=Phase.QUEUED)
    job.wait(5)
    job.call([1], Op.SEND, peer=2)
    job.wait(0.1)
    job.signal([2], number=signal.SIGSEGV, sender=Sender.SELF)
    job.post([0, 1])
    job.wait(20)
    assert outcome(job.verdict()) == ("dead_rank", [2])


def test_a_transfer_that_a_dead_rank_left_unanswered_is_told_as_its_peer_s(job):
    job.fail([2])
    job.post([1], Op.SEND, peer=2)
    job.wait(20)
    assert "before it answered rank 1's send #1 to rank 2" in str(job.verdict())


@pytest.mark.parametrize("needed", [False, True])
def test_a_rank_that_leaves_before_it_has_seen_its_device_finish_is_missed_only_if_it_is_needed(needed):
    job = Sketch(3, cuda=True)
    job.steps(3)
    job.post([0], phase=Phase.QUEUED)
    job.call([1, 2])
    job.end([0], observed=Observed.GONE)
    job.post([1, 2] * needed)
    job.wait(20)
    assert outcome(job.verdict()) == (("dead_rank", [0]) if needed else HEALTHY)


@pytest.mark.parametrize(("flags", "expected"), [(FileFlag.IGNORES_SIGTERM, ("dead_rank", [2])), (0, HEALTHY)])
def test_a_rank_that_vanished_first_is_named_if_the_rest_could_only_be_stopped_by_sigkill(job, flags, expected):
    job.end([2], observed=Observed.GONE)
    job.wait(30)
    job.end([0, 1, 3], observed=Observed.GONE, flags=flags)
    assert outcome(job.verdict()) == expected


def test_an_exception_is_shown_though_the_fault_is_a_call_from_an_exit_handler(job):
    job.fail([2], "KeyError: 'label'")
    job.post([2], Op.BARRIER, line=99)
    job.post([0, 1, 3])
    job.wait(20)
    job.main_is_at(2, "barrier", message="KeyError: 'label'", uncaught=True)
    assert outcome(job.verdict()) == ("op_mismatch", [2])
    assert "rank 2 raised KeyError: 'label'" in str(job.verdict())


@pytest.mark.parametrize("alone", [False, True])
def test_a_preempted_job_that_is_killed_while_one_rank_saves_is_healthy(job, alone):
    job.handle_signal(range(4))
    job.steps(1)
    job.post([1, 2, 3], Op.BARRIER)
    job.wait(30)
    job.end([0] if alone else range(4), observed=Observed.GONE)
    job.wait(20)
    assert outcome(job.verdict()) == (("dead_rank", [0]) if alone else HEALTHY)


def test_ranks_that_all_leave_before_they_have_seen_their_devices_finish_are_healthy():
    job = Sketch(4, cuda=True)
    job.steps(3)
    job.post([1, 2, 3], phase=Phase.QUEUED)
    job.call([0])
    job.end([1, 2, 3], observed=Observed.GONE)
    job.wait(5)
    job.end([0], observed=Observed.GONE)
    assert outcome(job.verdict()) == HEALTHY


def test_an_interrupted_job_is_healthy_while_its_ranks_are_still_leaving(job):
    job.handle_signal(range(4), number=signal.SIGINT, sender=Sender.OTHER)
    job.wait(0.1)
    job.call([0], outcome=Outcome.FAILED, waited_s=0.2)
    job.exit([1])
    verdict = job.verdict(asked=True)
    assert outcome(verdict) == HEALTHY
    assert "stopped from outside" in str(verdict)


@pytest.mark.parametrize("is_in_handler", [True, False])
def test_a_mismatch_is_dismissed_only_if_it_came_after_the_request_to_stop(job, is_in_handler):
    job.post([0, 1, 2])
    job.post([3] * (not is_in_handler), Op.BARRIER, line=99)
    job.wait(0.1)
    job.handle_signal(range(4))
    job.wait(0.1)
    job.post([3] * is_in_handler, Op.BARRIER, line=99)
    job.wait(30)
    job.end(range(4), observed=Observed.GONE)
    assert outcome(job.verdict()) == (HEALTHY if is_in_handler else ("op_mismatch", [3]))


def test_a_rank_that_is_killed_after_a_signal_that_the_job_outlived_is_named(job):
    job.handle_signal(range(4), number=signal.SIGUSR1, sender=Sender.OTHER)
    job.steps(20)
    job.end([3], observed=Observed.GONE)
    job.wait(0.2)
    job.exit([0, 1, 2])
    assert outcome(job.verdict()) == ("dead_rank", [3])


def test_handlers_whose_calls_disagree_after_a_crash_add_no_culprit(job):
    job.fail([1])
    job.wait(0.1)
    job.handle_signal([0, 2, 3])
    job.wait(0.1)
    job.post([0], Op.BROADCAST, peer=0)
    job.post([2, 3], Op.BARRIER)
    job.wait(20)
    assert outcome(job.verdict()) == ("dead_rank", [1])


def test_a_rooted_collective_that_a_dead_rank_missed_is_not_told_as_a_transfer(job):
    job.fail([2])
    job.post([0, 1, 3], Op.BROADCAST, peer=0)
    job.wait(20)
    assert "before broadcast #4" in str(job.verdict())


def test_ranks_that_exit_with_an_error_after_another_has_raised_only_follow_it(job):
    job.fail([1])
    job.wait(0.2)
    job.exit([0, 2, 3], 1)
    assert outcome(job.verdict()) == ("dead_rank", [1])


def test_an_exit_does_not_follow_the_error_of_an_unrecorded_wait_that_it_broke(job):
    error = "RuntimeError: Connection closed by peer"
    job.end([1], end=End.EXCEPTION, end_message=error, flags=FileFlag.ENDED_BY_UNRECORDED_WAIT)
    job.wait(2)
    job.exit([0], 1)
    job.wait(0.1)
    job.signal([2, 3])
    assert 0 in job.verdict().culprits


HANDLERS_CALLS = {
    "another operation": lambda job: job.post([0], Op.BARRIER, line=50),
    "the same": lambda job: job.post([0], line=50),
    "another group": lambda job: job.post([0], group=job.group(range(2), "pair"), line=50),
    "on the CPU": lambda job: job.post([0], Op.ALL_GATHER, device=Device.CPU, line=50),
    "destroy": lambda job: job.call([0], Op.DESTROY, line=50, waited_s=0, seq=0),
    "a receive": lambda job: job.post([0], Op.RECV, peer=1, line=50),
}


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("call", HANDLERS_CALLS)
@pytest.mark.parametrize("ending", ["timeout", "cancelled"])
def test_a_stuck_rank_is_missing_whatever_its_signal_handler_calls(size, call, ending):
    job, others = Sketch(size, cuda=True), range(1, size)
    job.steps(3)
    job.wait(60)
    if ending == "timeout":
        job.call(others, waited_s=60, outcome=Outcome.TIMED_OUT)
        job.end(others, end=End.AFTER_FAILURE, end_code=1)
        job.wait(0.1)
        job.handle_signal([0])
    else:
        job.post(others)
        job.wait(60)
        job.handle_signal(range(size))
    job.wait(0.01)
    HANDLERS_CALLS[call](job)
    job.wait(30)
    job.end([0] if ending == "timeout" else range(size))
    verdict = job.verdict()
    assert (*outcome(verdict), verdict.findings[0].reason) == ("missing_rank", [0], "woken_by_a_signal")


def test_a_rank_that_is_killed_in_a_long_wait_is_mentioned_beside_the_one_that_it_waited_for(job):
    job.post([1, 2, 3])
    job.wait(60)
    job.end([1])
    job.wait(0.1)
    job.signal([0, 2, 3])
    verdict = job.verdict()
    assert outcome(verdict) == ("missing_rank", [0])
    assert [text.partition(",")[0] for text in verdict.warnings] == ["rank 1 vanished"]


@pytest.mark.parametrize("cut_short", [[], [1, 2]])
@pytest.mark.parametrize("asked", [[], [0]])
def test_ranks_that_all_choose_one_error_status_are_not_blamed(job, cut_short, asked):
    job.handle_signal(asked, sender=Sender.OTHER)
    job.steps(2)
    job.exit({0, 1, 2, 3}.difference(cut_short), 75)
    job.wait(0.1)
    job.end(cut_short, end=End.SIGNAL, end_code=signal.SIGTERM, end_sender=Sender.LAUNCHER, stage=Stage.EXITING)
    assert outcome(job.verdict()) == HEALTHY
    assert job.verdict().warnings == ["the ranks finished their operations, and then exited together with status 75"]


@pytest.mark.parametrize("rest", ["exits 0", "is told to", "is at work"])
def test_ranks_whose_error_status_the_rest_did_not_choose_are_named(job, rest):
    job.exit([1, 2], 1)
    job.wait(1)
    if rest == "is at work":
        job.signal([0, 3])
    else:
        job.handle_signal([0, 3] * (rest == "is told to"))
        job.wait(0.1)
        job.exit([0, 3], int(rest == "is told to"))
    assert outcome(job.verdict()) == ("dead_rank", [1, 2])


def test_preempted_ranks_that_leave_by_os_exit_between_two_heartbeats_are_healthy():
    job = Sketch(4, cuda=True)
    job.steps(3)
    job.end([2, 3], observed=Observed.GONE)  # Their last heartbeats.
    job.wait(0.05)
    job.handle_signal(range(4), sender=Sender.OTHER)
    job.wait(0.05)
    job.end([1], observed=Observed.GONE)
    job.call([0, 1, 2])
    job.post([3])
    job.call([0])
    job.post([1, 2, 3])
    job.wait(2)
    job.end([0], observed=Observed.GONE)
    assert outcome(job.verdict()) == HEALTHY
