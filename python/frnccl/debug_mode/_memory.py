"""Which memory a tensor stands for."""

from dataclasses import dataclass

import torch
from torch._subclasses import FakeTensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor


@dataclass(frozen=True, eq=False)
class Region:
    """The bytes from a tensor's first element to its last, with any gaps between them."""

    tensor: torch.Tensor
    storage: torch.UntypedStorage | None  # None for sparse, nested and wrapper tensors, which overlap only themselves.
    start: int = 0
    stop: int = 0

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Region":
        while isinstance(tensor, AsyncCollectiveTensor):  # Reading the wrapper would wait for its collective.
            tensor = tensor.elem
        if tensor.layout != torch.strided or tensor.is_nested or tensor._python_dispatch:  # type: ignore[attr-defined]
            return cls(tensor, None)
        start = int(tensor.storage_offset()) * tensor.itemsize
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        stop = start + (last + 1) * tensor.itemsize if tensor.numel() else start
        # The alias keeps its shape and storage whatever the program does to the tensor.
        return cls(tensor.detach(), tensor.untyped_storage(), start, stop)

    @property
    def has_values(self) -> bool:
        """False for meta and fake tensors, and once the storage is freed, as FSDP does to live tensors."""
        if self.tensor.is_meta or isinstance(self.tensor, FakeTensor):
            return False
        return self.storage is None or self.start == self.stop or self.stop <= self.storage.nbytes()

    def overlaps(self, other: "Region") -> bool:
        if self.storage is None:
            return self.tensor is other.tensor
        return self.storage is other.storage and max(self.start, other.start) < min(self.stop, other.stop)


def any_overlap(these: list[Region], those: list[Region]) -> bool:
    return any(this.overlaps(that) for this in these for that in those)
