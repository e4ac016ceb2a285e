"""A trainer and an inference engine, joined by a side group that has a store of its own."""

from dataclasses import replace

import pytest
from jobgen.sketch import HEALTHY, Sketch, outcome

import frnccl
from frnccl.analyzer import analyze_run
from frnccl.trace.layout import End, FileFlag, Observed, Op


class Worlds:
    def __init__(self, folder):
        self.trainer = Sketch(3, name="run-1-trainer", pids=(10, 11, 12))
        self.engine = Sketch(2, name="run-2-engine", pids=(20, 21))
        self.bridge = Sketch(3, name="run-3-bridge", pids=(20, 21, 11))
        self._folder = folder
        self._all = {"run-1": self.trainer, "run-2": self.engine, "run-3": self.bridge}
        for number, world in enumerate(self._all.values()):
            world.started_s = number / 10
            world.steps(2)

    def verdict(self, after_s=20):
        for name, world in self._all.items():
            world.wait(after_s)
            world.write(self._folder / name)
        return frnccl.analyze()


@pytest.fixture
def worlds(tmp_path, monkeypatch):
    monkeypatch.setenv("FRNCCL_DIR", str(tmp_path))
    return Worlds(tmp_path)


def test_a_healthy_job_is_described_by_its_first_world(worlds):
    verdict = worlds.verdict()
    assert (outcome(verdict), verdict.world, verdict.warnings) == (HEALTHY, "run-1-trainer", [])


def test_a_wait_is_followed_from_the_side_group_into_the_trainer(worlds):
    worlds.bridge.post([0, 1], Op.BROADCAST, peer=2)
    worlds.trainer.post([0, 1])
    verdict = worlds.verdict()
    assert (outcome(verdict), verdict.world, verdict.waiting) == (("missing_rank", [2]), "run-1-trainer", [0, 1])


def test_a_wait_is_followed_from_the_trainer_into_the_engine(worlds):
    worlds.trainer.post([0, 2])
    worlds.bridge.post([2], Op.BROADCAST, peer=2)
    worlds.engine.post([1])
    verdict = worlds.verdict()
    assert (outcome(verdict), verdict.findings[0].world) == (("missing_rank", [0]), "run-2-engine")
    assert (verdict.world_size, verdict.ranks[0].pid) == (2, 20)


def test_a_process_that_holds_up_two_worlds_is_named_by_its_rank_in_its_own(worlds):
    worlds.bridge.post([0, 1], Op.BROADCAST, peer=2)
    worlds.trainer.post([0, 2])
    verdict = worlds.verdict()
    assert (outcome(verdict), verdict.ranks[1].state) == (("missing_rank", [1]), "alive")


def test_a_process_that_holds_up_only_the_side_group_is_named_there(worlds):
    worlds.bridge.post([0, 1], Op.BROADCAST, peer=2)
    verdict = worlds.verdict()
    assert (outcome(verdict), verdict.world, verdict.ranks[2].pid) == (("missing_rank", [2]), "run-3-bridge", 11)


def test_a_trainer_that_is_preempted_is_healthy_though_the_engine_waits_on(worlds):
    worlds.bridge.post([0, 1], Op.BROADCAST, peer=2)
    worlds.trainer.signal(range(3))
    worlds.bridge.signal([2])
    assert outcome(worlds.verdict()) == HEALTHY


def test_an_engine_that_was_shut_down_excuses_no_later_hang_of_the_trainer(worlds):
    worlds.engine.signal(range(2))
    worlds.bridge.signal(range(2))
    worlds.trainer.wait(5)
    worlds.trainer.post([0, 1])
    assert outcome(worlds.verdict()) == ("missing_rank", [2])


def test_a_side_world_alone_does_not_blame_a_rank_that_was_stopped_with_its_own_job(worlds):
    worlds.bridge.post([0, 1], Op.BROADCAST, peer=2)
    worlds.bridge.wait(20)
    worlds.bridge.handle_signal([2])
    worlds.bridge.end([2], end=End.EXIT, flags=FileFlag.SIDE_WORLD)
    assert outcome(worlds.bridge.verdict(asked=True)) == ("undecided", [])


def test_a_side_worlds_peer_is_not_dead_because_its_traces_are_elsewhere(worlds, tmp_path):
    worlds.bridge.post([0, 1], Op.BROADCAST, peer=2)
    worlds.verdict()
    for path in [*tmp_path.glob("run-1/*"), *tmp_path.glob("run-3/rank2-*")]:
        path.unlink()
    assert outcome(frnccl.analyze()) == ("undecided", [])


def test_a_side_worlds_failure_stands_though_the_dead_ranks_traces_are_lost(worlds, tmp_path):
    worlds.bridge.wait(1)
    said = {"event": "failure", "kind": "dead_rank", "culprits": [2], "last_record": 1}
    worlds.bridge.notes[0]["events"] = [said | {"time_ns": worlds.bridge.run().traces[0].process.heartbeat_ns}]
    for world in (worlds.engine, worlds.bridge):
        world.signal([0, 1])
    worlds.verdict()
    for path in [*tmp_path.glob("run-1/*"), *tmp_path.glob("run-3/rank2-*")]:
        path.unlink()
    assert outcome(frnccl.analyze()) == ("dead_rank", [2])


@pytest.mark.parametrize("in_the_bridge_too", [True, False])
@pytest.mark.parametrize("by_default", [True, False])
def test_worlds_stay_linked_when_the_process_between_them_has_lost_its_traces(
    worlds, tmp_path, by_default, in_the_bridge_too
):
    worlds.bridge.set_header(range(3), flags=FileFlag.SIDE_WORLD)
    worlds.trainer.post([0])
    worlds.trainer.fail([2])
    worlds.verdict()
    for path in [*tmp_path.glob("run-1/rank1-*"), *list(tmp_path.glob("run-3/rank2-*")) * in_the_bridge_too]:
        path.unlink()
    verdict = frnccl.analyze() if by_default else frnccl.analyze(tmp_path)
    assert (outcome(verdict), verdict.world) == (("dead_rank", [2]), "run-1-trainer")


@pytest.mark.parametrize(("later", "kind"), [([], "healthy"), ([0, 2], "dead_rank")], ids=["job", "rank"])
def test_a_job_whose_traces_all_end_before_the_other_job_s_has_no_culprit(worlds, later, kind):
    """It was killed as a whole, or copied first. By now no process is left."""
    worlds.bridge.post([0, 1], Op.BROADCAST, peer=2)
    worlds.trainer.end(range(3))
    worlds.bridge.end([2])
    runs = []
    for world, ranks in ((worlds.trainer, later), (worlds.engine, [0, 1]), (worlds.bridge, [0, 1])):
        world.wait(2.5)
        world.end(ranks)
        runs.append(world.run(sightings=dict.fromkeys(range(world.size), Observed.GONE)))
    assert analyze_run(replace(runs[0], other_worlds=tuple(runs[1:]))).kind == kind
