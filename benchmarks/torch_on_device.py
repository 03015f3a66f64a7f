"""A step of one trainer whose model is on a device, in turns with plain PyTorch, as JSON objects.

The difference is what the copies to and from the host, and the pserver's update, cost.
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import blockmap

TABLES, ROWS, WIDTH, BAG, WARMUP_STEPS = 26, 100_000, 16, 4, 3


def make_model(name: str, *, is_plain: bool) -> Any:
    torch.manual_seed(0)
    hidden = 2048 if name == "dense" else 256
    layers = [each for _ in range(3) for each in (nn.Linear(hidden, hidden), nn.ReLU())]
    model = nn.ModuleDict(
        {"mlp": nn.Sequential(nn.Linear(TABLES * WIDTH, hidden), *layers, nn.Linear(hidden, 1))}
    )
    if name == "tables":
        make = (nn if is_plain else blockmap.torch).EmbeddingBag.from_pretrained
        tables = {
            f"t{index}": make(torch.randn(ROWS, WIDTH), freeze=False, mode="sum", sparse=True)
            for index in range(TABLES)
        }
        model["bags"] = (nn.ModuleDict if is_plain else blockmap.torch.EmbeddingBagCollection)(
            tables
        )
    return model


def make_step(model: Any, optimizer: Any, batch_size: int, device: str) -> Callable[[], float]:
    generator = torch.Generator(device).manual_seed(0)
    drawn = {"generator": generator, "device": device}

    def inputs() -> torch.Tensor:
        if "bags" not in model:
            return torch.randn(batch_size, TABLES * WIDTH, **drawn)
        ids = {f"t{k}": torch.randint(ROWS, (batch_size, BAG), **drawn) for k in range(TABLES)}
        if isinstance(model.bags, nn.ModuleDict):
            return torch.cat([bag(ids[name]) for name, bag in model.bags.items()], 1)
        return model.bags(ids)

    def step() -> float:
        optimizer.zero_grad()
        loss = (model.mlp(inputs()) - 1).square().mean()
        loss.backward()
        optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()
        return float(loss.detach())

    return step


def compare(name: str, device: str, batch_size: int, rounds: int) -> None:
    plain, ours = (make_model(name, is_plain=each).to(device) for each in (True, False))
    wrapped = blockmap.torch.DistributedOptimizer(torch.optim.SGD(ours.parameters(), 0.001), ours)
    steps = {
        "plain": make_step(plain, torch.optim.SGD(plain.parameters(), 0.001), batch_size, device),
        "blockmap": make_step(ours, wrapped, batch_size, device),
    }
    milliseconds: dict[str, list[float]] = {side: [] for side in steps}
    losses = {}
    for _ in range(WARMUP_STEPS + rounds):
        for side, step in steps.items():
            start = time.perf_counter()
            losses[side] = step()
            milliseconds[side].append(1000 * (time.perf_counter() - start))
    wrapped.close()
    if not math.isclose(losses["plain"], losses["blockmap"], rel_tol=1e-3):
        raise SystemExit(f"the last losses of {name} differ: {losses}")
    medians = {
        f"{side}_ms": round(statistics.median(each[WARMUP_STEPS:]), 2)
        for side, each in milliseconds.items()
    }
    print(json.dumps({"model": name, "device": device, "batch_size": batch_size, **medians}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--batch-size", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    blockmap.configure(checkpoints=False)
    for name in ("dense", "tables"):
        compare(name, options.device, options.batch_size, options.rounds)


if __name__ == "__main__":
    main()
