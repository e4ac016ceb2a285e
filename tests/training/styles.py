"""Ways to train one small model on 4 ranks. Each checks itself against a single process, and returns its numbers.

A style returns None where PyTorch's own backend cannot run it.
"""

import copy
import os
from functools import cache, partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, ShardingStrategy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining.schedules import PipelineScheduleSingle, get_schedule_class
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

from tests.harness.rank import SIMULATED
from tests.training import batch_norm_kernels

WORLD, WIDTH, BATCH = 4, 8, 16
SGD = {"lr": 0.1, "momentum": 0.9, "foreach": False}
EXACT, HALF_PRECISION = {"rtol": 1e-4, "atol": 1e-5}, {"rtol": 0, "atol": 5e-3}
STYLES = {}


def style(name, **arguments):
    def register(function):
        STYLES[name] = partial(function, **arguments)
        return function

    return register


class Problem:
    """A model and its batches on the device, and the weights that one process reaches with them."""

    def __init__(self, device, blocks=2, activation=nn.Tanh):
        torch.manual_seed(0)
        layers = ([nn.Linear(WIDTH, 16), activation(), nn.Linear(16, WIDTH)] for _ in range(blocks))
        self.reference = nn.Sequential(*(nn.Sequential(*block) for block in layers))
        self.model = copy.deepcopy(self.reference).to(device)
        self.batches, self.device = torch.randn(3, BATCH, WIDTH), device

    def share(self, index=None, count=WORLD):
        return (
            self.batches.chunk(count, dim=1)[dist.get_rank() if index is None else index].contiguous().to(self.device)
        )

    def check(self, actual, tolerance=EXACT, blocks=None):
        train(self.reference, self.batches)
        mine = self.reference if blocks is None else nn.ModuleList(self.reference[index] for index in blocks)
        torch.testing.assert_close(actual, weights(mine), **tolerance)
        return actual


def train(model, batches, backward=None, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), **SGD)
    for batch in batches:
        optimizer.zero_grad()
        backward(batch) if backward else mse_loss(model(batch).float(), batch).backward()
        optimizer.step()
    return model


def weights(model):
    whole = (p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters())
    return [parameter.detach().cpu().clone() for parameter in whole]


@cache  # Shared between styles, since each group on Gloo costs threads.
def mesh_of(device, *shape):
    return init_device_mesh(device.type, shape, mesh_dim_names=("outer", "inner")[-len(shape) :])


def shard_blocks(model, **options):
    for block in model:
        fully_shard(block, **options)
    return fully_shard(model, **options)


@style("DDP")
@style("DDP, small buckets as gradient views", bucket_cap_mb=1e-4, gradient_as_bucket_view=True)
@style("DDP, static graph", static_graph=True)
def ddp(rank, device, **options):
    problem = Problem(device)
    problem.model[0][0].bias.data.add_(rank)  # DDP begins by broadcasting rank 0's weights.
    return problem.check(weights(train(DistributedDataParallel(problem.model, **options), problem.share())))


@style("DDP, no_sync")
def ddp_no_sync(rank, device):
    problem = Problem(device)
    model = DistributedDataParallel(problem.model)

    def backward(batch):
        first, second = batch.chunk(2)
        with model.no_sync():
            (mse_loss(model(first), first) / 2).backward()
        (mse_loss(model(second), second) / 2).backward()

    return problem.check(weights(train(model, problem.share(), backward)))


@style("DDP, join")
def ddp_join(rank, device):
    """Only rank 0 has a last batch. All ranks have the same data, so the average does not depend on who is left."""
    problem = Problem(device)
    model = DistributedDataParallel(problem.model)
    with model.join(divide_by_initial_world_size=False):
        train(model, problem.share(0, 1)[: 2 if rank else 3])
    return problem.check(weights(model))


@style("DDP, all-reduce hook", hook=default_hooks.allreduce_hook, tolerance=EXACT)
@style("DDP, fp16 hook", hook=default_hooks.fp16_compress_hook, tolerance=HALF_PRECISION)
def ddp_hook(rank, device, hook, tolerance):
    problem = Problem(device)
    model = DistributedDataParallel(problem.model, bucket_cap_mb=1e-4)
    model.register_comm_hook(None, hook)
    return problem.check(weights(train(model, problem.share())), tolerance)


@style("DDP, PowerSGD hook")
def ddp_power_sgd(rank, device):
    """This hook issues collectives from the callbacks of other collectives' futures."""
    problem = Problem(device)
    model = DistributedDataParallel(problem.model)
    state = powerSGD_hook.PowerSGDState(
        None, matrix_approximation_rank=4, start_powerSGD_iter=2, min_compression_rate=1
    )
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    trained = weights(train(model, problem.share()))
    assert state.compression_stats()[0] > 1
    return problem.check(trained, HALF_PRECISION)


