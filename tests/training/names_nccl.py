"""A script written for "nccl", which reports the package that serves each of its groups."""

import json
import os

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch.distributed.device_mesh import init_device_mesh

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
if torch.cuda.device_count() == 1:  # NCCL refuses two ranks on one GPU of one host.
    os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_NET="Socket")
torch.cuda.set_device(device)


def package_serving(group):
    dist.all_reduce(total := torch.ones(1, device=device), group=group)
    assert total.item() == 2
    return type(group._get_backend(device)).__module__.partition(".")[0]


store, rank, world = next(dist.rendezvous("env://"))
dist.init_process_group("nccl", store=dist.PrefixStore("first", store), rank=rank, world_size=world, device_id=device)
assert dist.get_backend() == "nccl"
groups = {
    "nccl": dist.group.WORLD,
    "inherited": dist.new_group(),
    "options": dist.new_group(backend=dist.Backend.NCCL, pg_options=dist.ProcessGroupNCCL.Options(True)),
    "mixed": dist.new_group(backend="cpu:gloo,cuda:nccl"),
    "mesh": init_device_mesh("cuda", (1, 2)).get_group(1),
}
served_by = {name: package_serving(group) for name, group in groups.items()}

# This backward pass refuses any backend that is not named "nccl".
x = torch.ones(1, device=device, requires_grad=True)
differentiable._all_gather_base(torch.empty(2, device=device), x, dist.group.WORLD).mul(3).sum().backward()
assert x.grad.item() == 6
dist.destroy_process_group()

dist.init_process_group(store=dist.PrefixStore("second", store), rank=rank, world_size=world)
served_by["no name"] = package_serving(dist.group.WORLD)
dist.destroy_process_group()
if rank == 0:
    print(f"served by {json.dumps(served_by)}")
