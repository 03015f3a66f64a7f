"""DeepFM with hashed tables, on a click log in the Criteo layout. README.md has the steps."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import criteo  # type: ignore[import-not-found]
import numpy as np
import torch
from model import DeepFM, predictions  # type: ignore[import-not-found]
from numpy.typing import NDArray
from torch import nn

import blockmap

BUCKETS = 16_384


def area_under_curve(others: NDArray[Any], clicks: NDArray[Any]) -> float:
    """From their counts by rising score: the chance that a click scores higher. Ties count half."""
    pairs = others.sum() * clicks.sum()
    return float(clicks @ (others.cumsum() - others / 2) / pairs) if pairs else float("nan")


def evaluate(model: DeepFM, batches: Iterable[criteo.Batch]) -> str:
    counts = np.zeros((2, BUCKETS))
    with torch.no_grad():
        for batch in batches:
            buckets = (model(batch).sigmoid().numpy() * (BUCKETS - 1)).astype("int64")
            np.add.at(counts, (batch.clicks.astype("int64"), buckets), 1)
    counts = blockmap.all_reduce(counts)
    return f"AUC {area_under_curve(*counts):.4f} on {counts.sum():.0f} held-out samples"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch_size", type=int, default=256, help="over all trainers")
    parser.add_argument("--admit_after", type=int, default=2, help="steps that bring a key")
    parser.add_argument("--evict_after", type=int, default=300, help="steps without it")
    parser.add_argument("--crosses", action="store_true", help="add a feature to the model")
    parser.add_argument("--predictions", type=Path, help="write the last model's to this file")
    args = parser.parse_args()

    torch.manual_seed(0)
    model = DeepFM(args.crosses, admit_after=args.admit_after, evict_after=args.evict_after)
    optimizer = blockmap.torch.DistributedOptimizer(torch.optim.Adam(model.parameters()), model)
    source = args.log, args.batch_size, slice(blockmap.rank(), None, blockmap.trainers())
    state = optimizer.resume(epoch=0, batches=0, batch_size=args.batch_size)
    if state["batch_size"] != args.batch_size:
        sys.exit(f"the checkpoint counts batches of {state['batch_size']}; keep that --batch_size")
    while state["epoch"] < args.epochs:
        for batch in criteo.batches(*source, done=state["batches"]):
            optimizer.zero_grad()
            clicks = torch.from_numpy(batch.clicks)
            nn.functional.binary_cross_entropy_with_logits(model(batch), clicks).backward()
            optimizer.step(samples=len(clicks))
            state["batches"] += 1
        if state["batches"] == 0:
            raise criteo.BadLog(f"{args.log} has no samples")
        result = evaluate(model, criteo.batches(*source, held_out=True))
        state.update(epoch=state["epoch"] + 1, batches=0)
        if blockmap.rank() == 0:
            print(f"epoch {state['epoch']}: {result}", flush=True)
    if args.predictions and blockmap.rank() == 0:
        args.predictions.write_text(predictions(model, args.log))


if __name__ == "__main__":
    try:
        main()
    except criteo.BadLog as error:
        sys.exit(str(error))
