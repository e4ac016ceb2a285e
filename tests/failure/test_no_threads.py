"""A process that can start no more threads, as at a container's limit, still finishes and still has its deadlines."""

import ctypes
import threading

import pytest
import torch.distributed as dist

from tests.failure import steps


def forbid_new_threads():
    """Asks for stacks that no address space holds. A limit on processes would not bind root."""
    libc, attributes = ctypes.CDLL(None), (ctypes.c_long * 16)()
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(1 << 60))
    libc.pthread_setattr_default_np(attributes)
    with pytest.raises(RuntimeError, match="can't start new thread"):
        threading.Thread().start()


@pytest.mark.parametrize("leave", [dist.destroy_process_group, lambda: None], ids=["destroy", "return"])
def test_a_healthy_job_exits_0(jobs, device, leave):
    def main(rank, device):
        tensor = steps.start(device)
        forbid_new_threads()
        steps.reduce_and_wait(tensor)
        leave()

    assert "[frnccl]" not in jobs.run(main, device=device, timeout_s=30).log


def test_a_timeout_ends_the_rank_and_names_the_culprit(jobs, device):
    def main(rank, device):
        tensor = steps.start(device, timeout_s=0.5)
        forbid_new_threads()
        steps.load_batch() if rank == 1 else steps.reduce_and_wait(tensor)

    job = jobs.run(main, device=device, env={"TORCH_NCCL_ASYNC_ERROR_HANDLING": 1}, check=False, timeout_s=30)
    assert job.exit_codes[0] == 1
    assert steps.verdicts(job.log)[0].startswith("[frnccl] missing_rank: rank 1 ")
