"""Where nothing is communicated, the log is the one that PyTorch's own log_tensor_hashes writes."""

import pytest
import torch
from torch.utils._debug_mode import DebugMode

from frnccl import log_tensor_hashes


def training_step():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LayerNorm(8), torch.nn.GELU(), torch.nn.Linear(8, 2))
    optimizer = torch.optim.Adam(model.parameters())
    batch, scratch = torch.randn(3, 4), torch.ones(6)

    def step():
        with torch.profiler.record_function("step"):
            model(batch.t().t()).square().sum().backward()
            optimizer.step()
            scratch[:3] = batch[:, 0]

    return step


def logged(log_hashes, program, **mode_options):
    with DebugMode(**mode_options) as mode, log_hashes:
        program()
    return mode


@pytest.mark.parametrize("hash_inputs", [False, True])
@pytest.mark.parametrize("hash_fn", ["norm", "hash_tensor", ["norm", "hash_tensor"], lambda tensor: tensor.numel()])
def test_a_training_step_is_logged_as_pytorch_logs_it(hash_fn, hash_inputs):
    ours = logged(log_tensor_hashes(hash_fn, hash_inputs), training_step())
    theirs = logged(DebugMode.log_tensor_hashes(hash_fn, hash_inputs), training_step())
    assert sum("hash" in (call.log or {}) for call in ours.logs) > 50
    assert [call.log for call in ours.logs] == [call.log for call in theirs.logs]
    assert DebugMode.check_hash_mismatches(ours.logs, theirs.logs, compare_inputs=True) == []


def test_hashing_adds_no_call_to_the_log():
    options = {"record_torchfunction": True, "record_ids": True}
    hashed = logged(log_tensor_hashes(hash_inputs=True), lambda: torch.ones(2).t() + 1, **options)
    with DebugMode(**options) as plain:
        torch.ones(2).t() + 1
    assert [line.split("  # ")[0] for line in hashed.debug_string().splitlines()] == plain.debug_string().splitlines()


def test_it_may_be_entered_before_the_mode():
    with log_tensor_hashes(), DebugMode() as mode:
        torch.full((2,), -1.5)
    assert mode.debug_string().endswith("# {'hash': 3.0}")


def test_nothing_is_hashed_after_the_block_even_if_it_raised():
    with DebugMode() as mode:
        with pytest.raises(KeyError), log_tensor_hashes():
            raise KeyError
        torch.ones(2)
    assert "hash" not in mode.debug_string()


def test_triton_kernels_are_hashed_inside_the_block_only():
    def launch(mode):
        return mode.record_triton_kernel("kernel", {"x": tensor}).pre_hashes

    tensor, mode = torch.full((2,), 2.0), DebugMode()
    with log_tensor_hashes(hash_inputs=True):
        assert launch(mode) == {"x": 4.0}
    assert launch(mode) is None


def test_a_higher_order_operator_is_hashed():
    def program():
        torch.ops.higher_order.cond(True, lambda x: (x * 2,), lambda x: (x * 3,), (tensor,))

    tensor = torch.ones(2)
    assert logged(log_tensor_hashes(hash_inputs=True), program).logs[-1].log["hash"] == (4,)


def test_tensors_without_values_have_no_hash():
    freed = torch.ones(1 << 20)
    freed.untyped_storage().resize_(0)
    mode = logged(log_tensor_hashes(hash_inputs=True), lambda: (freed.detach(), torch.ones(2, device="meta")))
    assert [call.log["hash"] for call in mode.logs] == [None, None]


@pytest.mark.parametrize(
    ("hash_fn", "error", "message"),
    [("md5", ValueError, "'md5'.*'norm', 'hash_tensor'"), (["norm", 3], ValueError, "3"), (3, TypeError, "not int")],
)
def test_a_bad_hash_function_is_named(hash_fn, error, message):
    with pytest.raises(error, match=message), log_tensor_hashes(hash_fn):
        pass
