"""Tensor hashes for PyTorch's DebugMode that describe the finished outputs of collectives."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Iterator

from torch.utils._debug_mode import DebugMode, hash_tensor_fn, norm_hash_fn  # type: ignore[attr-defined]

from frnccl.debug_mode._hasher import Hasher, HashFunction

__all__ = ["log_tensor_hashes"]

_BUILT_IN_HASHES = {"norm": norm_hash_fn, "hash_tensor": hash_tensor_fn}


@contextlib.contextmanager
def log_tensor_hashes(hash_fn: HashFunction | str | list[str] = "norm", hash_inputs: bool = False) -> Iterator[None]:
    """Takes the place of `DebugMode.log_tensor_hashes`, and hashes what is communicated once it has arrived.

        with DebugMode() as mode, frnccl.log_tensor_hashes():
            train_step()
        print(mode.debug_string())

    It works with any backend. Some hashes are filled in after their call, so read the log after the block.

    Args:
        hash_fn: "norm" (the L1 norm), "hash_tensor", a list of those, or a function of one tensor.
        hash_inputs: Also log, as "input_hash", the tensors that each operator reads.
    """
    hash_function = _resolve(hash_fn)
    hasher = Hasher(hash_function, hash_inputs)
    try:
        with (
            _triton_hashes(hash_function, hash_inputs),
            DebugMode.dispatch_hooks(pre_log_hook=hasher.before_call, log_hook=hasher.after_call),
        ):
            yield
    except BaseException:
        hasher.finish(wait=False)  # The peers may never answer, and the error should not be kept waiting.
        raise
    if unfinished := hasher.finish(wait=True):
        warnings.warn(
            f"frnccl.log_tensor_hashes: {', '.join(unfinished)} had not finished when the block ended, so the logged "
            "hashes are None. Wait for every operation inside the block.",
            RuntimeWarning,
            stacklevel=3,
        )


def _resolve(hash_fn: HashFunction | str | list[str]) -> HashFunction:
    if callable(hash_fn):
        return hash_fn
    if isinstance(hash_fn, str):
        return _built_in(hash_fn)
    if isinstance(hash_fn, list):
        functions = [_built_in(name) for name in hash_fn]
        return lambda tensor: tuple(function(tensor) for function in functions)
    raise TypeError(f"hash_fn must be a function, a name or a list of names, not {type(hash_fn).__name__}")


def _built_in(name: str) -> HashFunction:
    if not isinstance(name, str) or name not in _BUILT_IN_HASHES:
        raise ValueError(f"hash_fn names no hash: {name!r}. Choose from {', '.join(map(repr, _BUILT_IN_HASHES))}")
    return functools.partial(_BUILT_IN_HASHES[name], use_scalar=True)


@contextlib.contextmanager
def _triton_hashes(hash_function: HashFunction, hash_inputs: bool) -> Iterator[None]:
    """Triton kernels bypass the dispatcher, so DebugMode takes their hash function from two variables instead."""
    settings = vars(sys.modules[norm_hash_fn.__module__])  # The module differs between torch versions.
    names = ["_TRITON_OUTPUT_HASH_FN", "_TRITON_INPUT_HASH_FN"] if hash_inputs else ["_TRITON_OUTPUT_HASH_FN"]
    previous = {name: settings[name] for name in names}
    settings.update(dict.fromkeys(names, hash_function))
    try:
        yield
    finally:
        settings.update(previous)
