"""Train with FSDP2. Kill it whenever you like and start it again: it goes on as if it had never stopped.

torchrun --nproc-per-node 2 examples/fsdp.py runs/fsdp
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import tensorkeep as tk


def train(folder: str, steps: int, device: str = "cpu") -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 255), nn.GELU(), nn.Dropout(0.1), nn.Linear(255, 1)).to(device)
    fully_shard(model[0])
    fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    torch.manual_seed(1 + dist.get_rank())  # each rank draws its own batches, and the run keeps each one's generator

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    with tk.Run(folder, every=10, keep_last=3, group=True) as run:
        for step in run.steps(steps, state):
            inputs = torch.randn(32, 16, device=device)
            loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True).sin())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            run.log(loss=loss)
            if dist.get_rank() == 0 and step % 10 == 0:
                print(f"step {step}: loss {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    if gpu := torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if gpu else "gloo")
    train(arguments.folder, arguments.steps, "cuda" if gpu else "cpu")
    dist.destroy_process_group()
