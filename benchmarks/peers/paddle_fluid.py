"""Sync SGD step time of Paddle Fluid's DistributeTranspiler and gRPC pserver on loopback.

Needs Python 3.7 and `pip install paddlepaddle==1.8.5 "protobuf<3.21"`. The last line printed is a
JSON object with "median_step_ms".
"""

from __future__ import annotations

import argparse
import multiprocessing
import time
from multiprocessing.connection import Connection

import numpy as np
import paddle
from common import (
    DENSE_SHAPES,
    LEARNING_RATE,
    TABLE_ROWS,
    TABLE_WIDTH,
    WARMUP_STEPS,
    free_port,
    result_line,
    run_job,
    zipf_ids,
)
from paddle import fluid


def transpile(
    args: argparse.Namespace, rank: int, endpoint: str
) -> tuple[fluid.DistributeTranspiler, list[str]]:
    """Builds a model whose gradients are all one. Also returns the names of the loss's terms."""
    zeros = fluid.initializer.Constant(0.0)
    if args.workload == "sparse":
        ids = fluid.data("ids", [-1, 1], "int64")
        attribute = fluid.ParamAttr(initializer=zeros)
        terms = [
            fluid.layers.embedding(
                ids, [TABLE_ROWS, TABLE_WIDTH], is_sparse=True, param_attr=attribute
            )
        ]
    else:
        count, size = DENSE_SHAPES[args.workload]
        terms = [
            fluid.layers.create_parameter([size], "float32", default_initializer=zeros)
            for _ in range(count)
        ]
    loss = fluid.layers.sums([fluid.layers.reduce_sum(term) for term in terms])
    fluid.optimizer.SGD(LEARNING_RATE * args.workers).minimize(loss)  # The pserver averages.
    transpiler = fluid.DistributeTranspiler()
    transpiler.transpile(rank, pservers=endpoint, trainers=args.workers, sync_mode=True)
    return transpiler, [term.name for term in terms]


def run_server(args: argparse.Namespace, endpoint: str) -> None:
    main_program, startup_program = transpile(args, 0, endpoint)[0].get_pserver_programs(endpoint)
    executor = fluid.Executor(fluid.CPUPlace())
    executor.run(startup_program)
    executor.run(main_program)


def run_worker(args: argparse.Namespace, rank: int, endpoint: str, results: Connection) -> None:
    transpiler, terms = transpile(args, rank, endpoint)
    program = transpiler.get_trainer_program()
    executor = fluid.Executor(fluid.CPUPlace())
    executor.run(fluid.default_startup_program())
    steps = WARMUP_STEPS + args.steps
    sparse = args.workload == "sparse"
    feeds = [{"ids": ids[:, None]} if sparse else {} for ids in zipf_ids(rank, steps)]
    seconds = []
    for feed in feeds:
        start = time.perf_counter()
        executor.run(program, feed=feed, use_program_cache=True)
        seconds.append(time.perf_counter() - start)

    # Every gradient of every worker must have been applied exactly once.
    if sparse:
        all_ids = np.concatenate([zipf_ids(worker, steps) for worker in range(args.workers)])
        updates = np.bincount(all_ids.ravel(), minlength=TABLE_ROWS)[feeds[0]["ids"]]
        weights = executor.run(program, feed=feeds[0], fetch_list=terms)
    else:
        updates = np.array(steps * args.workers)
        weights = [np.array(fluid.global_scope().find_var(name).get_tensor()) for name in terms]
    executor.close()
    if any((weight != -LEARNING_RATE * updates).any() for weight in weights):
        raise RuntimeError("the weights differ from the sum of the updates")
    if rank == 0:
        results.send(result_line(f"fluid {paddle.__version__}", args, seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=[*DENSE_SHAPES, "sparse"], required=True)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=30, help="timed steps")
    args = parser.parse_args()
    endpoint = f"127.0.0.1:{free_port()}"
    context = multiprocessing.get_context("spawn")
    receiver, results = context.Pipe(duplex=False)
    server = context.Process(target=run_server, args=(args, endpoint))
    workers = [
        context.Process(target=run_worker, args=(args, rank, endpoint, results))
        for rank in range(args.workers)
    ]
    run_job(server, workers)
    print(receiver.recv())  # Printed here so that it follows all that Paddle prints.


if __name__ == "__main__":
    main()
