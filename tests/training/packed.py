"""Runs many cases in one job, since starting a job costs more than most cases do."""

import faulthandler
import pickle
import warnings
from datetime import timedelta

import pytest
import torch.distributed as dist

CASE_TIMEOUT_S = 600  # A last resort: a group's own timeout ends most hangs.


class Packed:
    """`packed[name]` is what each rank's `cases[name](rank, device)` returned, or fails the test.

    The first look-up runs every case. One that fails or hangs costs its job, and the rest go on in a new one.
    With `backend=None`, the cases create their own groups.
    """

    def __init__(self, jobs, folder, cases, backend, device, *, world=2, eager=False, env=None):
        self._jobs, self._folder, self._cases, self._world = jobs, folder, cases, world
        self._backend, self._device, self._eager, self._env = backend, device, eager, env
        self._remaining = list(cases)
        self._failures = {}
        self.last_job = None

    def __getitem__(self, name):
        __tracebackhide__ = True
        while name in self._remaining:
            self._run_remaining()
        if name in self._failures:
            pytest.fail(self._failures[name], pytrace=False)
        return [pickle.loads(file.read_bytes()) for file in self._files(name)]

    def _files(self, name):
        return [self._folder / f"{list(self._cases).index(name)}.rank{rank}" for rank in range(self._world)]

    def _run_remaining(self):
        todo = [(self._cases[name], self._files(name)) for name in self._remaining]
        backend, eager = self._backend, self._eager

        def main(rank, device):
            warnings.simplefilter("ignore")
            if backend:
                dist.init_process_group(backend, timeout=timedelta(seconds=60), device_id=device if eager else None)
            for case, files in todo:
                faulthandler.dump_traceback_later(CASE_TIMEOUT_S, exit=True)
                files[rank].write_bytes(pickle.dumps(case(rank, device)))
            if backend:
                dist.barrier()
                dist.destroy_process_group()

        timeout_s = CASE_TIMEOUT_S * (len(todo) + 1)
        try:
            self.last_job = self._jobs.run(main, self._world, self._device, env=self._env, timeout_s=timeout_s)
            self._remaining.clear()
        except pytest.fail.Exception as failure:
            unfinished = [name for name in self._remaining if not all(file.exists() for file in self._files(name))]
            culprit, *self._remaining = unfinished or self._remaining[-1:]
            self._failures[culprit] = str(failure)
