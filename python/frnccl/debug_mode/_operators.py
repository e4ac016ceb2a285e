"""What a dispatched operator does to the memory of its arguments."""

import enum
import functools
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _resolve_process_group
from torch._ops import OpOverload
from torch.distributed.distributed_c10d import GroupName
from torch.utils._pytree import tree_leaves

_FUNCTIONAL_NAMESPACES = ("_c10d_functional", "_c10d_functional_autograd", "c10d_functional")
_C10D_WITHOUT_OUTPUT = ("send", "barrier", "monitored_barrier_", "check_for_nan")
_C10D_RECEIVES = ("recv_", "recv_any_source_")
_C10D_REDUCTIONS_IN_PLACE = ("allreduce_", "allreduce_coalesced_", "reduce_")
_C10D_OUTPUT_ON_ROOT_ONLY = ("reduce_", "gather_", "gather_into_tensor_")
# Besides views. FSDP2's copy-in returns its whole gather buffer, of which it has written one rank's part.
_NOT_READING = ("_unsafe_view", "_wrap_tensor_autograd", "record_stream", "is_pinned", "all_gather_copy_in")
_FILLS = ("copy_", "_foreach_copy_", "fill_", "zero_", "_foreach_zero_", "uniform_", "normal_", "random_", "bernoulli_")


class Kind(enum.Enum):
    COMPUTE = enum.auto()
    ALLOCATE = enum.auto()  # Returns uninitialised memory.
    VIEW = enum.auto()  # Needs no values, so a program may call it on a buffer that is still being written.
    C10D = enum.auto()  # Writes its first argument in the background, and returns a Work.
    FUNCTIONAL = enum.auto()  # Writes its result in the background, until wait_tensor.
    WAIT = enum.auto()
    PROFILER = enum.auto()


class Invocation:
    """One call of an operator."""

    def __init__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs
        self.name, self.kind = _classify(func)

    def argument(self, name: str, absent: Any = None) -> Any:
        """The value that was passed by position or by keyword, else the schema's default, else `absent`."""
        for position, parameter in enumerate(self.func._schema.arguments):
            if parameter.name == name:
                passed_by_position = position < len(self.args)
                return self.args[position] if passed_by_position else self.kwargs.get(name, parameter.default_value)
        return absent

    @property
    def group(self) -> dist.ProcessGroup:
        return dist.ProcessGroup.unbox(self.argument("process_group"))

    @property
    def is_receive(self) -> bool:
        return self.name in _C10D_RECEIVES

    @property
    def is_synchronous(self) -> bool:
        return not self.argument("async_op", absent=True)

    def communicated(self) -> Any:
        """The argument in which a c10d operator leaves its output on this rank, if any."""
        if self.name in _C10D_WITHOUT_OUTPUT or (self.name in _C10D_OUTPUT_ON_ROOT_ONLY and not self._is_root()):
            return None
        return self.args[0]

    def overwritten(self) -> list[torch.Tensor]:
        """The arguments whose old contents cannot affect the outcome."""
        if self.kind is Kind.C10D:
            reads_first = self.name in ("send", "check_for_nan", *_C10D_REDUCTIONS_IN_PLACE)
            return [] if reads_first or self._is_broadcast_root() else tensors_in(self.args[0])
        if self.kind is Kind.FUNCTIONAL and self.name == "batch_p2p_ops":
            members = zip(self.argument("op_list"), self.argument("tensors"), strict=True)
            return [tensor for operation, tensor in members if operation == "irecv"]
        if self.kind is Kind.FUNCTIONAL and self.name == "irecv":
            return [self.args[0]]
        if self.kind is Kind.FUNCTIONAL and self.name.startswith("broadcast") and not self._is_functional_source():
            return [self.args[0]]
        return tensors_in([self.kwargs.get(name) for name in _out_parameters(self.func)])

    def filled(self) -> list[torch.Tensor]:
        """The arguments that an in-place operator such as `copy_` sets without reading."""
        return tensors_in(self.args[0]) if self.name in _FILLS else []

    def _is_root(self) -> bool:
        return bool(self.argument("root_rank") == self.group.rank())

    def _is_broadcast_root(self) -> bool:
        return self.name == "broadcast_" and self._is_root()

    def _is_functional_source(self) -> bool:
        group = self.argument("group_name")
        if isinstance(group, str):
            group = _resolve_process_group(GroupName(group))
        return not isinstance(group, dist.ProcessGroup) or bool(self.argument("src") == group.rank())


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@functools.cache
def _classify(func: Any) -> tuple[str, Kind]:
    if not isinstance(func, OpOverload):  # A higher-order operator, such as cond.
        return str(func), Kind.COMPUTE
    namespace, _, name = func._schema.name.partition("::")
    if namespace == "profiler":
        return name, Kind.PROFILER
    if "empty" in name:
        return name, Kind.ALLOCATE
    if func.is_view or torch.Tag.inplace_view in func.tags or name in _NOT_READING:
        return name, Kind.VIEW
    if namespace == "aten" and (name.endswith("_like") or name.startswith("new_")):
        return name, Kind.VIEW
    if namespace == "c10d":
        return name, Kind.C10D
    if namespace in _FUNCTIONAL_NAMESPACES:
        return name, Kind.WAIT if name.startswith("wait_") else Kind.FUNCTIONAL
    return name, Kind.COMPUTE


@functools.cache
def _out_parameters(func: Any) -> list[str]:
    if not isinstance(func, OpOverload):
        return []
    return [parameter.name for parameter in func._schema.arguments if parameter.kwarg_only and parameter.is_write]
