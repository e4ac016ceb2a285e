"""The dispatch hooks. A tensor is hashed at once, unless communication is writing to it: then when that has ended."""

import contextlib
import functools
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from frnccl.debug_mode._completion import (
    LAST_PATIENCE_S,
    Completion,
    FunctionalCompletion,
    after_wait_tensor,
    c10d_completion,
)
from frnccl.debug_mode._log import Slot, UnreadViews, add_slots
from frnccl.debug_mode._memory import Region, any_overlap
from frnccl.debug_mode._operators import Invocation, Kind, tensors_in

HashFunction = Callable[[torch.Tensor], object]

# Enough to notice an operation that has already finished, once others have used up the patience.
_GLANCE_S = 0.1


@dataclass(frozen=True, eq=False)
class _Transfer:
    """An operation that may still be writing."""

    operator: str
    outputs: list[Region]
    completion: Completion


class Hasher:
    """The state of one `log_tensor_hashes` block.

    Autograd's threads call the hooks too. A lock would be held while waiting for peers, so there is none: the
    containers are copied before they are walked, and finishing a transfer or a hash twice does no harm.
    """

    def __init__(self, hash_function: HashFunction, hash_inputs: bool) -> None:
        self._hash_function, self._hash_inputs = hash_function, hash_inputs
        self._transfers: dict[_Transfer, None] = {}  # A set that keeps its order.
        self._postponed: dict[Slot, Region] = {}
        self._unread_views = UnreadViews()
        self._allocated_empty: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._running: dict[int, tuple[Invocation, Any]] = {}

    def before_call(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any], call: Any) -> None:
        invocation = Invocation(func, args, kwargs)
        # Only this hook is given the log entry. Both get the same `kwargs` object, however calls nest or interleave.
        self._running[id(kwargs)] = invocation, call
        with _unobserved():
            self._finish_transfers(lambda transfer: transfer.completion.wait(0))
            if invocation.kind in (Kind.ALLOCATE, Kind.PROFILER):
                return
            arguments = [Region.of(tensor) for tensor in tensors_in((args, kwargs))]
            overwritten = self._overwritten(invocation)
            if invocation.kind not in (Kind.VIEW, Kind.WAIT):
                self._before_use(arguments)
                self._unread_views.use(arguments, overwritten)
            if self._hash_inputs and arguments:
                slots = add_slots(call, "input_hash", (args, kwargs))
                for (_, slot), region, is_overwritten in zip(slots, arguments, overwritten, strict=True):
                    if not is_overwritten:
                        self._hash(region, slot, is_view=invocation.kind is Kind.VIEW)

    def after_call(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        invocation, call = self._running.pop(id(kwargs), (None, None))
        if invocation is None or invocation.kind is Kind.PROFILER:  # None: the block began during this call.
            return
        with _unobserved():
            if invocation.kind is Kind.ALLOCATE:
                storages = (Region.of(tensor).storage for tensor in tensors_in(result))
                self._allocated_empty.update(storage for storage in storages if storage is not None)
                return
            if invocation.kind is Kind.C10D:
                result = self._track_c10d(invocation, result)
            elif invocation.kind is Kind.FUNCTIONAL:
                self._track_functional(invocation, result)
            elif invocation.kind is Kind.WAIT:
                self._before_use([Region.of(tensor) for tensor in tensors_in(args)])
            for tensor, slot in add_slots(call, "hash", result):
                self._hash(Region.of(tensor), slot, is_view=invocation.kind is Kind.VIEW)

    def finish(self, wait: bool) -> list[str]:
        """Takes the last hashes, and returns the operators that are still unfinished."""
        deadline = time.monotonic() + LAST_PATIENCE_S

        def patience_s() -> float:
            return max(deadline - time.monotonic(), _GLANCE_S) if wait else 0

        with _unobserved():
            self._finish_transfers(lambda transfer: transfer.completion.wait(patience_s()))
        unfinished, self._transfers, self._postponed = self._transfers, {}, {}
        return list(dict.fromkeys(transfer.operator for transfer in list(unfinished)))

    def _overwritten(self, invocation: Invocation) -> list[bool]:
        """For each tensor among the arguments, whether its old contents cannot affect the outcome."""
        # A fill counts only for memory known to be uninitialised, so that other logs equal PyTorch's.
        filled = [tensor for tensor in invocation.filled() if Region.of(tensor).storage in self._allocated_empty]
        targets = Counter(map(id, invocation.overwritten() + filled))
        arguments = list(map(id, tensors_in((invocation.args, invocation.kwargs))))
        uses = Counter(arguments)  # A tensor that is passed as both input and output is read.
        return [targets[argument] == uses[argument] for argument in arguments]

    def _track_c10d(self, invocation: Invocation, result: Any) -> Any:
        """Returns what to hash: `(outputs, None)`, like the result of the operators that return their outputs."""
        communicated = invocation.communicated()
        outputs = [Region.of(tensor) for tensor in tensors_in(communicated)]
        if any(output.has_values for output in outputs):
            work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
            completion = c10d_completion(invocation, work, outputs[0].tensor.device)
            if not completion.at_call():
                self._transfers[_Transfer(str(invocation.func), outputs, completion)] = None
        return None if communicated is None else (communicated, None)

    def _track_functional(self, invocation: Invocation, result: Any) -> None:
        for output in map(Region.of, tensors_in(result)):
            if output.has_values and output.tensor.numel():
                self._transfers[_Transfer(str(invocation.func), [output], FunctionalCompletion(output.tensor))] = None
                after_wait_tensor(output.tensor, functools.partial(self._on_awaited, output))

    def _on_awaited(self, output: Region) -> None:
        with _unobserved():
            self._before_use([output])

    def _before_use(self, regions: list[Region]) -> None:
        self._finish_transfers(
            lambda transfer: any_overlap(transfer.outputs, regions) and transfer.completion.before_use()
        )

    def _finish_transfers(self, has_finished: Callable[[_Transfer], bool]) -> None:
        finished = [transfer for transfer in list(self._transfers) if has_finished(transfer)]
        if not finished:
            return
        for transfer in finished:
            self._transfers.pop(transfer, None)
        for slot, region in list(self._postponed.items()):
            if not self._is_in_flight(region):
                self._postponed.pop(slot, None)
                self._fill(region, slot)

    def _is_in_flight(self, region: Region) -> bool:
        return any(any_overlap(transfer.outputs, [region]) for transfer in list(self._transfers))

    def _hash(self, region: Region, slot: Slot, is_view: bool) -> None:
        if is_view:
            self._unread_views.add(region, slot)
        if self._is_in_flight(region):
            self._postponed[slot] = region
        else:
            self._fill(region, slot)

    def _fill(self, region: Region, slot: Slot) -> None:
        if region.has_values:
            tensor = region.tensor
            slot.fill(self._hash_function(tensor.coalesce().values() if tensor.is_sparse else tensor))


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """Keeps our own operators, whose number depends on timing, out of the log and out of autograd."""
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
        yield
