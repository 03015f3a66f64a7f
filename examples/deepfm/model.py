"""DeepFM with hashed tables. Training and serving build the same model."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import criteo  # type: ignore[import-not-found]
import torch
from torch import nn

import blockmap

WIDTH = 8


class DeepFM(nn.Module):  # type: ignore[misc]
    def __init__(self, crosses: bool = False, **limits: Any) -> None:
        """With `crosses` it also has a weight for each pair of the third and fourth category."""
        super().__init__()
        own = {"learning_rate": 0.05, "initial_accumulator": 1e-4, **limits}
        from_zero = {"initializer": ("constant", 0), "optimizer": "adagrad", **own}
        self.weights = blockmap.torch.Embedding(None, 1, **from_zero)
        self.factors = blockmap.torch.Embedding(
            None, WIDTH, initializer=("normal", 0, 0.01), optimizer="rowwise_adagrad", **own
        )
        self.crosses = blockmap.torch.Embedding(None, 1, **from_zero) if crosses else None
        self.linear = nn.Linear(criteo.COUNTS, 1)
        self.deep = nn.Sequential(
            nn.Linear(criteo.CATEGORIES * WIDTH + criteo.COUNTS, 64),
            nn.ReLU(),
            nn.Linear(64, 32),
            nn.ReLU(),
            nn.Linear(32, 1),
        )

    def look_up(self, batch: criteo.Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The arguments of `score`."""
        keys = torch.from_numpy(batch.keys)
        weights = self.weights(keys).sum(1)
        if self.crosses is not None:
            weights = weights + self.crosses((keys[:, 2] << 32) ^ keys[:, 3])
        return weights, self.factors(keys), torch.from_numpy(batch.counts)

    def score(
        self, weights: torch.Tensor, factors: torch.Tensor, counts: torch.Tensor
    ) -> torch.Tensor:
        """The dense part, which needs no table."""
        single = weights + self.linear(counts)
        pairs = (factors.sum(1).square() - factors.square().sum(1)).sum(1, keepdim=True) / 2
        deep = self.deep(torch.cat([factors.flatten(1), counts], 1))
        return (single + pairs + deep).squeeze(1)

    def forward(self, batch: criteo.Batch) -> torch.Tensor:
        return self.score(*self.look_up(batch))


def held_out_batch(log: Path) -> criteo.Batch:
    """The first 1,000 samples that training leaves out."""
    for batch in criteo.batches(log, 1000, slice(None), held_out=True):
        return batch
    raise criteo.BadLog(f"{log} has under {criteo.HELD_OUT_EVERY} samples, so none is held out")


def predictions(model: DeepFM, log: Path) -> str:
    """The chance of a click for each of those, one to a line."""
    with torch.no_grad():
        return "".join(f"{each:.9g}\n" for each in model(held_out_batch(log)).sigmoid().tolist())
