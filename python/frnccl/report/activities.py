"""The words for what a rank is doing, and what to try when that is why others wait for it."""

from __future__ import annotations

from typing import NamedTuple

from frnccl.trace.activity import Activity


class ActivityWords(NamedTuple):
    doing: str
    advice: str


ACTIVITIES = {
    Activity.IN_DEBUGGER: ActivityWords(
        "stopped in a debugger",
        "Continue it, or remove the breakpoint. torch.distributed.breakpoint() holds the other ranks too.",
    ),
    Activity.COMPILING: ActivityWords(
        "compiling",
        "Warm the compile cache on every host, or raise the timeout for the first steps. If it recompiles later on, "
        "TORCH_LOGS=recompiles says why. A build that never starts may wait for a stale lock file.",
    ),
    Activity.WAITING_FOR_DATA_LOADER: ActivityWords(
        "waiting for a DataLoader worker",
        "The worker is slow or stuck, as on a lock that was held when it was forked. Run py-spy dump on the worker, "
        'or try multiprocessing_context="spawn" or num_workers=0.',
    ),
    Activity.LOADING_DATA: ActivityWords(
        "loading a sample in its dataset", "Look at the sample that it reads, and at the storage that holds it."
    ),
    Activity.SAVING_CHECKPOINT: ActivityWords(
        "saving a checkpoint",
        "Check the storage that it writes to. If saving merely takes this long, save in the background or raise the "
        "group's timeout.",
    ),
    Activity.LOADING_CHECKPOINT: ActivityWords(
        "loading a checkpoint",
        "Check the storage that it reads from. If loading merely takes this long, raise the group's timeout.",
    ),
    Activity.CREATING_GROUP: ActivityWords(
        "creating a process group", "Every rank must call new_group for every group, in the same order."
    ),
    Activity.WAITING_FOR_GPU: ActivityWords(
        "waiting for its GPU", "Look for a kernel that never ends, and in that host's dmesg for Xid errors."
    ),
    Activity.WAITING_FOR_PROCESS: ActivityWords(
        "waiting for a child process", "Find the child with ps --ppid, and see what it waits for."
    ),
    Activity.WAITING_FOR_THREAD: ActivityWords(
        "waiting for another thread", "frnccl stacks shows where its other threads are."
    ),
    Activity.WAITING_FOR_QUEUE: ActivityWords(
        "waiting on a queue", "See whether the other end is alive: frnccl stacks shows this rank's other threads."
    ),
    Activity.WAITING_FOR_LOCK: ActivityWords(
        "waiting for a lock",
        "Find what holds it: frnccl stacks shows this rank's other threads. A file lock may be another rank's.",
    ),
    Activity.WAITING_FOR_STORE: ActivityWords(
        "waiting in the job's store", "Find the rank that should set the key, and see why it has not."
    ),
    Activity.NETWORK_IO: ActivityWords(
        "in network I/O", "Check the service that it talks to, and give the call a timeout shorter than the group's."
    ),
    Activity.FILE_IO: ActivityWords(
        "in file I/O", "Check that file and its file system from this host: a network mount may have stopped answering."
    ),
    Activity.IMPORTING: ActivityWords(
        "importing a module", "Import it before init_process_group, and check the file system that holds it."
    ),
    Activity.SLEEPING: ActivityWords(
        "sleeping", "If it polls or retries there, see why what it waits for does not come."
    ),
}
