"""Synchronous SGD step time of PyTorch's gloo collectives on loopback.

Needs `pip install torch numpy`. There is no server: every worker holds and updates the whole
model. The last line printed is a JSON object with "median_step_ms".
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.nn.parallel import DistributedDataParallel

DENSE_SHAPES = {"big": (16, 1 << 20), "small": (200, 1 << 10)}  # Tensors, floats in each.
TABLE_ROWS, TABLE_WIDTH, IDS_PER_STEP, ZIPF_EXPONENT = 1_000_000, 16, 26_624, 1.1
LEARNING_RATE = 2.0**-10  # A power of two, so that sums of updates are exact.
WARMUP_STEPS = 5

# One training step, given its index, and the weights that it updates.
Job = tuple[Callable[[int], None], list[torch.Tensor]]


def zipf_ids(rank: int, steps: int) -> np.ndarray:
    """Returns one row of ids a step, with the popular ids scattered over the table."""
    weights = np.arange(1, TABLE_ROWS + 1) ** -ZIPF_EXPONENT
    rows = np.random.RandomState(0).permutation(TABLE_ROWS)
    return np.random.RandomState(rank + 1).choice(
        rows, (steps, IDS_PER_STEP), p=weights / weights.sum()
    )


class SumOfWeights(torch.nn.Module):  # type: ignore[misc]  # CI has no PyTorch.
    """The cheapest dense model: every gradient is one."""

    def __init__(self, count: int, size: int) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.zeros(size) for _ in range(count))

    def forward(self, _step: torch.Tensor) -> torch.Tensor:
        return torch.stack([weight.sum() for weight in self.weights.parameters()])


def ddp_job(module: torch.nn.Module, inputs: torch.Tensor) -> Job:
    """Trains `module` the way users do, with bucketed DistributedDataParallel."""
    model = DistributedDataParallel(module, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE * dist.get_world_size())

    def step(index: int) -> None:
        optimizer.zero_grad()
        model(inputs[index]).sum().backward()
        optimizer.step()

    return step, list(module.parameters())


def flat_dense_job(size: int) -> Job:
    """One all-reduce of one buffer, without autograd."""
    weights, gradient = torch.zeros(size), torch.empty(size)

    def step(_index: int) -> None:
        dist.all_reduce(gradient.fill_(1.0))
        weights.add_(gradient, alpha=-LEARNING_RATE)

    return step, [weights]


def flat_sparse_job(ids: torch.Tensor) -> Job:
    """All-gathers ids and row gradients into a replicated table, without autograd."""
    table, gradient = torch.zeros(TABLE_ROWS, TABLE_WIDTH), torch.ones(IDS_PER_STEP, TABLE_WIDTH)
    total = dist.get_world_size() * IDS_PER_STEP
    all_ids, all_gradients = torch.empty(total, dtype=torch.int64), torch.empty(total, TABLE_WIDTH)

    def step(index: int) -> None:
        table.index_select(0, ids[index])
        dist.all_gather(list(all_ids.split(IDS_PER_STEP)), ids[index])
        dist.all_gather(list(all_gradients.split(IDS_PER_STEP)), gradient)
        table.index_add_(0, all_ids, all_gradients, alpha=-LEARNING_RATE)

    return step, [table]


def make_job(args: argparse.Namespace, rank: int, steps: int) -> Job:
    if args.workload == "sparse":
        ids = torch.from_numpy(zipf_ids(rank, steps))
        if args.flat:
            return flat_sparse_job(ids)
        table = torch.zeros(TABLE_ROWS, TABLE_WIDTH)
        return ddp_job(torch.nn.Embedding.from_pretrained(table, freeze=False, sparse=True), ids)
    count, size = DENSE_SHAPES[args.workload]
    return (
        flat_dense_job(count * size)
        if args.flat
        else ddp_job(SumOfWeights(count, size), torch.arange(steps))
    )


def check_updates(weights: list[torch.Tensor], args: argparse.Namespace, steps: int) -> None:
    """Fails unless every gradient of every worker was applied exactly once."""
    per_step = (
        IDS_PER_STEP * TABLE_WIDTH if args.workload == "sparse" else sum(w.numel() for w in weights)
    )
    expected = -LEARNING_RATE * per_step * steps * args.workers
    actual = sum(weight.detach().sum(dtype=torch.float64).item() for weight in weights)
    if actual != expected:
        raise RuntimeError(f"the weights sum to {actual}, expected {expected}")


def run_worker(rank: int, args: argparse.Namespace, rendezvous: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=args.workers)
    steps = WARMUP_STEPS + args.steps
    step, weights = make_job(args, rank, steps)
    dist.barrier()
    seconds = []
    for index in range(steps):
        start = time.perf_counter()
        step(index)
        seconds.append(time.perf_counter() - start)
    check_updates(weights, args, steps)
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        median_ms = 1e3 * statistics.median(seconds[WARMUP_STEPS:])
        print(
            json.dumps(
                {
                    "peer": f"torch {torch.__version__}",
                    **vars(args),
                    "median_step_ms": round(median_ms, 3),
                }
            )
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=[*DENSE_SHAPES, "sparse"], required=True)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=30, help="timed steps")
    parser.add_argument(
        "--flat", action="store_true", help="bare collectives instead of DDP: the peer's best case"
    )
    args = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as directory:
        mp.spawn(run_worker, args=(args, f"file://{directory}/store"), nprocs=args.workers)


if __name__ == "__main__":
    main()
