"""The half of `frnccl doctor` that loads torch, in a process of its own."""

from __future__ import annotations

import ctypes
import json
import os
import socket
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any


def gather_facts() -> dict[str, object]:
    try:
        import torch
        import torch.distributed as dist
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}
    if not dist.is_available():
        return {"error": f"torch {torch.__version__} was built without torch.distributed"}
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    nccl, nccl_path = _find_nccl()
    return {
        "torch": torch.__version__,
        "torch_path": str(Path(torch.__file__).parent),
        "cuda": torch.version.cuda,
        "gpus": [torch.cuda.get_device_name(index) for index in gpus],
        "nccl": nccl,
        "nccl_path": nccl_path,
        "registered": dist.is_backend_available("frnccl"),
        "extension_error": _try_extension(),
    }


def _try_extension() -> str | None:
    from frnccl.backend import extension

    try:
        extension.load()
    except ImportError as error:
        return str(error)
    return None


def _find_nccl() -> tuple[str | None, str | None]:
    """The version and file of the NCCL that the backend will find: a preloaded one, else the one that torch loaded."""
    for library in (None, "libnccl.so.2"):
        try:
            get_version = ctypes.CDLL(library, os.RTLD_NOLOAD).ncclGetVersion
        except (OSError, AttributeError):
            continue
        get_version(ctypes.byref(code := ctypes.c_int()))
        symbol = (ctypes.c_char_p * 4)()  # A Dl_info, which begins with the file's name.
        ctypes.CDLL(None).dladdr(get_version, symbol)
        version = f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"
        return version, os.path.normpath(os.fsdecode(symbol[0] or b""))
    return None, None


def run_rank(device: str, rank: int, listener_fd: int) -> None:
    import torch
    import torch.distributed as dist

    if device == "cuda":
        if torch.cuda.device_count() == 1:  # NCCL lets ranks share a GPU only if each poses as a host of its own.
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
        torch.cuda.set_device(rank % torch.cuda.device_count())
    timeout = timedelta(seconds=120)
    with socket.socket(fileno=os.dup(listener_fd)) as listener:
        host, port = listener.getsockname()
    c10d: Any = dist  # Which does not export TCPStore to type checkers.
    store = c10d.TCPStore(host, port, 2, rank == 0, timeout, master_listen_fd=None if rank else listener_fd)
    dist.init_process_group("frnccl", store=store, rank=rank, world_size=2, timeout=timeout)

    total, message = (torch.full((4,), rank + 1.0, device=device) for _ in range(2))
    dist.all_reduce(total)
    if rank == 0:
        dist.send(message, 1)
    else:
        dist.recv(message, 0)
    results = total.tolist(), message.tolist()
    dist.barrier()
    dist.destroy_process_group()
    if results != ([3] * 4, [1] * 4):
        sys.exit(f"wrong results on rank {rank}: a sum of {results[0]}, and a message of {results[1]}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["facts", report]:
            Path(report).write_text(json.dumps(gather_facts()))
        case [device, rank, listener_fd]:
            run_rank(device, int(rank), int(listener_fd))
