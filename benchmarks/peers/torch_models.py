"""Whole training steps of a PyTorch model with Adam, on DistributedDataParallel or on blockmap.

With `--on blockmap` it is a trainer for `blockmap launch`; otherwise it starts its own two. The
last line printed is a JSON object with "median_step_ms", and the last loss to compare sides by.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from common import IDS_PER_STEP, TABLE_ROWS, TABLE_WIDTH, WARMUP_STEPS, zipf_ids
from torch import nn

import blockmap

TRAINERS, FIELDS, MLP_WIDTH = 2, 26, 2048


def make_mlp() -> nn.Module:
    layers = [each for _ in range(6) for each in (nn.Linear(MLP_WIDTH, MLP_WIDTH), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(MLP_WIDTH, 1))


def make_click_model() -> nn.Module:
    table = nn.Embedding(TABLE_ROWS, TABLE_WIDTH, sparse=True)
    hidden = nn.Linear(FIELDS * TABLE_WIDTH, 64)
    return nn.Sequential(table, nn.Flatten(), hidden, nn.ReLU(), nn.Linear(64, 1))


def make_inputs(args: argparse.Namespace, rank: int, steps: int) -> torch.Tensor:
    if args.model == "sparse":
        return torch.from_numpy(zipf_ids(rank, steps)).reshape(-1, IDS_PER_STEP // FIELDS, FIELDS)
    generator = torch.Generator().manual_seed(rank)
    return torch.randn(steps, args.batch_size, MLP_WIDTH, generator=generator)


def train(rank: int, args: argparse.Namespace, rendezvous: str = "") -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = make_click_model() if args.model == "sparse" else make_mlp()
    if args.on == "blockmap":
        model = blockmap.torch.convert_embeddings(model)
    dense = list(model.parameters())
    optimizers = [torch.optim.SparseAdam([dense.pop(0)])] if args.model == "sparse" else []
    optimizers.append(torch.optim.Adam(dense, 1e-5, fused=args.on == "ddp-fused"))
    if args.on == "blockmap":
        optimizers = [blockmap.torch.DistributedOptimizer(optimizers, model)]
    else:
        dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=TRAINERS)
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    seconds = []
    for inputs in make_inputs(args, rank, WARMUP_STEPS + args.steps):
        start = time.perf_counter()
        model.zero_grad()
        loss = (model(inputs) - 1).square().mean()
        loss.backward()
        if args.model == "clipped":
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for optimizer in optimizers:
            optimizer.step()
        seconds.append(time.perf_counter() - start)
    if args.on != "blockmap":
        dist.barrier()
        dist.destroy_process_group()
    if rank == 0:
        median_ms = 1e3 * statistics.median(seconds[WARMUP_STEPS:])
        print(json.dumps({"median_step_ms": median_ms, "loss": loss.item()}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["mlp", "clipped", "sparse"], required=True)
    parser.add_argument("--on", choices=["blockmap", "ddp", "ddp-fused"], required=True)
    parser.add_argument("--steps", type=int, default=20, help="timed steps")
    parser.add_argument("--batch-size", type=int, default=64, help="of the MLP, on each trainer")
    args = parser.parse_args()
    if args.on == "blockmap":
        train(blockmap.rank(), args)
        return
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as directory:
        mp.spawn(train, args=(args, f"file://{directory}/store"), nprocs=TRAINERS)


if __name__ == "__main__":
    main()
