"""Tells what a thread is doing, from its frames and from what it waits for in the kernel."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum
from itertools import takewhile

from frnccl.trace.frames import Owner, owner_of, user_frames
from frnccl.trace.model import Frame, Stack
from frnccl.trace.purpose import RUN_BACKWARD


class Activity(str, Enum):
    IN_DEBUGGER = "in_debugger"
    COMPILING = "compiling"
    WAITING_FOR_DATA_LOADER = "waiting_for_data_loader"
    LOADING_DATA = "loading_data"
    SAVING_CHECKPOINT = "saving_checkpoint"
    LOADING_CHECKPOINT = "loading_checkpoint"
    CREATING_GROUP = "creating_group"
    WAITING_FOR_GPU = "waiting_for_gpu"
    WAITING_FOR_PROCESS = "waiting_for_process"
    WAITING_FOR_THREAD = "waiting_for_thread"
    WAITING_FOR_QUEUE = "waiting_for_queue"
    WAITING_FOR_LOCK = "waiting_for_lock"
    WAITING_FOR_STORE = "waiting_for_store"
    NETWORK_IO = "network_io"
    FILE_IO = "file_io"
    IMPORTING = "importing"
    SLEEPING = "sleeping"

    def __str__(self) -> str:
        return str(self.value)


# The patterns match `file:function`, and the first that fits wins.
# A task shows anywhere in the stack, since it calls back into the user's code, and it says more than what it waits for.
_TASKS = {
    Activity.IN_DEBUGGER: r"/(pdb|ipdb/\w+|pudb/debugger)\.py:(interaction|_cmdloop)$|/pydevd\.py:_?do_wait_suspend$",
    Activity.COMPILING: r"/torch/_dynamo/convert_frame\.py:|/torch/_inductor/(compile_fx|async_compile|codecache)\.py:"
    r"|/triton_heuristics\.py:(precompile|autotune_to_one_config)$|/triton/compiler/|/triton/runtime/autotuner\.py:_bench$"
    r"|/torch/utils/cpp_extension\.py:|/deepspeed/ops/op_builder/",
    Activity.LOADING_DATA: r"/torch/utils/data/_utils/fetch\.py:",
    Activity.WAITING_FOR_DATA_LOADER: r"/(data/dataloader|stateful_dataloader)\.py:(_get_data|_shutdown_workers)$",
    Activity.SAVING_CHECKPOINT: r"/torch/serialization\.py:save$|/checkpoint/state_dict_saver\.py:"
    r"|/safetensors/\w+\.py:save_file$|:_?(save|write)_(checkpoint|ckpt|pretrained|state)$",
    Activity.LOADING_CHECKPOINT: r"/torch/serialization\.py:load$|/checkpoint/state_dict_loader\.py:"
    r"|/safetensors/\w+\.py:load_file$|:_?load_(checkpoint|ckpt)$|:from_pretrained$",
    Activity.CREATING_GROUP: r"/distributed_c10d\.py:(init_process_group|new_group|split_group)$",
}
# A wait counts only inside the innermost line of the user's: every thread has threading.py at its root, for one.
_WAITS = {
    Activity.WAITING_FOR_GPU: r"/torch/(cuda|accelerator)/\w+\.py:synchronize$",
    Activity.WAITING_FOR_PROCESS: r"/subprocess\.py:|/multiprocessing/(pool|popen_\w+)\.py:",
    Activity.WAITING_FOR_QUEUE: r"/(queue|multiprocessing/queues)\.py:(get|put|join)$",
    Activity.WAITING_FOR_LOCK: r"/filelock/|/(threading|multiprocessing/synchronize)\.py:(acquire|__enter__)$"
    r"|/logging/__init__\.py:acquire$",
    Activity.WAITING_FOR_THREAD: r"/threading\.py:(join|_shutdown|wait)$|/concurrent/futures/_base\.py:",
    Activity.NETWORK_IO: r"/python3[^/]*/(socket|ssl|http/client)\.py:|-packages/(urllib3|httpcore|botocore|grpc)/",
    Activity.FILE_IO: r"/python3[^/]*/(shutil|pathlib|glob|tarfile|zipfile|gzip|tempfile|os|genericpath)[./]"
    r"|^<frozen (os|genericpath)>|/numpy/lib/_?npyio",
}
_KERNEL_WAITS = {
    "lock": Activity.WAITING_FOR_LOCK,
    "store": Activity.WAITING_FOR_STORE,
    "socket": Activity.NETWORK_IO,
    "file": Activity.FILE_IO,
    "pipe": Activity.FILE_IO,
    "child": Activity.WAITING_FOR_PROCESS,
    "sleep": Activity.SLEEPING,
}
_PROGRAM_NAME = re.compile(r"python[\d.]*|pt_main_thread|pt_elastic|ray::.*")


def activity_of(thread: Stack) -> Activity | None:
    """Returns what a thread is doing, or None if it is in nothing that has a name."""
    inner = list(takewhile(lambda frame: owner_of(frame.file) is not Owner.USER, thread.frames))
    found = _match(_TASKS, thread.frames) or _match(_WAITS, inner) or _KERNEL_WAITS.get(thread.waits_for)
    if found is None and any(frame.file.startswith("<frozen importlib") for frame in inner):
        return Activity.IMPORTING
    return found


def _match(patterns: dict[Activity, str], frames: Sequence[Frame]) -> Activity | None:
    places = "\n".join(f"{frame.file}:{frame.function}" for frame in frames)
    return next((activity for activity, pattern in patterns.items() if re.search(pattern, places, re.MULTILINE)), None)


def follow_backward(thread: Stack, threads: Sequence[Stack]) -> Stack:
    """Returns a thread that waits in backward() as one with the autograd thread that works for it, as it is on CPU."""
    if not thread.frames or thread.frames[0].function != RUN_BACKWARD:
        return thread
    worker = next((other for other in threads if other.frames and is_autograd_thread(other)), None)
    if worker is None:
        return thread
    return replace(thread, frames=worker.frames + thread.frames, waits_for=worker.waits_for, wait_path=worker.wait_path)


def other_thread(stack: Stack) -> str | None:
    """Returns the name of the thread that made a call, unless it is the main one, or one that works for it."""
    if stack.thread_name == "MainThread" or is_autograd_thread(stack):
        return None
    if stack.thread_name and not _PROGRAM_NAME.fullmatch(stack.thread_name):
        return stack.thread_name
    # Stock dumps have the system's name for a thread, which is mostly the program's. Its function tells more.
    is_started = bool(stack.frames) and stack.frames[-1].file.endswith("/threading.py")
    return user_frames(stack.frames)[-1].function if is_started else None


def is_autograd_thread(thread: Stack) -> bool:
    """Python calls a thread that it did not start a dummy, once code on that thread has asked for its name."""
    return thread.thread_name.startswith(("pt_autograd", "Dummy-"))
