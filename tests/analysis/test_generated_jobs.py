"""Random layouts with one or two planted faults or none, hosts running ahead, wrapped rings and skewed clocks."""

import json
import re

import pytest
from jobgen import FAULTS, Layout, Spec, generate, random_spec

from frnccl.analysis import analyze
from frnccl.report.json import render_json


def check(spec, folder):
    answer = generate(spec, folder)
    verdict = analyze(folder)
    assert verdict.kind in answer.kinds, f"{spec}\n{verdict}"
    assert answer.culprits <= set(verdict.culprits) <= answer.planted, f"{spec}\n{verdict}"
    assert not set(verdict.waiting) & set(verdict.culprits)
    logged = re.findall(r"\[frnccl\] (\w+): ranks? (\d+(?:, \d+)*)", str(verdict))
    assert logged == ([(verdict.kind, ", ".join(map(str, verdict.culprits)))] if verdict.culprits else [])
    assert json.loads(render_json(verdict))["culprits"] == verdict.culprits
    return verdict


@pytest.mark.parametrize("first", [*range(0, 200, 50), pytest.param(200, marks=pytest.mark.slow)])
def test_the_planted_faults_are_named_and_nobody_else(first, tmp_path):
    for seed in range(first, first + 50 if first < 200 else 2000):
        check(random_spec(seed), tmp_path / "job")
        for path in (tmp_path / "job").iterdir():
            path.unlink()


@pytest.mark.parametrize("fault", sorted(FAULTS))
def test_each_fault_is_found_in_a_four_dimensional_mesh(fault, tmp_path):
    verdict = check(Spec(Layout(tp=3, dp=4, pp=4, ep=4, layers=1), (fault,), records=500), tmp_path)
    assert len(verdict.culprits) == (fault != "transport")


def test_the_text_of_a_large_job_fits_a_screen(tmp_path):
    verdict = check(Spec(Layout(tp=8, dp=32, pp=2, layers=1), ("missing", "stalled"), records=40), tmp_path)
    assert len(verdict.waiting) > 500
    assert len(str(verdict).splitlines()) <= 24
    assert len(str(verdict)) < 2500
