"""A seeded sample of the random jobs that `python -m tests.lifelike` runs by the hundred."""

from tests.lifelike import generated, runner
from tests.lifelike.plan import random_plan
from tests.lifelike.score import Grade

# Between them, these have a death, a hang and a healthy stop, on jobs with signal handlers, threads and a side world.
REAL_SEEDS = (92, 105, 116)
# The rare ones: copies made just as a harmless stall ends, a flipped kind of ending, and a flipped offset.
GENERATED_SEEDS = (*range(150), 24198, 30723, 34739, 37020)


def test_no_generated_job_gets_an_innocent_rank_named_and_nearly_all_are_exact(tmp_path):
    scores = [(score, spec) for spec, score, _ in generated.run_all(GENERATED_SEEDS, tmp_path)]
    assert [(score.why, spec) for score, spec in scores if score.grade == Grade.WRONG] == []
    assert sum(score.grade == Grade.EXACT for score, _ in scores) >= 0.95 * len(scores)


def test_real_jobs_get_their_exact_verdicts(platforms, tmp_path):
    plans = [random_plan(seed, devices=("cpu",)) for seed in REAL_SEEDS]
    results = runner.run_all(platforms, plans, tmp_path, at_once=len(plans))
    assert {plan.seed: score.why for plan, score, _ in results} == dict.fromkeys(REAL_SEEDS, "")
