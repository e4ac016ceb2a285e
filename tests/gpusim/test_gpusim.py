"""The simulator's additions, held to what stock "nccl" expects of NCCL."""

import ctypes
import os

import pytest
import torch
import torch.distributed as dist

from tests.harness.rank import delay_stream

pytestmark = [pytest.mark.cuda, pytest.mark.simulator]


def test_a_stream_that_does_not_wait_reads_stale_data(jobs):
    def main(_, device):
        tensor = torch.zeros(4, device=device)
        torch.cuda.synchronize()
        delay_stream(0.5)
        tensor.fill_(1)
        with torch.cuda.stream(torch.cuda.Stream()):
            early = tensor.tolist()
        return early, tensor.tolist()

    assert jobs.run(main, 1, "cuda").results == [([0] * 4, [1] * 4)]


def test_a_child_forked_while_a_stream_is_busy_gets_cudas_error_and_does_not_wait(jobs):
    def main(_, device):
        delay_stream(60)
        if not (child := os.fork()):
            os._exit(ctypes.CDLL(None).cudaDeviceSynchronize())
        os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    initialization_error = 3
    assert jobs.run(main, 1, "cuda", check=False, timeout_s=30).exit_codes == [initialization_error]


# From NCCL 2.32, stock's excluded rank waits for ever in its destroy for the ranks that have aborted.
@pytest.mark.parametrize("flags", [0, pytest.param(1, marks=pytest.mark.model)], ids=["default", "abort"])
def test_survivors_shrink_a_communicator_alone(jobs, flags):
    def main(rank, device):
        dist.init_process_group("nccl", device_id=device)
        dist.all_reduce(torch.ones(1, device=device))
        torch.cuda.synchronize()
        if rank == 1:
            return dist.destroy_process_group()
        if flags:
            dist.all_reduce(torch.ones(1, device=device), async_op=True)  # Rank 1 never joins it.
        group = dist.shrink_group([1], shrink_flags=flags)
        dist.all_reduce(total := torch.full((1,), 10.0**rank, device=device), group=group)
        result = group.rank(), total.item()
        dist.destroy_process_group()
        return result

    assert jobs.run(main, 3, "cuda").results == [(0, 101), None, (1, 101)]
