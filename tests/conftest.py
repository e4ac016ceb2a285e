"""Fixtures for tests that run jobs. Nothing here imports torch until such a test asks for it."""

import os

import pytest

from tests.harness import Jobs
from tests.harness.platforms import STOCK, Platforms

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def pytest_addoption(parser):
    parser.addoption(
        "--cuda",
        choices=["auto", "gpu", "simulator"],
        default="auto",
        help="where CUDA tests run; auto takes real GPUs if there are some, and skips them if torch has no CUDA",
    )


def pytest_configure():
    """Keeps the developer's own settings out of the tests."""
    for name in list(os.environ):
        if name.startswith(("FRNCCL_", "TORCH_FR_", "TORCH_NCCL_", "MASTER_", "RANK", "LOCAL_RANK", "WORLD_SIZE")):
            del os.environ[name]


@pytest.fixture(scope="session")
def platforms(pytestconfig):
    with Platforms(pytestconfig.getoption("cuda")) as platforms:
        yield platforms


@pytest.fixture(autouse=True)
def _skip_simulator_tests_on_gpus(request):
    if request.node.get_closest_marker("simulator") and not request.getfixturevalue("platforms").simulated:
        pytest.skip("needs the simulator")


@pytest.fixture
def jobs(platforms, tmp_path):
    with Jobs(platforms, tmp_path) as jobs:
        yield jobs


@pytest.fixture(scope="module")
def module_jobs(platforms, tmp_path_factory):
    """For a job whose outcome several tests share."""
    with Jobs(platforms, tmp_path_factory.mktemp("jobs")) as jobs:
        yield jobs


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def stock(device):
    """The name of PyTorch's own backend for the device."""
    return STOCK[device]


@pytest.fixture(scope="module", params=["frnccl", "stock"])
def backend(request, stock):
    """Runs a test on frnccl, and on stock as the control that keeps the test and the simulator honest."""
    return stock if request.param == "stock" else request.param
