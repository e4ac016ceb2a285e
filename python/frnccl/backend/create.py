"""Makes backends: for torch, which calls the creator for each new group, and for programs that build their own."""

from __future__ import annotations

import os
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from frnccl.backend import extension, torch_internals
from frnccl.backend.descriptors import fill_standard_descriptors
from frnccl.backend.graphs import watch_graphs
from frnccl.backend.memory import release_pools_of_aborted_groups
from frnccl.backend.options import read_options
from frnccl.backend.session import start_session
from frnccl.settings import read_group_settings

# For jobs whose default group is another backend's.
_guest_sessions: weakref.WeakKeyDictionary[dist.ProcessGroup, extension.Session] = weakref.WeakKeyDictionary()


def create_backend(request: Any, pg_options: object) -> extension.ProcessGroupFRNCCL:
    """The creator that is registered with torch."""
    options = read_options(pg_options)
    asked = torch_internals.group_being_created()
    _prepare_process()
    if request.global_ranks_in_group:
        session, world = _current_session()
        ranks = [world[rank] for rank in request.global_ranks_in_group]
    else:
        session = start_session(request.store, request.group_rank, request.group_size)
        ranks = list(range(request.group_size))
    return extension.create_group(
        session=session,
        ranks=ranks,
        rank=request.group_rank,
        timeout=request.timeout,
        name=request.group_id,
        desc=asked.desc,
        serves_cpu=asked.serves_cpu,
        options=options,
        settings=extension.NcclSettings(**read_group_settings()._asdict()),
    )


def create_alone(
    store: Store, rank: int, size: int, pg_options: Any, timeout: timedelta | None
) -> extension.ProcessGroupFRNCCL:
    """What `ProcessGroupNCCL(store, rank, size, ...)` makes: a world of its own, with or without a default group."""
    if not 0 <= rank < size:
        raise ValueError(f"rank {rank} is not in a group of size {size}")
    _prepare_process()
    return extension.create_group(
        session=start_session(store, rank, size),
        ranks=list(range(size)),
        rank=rank,
        timeout=torch_internals.timeout_of(pg_options) if timeout is None else timeout,
        name=pg_options.group_name,
        desc="",
        serves_cpu=False,
        options=read_options(pg_options),
        settings=extension.NcclSettings(**read_group_settings()._asdict()),
    )


def _prepare_process() -> None:
    fill_standard_descriptors()
    torch_internals.prevent_second_recording()
    watch_graphs()
    release_pools_of_aborted_groups()
    torch_internals.adapt_to(extension.ProcessGroupFRNCCL)
    # As stock does. The order in which NVLS adds can vary from run to run.
    if torch.are_deterministic_algorithms_enabled():
        os.environ.setdefault("NCCL_ALGO", "^NVLS")


def _current_session() -> tuple[extension.Session, list[int]]:
    """The session, and its number for each rank of the default group. They differ once that has been shrunk."""
    default: Any = dist.group.WORLD
    for backend in torch_internals.backends_of(default):
        if isinstance(backend, extension.ProcessGroupFRNCCL):
            return backend._session, backend._global_ranks
    if default not in _guest_sessions:
        _guest_sessions[default] = start_session(torch_internals.default_store(), default.rank(), default.size())
    return _guest_sessions[default], list(range(default.size()))
