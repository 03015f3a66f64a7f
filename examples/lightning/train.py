"""A recommender on made-up ratings. Without the marked lines it is a plain Lightning script.

pip install lightning
torchrun --nproc-per-node 2 train.py
blockmap launch --pservers 2 --trainers 2 --no-checkpoints -- python train.py

If it is run again after a kill, it goes on from Lightning's last checkpoint.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import blockmap  # blockmap

USERS, ITEMS, WIDTH = 200, 100, 8


def make_ratings(count: int) -> tuple[TensorDataset, TensorDataset]:
    """Those to train on, and a fifth that is held out. Two hidden tastes explain them."""
    tastes, traits = torch.randn(USERS, 2), torch.randn(ITEMS, 2)
    users, items = torch.randint(USERS, (count,)), torch.randint(ITEMS, (count,))
    columns = users, items, 3 + (tastes[users] * traits[items]).sum(1) + 0.1 * torch.randn(count)
    held_out = count // 5
    return (
        TensorDataset(*(column[held_out:] for column in columns)),
        TensorDataset(*(column[:held_out] for column in columns)),
    )


class Recommender(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(USERS, WIDTH), nn.Embedding(ITEMS, WIDTH)
        for table in (self.users, self.items):
            nn.init.normal_(table.weight, std=0.1)
            table.sparse = True  # blockmap
        self.head = nn.Linear(WIDTH, 1)
        blockmap.torch.convert_embeddings(self)  # blockmap

    def error(self, batch: list[torch.Tensor]) -> torch.Tensor:
        users, items, ratings = batch
        guesses = self.head(self.users(users) * self.items(items)).squeeze(1)
        return nn.functional.mse_loss(guesses, ratings)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return self.error(batch)

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("held_out_error", self.error(batch), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer: torch.optim.Optimizer = torch.optim.AdamW(self.parameters(), 0.03)
        optimizer = blockmap.torch.DistributedOptimizer(optimizer, self)  # blockmap
        return optimizer  # noqa: RET504


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default="recommender")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--ratings", type=int, default=10_000)
    args = parser.parse_args()

    lightning.seed_everything(0)
    ratings, held_out = make_ratings(args.ratings)
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=processes,
        num_nodes=int(os.environ.get("WORLD_SIZE", "1")) // processes,
        max_epochs=args.epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        callbacks=ModelCheckpoint(args.out, "last", enable_version_counter=False),
        logger=False,
    )
    last = args.out / "last.ckpt"
    trainer.fit(
        Recommender(),
        DataLoader(ratings, 50, shuffle=True),
        DataLoader(held_out, 500),
        ckpt_path=last if last.exists() else None,
    )
    trainer.print(f"held-out error {trainer.callback_metrics.get('held_out_error')}")


if __name__ == "__main__":
    main()
