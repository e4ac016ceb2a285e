"""`frnccl doctor`, and what a user is told when the installation is broken."""

import json
import os
import sys
import textwrap

import pytest
import torch

DOCTOR = [sys.executable, "-m", "frnccl", "doctor"]


def examine(jobs, device="cpu", **env):
    result = jobs.command([*DOCTOR, "--json"], device, env=env, check=False)
    report = json.loads(result.stdout)
    assert result.returncode == (not report["ok"])
    return result, {check["name"]: check for check in report["checks"]}


def failures(checks):
    assert all(check["fix"] for check in checks.values() if check["status"] != "ok")
    return {name: check["detail"] for name, check in checks.items() if check["status"] == "failed"}


def ahead_on_the_path(folder, **modules):
    for name, source in modules.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(source))
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


@pytest.fixture
def built_for_another_torch(tmp_path):
    return ahead_on_the_path(
        tmp_path,
        sitecustomize="""
            import frnccl._build_info
            frnccl._build_info.TORCH_VERSION = "2.12.9+cpu"
        """,
    )


@pytest.mark.cuda
def test_a_sound_installation_passes_on_both_devices(jobs):
    result, checks = examine(jobs, "cuda", FRNCCL_STALL_S=77)
    assert failures(checks) == {}
    assert {"self-test cpu", "self-test cuda"} <= checks.keys()
    assert torch.__version__ in checks["build"]["detail"]
    assert checks["NCCL"]["detail"].startswith("{}.{}.".format(*torch.cuda.nccl.version()))
    assert "77" in checks["settings"]["detail"]
    assert str(result.trace_dir) in checks["traces"]["detail"]
    assert not result.trace_dir.exists()


def test_every_problem_is_named_at_once(jobs, built_for_another_torch):
    _, checks = examine(jobs, PYTHONPATH=built_for_another_torch, FRNCCL_P2P="both", FRNCCL_DIR="/proc/frnccl")
    found = failures(checks)
    assert found.keys() == {"extension", "settings", "traces"}
    assert "2.12.9" in found["extension"]
    assert "FRNCCL_P2P" in found["settings"]
    assert "/proc/frnccl" in found["traces"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [("raise OSError('libcudart.so is missing')", "libcudart.so is missing"), ("import os; os.abort()", "Abort")],
    ids=["raises", "crashes"],
)
def test_a_broken_torch_is_a_finding(jobs, tmp_path, source, cause):
    result = jobs.command(DOCTOR, env={"PYTHONPATH": ahead_on_the_path(tmp_path, torch=source)}, check=False)
    assert result.returncode == 1
    assert result.stdout.startswith("frnccl doctor: problems with torch\n")
    assert cause in result.stdout


@pytest.mark.slow
def test_a_failed_self_test_shows_its_cause(jobs):
    _, checks = examine(jobs, GLOO_SOCKET_IFNAME="no-such-link")
    assert "no-such-link" in failures(checks)["self-test cpu"]


def test_under_another_torch_the_import_works_and_the_backend_says_how_to_rebuild(jobs, built_for_another_torch):
    script = """
        import torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        print("stock works")
        dist.new_group(backend="frnccl")
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    result = jobs.command(command, env={"PYTHONPATH": built_for_another_torch}, check=False)
    error = result.stdout.rpartition("ImportError")[2]
    assert "stock works\n" in result.stdout
    assert all(part in error for part in ("2.12.9+cpu", torch.__version__, "pip install"))
