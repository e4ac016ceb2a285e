"""Trains a small regression model with Lightning, on GPUs if there are some.

pip install lightning
torchrun --nproc-per-node 2 examples/lightning_ddp.py
"""

import argparse
import os

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))

    def training_step(self, batch):
        features, target = batch
        loss = nn.functional.mse_loss(self.layers(features), target)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="frnccl")
    options = parser.parse_args()

    lightning.seed_everything(0, verbose=False)
    features = torch.randn(256, 8)
    data = DataLoader(TensorDataset(features, features.mean(dim=1, keepdim=True)), batch_size=16)
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = lightning.Trainer(
        strategy=DDPStrategy(process_group_backend=options.backend),
        devices=devices,
        num_nodes=int(os.environ["WORLD_SIZE"]) // devices,
        max_epochs=3,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Regression(), data)
    if trainer.is_global_zero:
        print(f"mean loss {trainer.callback_metrics['loss']:.6f} on {dist.get_backend()}")
    dist.destroy_process_group()  # Lightning does this at exit only for a backend named "nccl".


if __name__ == "__main__":
    main()
