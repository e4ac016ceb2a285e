import pytest
from jobgen.sketch import HEALTHY, Sketch, outcome

from frnccl.trace.layout import Digest, Op

HASHED = Digest.INPUT | Digest.OUTPUT


@pytest.mark.parametrize("odd", range(4))
def test_the_minority_is_named_wherever_its_file_comes(odd):
    job = Sketch(4)
    job.call([rank for rank in range(4) if rank != odd])
    job.call([odd], dtype=3)
    job.steps(3)
    assert outcome(job.verdict()) == ("dtype_mismatch", [odd])
    assert "completed without an error" in str(job.verdict())


def test_a_tie_shows_both_sides_and_names_nobody():
    job = Sketch(4)
    job.post([0, 1], shape=(16,))
    job.post([2, 3], shape=(12,))
    job.wait(20)
    (finding,) = job.verdict().findings
    assert (finding.kind, finding.culprits) == ("shape_mismatch", ())
    assert [(side.ranks, side.value) for side in finding.sides] == [((0, 1), "shape [16]"), ((2, 3), "shape [12]")]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((32,), HEALTHY), ((1, 4, 8), HEALTHY), ((2, 2, 8), HEALTHY), ((8, 4), ("shape_mismatch", [2]))],
)
def test_a_view_of_the_same_elements_is_allowed_and_a_transpose_is_not(shape, expected):
    job = Sketch(3)
    job.call([0, 1], shape=(4, 8))
    job.call([2], shape=shape)
    assert outcome(job.verdict()) == expected


def test_many_allowed_differences_do_not_hide_a_real_one():
    job = Sketch(3)
    for rows in range(2, 60):
        job.call([0, 1], shape=(rows, 8))
        job.call([2], shape=(rows * 8,))
    job.call([0, 2])
    job.call([1], reduction=4)
    assert outcome(job.verdict()) == ("arg_mismatch", [1])


def test_the_list_and_tensor_forms_of_a_collective_meet():
    job = Sketch(3)
    job.call([0], Op.ALL_GATHER)
    job.call([1, 2], Op.ALL_GATHER_INTO_TENSOR)
    assert outcome(job.verdict()) == HEALTHY


def test_independent_mismatches_are_all_found_and_the_earliest_gives_the_kind():
    job = Sketch(6, hosts=2, skew_s=-500)
    low, high = job.group(range(3), "low"), job.group(range(3, 6), "high")
    job.steps(2)
    job.call([0, 1], group=low)
    job.call([2], group=low, reduction=4)
    job.steps(100)
    job.call([3, 5], group=high)
    job.call([4], group=high, dtype=3)
    assert outcome(job.verdict()) == ("arg_mismatch", [2, 4])


def test_rings_that_wrapped_at_different_points_are_compared_where_they_overlap():
    job = Sketch(4, capacity=20)
    pair = job.group(range(2), "pair")
    for step in range(50):
        job.call([0, 1, 2], shape=(step + 1,))
        job.call([3], shape=(step + 1,), reduction=4 if step == 45 else 0)
        job.call(group=pair)
    assert outcome(job.verdict()) == ("arg_mismatch", [3])
    assert job.verdict().findings[0].operation.seq == 46


def test_one_pair_has_no_majority_but_a_rank_at_odds_with_two_peers_is_outvoted():
    job = Sketch(3)
    job.call([0], Op.SEND, peer=1)
    job.call([1], Op.RECV, peer=0, dtype=3)
    assert outcome(job.verdict()) == ("dtype_mismatch", [])
    job.call([1], Op.SEND, peer=2, dtype=3)
    job.call([2], Op.RECV, peer=1)
    assert outcome(job.verdict()) == ("dtype_mismatch", [1])


def test_a_collective_that_completed_on_one_rank_alone_is_found_after_a_clean_exit():
    job = Sketch(3)
    job.steps(2)
    job.call([0], Op.BROADCAST, peer=0)
    assert outcome(job.verdict()) == HEALTHY
    job.exit(range(3))
    assert outcome(job.verdict()) == ("op_mismatch", [0])


def test_results_that_differ_name_the_minority_and_the_first_operation():
    job = Sketch(3)
    for step in range(4):
        job.call([0, 2], digests=HASHED, output_digest=7)
        job.call([1], digests=HASHED, output_digest=7 + (step >= 2))
    (finding,) = job.verdict().findings
    assert (finding.kind, finding.culprits, finding.operation.seq) == ("data_mismatch", (1,), 3)


def test_results_that_rightly_differ_are_not_compared():
    job = Sketch(3)
    for rank in range(3):
        job.call([rank], Op.REDUCE_SCATTER_TENSOR, digests=HASHED, output_digest=rank + 1)
    assert outcome(job.verdict()) == HEALTHY


def test_a_receive_that_differs_from_its_send_names_the_receiver():
    job = Sketch(2)
    job.call([1], Op.SEND, peer=0, digests=Digest.INPUT, input_digest=5)
    job.call([0], Op.RECV, peer=1, digests=Digest.OUTPUT, output_digest=6)
    assert outcome(job.verdict()) == ("data_mismatch", [0])


def test_the_first_nan_names_the_rank_that_fed_it_in_and_not_those_that_passed_it_on():
    job = Sketch(3)
    job.steps(2, digests=HASHED)
    job.call([0, 1], digests=HASHED | Digest.NAN_OUTPUT)
    job.call([2], digests=HASHED | Digest.NAN_OUTPUT | Digest.NAN_INPUT)
    job.steps(2, digests=HASHED | Digest.NAN_OUTPUT | Digest.NAN_INPUT)
    (finding,) = job.verdict().findings
    assert (finding.kind, finding.culprits, finding.operation.seq) == ("data_mismatch", (2,), 3)


def test_an_overflow_that_a_loss_scaler_recovers_from_is_only_a_warning():
    job = Sketch(2)
    job.call([0], digests=HASHED | Digest.NAN_OUTPUT)
    job.call([1], digests=HASHED | Digest.NAN_OUTPUT | Digest.NAN_INPUT | Digest.INF_INPUT)
    job.steps(2, digests=HASHED)
    assert outcome(job.verdict()) == HEALTHY
    assert "loss scaler" in job.verdict().warnings[0]
