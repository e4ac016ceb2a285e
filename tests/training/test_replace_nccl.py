"""FRNCCL_REPLACE_NCCL=1 puts frnccl under a script that names "nccl" and never imports frnccl."""

import json
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.cuda

SCRIPT = Path(__file__).with_name("names_nccl.py")


def run(jobs, **variables):
    result = jobs.torchrun(SCRIPT, device="cuda", env=variables)
    return result, json.loads(re.search(r"^served by (.*)$", result.stdout, re.MULTILINE)[1])


def test_every_way_of_naming_nccl_gets_frnccl_and_the_log_says_so(jobs):
    result, served_by = run(jobs, FRNCCL_REPLACE_NCCL=1)
    assert served_by == dict.fromkeys(["nccl", "inherited", "options", "mixed", "mesh", "no name"], "frnccl")
    assert "FRNCCL_REPLACE_NCCL" in result.stdout
    assert list(result.trace_dir.glob("run-*/*"))


@pytest.mark.slow
def test_nccl_is_left_alone_without_the_setting(jobs):
    result, served_by = run(jobs)
    assert set(served_by.values()) == {"torch"}
    assert "frnccl" not in result.stdout.replace(str(SCRIPT.parents[2]), "")
    assert not result.trace_dir.exists()
