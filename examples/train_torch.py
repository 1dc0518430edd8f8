"""python examples/train_torch.py RUN [STEPS]: a PyTorch run that can be killed at any moment and started again."""

import sys
import warnings

import torch
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import tensorkeep as tk

warnings.filterwarnings("ignore", "'set_vital' is deprecated")  # torchdata calls it


class Model(nn.Module):
    def __init__(self, tokens=64, width=32):
        super().__init__()
        self.embed = nn.Embedding(tokens, width)
        self.body = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.GELU(), nn.Dropout(0.1))
        self.head = nn.Linear(width, tokens, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.body(self.embed(tokens)))


def forever(loader):
    while True:
        yield from loader


def train(folder, total=200):
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total)
    loader = StatefulDataLoader([(n % 64, (7 * n + 3) % 64) for n in range(240)], batch_size=16, shuffle=True)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    batches = forever(loader)

    with tk.Run(folder, every=5, keep_last=3, keep_best=("loss", "min")) as run:
        for step in run.steps(total, state):
            tokens, targets = next(batches)
            loss = nn.functional.cross_entropy(model(tokens), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            run.log(loss=loss)
            print(f"step {step}: loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    train(sys.argv[1], *map(int, sys.argv[2:]))