@style("DDP, unused parameters")
def ddp_unused_parameters(rank, device):
    problem = Problem(device)
    for model in (problem.model, problem.reference):
        model[0][1].unused = nn.Parameter(torch.ones(2, device=model[0][0].weight.device))
    model = DistributedDataParallel(problem.model, find_unused_parameters=True)
    return problem.check(weights(train(model, problem.share())))


@style("DDP, SyncBatchNorm")
def ddp_sync_batch_norm(rank, device):
    if device.type == "cpu":
        return None  # PyTorch's layer refuses CPU tensors.
    if SIMULATED:
        batch_norm_kernels.register()
    problem = Problem(device, activation=partial(nn.BatchNorm1d, 16))
    model = DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(problem.model), device_ids=[device])
    return problem.check(weights(train(model, problem.share())))


@style("DDP, ZeRO optimizer")
def ddp_zero(rank, device):
    problem = Problem(device)
    model = DistributedDataParallel(problem.model)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, **SGD)
    train(model, problem.share(), optimizer=optimizer)
    optimizer.consolidate_state_dict()
    return problem.check(weights(model))


@style("FSDP", strategy=ShardingStrategy.FULL_SHARD, shape=(4,))
@style("FSDP, hybrid", strategy=ShardingStrategy.HYBRID_SHARD, shape=(2, 2))
def fsdp(rank, device, strategy, shape):
    problem = Problem(device)
    mesh = mesh_of(device, *shape)
    wrap = partial(FullyShardedDataParallel, sharding_strategy=strategy, device_mesh=mesh, device_id=device)
    model = train(wrap(nn.Sequential(*map(wrap, problem.model))), problem.share())
    with FullyShardedDataParallel.summon_full_params(model):
        return problem.check(weights(model))


