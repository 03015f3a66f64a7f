"""A convolutional net on Fashion-MNIST. Without the marked lines it is a plain Paddle script.

apt install dataset-fashion-mnist
blockmap launch --pservers 2 --trainers 2 -- python train.py
"""

from __future__ import annotations

import argparse
import gzip
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.io import DataLoader

import blockmap  # blockmap


class Images(paddle.io.Dataset):  # type: ignore[misc]
    def __init__(self, folder: Path, part: str, limit: int | None) -> None:
        def array(name: str, header_bytes: int) -> Any:
            content = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
            return np.frombuffer(content, "uint8", offset=header_bytes)

        own = slice(limit)
        own = slice(blockmap.rank(), limit, blockmap.trainers())  # blockmap
        self.images = array("images-idx3", 16).reshape(-1, 1, 28, 28)[own]
        self.labels = array("labels-idx1", 8)[own]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self.images[index].astype("float32") / 255, self.labels[index].astype("int64")


def make_model() -> Any:
    return nn.Sequential(
        nn.Conv2D(1, 8, 3, stride=2, padding=1),
        nn.BatchNorm2D(8),
        nn.ReLU(),
        nn.Conv2D(8, 16, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 7 * 7, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


def accuracy(model: Any, data: Images) -> float:
    model.eval()
    with paddle.no_grad():
        batches = DataLoader(data, batch_size=500)
        right = sum(int((model(x).argmax(1) == y).sum()) for x, y in batches)
    model.train()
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

    paddle.seed(0)
    np.random.seed(0)  # The loader shuffles with NumPy's generator.
    images, held_out = (Images(args.data, part, args.limit) for part in ("train", "t10k"))
    loader = DataLoader(images, batch_size=args.batch_size, shuffle=True, num_workers=2)
    model = make_model()
    optimizer = paddle.optimizer.Adam(args.lr, parameters=model.parameters())
    optimizer = blockmap.paddle.DistributedOptimizer(optimizer, model)  # blockmap
    state = {"epoch": 0}
    state = optimizer.resume(**state, loader=loader)  # blockmap
    while state["epoch"] < args.epochs:
        for x, y in loader:
            optimizer.clear_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        state["epoch"] += 1
        print(f"epoch {state['epoch']}: accuracy {accuracy(model, held_out):.4f}", flush=True)
        optimizer.save_checkpoint()  # blockmap


if __name__ == "__main__":
    main()
