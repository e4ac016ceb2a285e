"""The job of test_thread_sanitizer.py: traffic from several threads, and dumps in a loop beside it."""

import importlib.util
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

THREADS, STEPS = 3, 1500


def use_extension(path):
    spec = importlib.util.spec_from_file_location("frnccl._C", path)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def traffic(group, device):
    memory = torch.zeros(64).to(device)
    for step in range(STEPS):
        dist.all_reduce(memory[: 1 + step % 64], group=group)
        dist.broadcast(memory, 0, group, async_op=True).wait()
        dist.all_reduce_coalesced([memory[:3], memory[3:]], group=group)


def main(extension, device):
    use_extension(extension)
    import frnccl

    dist.init_process_group("frnccl", store=dist.HashStore(), rank=0, world_size=1)
    groups = [dist.new_group() for _ in range(THREADS)]
    newest = set()
    with ThreadPoolExecutor(THREADS) as pool:
        running = [pool.submit(traffic, group, device) for group in groups]
        while not all(task.done() for task in running):
            frnccl.save_trace(os.path.join(os.environ["FRNCCL_DIR"], "snapshot"))
            newest.update(entry["record_id"] for entry in frnccl.dump_trace(include_stacks=False)["entries"][-1:])
            with open(os.environ["TORCH_NCCL_DEBUG_INFO_PIPE_FILE"] + "0.pipe", "r+b", buffering=0) as pipe:
                pipe.write(b"1")
        for task in running:
            task.result()
    dist.destroy_process_group()
    print(f"{len(newest)} dumps saw new records, of {3 * THREADS * STEPS} calls from {THREADS} threads")


if __name__ == "__main__":
    main(*sys.argv[1:])
