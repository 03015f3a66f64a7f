"""Synchronous SGD step time of PyTorch's gloo collectives on loopback.

Needs `pip install torch numpy`. There is no server: every worker holds and updates the whole
model. The last line printed is a JSON object with "median_step_ms".
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from common import (
    DENSE_SHAPES,
    IDS_PER_STEP,
    LEARNING_RATE,
    TABLE_ROWS,
    TABLE_WIDTH,
    WARMUP_STEPS,
    check_updates,
    result_line,
    zipf_ids,
)
from torch.nn.parallel import DistributedDataParallel

# One training step, given its index, and the weights that it updates.
Job = tuple[Callable[[int], None], list[torch.Tensor]]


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
    total = sum(weight.detach().sum(dtype=torch.float64).item() for weight in weights)
    check_updates(total, sum(weight.numel() for weight in weights), args, steps)
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        print(result_line(f"torch {torch.__version__}", args, seconds))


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
