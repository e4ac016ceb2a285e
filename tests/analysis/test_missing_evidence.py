"""What is missing is unknown, and what is damaged is no evidence."""

from dataclasses import replace

import numpy as np
import pytest
from jobgen.sketch import HEALTHY, Sketch, outcome

from frnccl.analyzer import analyze_run
from frnccl.trace.layout import (
    CHANNEL,
    HEADER,
    RECORD,
    Failure,
    FileFlag,
    Observed,
    Op,
    Outcome,
    Phase,
    Section,
    Sender,
)
from frnccl.trace.model import Run
from frnccl.trace.native import parse_trace


def test_an_evicted_counter_is_not_zero():
    job = Sketch(3)
    job.steps(3)
    job.exit(range(3))
    job.set_header([1], flags=FileFlag.CHANNELS_EVICTED, channels_used=0)
    assert outcome(job.verdict()) == HEALTHY


def test_one_host_s_traces_of_a_crashed_job_do_not_read_healthy():
    job = Sketch(16, hosts=2)
    job.steps(2)
    job.signal(range(8))
    verdict = job.verdict(without=range(8, 16))
    assert (outcome(verdict), verdict.findings[0].reason) == (("undecided", []), "few_traces")


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        (None, ("undecided", [])),
        (("undecided", []), ("undecided", [])),
        (("missing_rank", [3]), ("missing_rank", [3])),
        (("transport", []), ("transport", [])),
        (("missing_rank", [99]), ("undecided", [])),
    ],
)
def test_a_rank_that_lived_without_a_trace_is_not_dead_and_the_job_s_own_verdict_stands(said, expected):
    job = Sketch(4)
    if said:
        job.notes[0]["events"] = [
            {"event": "stall", "kind": said[0], "culprits": said[1], "time_ns": 1, "last_record": 1}
        ]
    else:
        job.notes[0]["untraced"] = [3]
    job.post([0, 1, 2])
    job.wait(20)
    assert outcome(job.verdict(without=[3])) == expected
    assert "evidence        3 of 4 ranks" in str(job.verdict(without=[3]))


@pytest.mark.parametrize("sighting", [None, Observed.RUNNING, Observed.GONE])
@pytest.mark.parametrize("hangs", [False, True])
def test_traces_copied_host_by_host_invent_no_dead_rank(sighting, hangs):
    job = Sketch(4, hosts=2)
    job.steps(3)
    if hangs:
        job.post([0, 1, 2])
        job.wait(20)
    job.end([0, 1])
    early = {rank: parse_trace(job.encode(rank)) for rank in (0, 1)}
    job.wait(5)
    job.steps(0 if hangs else 3)
    job.end([2, 3])
    sightings = dict.fromkeys(range(4), sighting) if sighting else {}
    verdict = analyze_run(Run({**job.run().traces, **early}, 4, sightings=sightings))
    assert outcome(verdict) == (("missing_rank", [3]) if hangs else HEALTHY)


@pytest.mark.parametrize("checksums", [True, False], ids=["checksums", "format 1"])
@pytest.mark.parametrize("field", ["kind", "dtype", "count", "shape", "seq", "peer", "route", "parts", "reduction"])
def test_a_flipped_bit_in_a_record_accuses_nobody(checksums, field):
    job = Sketch(3)
    job.steps(6)
    job.exit(range(3))
    job.set_header(range(3), flags=FileFlag.CHECKSUMS * checksums)
    data = bytearray(job.encode(1))
    ring = int(np.frombuffer(data, HEADER, 1)["sections"][0, Section.RING, 0])
    data[ring + 2 * RECORD.itemsize + RECORD.fields[field][1]] ^= 64
    verdict = analyze_run(Run({**job.run().traces, 1: parse_trace(bytes(data), "rank1.frnccl")}, 3))
    assert outcome(verdict) == HEALTHY
    if checksums or field == "kind":
        assert verdict.warnings[0].startswith("rank1.frnccl is damaged")


@pytest.mark.parametrize(
    ("uuids", "expected"), [("aaab", ("arg_mismatch", [1, 2])), ("abcd", ("dead_rank", [0, 1, 2, 3]))]
)
def test_ranks_on_one_gpu_are_told_to_call_set_device(uuids, expected):
    job = Sketch(4, cuda=True)
    job.call(phase=Phase.CONNECTING, outcome=Outcome.REJECTED)
    job.fail(range(4), "DistBackendError: ncclCommInitRank: invalid usage")
    for rank, uuid in enumerate(uuids):
        job.notes[rank]["gpu"] = {"index": 0, "uuid": uuid, "bus_id": uuid}
    job.wait(20)
    assert outcome(job.verdict()) == expected
    assert ("set_device" in str(job.verdict())) == (expected[0] == "arg_mismatch")


