"""`make gpu-check`: builds frnccl against this interpreter's torch, and runs the CUDA tests on real GPUs.

It uses no network and installs nothing into the environment: the package is laid out under build/ by plain CMake. If
the machine lacks a tool, put its wheel in wheelhouse/ (see docs/contributing.md). Arguments go to pytest.
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "gpu-check"
SITE = BUILD / "site"
TESTS = ["tests/backend"]
BENCHMARKS = []


def run(*command):
    print("+", *command, flush=True)
    return subprocess.run([*map(str, command)], cwd=ROOT, check=False).returncode


def require(*command):
    if code := run(*command):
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
    missing = [name for name in ("torch", "numpy", "pytest", "cloudpickle") if not importlib.util.find_spec(name)]
    missing += [] if shutil.which("cmake") else ["cmake"]
    if missing:
        sys.exit(f"gpu-check needs {', '.join(missing)}: install them, or put their wheels in {ROOT / 'wheelhouse'}")


def build():
    generator = ["-G", "Ninja"] if shutil.which("ninja") else []
    require("cmake", "-S", ROOT, "-B", BUILD / "cmake", *generator, f"-DPython_EXECUTABLE={sys.executable}")
    require("cmake", "--build", BUILD / "cmake", "--parallel", min(len(os.sched_getaffinity(0)), 16))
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


def main(pytest_arguments):
    gather_tools()
    require(sys.executable, "-c", "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no GPU')")
    build()
    write_metadata()
    selection = ["--cuda=gpu", "-m", "cuda and not simulator and not slow"]
    codes = [run(sys.executable, "-m", "pytest", "-q", *selection, *(pytest_arguments or TESTS))]
    codes += [run(sys.executable, *benchmark) for benchmark in BENCHMARKS]
    return any(codes)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
