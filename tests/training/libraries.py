"""Training runs through DeepSpeed and Megatron Core on 4 ranks. Each returns its losses."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss

WORLD, STEPS = 4, 3


def _layers():
    torch.manual_seed(0)
    return [layer for _ in range(4) for layer in (nn.Linear(8, 8), nn.Tanh())]


def _deepspeed_engine(backend, build_model, **config):
    import deepspeed

    deepspeed.init_distributed(dist_backend=backend, timeout=timedelta(minutes=3))
    config |= {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2, "gradient_clipping": 1.0}
    config |= {"optimizer": {"type": "Adam", "params": {"lr": 0.01, "torch_adam": True}}}
    model = build_model()
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def deepspeed_zero(backend, rank, device):
    losses = []
    for stage in (1, 2, 3):
        zero = {"stage": stage, "overlap_comm": True, "stage3_param_persistence_threshold": 0}
        zero |= dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"], 100)
        engine = _deepspeed_engine(backend, lambda: nn.Sequential(*_layers()), zero_optimization=zero)
        for batch in torch.randn(WORLD, 2 * STEPS, 2, 8)[rank].to(device):
            engine.backward(loss := mse_loss(engine(batch), batch))
            engine.step()
            losses.append(loss.item())
    return losses


def deepspeed_pipeline(backend, rank, device):
    from deepspeed.pipe import PipelineModule

    engine = _deepspeed_engine(backend, lambda: PipelineModule(_layers(), num_stages=2, loss_fn=mse_loss))
    batches = ((batch, batch) for batch in torch.randn(2, 2 * STEPS, 2, 8)[rank % 2])
    return [engine.train_batch(batches).item() for _ in range(STEPS)]


def megatron_gpt(backend, rank, device, *, tensor, pipeline, interleaved=None):
    from megatron.core import parallel_state

    dist.init_process_group(backend, timeout=timedelta(minutes=3))
    parallel_state.initialize_model_parallel(tensor, pipeline, interleaved, high_priority_stream_groups=["tp", "pp"])
    parallel_state.update_pg_timeout(timedelta(minutes=4))
    chunks, optimizer = _megatron_model(device, tensor, pipeline, interleaved)
    torch.manual_seed(parallel_state.get_data_parallel_rank())
    return [_megatron_step(chunks, optimizer, torch.randint(32, (4, 2, 9)).to(device)) for _ in range(STEPS)]


def _megatron_model(device, tensor, pipeline, interleaved):
    from megatron.core import distributed, optimizer, parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer import TransformerConfig

    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=4,
        hidden_size=16,
        num_attention_heads=2,
        hidden_dropout=0,
        attention_dropout=0,
        use_cpu_initialization=True,
        tensor_model_parallel_size=tensor,
        pipeline_model_parallel_size=pipeline,
        virtual_pipeline_model_parallel_size=interleaved,
        pipeline_dtype=torch.float32,
        overlap_p2p_comm=bool(interleaved),  # By lone sends and receives. Otherwise they are batched.
        batch_p2p_comm=not interleaved,
        finalize_model_grads_func=distributed.finalize_model_grads,
    )
    sharding = distributed.DistributedDataParallelConfig(use_distributed_optimizer=True)

    def chunk(stage):
        model = GPTModel(
            config,
            gpt_layer_specs.get_gpt_layer_local_spec(),
            vocab_size=32,
            max_sequence_length=8,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            share_embeddings_and_output_weights=True,
            vp_stage=stage,
        )
        return distributed.DistributedDataParallel(config, sharding, model.to(device))

    chunks = [chunk(stage) for stage in (range(interleaved) if interleaved else [None])]
    settings = optimizer.OptimizerConfig(lr=0.01, use_distributed_optimizer=True)
    return chunks, optimizer.get_megatron_optimizer(settings, chunks)


def _megatron_step(chunks, optimizer, microbatches):
    from megatron.core.pipeline_parallel import get_forward_backward_func

    def forward(batches, model):
        tokens = next(batches)
        positions = torch.arange(8, device=tokens.device).expand(2, 8)
        losses = model(tokens[:, :-1], positions, None, labels=tokens[:, 1:])
        return losses, lambda losses: (losses.mean(), {"loss": losses.mean().item()})

    for chunk in chunks:
        chunk.zero_grad_buffer()
    optimizer.zero_grad()
    outputs = get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=[iter(microbatches) for _ in chunks],
        model=chunks,
        num_microbatches=len(microbatches),
        seq_length=8,
        micro_batch_size=2,
        forward_only=False,
    )
    _, gradient_norm, _ = optimizer.step()
    return [float(gradient_norm), *(output["loss"] for output in outputs)]
