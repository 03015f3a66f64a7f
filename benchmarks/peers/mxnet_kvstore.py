"""Synchronous SGD step time of MXNet's `dist_sync` kvstore (ps-lite) on loopback.

Needs Python 3.8 and `pip install mxnet==1.9.1 "numpy<1.24"`. Filling gradients and merging
duplicate ids happen off the clock, which favours the peer. The last line printed is a JSON object
with "median_step_ms".
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time

import mxnet as mx  # In a scheduler or server process this import serves, then exits.
import numpy as np
from common import (
    DENSE_SHAPES,
    LEARNING_RATE,
    TABLE_ROWS,
    TABLE_WIDTH,
    WARMUP_STEPS,
    check_updates,
    free_port,
    result_line,
    zipf_ids,
)


class DenseJob:
    def __init__(self, store: mx.kv.KVStore, count: int, size: int) -> None:
        self._store = store
        self._keys = list(range(count))
        self._weights = [mx.nd.zeros(size) for _ in self._keys]
        self._gradients = [mx.nd.empty(size) for _ in self._keys]
        store.init(self._keys, self._weights)

    def compute_gradients(self, _step: int) -> None:
        # A pull uses the pushed array as its receive buffer, so it needs refilling.
        for gradient in self._gradients:
            gradient[:] = 1

    def exchange(self) -> None:
        self._store.push(self._keys, self._gradients)
        self._store.pull(self._keys, out=self._weights)

    def weights(self) -> list[np.ndarray]:
        return [weight.asnumpy() for weight in self._weights]


class SparseJob:
    def __init__(self, store: mx.kv.KVStore, steps: int) -> None:
        self._store = store
        self._ids = zipf_ids(store.rank, steps)
        self._pulled = self._gradient = self._row_sparse(
            np.arange(TABLE_ROWS), np.zeros(TABLE_ROWS)
        )
        store.init(0, self._pulled.copy())

    @staticmethod
    def _row_sparse(rows: np.ndarray, values: np.ndarray) -> mx.nd.NDArray:
        data = np.outer(values, np.ones(TABLE_WIDTH)).astype(np.float32)
        return mx.nd.sparse.row_sparse_array((data, rows), shape=(TABLE_ROWS, TABLE_WIDTH))

    def compute_gradients(self, step: int) -> None:
        self._gradient = self._row_sparse(*np.unique(self._ids[step], return_counts=True))

    def exchange(self) -> None:
        self._store.row_sparse_pull(0, out=self._pulled, row_ids=self._gradient.indices)
        self._store.push(0, self._gradient)

    def weights(self) -> list[np.ndarray]:
        self._store.row_sparse_pull(
            0, out=self._pulled, row_ids=mx.nd.arange(TABLE_ROWS, dtype="int64")
        )
        return [self._pulled.asnumpy()]


def make_job(store: mx.kv.KVStore, args: argparse.Namespace, steps: int) -> DenseJob | SparseJob:
    if args.workload == "sparse":
        return SparseJob(store, steps)
    count, size = DENSE_SHAPES[args.workload]
    return DenseJob(store, 1, count * size) if args.flat else DenseJob(store, count, size)


def run_worker(args: argparse.Namespace) -> None:
    store = mx.kv.create("dist_sync")
    store.set_optimizer(mx.optimizer.SGD(learning_rate=LEARNING_RATE, lazy_update=True))
    steps = WARMUP_STEPS + args.steps
    job = make_job(store, args, steps)
    seconds = []
    for index in range(steps):
        job.compute_gradients(index)
        mx.nd.waitall()
        start = time.perf_counter()
        job.exchange()
        mx.nd.waitall()
        seconds.append(time.perf_counter() - start)
    weights = job.weights()
    total = sum(weight.sum(dtype=np.float64) for weight in weights)
    check_updates(total, sum(weight.size for weight in weights), args, steps)
    if store.rank == 0:
        print(result_line(f"mxnet {mx.__version__}", args, seconds))


def launch(workers: int) -> None:
    """Runs this script again once for each role."""
    environment = {
        **os.environ,
        "DMLC_NODE_HOST": "127.0.0.1",
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(free_port()),
        "DMLC_NUM_SERVER": "1",
        "DMLC_NUM_WORKER": str(workers),
        "OMP_NUM_THREADS": "1",
    }
    processes = [
        subprocess.Popen([sys.executable, *sys.argv], env={**environment, "DMLC_ROLE": role})
        for role in ["worker"] * workers + ["server", "scheduler"]
    ]
    try:
        while (statuses := {process.poll() for process in processes}) != {0}:
            if statuses - {None, 0}:
                sys.exit("a process of the job failed")
            time.sleep(0.2)
    finally:
        for process in processes:
            process.kill()
            process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=[*DENSE_SHAPES, "sparse"], required=True)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=30, help="timed steps")
    parser.add_argument("--flat", action="store_true", help="send all dense tensors under one key")
    args = parser.parse_args()
    if "DMLC_ROLE" in os.environ:
        run_worker(args)
    else:
        launch(args.workers)


if __name__ == "__main__":
    main()
