"""Fine-tunes distilgpt2 on Python's own manual with Hugging Face's Trainer, on GPUs if there are some.

pip install transformers accelerate
torchrun --nproc-per-node 2 examples/huggingface_trainer.py
torchrun --nproc-per-node 2 examples/huggingface_trainer.py --hang-rank 1 --timeout 30
"""

import argparse
import tempfile
import time
from datetime import timedelta
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

MODEL = "distilbert/distilgpt2"
CONTEXT = 32


class StuckUpload(TrainerCallback):
    """The planted fault: after the second step, one rank's callback never returns."""

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 2:
            time.sleep(3600)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="frnccl")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--timeout", type=int, default=600, help="seconds that a collective may take")
    parser.add_argument("--hang-rank", type=int, help="make this rank hang, to see the verdict")
    options = parser.parse_args()

    on_cpu = not torch.cuda.is_available()
    if on_cpu:  # Where the Trainer refuses any ddp_backend but Gloo and MPI, though it adopts an existing group.
        dist.init_process_group(options.backend, timeout=timedelta(seconds=options.timeout))

    tokens = AutoTokenizer.from_pretrained(MODEL)(topics["compound"], return_tensors="pt", verbose=False).input_ids[0]
    examples = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, CONTEXT, CONTEXT)]
    with tempfile.TemporaryDirectory() as output_dir:
        arguments = TrainingArguments(
            output_dir,
            max_steps=options.steps,
            per_device_train_batch_size=2,
            use_cpu=on_cpu,
            ddp_backend=None if on_cpu else options.backend,
            ddp_timeout=options.timeout,
            ddp_find_unused_parameters=False,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        callbacks = [StuckUpload()] if dist.get_rank() == options.hang_rank else []
        model = AutoModelForCausalLM.from_pretrained(MODEL)
        result = Trainer(model, arguments, train_dataset=examples, callbacks=callbacks).train()
    if dist.get_rank() == 0:
        print(f"mean loss {result.training_loss:.6f} on {dist.get_backend()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
