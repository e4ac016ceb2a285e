"""Makes the Gloo groups that carry CPU tensors. The extension calls this, since it cannot see Gloo's headers."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from frnccl.backend import torch_internals


def create_gloo(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    if not dist.is_gloo_available():
        raise RuntimeError('this torch has no Gloo, which frnccl uses for CPU tensors: use backend="cuda:frnccl"')
    torch_internals.silence_gloo_recorder()
    return dist.ProcessGroupGloo(store, rank, size, timeout=timeout)
