"""Libraries that name ProcessGroupNCCL or torch's own recorder, under FRNCCL_REPLACE_NCCL=1 and on stock."""

import json
import os
import pickle
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from frnccl.backend import replace_nccl
from frnccl.backend.create import create_backend
from tests.failure import steps

pytestmark = pytest.mark.cuda


@pytest.fixture(params=["frnccl", "torch"], ids=["frnccl", "stock"])
def run(request, jobs):
    """Runs `main`, which returns a backend, and checks whose that is."""

    if request.param == "torch" and torch.__version__ >= "2.16":
        pytest.skip("stock's own backend is nccl2 here, which has no uid and is not in _dump_nccl_trace")

    def run(main):
        def replaced(rank, device):
            if request_param == "frnccl":
                replace_nccl.install(create_backend)  # Ranks are forked long after `import torch`.
            return type(main(rank, device)).__module__.partition(".")[0]

        request_param = request.param
        variables = {"FRNCCL_REPLACE_NCCL": int(request_param == "frnccl"), "TORCH_NCCL_ASYNC_ERROR_HANDLING": 0}
        assert jobs.run(replaced, 2, "cuda", env=variables).results == [request_param] * 2

    return run


def start(device):
    dist.init_process_group("nccl", timeout=timedelta(seconds=60))
    steps.reduce_and_wait(tensor := torch.ones(4, device=device))
    return tensor, dist.group.WORLD._get_backend(device)


def dumped_names():
    bindings = torch._C._distributed_c10d
    entries = pickle.loads(bindings._dump_nccl_trace(includeStackTraces=False))["entries"]
    assert len(json.loads(bindings._dump_nccl_trace_json())["entries"]) == len(entries)
    assert "entries" not in pickle.loads(bindings._dump_nccl_trace(includeCollectives=False))
    return [entry["profiling_name"] for entry in entries]


def test_a_monitor_finds_the_backend_by_its_class_dumps_it_and_aborts_it(run):
    def main(rank, device):
        tensor, backend = start(device)
        for module in (dist, dist.distributed_c10d, torch._C._distributed_c10d):
            assert isinstance(backend, module.ProcessGroupNCCL)
        assert not isinstance(dist.group.WORLD, dist.ProcessGroupNCCL)
        uid = backend.uid if torch.__version__ < "2.16" else -1
        assert dist.distributed_c10d._get_process_group_uid(dist.group.WORLD) == uid
        assert backend.get_runtime_nccl_version() == dist.ProcessGroupNCCL.get_runtime_nccl_version()
        assert dumped_names() == ["nccl:all_reduce"]
        if rank == 0:
            dist.all_reduce(tensor)
        (monitor := threading.Thread(target=backend.abort)).start()
        torch.cuda.synchronize()
        monitor.join()
        dist.destroy_process_group()
        return backend

    run(main)


def test_groups_built_by_hand_follow_one_another_with_no_default_group(run):
    def main(rank, device):
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
        for quorum, last in enumerate([dist.ProcessGroupNCCL.Options(), timedelta(seconds=50)]):
            prefixed = dist.PrefixStore(f"quorum{quorum}", store)
            backend = dist.ProcessGroupNCCL(prefixed, rank, 2, last)
            assert backend.options._timeout == timedelta(seconds=[600, 50][quorum])
            group = dist.ProcessGroup(prefixed, rank, 2)
            group._set_default_backend(dist.ProcessGroup.BackendType.NCCL)
            group._register_backend(torch.device("cuda"), dist.ProcessGroup.BackendType.NCCL, backend)
            group.allreduce([tensor := torch.ones(1, device=device)]).wait()
            assert tensor.item() == 2
            assert dumped_names()[-1] == "nccl:all_reduce"
            backend.abort()
        return backend

    run(main)
