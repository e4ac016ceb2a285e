"""Runs the distributed tests that ship in PyTorch's wheel, one after another in the same ranks.

PyTorch's runner spawns new ranks for each test, which costs several imports of torch. Here each test still gets a
default group and a folder of its own.
"""

import ast
import contextlib
import functools
import importlib
import os
import sys
import unittest
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from frnccl.backend import replace_nccl
from frnccl.backend.create import create_backend
from tests.harness.rank import SIMULATED
from tests.training import batch_norm_kernels

WORLD = 4
PASSED = "passed"
LEFT_OUT = {"test_nccl_high_priority_stream": "Constructs ProcessGroupNCCL itself, on a fixed port"}
TOO_SLOW_TO_SIMULATE = {"test_ddp_uneven_inputs"}


def names():
    """Read from the source, as importing it starts CUDA."""
    source = Path(torch.__file__).parent / "testing/_internal/distributed/distributed_test.py"
    functions = (node for node in ast.walk(ast.parse(source.read_text())) if isinstance(node, ast.FunctionDef))
    return sorted({node.name for node in functions if node.name.startswith("test_") and node.col_offset == 8})


def run(name, backend, rank, device):
    """Returns PASSED or the reason for a skip, and raises if the test fails."""
    if name in LEFT_OUT:
        return LEFT_OUT[name]
    if SIMULATED and name in TOO_SLOW_TO_SIMULATE:
        return "Its convolutions are too large for the simulator"
    stock = {"cpu": "gloo", "cuda": "nccl"}[device.type]
    suite, test_class = _load(stock)
    method = getattr(test_class, name)
    if getattr(method, "__unittest_skip__", False):
        return method.__unittest_skip_why__
    test = test_class(name)
    test.rank = rank
    with _own_folder(suite, name) as folder, _in_place_of(stock, backend), _settings_restored(device):
        test.file_name = str(folder / "store")
        timeout = timedelta(seconds=suite.CUSTOM_PG_TIMEOUT.get(name, suite.default_pg_timeout))
        dist.init_process_group(stock, test.init_method, timeout, WORLD, rank)
        assert ("frnccl" in type(dist.group.WORLD._get_backend(device)).__module__) == (backend == "frnccl")
        test._barrier(timeout=60)
        outcome = _outcome(suite, functools.partial(method, test))
        test._barrier(timeout=60)
        if dist.is_initialized():
            dist.destroy_process_group()
    return outcome


@functools.cache
def _load(stock):
    """Imports the suite as if for the stock backend, so that it selects every test that stock must pass."""
    os.environ["BACKEND"] = stock
    if "FRNCCL_REPLACE_NCCL" in os.environ:  # The fork server imported torch without it.
        replace_nccl.install(create_backend)
    common = importlib.import_module("torch.testing._internal.common_distributed")
    utilities = importlib.import_module("torch.testing._internal.common_utils")
    skip_if = utilities.skip_but_pass_in_sandcastle_if

    def skip_unless_reserved_for_mpi(condition, reason):
        return skip_if(
            condition and not (stock == "gloo" and reason.startswith("Only MPI supports CPU all_to_all_single")), reason
        )

    with (
        mock.patch.object(common, "skip_if_small_worldsize", lambda test: test),  # They need 3 ranks, and ask for 8.
        mock.patch.object(utilities, "skip_but_pass_in_sandcastle_if", skip_unless_reserved_for_mpi),
    ):
        suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")
    if SIMULATED:
        batch_norm_kernels.register()
    return suite, type("Upstream", (suite.TestDistBackend, suite.DistributedTest._DistTestBase), {})


def _outcome(suite, call):
    torch.manual_seed(1234)
    try:
        call()
    except unittest.SkipTest as skip:
        return str(skip)
    except SystemExit as exit_request:
        reasons = {skip.exit_code: skip.message for skip in suite.TEST_SKIPS.values()}
        return reasons[exit_request.code]
    return PASSED


@contextlib.contextmanager
def _own_folder(suite, name):
    folder = Path(os.environ["FRNCCL_DIR"]).with_name(name)
    for part in ("barrier", "test_dir", "init_dir"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    suite.Barrier.barrier_id = 0
    with mock.patch.dict(os.environ, TEMP_DIR=str(folder), INIT_METHOD=f"file://{folder}/init_dir/shared"):
        yield folder


@contextlib.contextmanager
def _in_place_of(stock, backend):
    """Gives frnccl to a test that asks for Gloo. For NCCL, FRNCCL_REPLACE_NCCL does that."""
    if (stock, backend) != ("gloo", "frnccl"):
        yield
        return
    initialize, new_group = dist.init_process_group, dist.new_group

    def instead(requested):
        return backend if requested == stock else requested

    with mock.patch.multiple(
        dist,
        init_process_group=lambda backend, *args, **kwargs: initialize(instead(backend), *args, **kwargs),
        new_group=lambda *args, backend=None, **kwargs: new_group(*args, backend=instead(backend), **kwargs),
    ):
        yield


@contextlib.contextmanager
def _settings_restored(device):
    level, excepthook = dist.get_debug_level(), sys.excepthook  # Each init_process_group wraps the hook again.
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        yield
    dist.set_debug_level(level)
    sys.excepthook = excepthook
