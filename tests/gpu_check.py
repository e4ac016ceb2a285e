"""`make gpu-check`: builds frnccl against this interpreter's torch, and runs the CUDA tests on real GPUs.

It uses no network and installs nothing into the environment: the package is laid out under build/ by plain CMake. The
most valuable answers come first, and each is printed as it comes. At the time limit it stops, and the next run goes on
from there unless a source file has changed. It exits with 0 if all has passed, 1 if something has failed, and 2 if
there is more to run.
"""

import argparse
import hashlib
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "gpu-check"
SITE = BUILD / "site"
CORES = len(os.sched_getaffinity(0))
NEEDED = ("torch", "numpy", "click", "rich", "pytest", "cloudpickle")
SOURCES = ("benchmarks", "csrc", "python", "tests")
SOURCE_SUFFIXES = (".py", ".cpp", ".h")

ON_GPUS = "cuda and not simulator and not model and not slow"
FIRST_FOLDERS = ("failure", "backend", "graphs", "training", "digest")
PARTS_AT_ONCE = 2  # A job mostly waits for CUDA and NCCL to start. But with more, spinning kernels starve each other.
GRACE_S = 10
PYTEST_RAN_TO_THE_END = (0, 1, 5)  # All passed, some failed, none selected.
DESCRIBE_MACHINE = """
import sys, torch
if not torch.cuda.is_available():
    sys.exit("torch sees no GPU")
print(torch.cuda.device_count(), "x", torch.cuda.get_device_name())
print("torch", torch.__version__, "with NCCL", torch.cuda.nccl.version())
"""


class Part(NamedTuple):
    name: str
    arguments: list
    is_benchmark: bool = False


def stages():
    """In order of value. The parts of one stage may run side by side."""
    folders = {name: [f"tests/{name}"] for name in FIRST_FOLDERS}
    folders["others"] = ["tests", *(f"--ignore=tests/{name}" for name in FIRST_FOLDERS)]
    return [
        [
            Part("smoke", ["tests/smoke/test_smoke.py", "-m", ON_GPUS]),
            Part("smoke-header", ["tests/backend/test_nccl_api.py"]),
            Part("smoke-torchrun", ["tests/smoke/test_torchrun.py", "-m", ON_GPUS]),
        ],
        [Part("host-cost", ["benchmarks/one_gpu.py"], is_benchmark=True)],
        [Part(name, [*paths, "-m", ON_GPUS, "-k", "not stock"]) for name, paths in folders.items()],
        [Part("stock-controls", ["tests", "-m", ON_GPUS])],  # And whatever else has no result yet.
        [Part("replay-cost", ["benchmarks/replays.py"], is_benchmark=True)],
        [Part("digests", ["benchmarks/digests.py", "--device", "cuda"], is_benchmark=True)],
    ]


def simulated(part):
    """Tests find the simulator by themselves. A benchmark is put under it."""
    launcher = ["tests/gpusim/launch.py", "env", "GPUSIM_INSTANT=1", sys.executable, "-m", "gpusim_compute"]
    return part._replace(arguments=[*launcher, *part.arguments]) if part.is_benchmark else part


def require(*command):
    if code := subprocess.run([*map(str, command)], cwd=ROOT, check=False).returncode:
        sys.exit(code)


def prepend(variable, *paths):
    os.environ[variable] = os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(variable)]))


def gather_tools():
    shutil.rmtree(SITE, ignore_errors=True)
    if wheels := sorted(ROOT.glob("wheelhouse/*.whl")):
        require(sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", SITE, *wheels)
    sys.path[:0] = [str(SITE), str(ROOT)]
    prepend("PYTHONPATH", SITE)
    prepend("PATH", SITE / "bin", sysconfig.get_path("scripts"))
    missing = [name for name in NEEDED if not importlib.util.find_spec(name)]
    missing += [] if shutil.which("cmake") else ["cmake"]
    if missing:
        sys.exit(f"gpu-check needs {', '.join(missing)}: install them, or put their wheels in {ROOT / 'wheelhouse'}")


def build():
    print("Building frnccl", flush=True)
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


def open_results(folder, platform, fresh):
    """Keeps the results of earlier runs only if they are of the same sources, under the same --cuda."""
    files = sorted(path for name in SOURCES for path in (ROOT / name).rglob("*") if path.suffix in SOURCE_SUFFIXES)
    key = hashlib.sha256(b"".join([platform.encode(), *map(Path.read_bytes, files)])).hexdigest()
    stamp = folder / "sources.sha256"
    folder.mkdir(parents=True, exist_ok=True)
    if fresh or not stamp.exists() or stamp.read_text() != key:
        for path in [folder / "results.jsonl", *folder.glob("part-*")]:
            path.unlink(missing_ok=True)
    stamp.write_text(key)


def run_until(deadline, arguments, log):
    """Runs Python, and returns its exit code, or None if time ran out. An interrupted pytest still ends its jobs."""
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, stdout=log, stderr=log) as process:
        try:
            return process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
        try:
            process.wait(GRACE_S)
        except subprocess.TimeoutExpired:
            process.terminate()  # The simulator's launcher passes this on, and no interrupt.
    return None