@style("FSDP2", shape=(4,))
@style("FSDP2, resharded to 2 ranks", shape=(4,), reshard_after_forward=2)
@style("FSDP2, bfloat16", shape=(4,), tolerance=HALF_PRECISION, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
@style("HSDP", shape=(2, 2))
def fsdp2(rank, device, shape, tolerance=EXACT, **options):
    problem = Problem(device)
    model = train(shard_blocks(problem.model, mesh=mesh_of(device, *shape), **options), problem.share())
    return problem.check(weights(model), tolerance)


@style("FSDP2, own divide factor")
def fsdp2_divide_factor(rank, device):
    """Reduces with PREMUL_SUM, which Gloo lacks."""
    if device.type == "cpu":
        return None
    problem = Problem(device)
    model = fully_shard(problem.model, mesh=mesh_of(device, WORLD))
    model.set_gradient_divide_factor(2 * WORLD)
    return problem.check(weights(train(model, problem.share(), lambda x: (2 * mse_loss(model(x), x)).backward())))


@style("tensor parallel")
def tensor_parallel(rank, device):
    problem = Problem(device)
    plan = {"*.0": ColwiseParallel(), "*.2": RowwiseParallel()}
    model = parallelize_module(problem.model, mesh_of(device, WORLD), plan)
    return problem.check(weights(train(model, problem.share(0, 1))))


@style("tensor parallel, sharded activations")
def sequence_parallel(rank, device):
    problem = Problem(device)
    plan = {"*.0": ColwiseParallel(input_layouts=Shard(0)), "*.2": RowwiseParallel(output_layouts=Shard(0))}
    model = parallelize_module(problem.model, mesh_of(device, WORLD), plan)
    return problem.check(weights(train(model, problem.share(), lambda x: (mse_loss(model(x), x) / WORLD).backward())))


@style("tensor parallel with FSDP2")
def tensor_parallel_fsdp2(rank, device):
    problem = Problem(device)
    mesh = mesh_of(device, 2, 2)
    parallelize_module(problem.model, mesh["inner"], {"*.0": ColwiseParallel(), "*.2": RowwiseParallel()})
    return problem.check(weights(train(shard_blocks(problem.model, mesh=mesh["outer"]), problem.share(rank // 2, 2))))


def pipeline(rank, device, schedule_name, data_parallel):
    """Four stages or eight alone. With data parallelism, two replicas of two stages or four."""
    if "V" in schedule_name and device.type == "cpu" and torch.__version__ < "2.13":
        return None  # There the rank at the tip of the V sends to itself, which Gloo cannot do.
    schedule_class = get_schedule_class(schedule_name)
    depth = 2 if data_parallel else WORLD
    replicas, position = WORLD // depth, rank % depth
    mesh = mesh_of(device, replicas, depth)
    is_single = issubclass(schedule_class, PipelineScheduleSingle)
    second = 2 * depth - 1 - position if "V" in schedule_name else depth + position
    mine, count = ([position], depth) if is_single else ([position, second], 2 * depth)
    problem = Problem(device, blocks=count)
    wrap = {
        None: lambda block: block,
        "DDP": partial(DistributedDataParallel, process_group=mesh["outer"].get_group()),
        "FSDP2": partial(fully_shard, mesh=mesh["outer"]),
    }[data_parallel]
    parts = nn.ModuleList(wrap(problem.model[index]) for index in mine)
    microbatches = 2 * depth
    stages = [
        stage(part, index, count, device, mesh["inner"].get_group(), BATCH // replicas // microbatches)
        for part, index in zip(parts, mine, strict=True)
    ]
    schedule = schedule_class(stages[0] if is_single else stages, microbatches, loss_fn=mse_loss)

    def backward(batch):
        schedule.step(*[batch][: 0 in mine], target=batch if count - 1 in mine else None)

    return problem.check(weights(train(parts, problem.share(rank // depth, replicas), backward)), blocks=mine)


def stage(part, index, count, device, group, rows):
    inputs, outputs = (torch.empty(rows, WIDTH, device=device, requires_grad=grad) for grad in (index > 0, True))
    return pipelining.PipelineStage(part, index, count, device, input_args=inputs, output_args=outputs, group=group)


SCHEDULES = {
    None: ["GPipe", "1F1B", "Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble", "ZBVZeroBubble", "DualPipeV"],
    "DDP": ["GPipe", "1F1B", "Interleaved1F1B"],
    "FSDP2": ["GPipe", "1F1B", "Interleaved1F1B", "InterleavedZeroBubble"],
}
for wrapper, names in SCHEDULES.items():
    for name in names:
        style(f"{name} with {wrapper}" if wrapper else name, schedule_name=name, data_parallel=wrapper)(pipeline)


@style("pipeline that infers its shapes")
def pipeline_inferring_shapes(rank, device):
    """Stages first pass objects to each other, by lone sends and receives."""
    problem = Problem(device, blocks=WORLD)
    part = problem.model[rank]
    schedule = pipelining.Schedule1F1B(pipelining.PipelineStage(part, rank, WORLD, device), 4, loss_fn=mse_loss)

    def backward(batch):
        schedule.step(*[batch][: rank == 0], target=batch if rank == WORLD - 1 else None)

    return problem.check(weights(train(part, problem.share(0, 1), backward)), blocks=[rank])


def compiled_collectives(rank, device, compiler):
    group = dist.group.WORLD

    def program(x):
        gathered = functional.all_gather_tensor(x * 2, 0, group)
        scattered = functional.reduce_scatter_tensor(gathered * (rank + 1), "avg", 0, group)
        first, second = functional.all_reduce_coalesced([scattered, x], "max", group)
        exchanged = functional.all_to_all_single(first + x, None, None, group)
        return functional.all_reduce(exchanged + second, "sum", group) + exchanged

    x = (torch.arange(4.0) + 10 * rank).to(device)
    result = torch.compile(program, backend=compiler, fullgraph=True)(x).cpu()
    largest, offsets = torch.arange(4.0) + 30, 10 * torch.arange(4.0)
    exchanged = [5 * largest[index] + index + offsets for index in range(WORLD)]
    torch.testing.assert_close(result, sum(exchanged) + WORLD * largest + exchanged[rank])
    return [result]


style("functional collectives, compiled", compiler="aot_eager")(compiled_collectives)


@style("checkpoint, save", asynchronous=False)
@style("checkpoint, async_save", asynchronous=True)
def checkpointing(rank, device, asynchronous):
    """Saves after one step and trains on meanwhile, then resumes from the checkpoint with another sharding."""
    folder = Path(os.environ["FRNCCL_DIR"]).with_name(f"checkpoint-{asynchronous}")
    # A background save shares no group with training, whose collectives it would interleave with.
    saving_group = dist.new_group(backend="cpu:gloo,cuda:nccl" if dist.get_backend() == "nccl" else None)

    def start(shape):
        problem = Problem(device)
        model = shard_blocks(problem.model, mesh=mesh_of(device, *shape))
        return problem, model, torch.optim.SGD(model.parameters(), **SGD)

    problem, model, optimizer = start((4,))
    train(model, problem.share()[:1], optimizer=optimizer)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    if asynchronous:
        saved = checkpoint.async_save(state, checkpoint_id=folder, process_group=saving_group)
        train(model, problem.share()[1:], optimizer=optimizer)
        saved.result()
    else:
        checkpoint.save(state, checkpoint_id=folder)

    problem, model, optimizer = start((2, 2))
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    checkpoint.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return problem.check(weights(train(model, problem.share()[1:], optimizer=optimizer)))
