"""A test that takes the fixture `me` runs on every rank of a job that its module shares, with `me` a `Rank`."""

import inspect
from pathlib import Path

import pytest
import torch

from tests.harness.platforms import STOCK
from tests.harness.pool import Pool

WORLD = 4


@pytest.fixture(scope="module")
def eager():
    return False


@pytest.fixture(scope="module")
def me(module_jobs, device, backend, eager):
    pool = Pool(module_jobs, WORLD, device, backend, eager)
    yield pool
    if (job := pool.close()) and backend == "frnccl":
        assert "[frnccl]" not in job.log, "a healthy job must stay quiet"


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    __tracebackhide__ = True
    test = pyfuncitem.obj
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    if pool := arguments.pop("me", None):
        pool.run(lambda me: test(me=me, **arguments))
        return True
    return None


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if item.path.parent != Path(__file__).parent or _applies(item)]


def _applies(item):
    """Honours the mark `not_for`, whose names are devices, backends, "stock", "lazy" and "eager".

    "nccl2" is the backend that has the name "nccl" from torch 2.16, and that keeps fewer of the older one's promises.
    """
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    device, backend = parameters.get("device", "cuda"), parameters.get("backend")
    names = {device, backend, "eager" if parameters.get("eager") else "lazy"}
    if backend == "stock":
        names.add(STOCK[device])
    if "nccl" in names and torch.__version__ >= "2.16":
        names.add("nccl2")
    if {"cpu", "eager"} <= names:  # Eager init binds a GPU.
        return False
    return all(names.isdisjoint(mark.args) for mark in item.iter_markers("not_for"))
