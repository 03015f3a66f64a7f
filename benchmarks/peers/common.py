"""The workloads, and what the peers' scripts share in running them. It must run on Python 3.7."""

from __future__ import annotations

import argparse
import json
import socket
import statistics
import sys
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Sequence

import numpy as np

DENSE_SHAPES = {"big": (16, 1 << 20), "small": (200, 1 << 10)}  # Tensors, floats in each.
TABLE_ROWS, TABLE_WIDTH, IDS_PER_STEP, ZIPF_EXPONENT = 1_000_000, 16, 26_624, 1.1
LEARNING_RATE = 2.0**-10  # A power of two, so that sums of updates are exact.
WARMUP_STEPS = 5


def zipf_ids(rank: int, steps: int) -> np.ndarray:
    """Returns one row of ids a step, with the popular ids scattered over the table."""
    weights = np.arange(1, TABLE_ROWS + 1) ** -ZIPF_EXPONENT
    rows = np.random.RandomState(0).permutation(TABLE_ROWS)
    return np.random.RandomState(rank + 1).choice(
        rows, (steps, IDS_PER_STEP), p=weights / weights.sum()
    )


def check_updates(total: float, elements: int, args: argparse.Namespace, steps: int) -> None:
    """Fails unless the weights' `total` holds every gradient of every worker exactly once."""
    per_step = IDS_PER_STEP * TABLE_WIDTH if args.workload == "sparse" else elements
    expected = -LEARNING_RATE * per_step * steps * args.workers
    if total != expected:
        raise RuntimeError(f"the weights sum to {total}, expected {expected}")


def result_line(peer: str, args: argparse.Namespace, seconds: list[float]) -> str:
    median_ms = 1e3 * statistics.median(seconds[WARMUP_STEPS:])
    return json.dumps({"peer": peer, **vars(args), "median_step_ms": round(median_ms, 3)})


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def run_job(server: BaseProcess, workers: Sequence[BaseProcess]) -> None:
    """Starts them all, and ends the server once the workers have succeeded."""
    processes = [server, *workers]
    for process in processes:
        process.start()
    try:
        while any(worker.exitcode != 0 for worker in workers):
            if any(process.exitcode for process in processes):
                sys.exit("a process of the job failed")
            wait([process.sentinel for process in processes if process.is_alive()], timeout=1)
    finally:
        for process in processes:
            process.kill()
            process.join()
