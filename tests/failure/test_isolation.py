"""Whatever surrounds a job, diagnosing a stall does it no harm."""

import os
import sys
import tempfile

import torch.distributed as dist

from tests.failure import steps

QUICK = {"FRNCCL_STALL_S": 0.5}


def stall_once(jobs, prepare, expected, env=None):
    """Has rank 1 stay away until `expected` is in the log. Returns the log of the finished job."""

    def main(rank, device):
        prepare()
        tensor = steps.start(device)
        if rank == 1:
            steps.wait_for("reported")
        dist.all_reduce(tensor)

    job = jobs.start(main, env=QUICK | (env or {}))
    job.wait_for_log(expected)
    steps.release(job, "reported")
    return job.wait().check().log


def test_the_job_s_own_modules_do_not_reach_the_analyzer(jobs, tmp_path):
    for name in ("tokenize", "statistics", "numpy", "sitecustomize"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a module of the job was imported')")

    def work_there():
        os.chdir(tmp_path)
        sys.path.insert(0, str(tmp_path))
        os.environ["PYTHONPATH"] = str(tmp_path)

    assert "warning" not in stall_once(jobs, work_there, "[frnccl] stall: waiting for rank 1")


def test_a_relative_pythonpath_in_a_working_folder_that_was_deleted_costs_no_verdict(jobs, tmp_path):
    def lose_the_folder():
        folder = tempfile.mkdtemp(dir=tmp_path)
        os.chdir(folder)
        os.rmdir(folder)

    log = stall_once(jobs, lose_the_folder, "frnccl", {"PYTHONPATH": ".:lib:"})
    assert log.startswith("[frnccl] stall: waiting for rank 1")


def test_a_program_that_embeds_python_runs_without_verdicts(jobs):
    assert "cannot start" in stall_once(jobs, lambda: setattr(sys, "executable", None), "failed")


def test_a_child_process_that_fails_says_so_in_one_line(jobs, tmp_path):
    broken = tmp_path / "python"
    broken.write_text("#!/bin/sh\necho 'Traceback' >&2; echo 'MemoryError' >&2; exit 1\n")
    broken.chmod(0o755)
    log = stall_once(jobs, lambda: setattr(sys, "executable", str(broken)), "failed")
    assert {line.partition("failed: ")[2] for line in log.splitlines()} == {"MemoryError"}


def test_a_stock_dump_that_cannot_be_written_is_one_warning_for_each_rank(jobs, tmp_path):
    env = {"TORCH_FR_DUMP_TEMP_FILE": tmp_path / "file" / "dump_"}
    (tmp_path / "file").touch()
    log = stall_once(jobs, lambda: None, "frnccl warning", env)
    assert log.count("frnccl warning") == 2
    assert "Traceback" not in log
