"""Each documented way to install, from outside the checkout, in environments of the test's own.

These need a package index, and compile the extension several times: `make test-install`.
"""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TORCH = importlib.metadata.version("torch").partition("+")[0]
UV = Path(sys.executable).with_name("uv")
INSTALLERS = {"pip": ["pip", "install", "--no-cache-dir"], "uv": [UV, "pip", "install", "--no-cache"]}
each_installer = pytest.mark.parametrize("installer", INSTALLERS)

pytestmark = pytest.mark.slow


class Environment:
    """An activated virtual environment."""

    def __init__(self, folder):
        venv.create(folder, with_pip=True)
        self.folder = folder
        self.site_packages = next(folder.glob("lib/python*/site-packages"))
        self.variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.variables |= {"VIRTUAL_ENV": str(folder), "PATH": f"{folder}/bin:{os.defpath}"}

    def run(self, *command, expect=0, **variables):
        __tracebackhide__ = True
        result = subprocess.run(
            command,
            env=self.variables | {name: str(value) for name, value in variables.items()},
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        assert result.returncode == expect, result.stdout
        return " ".join(result.stdout.split())

    def pretend_torch(self, version):
        """Enough of torch for a build that ends before it compiles."""
        (self.site_packages / "torch").mkdir()
        (self.site_packages / "torch" / "__init__.py").touch()
        (self.site_packages / "torch" / "version.py").write_text(f"__version__ = {version!r}")


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return tmp_path_factory.mktemp("install")


@pytest.fixture(scope="module")
def clone(workspace):
    subprocess.run(["git", "clone", "--quiet", ROOT, workspace / "clone"], check=True)
    return workspace / "clone"


@pytest.fixture
def bare(tmp_path):
    return Environment(tmp_path / "venv")


@pytest.fixture(scope="module")
def with_torch(workspace, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("venv"))
    environment.run("pip", "install", f"torch=={TORCH}", "numpy", "build")
    if ccache := shutil.which("ccache"):  # With paths made relative, every source compiles only once.
        environment.variables |= {
            "CMAKE_CXX_COMPILER_LAUNCHER": ccache,
            "CCACHE_BASEDIR": str(workspace),
            "CCACHE_DIR": str(workspace / "ccache"),
            "CCACHE_SLOPPINESS": "time_macros,include_file_ctime,include_file_mtime",
            "SKBUILD_BUILD_DIR": "build",
            "TMPDIR": str(workspace),
        }
    return environment


@pytest.fixture(scope="module")
def built(with_torch, clone, workspace):
    """`build` makes the wheel from the sdist, in an environment that has no torch."""
    with_torch.run("python", "-m", "build", "--outdir", workspace / "dist", clone)
    return workspace / "dist"


@pytest.fixture(params=["path", "git", "sdist", "wheel"])
def source(request, clone):
    if request.param in ("path", "git"):
        shutil.rmtree(clone / "build", ignore_errors=True)
        return {"path": clone, "git": f"git+{clone.as_uri()}"}[request.param]
    (file,) = request.getfixturevalue("built").glob({"sdist": "*.tar.gz", "wheel": "*.whl"}[request.param])
    return file


def run_a_job(environment, clone, traces):
    torchrun = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    assert "step 30" in environment.run(*torchrun, clone / "examples" / "train.py", FRNCCL_DIR=traces)
    assert "[frnccl] healthy" in environment.run("frnccl", "analyze", traces)


@each_installer
def test_an_install_keeps_the_users_torch_and_runs_a_job(with_torch, installer, source, clone, tmp_path):
    torch_file = with_torch.site_packages / "torch" / "version.py"
    before = torch_file.stat()
    with_torch.run("pip", "uninstall", "--yes", "frnccl")
    with_torch.run(*INSTALLERS[installer], source)
    assert (torch_file.stat().st_ino, torch_file.stat().st_mtime) == (before.st_ino, before.st_mtime)
    (installed,) = importlib.metadata.distributions(name="frnccl", path=[str(with_torch.site_packages)])
    assert f"torch=={TORCH}" in installed.requires
    run_a_job(with_torch, clone, tmp_path)


@each_installer
def test_the_analyzer_installs_with_no_torch_and_no_compiler(bare, installer, clone, jobs):
    traces = jobs.torchrun(clone / "examples" / "train.py").trace_dir
    bare.run(*INSTALLERS[installer], clone, FRNCCL_ANALYZER_ONLY=1, PATH=bare.folder / "bin")
    assert not (bare.site_packages / "torch").exists()
    assert "[frnccl] healthy" in bare.run("frnccl", "analyze", traces)
    assert "FRNCCL_ANALYZER_ONLY" in bare.run("frnccl", "doctor", expect=1)


@each_installer
def test_a_missing_compiler_gets_a_plain_message(bare, installer, clone):
    bare.pretend_torch(TORCH)
    output = bare.run(*INSTALLERS[installer], "--no-deps", clone, expect=1, PATH=bare.folder / "bin")
    assert "frnccl needs a C++20 compiler and found none" in output


@each_installer
@pytest.mark.parametrize("version", ["2.10.0", "2.17.0.dev1+cpu"])
def test_an_unsupported_torch_gets_a_plain_message(bare, installer, clone, version):
    bare.pretend_torch(version)
    output = bare.run(*INSTALLERS[installer], clone, expect=1)
    assert "frnccl needs torch>=2.11,<2.17" in output
    assert f"is torch {version}" in output
    assert "Traceback" not in output


def test_uv_never_replaces_a_torch_that_the_build_cannot_see(bare, clone):
    bare.pretend_torch(TORCH)
    command = [*INSTALLERS["uv"], "--python", bare.folder / "bin" / "python", clone]
    assert "activate its environment" in bare.run(*command, expect=1, PATH=os.defpath, VIRTUAL_ENV="")
