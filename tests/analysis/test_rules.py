"""One small job for each rule in the table, which that rule and no earlier one must explain."""

import ast
import signal
from dataclasses import replace
from pathlib import Path

import pytest
from jobgen.sketch import Sketch

from frnccl import analysis
from frnccl.analysis.hang.rules import RULES
from frnccl.analysis.pipeline import diagnose
from frnccl.report import phrases
from frnccl.report.phrases import FACTS, REASONS
from frnccl.report.verdict import put_into_words
from frnccl.trace.layout import Device, FileFlag, Op, Outcome, Phase, RecordFlag
from frnccl.trace.view import TraceView

EXAMPLES = {}


def example(culprits, says, size=4, **options):
    """Registers a function, named after its rule, that plays a fault into a healthy job. It may return the run."""

    def register(play):
        EXAMPLES[play.__name__] = play, size, options, culprits, says
        return play

    return register


def pipeline(job, steps):
    for _ in range(steps):
        for stage in range(job.size - 1):
            job.transfer(stage, stage + 1)
        job.steps(1)


@example([3], "ECC", cuda=True)
def gpu_error(job):
    job.fail([3], "AcceleratorError: CUDA error: uncorrectable ECC error encountered")


@example([3], "memory", cuda=True)
def nccl_out_of_memory(job):
    job.fail([3], "DistBackendError: unhandled cuda error: Cuda failure 2 'out of memory'")


@example([3], "device-side assert", cuda=True)
def kernel_error(job):
    job.fail([3], "AcceleratorError: CUDA error: device-side assert triggered")


@example([3], "NVLink", cuda=True)
def nvlink_error(job):
    job.fail([3], "AcceleratorError: CUDA error: uncorrectable NVLink error detected during the execution")


@example([3], "unspecified launch failure", cuda=True)
def cuda_error(job):
    job.fail([3], "AcceleratorError: CUDA error: unspecified launch failure")


@example([3], "had its GPU fail", cuda=True)
def gpu_failed(job):
    gpu = {"index": 3, "uuid": "GPU-3", "bus_id": "0000:04:00.0"}
    job.notes[3] = {"gpu": gpu, "hardware": {"taken_ns": 1, "gpus": [{"bus_id": gpu["bus_id"], "lost": True}]}}
    job.post()


@example([0], "exited with status 0", cuda=True, hosts=2)
def left_before_delivery(job):
    not_delivered(job)
    job.exit([0])


@example([], "node1", cuda=True, hosts=2)
def not_delivered(job):
    job.call([0], Op.SEND, peer=3)
    job.post([3], Op.RECV, peer=0)


@example([0], "finished without answering", size=2)
def skipped_answer(job):
    pipeline(job, 4)
    job.steps(2)
    job.post([1], Op.RECV, peer=0, line=30)
    job.exit([0])


@example([1], "where earlier steps had recv from rank 0", size=3)
def unusual_transfer(job):
    pipeline(job, 3)
    job.post([1], Op.RECV, peer=2, line=30)


@example([0], "which no peer answered", size=3)
def unexpected_transfer(job):
    job.post([0], Op.RECV, peer=2)
    job.exit([1, 2])


@example([0], "after ranks 1, 2, 3 had finished")
def issued_after_others_finished(job):
    job.post([0])
    job.exit([1, 2, 3])


@example([3], "exited with status 0, before all_reduce")
def exited_early(job):
    job.exit([3])
    job.post([0, 1, 2])


@example([3], "out-of-memory killer")
def vanished(job):
    job.end([3])
    job.post([0, 1, 2])


@example([3], "died of SIGSEGV")
def crashed(job):
    job.signal([3], signal.SIGSEGV)


@example([], "Read that job's own verdict", size=2)
def stopped_with_its_job(job):
    trainer = Sketch(4, name="trainer")
    trainer.started_s = -1
    job.post([1])
    for world in (job, trainer):
        world.wait(20)
        world.handle_signal([0])
        world.signal([0])
    return job.run(asked=True, name="run", other_worlds=(trainer.run(without=[1, 2, 3], partial=True, name="trainer"),))


@example([], "which aborted in another job", size=2)
def aborted_in_its_job(job):
    job.post([1])
    job.wait(1)
    job.signal([0], number=signal.SIGABRT)
    job.set_header([0], flags=FileFlag.SIDE_WORLD)


@example([], "when both jobs were stopped", size=2)
def stopped_with_its_waiters(job):
    run = stopped_with_its_job(job)
    job.handle_signal([1])
    return job.run(asked=True, name="run", other_worlds=run.other_worlds)


