import atexit
import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist


@pytest.mark.parametrize("store_in_rank0", [False, True])
def test_ranks_form_a_job_and_leave_by_the_ordinary_exit(jobs, device, stock, store_in_rank0):
    def main(rank, device):
        atexit.register(print, f"rank {rank} says {os.environ['GREETING']}")
        dist.init_process_group(stock)
        dist.all_reduce(total := torch.full((1,), rank + 1.0, device=device) * 2)
        dist.destroy_process_group()
        return total.item(), total.device.type

    job = jobs.run(main, 2, device, env={"GREETING": "bye"}, store_in_rank0=store_in_rank0)
    assert job.results == [(6, device)] * 2
    assert all(f"rank {rank} says bye" in log for rank, log in enumerate(job.logs))


def test_the_first_failure_stops_the_other_ranks(jobs):
    job = jobs.run(lambda rank, _: sys.exit(3) if rank else time.sleep(60), check=False)
    assert job.exit_codes == [-signal.SIGTERM, 3]


def test_an_assertion_in_a_rank_fails_the_test_with_its_values(jobs):
    def main(rank, _):
        assert rank + 40 == 40

    with pytest.raises(pytest.fail.Exception, match=r"assert \(1 \+ 40\) == 40"):
        jobs.run(main)


def test_a_hung_job_fails_the_test_with_its_stacks(jobs):
    def stuck_here(*_):
        print("started")
        time.sleep(60)

    job = jobs.start(stuck_here, world=1)
    job.wait_for_log("started")
    with pytest.raises(pytest.fail.Exception, match="in stuck_here"):
        job.wait(timeout_s=0)
    assert job.exit_codes == [-signal.SIGKILL]
