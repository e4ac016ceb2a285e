"""The whole extension under TSan, inside a real Python and torch."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def extension():
    build = ROOT / "build" / f"tsan-{torch.__version__}"
    options = ["-DFRNCCL_SANITIZE=thread", "-DCMAKE_CXX_FLAGS_RELEASE=-O1", f"-DPython_EXECUTABLE={sys.executable}"]
    subprocess.run(["cmake", "-S", ROOT, "-B", build, "-G", "Ninja", *options], check=True, stdout=subprocess.DEVNULL)
    subprocess.run(["cmake", "--build", build, "--parallel", "2"], check=True)
    return next(build.glob("_C.*.so"))


def is_ours(report):
    """TSan cannot see the atomics of torch and the simulator, so a race that is wholly inside those means nothing.

    Nor does one with the deletion of Gloo's own Work or its future, whose references torch counts.
    """
    if re.search(r"#0 operator delete.*\n.*#1 c10(d::ProcessGroupGloo::|::intrusive_ptr<c10d::Work,)", report):
        return False
    stacks = re.findall(r"^  (?:Previous )?(?:atomic )?(?:read|write) of size.*\n((?:    #.*\n)+)", report, re.I | re.M)
    accessors = [next((frame for frame in stack.splitlines() if "libtsan" not in frame), "") for stack in stacks]
    return any("(_C." in frame for frame in accessors) if accessors else "(_C." in report


def test_dumps_during_traffic_from_several_threads_are_free_of_races(jobs, platforms, device, extension, tmp_path):
    runtime = subprocess.check_output(["c++", "-print-file-name=libtsan.so"], text=True).strip()
    env = {
        "LD_PRELOAD": ":".join(filter(None, [runtime, platforms[device].environment.get("LD_PRELOAD")])),
        "TSAN_OPTIONS": "exitcode=0 report_thread_leaks=0",
        "FRNCCL_BUFFER_SIZE": 128,
        "TORCH_NCCL_DEBUG_INFO_PIPE_FILE": tmp_path / "ask",
    }
    job = Path(__file__).with_name("dumping_job.py")
    log = jobs.command([sys.executable, job, extension, device], device, env=env, timeout_s=1200).stdout
    ours = list(filter(is_ours, re.findall(r"WARNING: ThreadSanitizer.*?\n=+\n", log, re.S)))
    assert not ours, ours[0]
    figure = re.search(r"(\d+) dumps saw new records.*", log)
    assert int(figure[1]) > 10
    print(f"\n{device}: no race; {figure[0]}")
