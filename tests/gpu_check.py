"""`make gpu-check`: builds frnccl against this interpreter's torch, and runs the CUDA tests on real GPUs.

It uses no network and installs nothing into the environment: the package is laid out under build/ by plain CMake. If
the machine lacks a tool, put its wheel in wheelhouse/ (see docs/contributing.md). Whatever is still running at the time
limit is stopped, and counts as a failure.
"""

import argparse
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "gpu-check"
SITE = BUILD / "site"
LOGS = BUILD / "logs"
CORES = len(os.sched_getaffinity(0))
NEEDED = ("torch", "numpy", "click", "rich", "pytest", "cloudpickle")

# In order of importance, in case time runs out.
TESTS = ["tests/backend", "tests/digest", "tests/failure", "tests/training", "tests/debug_mode"]
# They run one at a time, after the tests.
BENCHMARKS = [
    ["benchmarks/end_to_end.py", "--device", "cuda", "--rounds", "30"],
    ["benchmarks/digests.py", "--device", "cuda"],
]
BENCHMARKS_S = 90  # The part of the time limit that is kept for them.
GRACE_S = 10
NO_TESTS_SELECTED = 5  # An exit code of pytest's.


def require(*command):
    print("+", *command, flush=True)
    if code := subprocess.run([*map(str, command)], cwd=ROOT, check=False).returncode:
        sys.exit(code)


def prepend(variable, *paths):
    os.environ[variable] = os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(variable)]))


def gather_tools():
    shutil.rmtree(SITE, ignore_errors=True)
    if wheels := sorted(ROOT.glob("wheelhouse/*.whl")):
        require(sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", SITE, *wheels)
    sys.path.insert(0, str(SITE))
    prepend("PYTHONPATH", SITE)
    prepend("PATH", SITE / "bin", sysconfig.get_path("scripts"))
    missing = [name for name in NEEDED if not importlib.util.find_spec(name)]
    missing += [] if shutil.which("cmake") else ["cmake"]
    if missing:
        sys.exit(f"gpu-check needs {', '.join(missing)}: install them, or put their wheels in {ROOT / 'wheelhouse'}")


def build():
    generator = ["-G", "Ninja"] if shutil.which("ninja") else []
    require("cmake", "-S", ROOT, "-B", BUILD / "cmake", *generator, f"-DPython_EXECUTABLE={sys.executable}")
    require("cmake", "--build", BUILD / "cmake", "--parallel", min(CORES, 16))
    shutil.copytree(ROOT / "python" / "frnccl", SITE / "frnccl")
    require("cmake", "--install", BUILD / "cmake", "--prefix", SITE)


def write_metadata():
    """Torch finds the backend through the entry points that an installer would have written."""
    project = (ROOT / "pyproject.toml").read_text()  # Python 3.10 has no tomllib.
    version = re.search(r'^version = "(.+)"', project, re.MULTILINE)[1]
    entry_points = re.findall(r'^\[project\.entry-points\."(.+)"\]\n(.+) = "(.+)"', project, re.MULTILINE)
    folder = SITE / f"frnccl-{version}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: frnccl\nVersion: {version}\n")
    (folder / "entry_points.txt").write_text("".join("[{}]\n{} = {}\n".format(*entry) for entry in entry_points))


def run_until(deadline, arguments, log=None):
    """Runs Python, and returns its exit code, or None if time ran out. An interrupted pytest still ends its jobs."""
    if time.monotonic() >= deadline:
        return None
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, stdout=log, stderr=log) as process:
        try:
            return process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
        try:
            process.wait(GRACE_S)
        except subprocess.TimeoutExpired:
            process.kill()
    return None


def run_tests(paths, pytest_arguments, deadline):
    """Several files run at a time, since a job spends most of its life starting CUDA and NCCL. Yields their success."""

    def run_file(file):
        log = LOGS / f"{file.parent.name}.{file.stem}.log"
        arguments = ["-m", "pytest", "-q", "--tb=short", "--cuda=gpu", "-m", "cuda and not simulator and not slow"]
        with log.open("w") as output:
            code = run_until(deadline, [*arguments, *pytest_arguments, file], output)
        return file, code, log.read_text(errors="replace").splitlines()

    shutil.rmtree(LOGS, ignore_errors=True)
    LOGS.mkdir()
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # The machine's own plug-ins are none of ours.
    files = [file for path in paths for file in (sorted((ROOT / path).glob("test_*.py")) or [ROOT / path])]
    with ThreadPoolExecutor(max(1, min(CORES // 4, 4))) as pool:
        for file, code, lines in pool.map(run_file, files):
            outcome = ["OUT OF TIME"] * (code is None) + lines[-1:]
            print(f"{file.relative_to(ROOT)}: {', '.join(outcome)}", flush=True)
            print(*(f"  {line}\n" for line in lines if line.startswith(("FAILED", "ERROR"))), sep="", end="")
            yield code in (0, NO_TESTS_SELECTED)


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to pytest.", allow_abbrev=False)
    parser.add_argument("--limit", type=float, default=450, help="seconds for everything (default: %(default)s)")
    parser.add_argument("--tests", nargs="+", metavar="PATH", help="run only these folders and files")
    options, pytest_arguments = parser.parse_known_args()
    deadline = time.monotonic() + options.limit
    benchmarks = [] if options.tests else BENCHMARKS

    gather_tools()
    if "--cuda=simulator" not in pytest_arguments:
        require(sys.executable, "-c", "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no GPU')")
    build()
    write_metadata()
    passed = list(run_tests(options.tests or TESTS, pytest_arguments, deadline - BENCHMARKS_S * bool(benchmarks)))
    passed += [run_until(deadline, benchmark) == 0 for benchmark in benchmarks]
    print(f"gpu-check: {sum(passed)} of {len(passed)} parts passed. The tests' logs are in {LOGS}")
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