@example([3], "raised ValueError: bad {sample}, and never issued")
def raised_and_lives_on(job):
    job.main_is_at(3, "_shutdown", message="ValueError: bad {sample}\nat data.py:3 in load", uncaught=True)
    job.post([0, 1, 2])


@example([3], "never answered rank 0's recv #1 from rank 3")
def never_answered(job):
    job.post([0], Op.RECV, peer=3)


@example([3], "its next call only after SIGTERM: barrier")
def woken_by_a_signal(job):
    job.wait(30)
    job.call([0, 1, 2], waited_s=30, outcome=Outcome.TIMED_OUT)
    job.wait(2)
    job.handle_signal([3])
    job.wait(0.01)
    job.post([3], Op.BARRIER)


@example([3], "only after it had timed out")
def issued_too_late(job):
    job.wait(30)
    job.call([0, 1, 2], waited_s=30, outcome=Outcome.TIMED_OUT)
    job.wait(2)
    job.post([3])


@example([3], "never issued all_reduce #1")
def never_issued(job):
    job.post([0, 1, 2])


@example([], "no usable trace says where rank 3 stood")
def traces_lacking(job):
    job.post([0, 1, 2])
    job.wait(20)
    return job.run(without=[3], partial=True)


@example([3], "gave no answer")
def no_answer(job):
    job.post([0, 1, 2])
    job.wait(20)
    return job.run(without=[3], asked=True)


@example([3], "left no trace")
def no_trace(job):
    job.post([0, 1, 2])
    job.wait(20)
    return job.run(without=[3])


@example([3], "froze in all_reduce")
def froze_inside(job):
    job.post()
    job.freeze(3)


@example([], "its dump may be older", cuda=True)
def older_dump(job):
    job.call([0, 1, 2])
    job.post([3])
    run = job.run()
    views = {rank: TraceView(trace) for rank, trace in run.traces.items()}
    for view in views.values():
        view.process = None  # As in a stock dump.
    return replace(run, traces=views)


@example([], "no device has come to", cuda=True)
def no_device_started(job):
    job.post(phase=Phase.QUEUED)


@example([3], "which ranks 0, 1, 2 completed", cuda=True)
def never_finished(job):
    job.call([0, 1, 2])
    job.post([3])


def lend_graph(job, rank, replayed=()):
    job.set_header([rank], flags=FileFlag.SNAPSHOT | FileFlag.CAPTURED_GRAPH)
    job.notes[rank]["graphs"] = {"captured": [1], "replayed": replayed, "unwatched": [1]}


@example([], "may have gone unrecorded on some ranks", cuda=True)
def unrecorded_launches(job):
    lend_graph(job, 3, replayed=[1])
    job.post([0, 1, 2])


@example([], "replay 2 of CUDA graph 1 is unfinished on ranks 0-3", cuda=True)
def inside_replay(job):
    job.post(flags=RecordFlag.REPLAYED, input_digest=1 << 32 | 1, output_digest=2 << 32 | 1)


@example([3], "never joined the job", cuda=True)
def never_joined(job):
    job.post([0, 1, 2], phase=Phase.CONNECTING)
    job.wait(20)
    return job.run(without=[3])


@example([], "is being created", cuda=True)
def still_starting(job):
    job.set_header([0, 1], startup_ms=60_000)
    job.post(group=job.group(range(2), "tp"), phase=Phase.CONNECTING)
    job.post([2, 3])


@example([3], "never finished connecting", cuda=True)
def slow_to_connect(job):
    job.post([0, 1, 2])
    job.post([3], phase=Phase.LAUNCHING, flags=RecordFlag.CREATED_COMMUNICATOR)


@example([], "still creating its communicator", cuda=True)
def all_connecting(job):
    job.post(phase=Phase.CONNECTING)


@example([], "may be waiting in a CUDA graph's replay", cuda=True, capacity=4)
def unrecorded_replay(job):
    lend_graph(job, 3)
    job.steps(10)
    never_started(job)


@example([3], "the device never came to it", cuda=True)
def never_started(job):
    job.post([0, 1, 2])
    job.post([3], phase=Phase.QUEUED)


@example([], "still finishing earlier operations", cuda=True)
def moving_backlog(job):
    for waited_s in range(1, 31):
        job.wait(1)
        job.call(waited_s=waited_s, started_us=waited_s * 10**6 - 1000)
    job.wait(0.5)
    job.call([0, 1, 2], waited_s=30.5, outcome=Outcome.TIMED_OUT, started_us=30_400_000)
    job.call([3], waited_s=30.5, outcome=Outcome.TIMED_OUT, phase=Phase.QUEUED)
    return job.run()


@example([], "failed, though no rank died")
def failed_without_cause(job):
    job.call(outcome=Outcome.FAILED)


