"""Every parallel style reaches the weights of a single process, and those that it reaches on PyTorch's own backend."""

import functools

import pytest
import torch

import frnccl
from tests.training.packed import Packed
from tests.training.styles import STYLES, WORLD, compiled_collectives

ONE_OF_EACH_FAMILY = (
    "DDP, fp16 hook",
    "DDP, join",
    "FSDP",
    "tensor parallel with FSDP2",
    "1F1B with DDP",
    "Interleaved1F1B with FSDP2",
    "checkpoint, async_save",
)

each_connection = pytest.mark.parametrize(
    ("device", "eager"),  # torch binds no CPU device, so eager connection exists only on CUDA.
    [("cpu", False), *(pytest.param("cuda", eager, marks=pytest.mark.cuda) for eager in (False, True))],
    ids=["cpu", "cuda-lazy", "cuda-eager"],
    indirect=["device"],
    scope="module",
)


@each_connection
def test_a_style_of_each_family_trains_and_raises_no_alarm(jobs, tmp_path, device, eager):
    styles = {name: STYLES[name] for name in ONE_OF_EACH_FAMILY}
    trained = Packed(jobs, tmp_path, styles, "frnccl", device, world=WORLD, eager=eager)
    assert all(all(trained[name]) for name in styles)
    assert frnccl.analyze(trained.last_job.run_dir).kind == "healthy"


@pytest.fixture(scope="module")
def trained_on(module_jobs, tmp_path_factory, request, device):
    """Trains in the styles of all the selected tests, in one job for each backend and connection."""
    tests = [item.callspec.params for item in request.session.items if item.module is request.module]
    styles = {test["style"]: STYLES[test["style"]] for test in tests if "style" in test and test["device"] == device}

    @functools.cache
    def train(backend, eager=False):
        folder = tmp_path_factory.mktemp("styles")
        return Packed(module_jobs, folder, styles, backend, device, world=WORLD, eager=eager)

    return train


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
@each_connection
def test_training_gives_the_numbers_of_stock(trained_on, platforms, device, stock, eager, style):
    expected = trained_on(stock)[style]
    if expected[0] is None:
        pytest.skip("PyTorch's own backend cannot run this on CPU")
    # Gloo and the simulator add in a fixed order. NCCL's depends on the algorithm that each communicator picks.
    tolerance = 0 if device == "cpu" or platforms.simulated else 5e-3
    torch.testing.assert_close(trained_on("frnccl", eager)[style], expected, rtol=0, atol=tolerance)


@pytest.mark.slow
def test_collectives_compiled_by_inductor_give_the_right_sums(jobs, platforms, tmp_path, device):
    if device == "cuda" and platforms.simulated:
        pytest.skip("the simulator cannot run Triton")
    styles = {"inductor": functools.partial(compiled_collectives, compiler="inductor")}
    assert all(Packed(jobs, tmp_path, styles, "frnccl", device, world=WORLD)["inductor"])
