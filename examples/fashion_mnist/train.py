"""A convolutional net on Fashion-MNIST. Without the marked lines it is a plain PyTorch script.

apt install dataset-fashion-mnist
blockmap launch --pservers 2 --trainers 2 -- python train.py
"""

from __future__ import annotations

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import blockmap  # blockmap


def read(folder: Path, part: str, limit: int | None) -> TensorDataset:
    def array(name: str, header_bytes: int) -> torch.Tensor:
        content = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, "uint8", offset=header_bytes))

    images = array("images-idx3", 16).reshape(-1, 1, 28, 28)[:limit]
    labels = array("labels-idx1", 8)[:limit]
    own = slice(None)
    own = slice(blockmap.rank(), None, blockmap.trainers())  # blockmap
    return TensorDataset(images[own] / 255, labels[own].long())


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


def accuracy(model: nn.Module, data: TensorDataset) -> float:
    with torch.no_grad():
        right = sum(int((model(x).argmax(1) == y).sum()) for x, y in DataLoader(data, 500))
    seen = len(data)
    right, seen = blockmap.all_reduce([right, seen])  # blockmap
    return float(right / seen)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch_size", type=int, default=64, help="of each trainer")
    parser.add_argument("--lr", type=float, default=0.002)
    parser.add_argument("--limit", type=int, help="use only so many images")
    args = parser.parse_args()

    torch.manual_seed(0)
    images, held_out = read(args.data, "train", args.limit), read(args.data, "t10k", args.limit)
    loader = DataLoader(images, args.batch_size, shuffle=True, num_workers=2)
    model = make_model()
    optimizer: torch.optim.Optimizer = torch.optim.Adam(model.parameters(), args.lr)
    optimizer = blockmap.torch.DistributedOptimizer(optimizer, model)  # blockmap
    state = {"epoch": 0}
    state = optimizer.resume(**state, loader=loader)  # blockmap
    while state["epoch"] < args.epochs:
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        state["epoch"] += 1
        print(f"epoch {state['epoch']}: accuracy {accuracy(model, held_out):.4f}", flush=True)
        optimizer.save_checkpoint()  # blockmap


if __name__ == "__main__":
    main()