@example([], "ended on rank 0, and on no other rank")
def ended_on_some(job):
    job.call([0])
    job.post([1, 2, 3])


@example([], "all ranks entered")
def all_entered(job):
    job.post()


@example([1], "is dealing with KeyError: 'label'", size=2)
def raised_into_a_wait(job):
    job.post([0])
    job.post([1], Op.BARRIER, group=job.group(range(2), "control"))
    job.main_is_at(1, "main", message="KeyError: 'label'")


@example([0], "issued all_reduce on cuda")
def different_devices(job):
    job.post([0], device=Device.CUDA, phase=Phase.CONNECTING)
    job.post([1, 2, 3])


@example([0], "issued barrier on cpu")
def different_calls_and_devices(job):
    job.post([0], device=Device.CUDA, phase=Phase.CONNECTING)
    job.post([1, 2, 3], Op.BARRIER)


@example([1], "against the order of the others")
def against_majority_order(job):
    job.post([0, 2, 3])
    job.post([1], group=job.group(range(4), "metrics"))


@example([1], "with tag 7", size=2)
def wrong_peer(job):
    pipeline(job, 3)
    job.post([0], Op.SEND, peer=1, line=20)
    job.post([1], Op.RECV, peer=0, tag=7, line=30)


@example([1], "which no peer expects")
def stray_transfer(job):
    job.transfer(0, 1)
    job.post([1], Op.SEND, peer=3)
    job.post([2], Op.RECV, peer=1)
    job.post([3], Op.RECV, peer=2)


@example([1], "where earlier steps had send to rank 2")
def added_or_skipped_transfer(job):
    pipeline(job, 3)
    job.transfer(0, 1)
    job.post([0, 1])
    job.post([2], Op.RECV, peer=1, line=30)
    job.post([3], Op.RECV, peer=2, line=30)


@example([1], "against the order of the others")
def against_own_order(job):
    pair = job.group(range(2), "pair")
    for _ in range(3):
        job.call(group=pair)
        job.steps(1)
    job.post([0], group=pair)
    job.post([1, 2, 3])


@example([1], "against the order of the others")
def against_sibling_order(job):
    left, right = job.group(range(2), "tp"), job.group(range(2, 4), "tp")
    job.call(group=right)
    job.post([0], group=left)
    job.post([1, 2, 3])


@example([0, 1], "in a cycle of 2 operations")
def cycle(job):
    job.post([0], Op.RECV, peer=1)
    job.post([1], Op.RECV, peer=0)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.reason.name)
def test_each_rule_explains_its_example(rule, monkeypatch):
    play, size, options, culprits, says = EXAMPLES[rule.reason.name]
    job = Sketch(size, **options)
    if (run := play(job)) is None:
        job.wait(20)
        run = job.run()
    assert diagnose(run).culprits == culprits, "no cause may move the blame"
    monkeypatch.setattr("frnccl.analysis.causes.CAUSES", ())
    diagnosis = diagnose(run)
    dismissed = [dict(fact.values)["fault"] for fact in diagnosis.warnings if fact.code == "lesser_finding"]
    assert [(fault.reason, list(fault.culprits)) for fault in diagnosis.faults + dismissed] == [(rule.reason, culprits)]
    assert says in str(put_into_words(diagnosis))


def test_no_code_has_two_phrases():
    for name, merged in (("REASONS", REASONS), ("FACTS", FACTS)):
        assert sum(len(getattr(module, name)) for module in phrases._MODULES) == len(merged)


def test_the_docs_list_every_rule_in_order():
    page = (Path(__file__).parents[2] / "docs/internals/analyzer.md").read_text()
    rows = [line.split(" | ") for line in page.partition("## The rules")[2].partition("\n## ")[0].splitlines()]
    listed = [(row[0].strip("|` "), row[2].strip("`"), row[3]) for row in rows if row[0].startswith("| `")]
    assert listed == [(rule.reason.name, rule.kind, rule.basis) for rule in RULES]


@pytest.mark.parametrize(("maker", "known"), [("Fact", FACTS), ("Reason", REASONS), ("by_vote", REASONS)])
def test_every_code_in_the_analysis_has_a_phrase(maker, known):
    trees = (ast.parse(path.read_text()) for path in Path(analysis.__file__).parent.rglob("*.py"))
    calls = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call)]
    firsts = [call.args[0] for call in calls if getattr(call.func, "id", "") == maker and call.args]
    options = [
        option
        for first in firsts
        for option in ((first.body, first.orelse) if isinstance(first, ast.IfExp) else (first,))
    ]
    codes = {option.value for option in options if isinstance(option, ast.Constant)}
    assert codes
    assert codes <= known.keys()
