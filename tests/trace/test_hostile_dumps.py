"""No file runs code, exhausts the machine, or keeps the rest of a run from being analyzed."""

import gzip
import os
import pickle
import struct

import pytest

import frnccl
from frnccl.trace import limits
from tests.trace.dumps import as_pickle, dump, entry, hang, write

# The start of {"entries": ...}, so that the file passes for a dump.
OPENING = b"\x80\x02}X\x07\x00\x00\x00entries"


def warning_about(tmp_path, data):
    (write(tmp_path, hang()) / "trace_0").write_bytes(data)
    verdict = frnccl.analyze(tmp_path)
    assert verdict.culprits == [2]
    (warning,) = (warning for warning in verdict.warnings if "trace_0" in warning)
    return warning


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_pickle_never_runs_code(tmp_path, protocol):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    warning = warning_about(tmp_path, pickle.dumps({"entries": [MakesFolder()]}, protocol))
    assert "asks to run posix.mkdir" in warning
    assert not (tmp_path / "ran").exists()


def test_modules_beside_the_dumps_are_not_imported(tmp_path, monkeypatch):
    (write(tmp_path, hang()) / "pickle.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    assert frnccl.analyze(".").culprits == [2]


HOSTILE = {
    "huge memo index": (OPENING + b"Nr" + struct.pack("<I", 2**31 - 1) + b"s.", "far more memory"),
    "tuple that takes 2**90 steps to hash": (OPENING + b"Ns)" + b"2\x86" * 90 + b"Ns.", "far longer"),
    "tuple too deep to hash": (OPENING + b"Ns)" + b"\x85" * 2_000_000 + b"Ns.", "refused"),
    "deep JSON": (b'{"entries":' + b"[" * 100_000, "nested too deeply"),
    "too many ranks": (as_pickle(dump([], world=limits.MAX_RANKS + 1)), "the limit"),
    "too many dimensions": (as_pickle(dump([entry(0, 1, sizes=[1] * 65)])), "the limit is 64"),
    "entries of another type": (as_pickle(dump([]) | {"entries": [1]}), "`entries` is not a list of records"),
    "a negative size": (as_pickle(dump([entry(0, 1, sizes=[-5])])), "`input_sizes` is not a number"),
}


@pytest.mark.parametrize("case", HOSTILE)
def test_a_hostile_file_is_refused_by_name(tmp_path, case):
    data, cause = HOSTILE[case]
    assert cause in warning_about(tmp_path, data)


def test_decompression_stops_at_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DUMP_BYTES", 1 << 20)
    assert "larger than 1 MiB" in warning_about(tmp_path, gzip.compress(OPENING + bytes(8 << 20)))


def test_packing_stops_at_the_depth_limit(tmp_path):
    data = as_pickle(hang()[0])
    for _ in range(limits.MAX_ARCHIVE_DEPTH + 1):
        data = gzip.compress(data)
    assert "levels deep" in warning_about(tmp_path, data)
