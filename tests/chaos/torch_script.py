"""The script that kill_torch_jobs.py trains. Its result changes if a restart forgets anything."""

import argparse
import random
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchdata.stateful_dataloader import StatefulDataLoader

import blockmap

EPOCHS, SAMPLES, BATCH = 4, 600, 8


class Clicks(Dataset):
    def __init__(self):
        dice = torch.Generator().manual_seed(blockmap.rank())
        count = SAMPLES + 20 * blockmap.rank()  # Some trainers have more batches.
        self._keys = torch.randint(400, (count, 2, 3), generator=dice) * 2**40
        self._clicks = torch.rand(count, generator=dice)

    def __len__(self):
        return len(self._keys)

    def __getitem__(self, index):
        return self._keys[index], self._clicks[index] + random.random() / 10


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = blockmap.torch.EmbeddingBag(
            None, 4, optimizer="rowwise_adagrad", learning_rate=0.1, admit_after=2, evict_after=40
        )
        self.items = blockmap.torch.EmbeddingBag(None, 4, optimizer="adam", learning_rate=0.01)
        self.top = nn.Sequential(
            nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 1)
        )

    def forward(self, keys):
        return self.top(torch.cat([self.users(keys[:, 0]), self.items(keys[:, 1])], 1)).squeeze(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("style", choices=["epochs", "loader", "workers", "stateful"])
    parser.add_argument("steps", type=Path, help="a file whose size is kept at the count of steps")
    args = parser.parse_args()
    torch.manual_seed(blockmap.rank())
    random.seed(blockmap.rank())
    kind = StatefulDataLoader if args.style == "stateful" else DataLoader
    loader = kind(Clicks(), BATCH, shuffle=True, num_workers=int(args.style == "workers"))
    model = Model()
    inner = torch.optim.AdamW(model.top.parameters(), 0.01)
    optimizer = blockmap.torch.DistributedOptimizer(inner, model)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 50)
    kept = {} if args.style == "epochs" else {"loader": loader}
    state = optimizer.resume(epoch=0, scheduler=scheduler, **kept)
    while state["epoch"] < EPOCHS:
        for keys, clicks in loader:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(keys), clicks.float()).backward()
            optimizer.step()
            scheduler.step()
            if blockmap.rank() == 0:
                with args.steps.open("ab") as file:
                    file.truncate(optimizer.steps)
        blockmap.barrier()
        state["epoch"] += 1


if __name__ == "__main__":
    sys.exit(main())
