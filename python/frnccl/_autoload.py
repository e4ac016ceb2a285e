"""Registers the backend. torch calls this during every `import torch`, so it loads nothing and never raises."""

from __future__ import annotations

import os
import warnings
from typing import Any


def register() -> None:
    try:
        import torch.distributed as dist

        if dist.is_available():
            _register(dist)
    except Exception as error:
        warnings.warn(f"frnccl could not register its backend: {error!r}", stacklevel=1)


def _register(dist: Any) -> None:
    if "FRNCCL" in dist.Backend._plugins:
        return
    dist.Backend.register_backend("frnccl", _create, extended_api=True, devices=["cpu", "cuda"])
    if os.environ.get("FRNCCL_REPLACE_NCCL", "0") not in ("", "0"):
        from frnccl.backend.replace_nccl import install

        install(_create)


def _create(options: Any, pg_options: Any) -> Any:
    from frnccl.backend.create import create_backend

    return create_backend(options, pg_options)
