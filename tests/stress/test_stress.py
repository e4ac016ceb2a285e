"""`make stress`: long runs of what the other tests show briefly. Each prints its figure."""

import gc
import mmap
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import frnccl
from frnccl.trace.layout import Op, Outcome
from tests.backend.recorded import operations, traces_of
from tests.failure import steps

pytestmark = pytest.mark.slow


def size_at(seq):
    return 1 + seq * 7919 % 1009


def test_kills_at_random_moments_lose_and_tear_no_record(jobs, device, tmp_path):
    kills, ring, rng, counter = 200, 64, random.Random(0), tmp_path / "returned"

    def main(rank, device):
        dist.init_process_group("frnccl", store=dist.HashStore(), rank=0, world_size=1)
        memory = torch.zeros(1009, device=device)
        with counter.open("r+b") as file:
            returned = memoryview(mmap.mmap(file.fileno(), 8)).cast("Q")
        while True:
            dist.all_reduce(memory[: size_at(returned[0] + 1)])
            returned[0] += 1

    def calls_returned():
        return int.from_bytes(counter.read_bytes(), "little")

    checked = 0
    for _ in range(kills):
        counter.write_bytes(bytes(8))
        job = jobs.start(main, 1, device, env={"FRNCCL_BUFFER_SIZE": ring}, store_in_rank0=True)
        job.wait_until(calls_returned)
        time.sleep(rng.uniform(0, 0.03))
        job.send_signal(0, signal.SIGKILL)
        job.wait()
        (trace,) = traces_of(job)
        records = operations(trace)
        last = int(records["seq"][-1])
        assert last - calls_returned() in (0, 1)
        assert records["seq"].tolist() == list(range(last - len(records) + 1, last + 1))
        assert len(records) >= min(last, ring - 1)
        for record in records:
            size = size_at(int(record["seq"]))
            assert (record["kind"], record["count"]) == (Op.ALL_REDUCE, size)
            assert trace.signature(int(record["signature"])).inputs[0].sizes == (size,)
            assert "main" in [frame.function for frame in trace.stack(int(record["stack"])).frames]
        checked += len(records)
        shutil.rmtree(job.folder)
    print(f"\n{device}: {kills} kills, {checked:,} records whole, none lost")


def resident_mib():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20


def test_cycles_of_init_and_destroy_leave_nothing_behind(jobs, device):
    cycles = 2000

    def main(rank, device):
        use = []
        for cycle in range(1, cycles + 1):
            steps.start(device)
            dist.destroy_process_group()
            if cycle in (20, cycles):
                time.sleep(0.5)
                use.append((len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), resident_mib()))
        return use

    job = jobs.run(main, 2, device, timeout_s=1800)
    for early, late in job.results:
        assert early[:2] == late[:2]
    assert len(list(job.trace_dir.glob("*/*"))) == 2
    assert job.log == ""
    print(f"\n{device}: threads, descriptors and MiB after 20 and {cycles:,} cycles: {early}, {late}; 1 file a rank")


def test_memory_is_flat_over_a_million_changing_operations(jobs, device):
    total = 1_000_000

    def main(rank, device):
        steps.start(device)
        memory, resident = torch.zeros(2, 1 << 16, device=device), []
        for count in range(1, total + 1):
            rows, columns = 1 + count % 251, 1 + count // 251 % 241
            source, target = memory[:, : rows * columns].view(2, rows, columns)
            dist.all_reduce(source) if count % 2 else dist.all_to_all_single(target, source, [rows], [rows])
            if count % 1000 == 0:
                steps.finish(device)
            if count % (total // 10) == 0:
                resident.append(resident_mib())
        dist.destroy_process_group()
        return resident

    job = jobs.run(main, 1, device, timeout_s=1800)
    resident, (trace,) = job.results[0], traces_of(job)
    assert resident[-1] - resident[0] < 4
    assert all(trace.signature(reference) for reference in operations(trace)["signature"].tolist())
    print(f"\n{device}: {resident[0]:.1f} MiB resident after {total // 10:,} operations, {resident[-1]:.1f} at the end")


def test_a_disk_that_fills_does_not_touch_the_job(jobs, device, tmp_path):
    def main(rank, device):
        tensor = steps.start(device)
        if rank == 0:
            with pytest.raises(OSError, match="No space"):
                (disk / "filler").write_bytes(bytes(16 << 20))
            with pytest.raises(OSError, match="No space"):
                frnccl.save_trace()
        for _ in range(5000):
            dist.broadcast(tensor, 0)
        dist.destroy_process_group()

    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], check=False).returncode:
        pytest.skip("needs the right to mount")
    try:
        job = jobs.run(main, 2, device, env={"FRNCCL_DIR": disk})
        assert job.log == ""
        assert [operations(trace)[-1][["seq", "outcome"]].item() for trace in traces_of(job)] == [
            (5001, Outcome.COMPLETED)
        ] * 2
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
    print(f"\n{device}: 5,000 operations on a full disk, all recorded")