def verdict_with_damage_on_rank_0(job, slot):
    job.set_header(range(2), flags=FileFlag.CHECKSUMS | FileFlag.SNAPSHOT)
    data = bytearray(job.encode(0))
    ring = int(np.frombuffer(data, HEADER, 1)["sections"][0, Section.RING, 0])
    data[ring + slot * RECORD.itemsize + RECORD.fields["count"][1]] ^= 64
    return analyze_run(Run({**job.run().traces, 0: parse_trace(bytes(data))}, 2))


def test_a_damaged_send_is_not_mistaken_for_the_receive_of_the_same_number():
    job = Sketch(2, cuda=True)
    job.steps(2)
    job.post([0], Op.SEND, peer=1, phase=Phase.QUEUED)
    job.post([0], Op.RECV, peer=1, phase=Phase.QUEUED)
    job.post([1], Op.RECV, peer=0)
    job.wait(20)
    verdict = verdict_with_damage_on_rank_0(job, slot=2)
    assert outcome(verdict) == ("undecided", [])


def test_a_long_wait_that_a_peer_has_only_just_ended_is_no_stalled_device():
    job = Sketch(2, cuda=True)
    job.steps(2)
    job.post([1], Op.BROADCAST, peer=0)
    job.wait(20)
    job.call([0], Op.BROADCAST, peer=0)
    assert outcome(job.verdict()) == HEALTHY
    job.wait(20)
    assert outcome(job.verdict()) == ("stalled_rank", [1])


@pytest.mark.parametrize("field", ["heartbeat_ns", "polled_ns"])
def test_one_damaged_time_in_a_header_does_not_make_the_hosts_other_ranks_dead(field):
    job = Sketch(3)
    job.steps(3)
    job.post(range(3))
    job.end(range(3))
    job.set_header([2], **{field: job.run().traces[2].process.heartbeat_ns + 2**32})
    assert outcome(job.verdict()) == HEALTHY


def test_a_failure_stands_though_the_only_rank_that_waited_has_lost_its_trace():
    job = Sketch(4)
    job.steps(3)
    job.wait(20)
    said = {"event": "failure", "kind": "missing_rank", "culprits": [1], "last_record": 3}
    job.notes[0]["events"] = [said | {"time_ns": job.run().traces[0].process.heartbeat_ns}]
    job.signal(range(4))
    assert outcome(job.verdict(without=[3])) == ("missing_rank", [1])


def test_a_victim_that_died_is_not_blamed_because_the_culprits_trace_is_lost():
    job = Sketch(3)
    job.steps(3)
    job.post(range(3))
    job.signal([0], number=6, sender=Sender.SELF)
    job.wait(1)
    said = {"event": "failure", "kind": "shape_mismatch", "culprits": [1], "last_record": 4}
    job.notes[2]["events"] = [said | {"time_ns": job.run().traces[2].process.heartbeat_ns}]
    assert outcome(job.verdict(without=[1])) == ("shape_mismatch", [1])


def test_the_gap_that_a_damaged_record_leaves_is_no_broken_habit():
    job = Sketch(2)
    for _ in range(6):
        job.steps(1)
        job.transfer(0, 1)
    job.post([0])
    job.post([1], Op.RECV, peer=0, line=31)
    job.wait(20)
    verdict = verdict_with_damage_on_rank_0(job, slot=10)
    assert outcome(verdict) == ("p2p_unmatched", [1])


@pytest.mark.parametrize("field", ["issued", "device", "kind", "tag"])
def test_a_flipped_bit_in_a_counter_accuses_nobody(field):
    job = Sketch(4)
    job.steps(3)
    job.exit(range(4))
    run, data = job.run(), bytearray(job.encode(0))
    data[data.index(run.traces[0].channels.tobytes()) + CHANNEL.fields[field][1]] ^= 0x80
    assert outcome(analyze_run(replace(run, traces=run.traces | {0: parse_trace(bytes(data))}))) == HEALTHY


def test_a_flipped_bit_in_a_counter_does_not_put_a_missing_rank_into_the_operation():
    job = Sketch(4)
    job.steps(3)
    job.post([1, 2, 3])
    job.wait(20)
    run, data = job.run(), bytearray(job.encode(0))
    data[data.index(run.traces[0].channels.tobytes()) + CHANNEL.fields["issued"][1]] ^= 0x80
    verdict = analyze_run(replace(run, traces=run.traces | {0: parse_trace(bytes(data))}))
    assert outcome(verdict) == ("missing_rank", [0])
    assert "damaged" in verdict.warnings[0]


def test_a_failure_in_an_early_copy_was_survived():
    job = Sketch(2)
    job.steps(3)
    job.wait(1)
    job.set_header([1], failure=Failure.TIMEOUT, failure_ns=job.run().traces[1].process.heartbeat_ns)
    job.end([1])
    early = parse_trace(job.encode(1))
    job.wait(5)
    job.steps(3)
    assert outcome(analyze_run(Run({**job.run().traces, 1: early}, 2))) == HEALTHY