def excerpt(lines):
    """A job's failure begins with its reason, and an assertion's ends with its values."""
    return lines if len(lines) <= 16 else [*lines[:8], "...", *lines[-8:]]


class Check:
    def __init__(self, folder, cuda, deadline):
        self._folder, self._cuda, self._deadline = folder, cuda, deadline
        self._results = folder / "results.jsonl"
        self._shown = {test for test, result in self.results().items() if result["outcome"] != "failed"}

    def results(self):
        from tests.harness.outcomes import read_results  # It needs pytest, which may have come from the wheelhouse.

        return read_results(self._results)

    def is_done(self, part):
        return (self._folder / f"part-{part.name}.done").exists()

    def run_stage(self, parts):
        with ThreadPoolExecutor(PARTS_AT_ONCE) as pool:
            running = [pool.submit(self._run, part) for part in parts if not self.is_done(part)]
            while wait(running, timeout=1).not_done:
                self._show_news()
        for part in running:
            part.result()
        self._show_news()

    def _run(self, part):
        if time.monotonic() >= self._deadline:
            return
        pytest = ["-m", "pytest", "-q", "--tb=short", f"--cuda={self._cuda}", f"--results={self._results}"]
        log = self._folder / f"part-{part.name}.log"
        with log.open("w") as output:
            code = run_until(self._deadline, part.arguments if part.is_benchmark else pytest + part.arguments, output)
        text = log.read_text(errors="replace").strip()
        summary = f"\n{text}" if part.is_benchmark else text.rpartition("\n")[2]
        if code is None:
            print(f"{part.name}: out of time{summary * part.is_benchmark}", flush=True)
            return
        print(f"{part.name}: {summary}", flush=True)
        if code not in ((0,) if part.is_benchmark else PYTEST_RAN_TO_THE_END):
            with self._results.open("a") as file:
                file.write(json.dumps({"test": part.name, "outcome": "failed", "error": text}) + "\n")
        (self._folder / f"part-{part.name}.done").touch()

    def _show_news(self):
        """Prints every failure, and every result of the smoke tests."""
        for test, result in self.results().items():
            if test not in self._shown and (result["outcome"] == "failed" or test.startswith("tests/smoke/")):
                self._shown.add(test)
                lines = [f"{result['outcome'].upper()} {test}", *excerpt(result["error"].splitlines())]
                print("\n    ".join(line[:200] for line in lines), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--limit", type=float, default=460, help="seconds, the build included (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=BUILD / "results", help="the folder for results and logs")
    parser.add_argument("--fresh", action="store_true", help="forget the results of earlier runs")
    parser.add_argument("--tests", nargs="+", metavar="PATH", help="run only these folders, files and tests")
    parser.add_argument("--cuda", choices=["gpu", "simulator", "realnccl"], default="gpu", help="to rehearse")
    options = parser.parse_args()
    deadline = time.monotonic() + options.limit

    gather_tools()
    if options.cuda == "gpu":
        require(sys.executable, "-c", DESCRIBE_MACHINE)
    build()
    write_metadata()
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # The machine's own plug-ins are none of ours.
    open_results(options.out, options.cuda, options.fresh)
    plan = stages()
    if options.tests:
        name = "chosen-" + hashlib.sha256(" ".join(options.tests).encode()).hexdigest()[:8]
        plan = [[Part(name, [*options.tests, "-m", ON_GPUS])]]
    elif options.cuda != "gpu":
        plan = [[simulated(part) for part in stage] for stage in plan]
    check = Check(options.out.resolve(), options.cuda, deadline)
    for stage in plan:
        check.run_stage(stage)

    counts = Counter(result["outcome"] for result in check.results().values())
    left = [part.name for stage in plan for part in stage if not check.is_done(part)]
    print(f"gpu-check: {counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped.", end=" ")
    print(f"Run it again for: {', '.join(left)}." if left else "Nothing is left.", f"Logs are in {options.out}")
    return 1 if counts["failed"] else 2 if left else 0


if __name__ == "__main__":
    sys.exit(main())
