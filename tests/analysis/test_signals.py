"""Jobs that handle signals, and ranks that raise."""

import signal

import pytest
from jobgen.sketch import HEALTHY, Sketch, outcome

from frnccl.trace.layout import Op, Outcome, Sender

ANSWERS = {
    "exits 0": lambda job, ranks: job.exit(ranks),
    "exits 1": lambda job, ranks: job.exit(ranks, 1),
    "raises": lambda job, ranks: job.fail(ranks, "Preempted: time is up"),
    "is killed later": lambda job, ranks: (job.wait(30), job.end(ranks)),
}


@pytest.fixture(params=[0, 60], ids=lambda skew: f"skew{skew}")
def job(request):
    job = Sketch(4, hosts=2, skew_s=request.param)
    job.steps(3)
    job.wait(0.1)
    return job


@pytest.mark.parametrize("answer", ANSWERS)
def test_the_rank_that_was_killed_first_is_named_whatever_the_handlers_do(job, answer):
    job.end([2])
    job.wait(0.3)
    job.handle_signal([0, 1, 3])
    ANSWERS[answer](job, [0, 1, 3])
    assert outcome(job.verdict()) == ("dead_rank", [2])


@pytest.mark.parametrize("answer", ANSWERS)
def test_a_job_that_is_preempted_during_a_checkpoint_is_healthy(job, answer):
    job.post([1, 2, 3])
    job.wait(5)
    job.handle_signal(range(4))
    ANSWERS[answer](job, [0])
    job.wait(30)
    job.end([1, 2, 3])
    assert outcome(job.verdict()) == HEALTHY
    assert "stopped from outside" in job.verdict().warnings[0]


def test_ranks_that_finish_a_different_number_of_steps_after_the_signal_are_healthy(job):
    job.handle_signal(range(4))
    job.wait(5)
    job.steps(1)
    job.exit([0, 1], 1)
    job.wait(0.1)
    job.call([2, 3], outcome=Outcome.FAILED)
    job.fail([2, 3], "DistBackendError: Connection closed by peer")
    assert outcome(job.verdict()) == HEALTHY


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
@pytest.mark.parametrize("raisers", [4, 3])
def test_ranks_that_finish_their_step_and_then_leave_by_an_exception_are_healthy(job, number, raisers):
    job.handle_signal(range(4), number)
    job.wait(5)
    job.steps(1)
    job.fail(range(raisers), "Preempted: time is up")
    job.wait(1)
    job.signal(range(raisers, 4))
    assert outcome(job.verdict()) == HEALTHY
    assert "Preempted: time is up" in job.verdict().warnings[0]


def test_errors_that_follow_a_kill_are_no_answer_to_an_earlier_signal(job):
    job.handle_signal(range(4), signal.SIGUSR1)
    job.steps(3)
    job.end([2])
    job.wait(0.1)
    job.call([0, 1, 3], outcome=Outcome.FAILED)
    job.fail([0, 1, 3], "DistBackendError: Connection closed by peer")
    assert outcome(job.verdict()) == ("dead_rank", [2])


@pytest.mark.parametrize("sender", [Sender.LAUNCHER, Sender.OTHER])
@pytest.mark.parametrize("signalled", [2, 3])
def test_a_rank_that_answered_just_before_its_own_signal_was_not_left_behind(job, sender, signalled):
    job.post([3])
    job.signal(range(signalled), sender=sender)
    assert outcome(job.verdict(asked=True)) == HEALTHY


def test_waits_that_only_grew_while_the_launcher_stopped_the_rest_accuse_nobody(job):
    job.fail([3])
    job.wait(2)
    job.handle_signal([0, 1, 2])
    job.post([0], Op.RECV, peer=1)
    job.wait(29)
    job.end([0, 1, 2])
    assert outcome(job.verdict()) == ("dead_rank", [3])


def test_a_rank_that_was_preempted_and_left_behind_excuses_no_later_hang(job):
    job.signal([3], sender=Sender.OTHER)
    job.wait(0.1)
    job.call([0, 1, 2], outcome=Outcome.ABORTED)
    job.wait(5)
    survivors = job.group(range(3), "survivors")
    job.steps(2, group=survivors)
    job.post([0, 2], group=survivors)
    job.wait(20)
    assert outcome(job.verdict()) == ("missing_rank", [1])


def test_a_rank_that_alone_is_signalled_is_named_though_it_exits_0(job):
    job.handle_signal([1], sender=Sender.OTHER)
    job.exit([1])
    job.wait(0.1)
    job.call([0, 2, 3], outcome=Outcome.FAILED)
    assert outcome(job.verdict()) == ("dead_rank", [1])
    assert "It had been sent SIGTERM" in str(job.verdict())


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
@pytest.mark.parametrize("steps", [0, 3])
def test_a_signal_that_the_job_shrugged_off_excuses_no_later_hang(job, number, steps):
    job.handle_signal(range(4), number)
    job.steps(steps)
    job.wait(8)
    job.call([0, 1, 2], waited_s=8, outcome=Outcome.TIMED_OUT)
    job.wait(1)
    job.exit(range(4), 1)
    assert outcome(job.verdict()) == ("missing_rank", [3])


def test_a_signal_that_the_job_shrugged_off_excuses_no_later_crash(job):
    job.handle_signal(range(4), signal.SIGUSR1)
    job.steps(3)
    job.wait(1)
    job.fail([2])
    job.wait(0.1)
    job.signal([0, 1, 3])
    assert outcome(job.verdict()) == ("dead_rank", [2])


@pytest.mark.parametrize("error", ["ConnectionResetError: Connection reset by peer", "RuntimeError: NCCL error"])
def test_an_exception_is_the_rank_s_own_whatever_its_text(job, error):
    job.fail([2], error)
    job.wait(0.05)
    job.call([0, 1, 3], outcome=Outcome.FAILED)
    job.fail([0, 1, 3], "DistBackendError: Connection reset by peer")
    assert outcome(job.verdict()) == ("dead_rank", [2])


def test_an_exception_is_shown_though_a_finally_block_keeps_the_process_up(job):
    job.main_is_at(2, "close_logger", message="ValueError: bad sample")
    job.post([0, 1, 3])
    job.wait(20)
    assert outcome(job.verdict()) == ("missing_rank", [2])
    assert "ValueError: bad sample" in str(job.verdict())
