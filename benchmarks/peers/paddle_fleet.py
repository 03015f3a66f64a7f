"""Sparse async step time of Paddle 2.6's fleet parameter server (brpc) on loopback.

Needs `pip install paddlepaddle==2.6.2 "protobuf<7"`. Synchronous mode crashes in `send_barrier`,
and `Executor.run` never pulls dense parameters, so only the sparse workload runs. A step waits
for its pull but only queues its push. Each worker also listens on the address that the host name
resolves to; fleet has no setting for that. The last line printed is a JSON object with
"median_step_ms".
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import statistics
import time
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Barrier

import paddle
from common import (
    LEARNING_RATE,
    TABLE_ROWS,
    TABLE_WIDTH,
    WARMUP_STEPS,
    free_port,
    run_job,
    zipf_ids,
)
from paddle.distributed import fleet


def build(role: str, rank: int, workers: int, port: int) -> paddle.static.Variable:
    """Joins the job and builds a model whose gradients are all one. Returns the loss."""
    os.environ.update(
        TRAINING_ROLE=role,
        PADDLE_TRAINER_ID=str(rank),
        PADDLE_TRAINERS_NUM=str(workers),
        PADDLE_PSERVERS_IP_PORT_LIST=f"127.0.0.1:{port}",
        POD_IP="127.0.0.1",
        PADDLE_PORT=str(port),
    )
    paddle.enable_static()
    fleet.init()
    ids = paddle.static.data("ids", [-1, 1], "int64")
    loss = paddle.sum(
        paddle.static.nn.sparse_embedding(ids, [TABLE_ROWS, TABLE_WIDTH], param_attr="table")
    )
    strategy = fleet.DistributedStrategy()
    strategy.a_sync = True
    # The table takes its update rule from here, not from the optimizer.
    rule = {
        "name": "SparseNaiveSGDRule",
        "naive": {"learning_rate": LEARNING_RATE, "initial_range": 0.0},
    }
    strategy.sparse_table_configs = {
        "table": {"accessor": {"embed_sgd_param": rule, "embedx_sgd_param": rule}}
    }
    fleet.distributed_optimizer(paddle.optimizer.SGD(LEARNING_RATE), strategy).minimize(loss)
    return loss


def run_server(workers: int, port: int) -> None:
    build("PSERVER", 0, workers, port)
    fleet.init_server()
    fleet.run_server()


def run_worker(
    args: argparse.Namespace, rank: int, port: int, barrier: Barrier, results: Connection
) -> None:
    loss = build("TRAINER", rank, args.workers, port)
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    fleet.init_worker()
    all_ids = zipf_ids(rank, WARMUP_STEPS + args.steps)
    barrier.wait()
    seconds, losses = [], []
    for ids in all_ids:
        start = time.perf_counter()
        losses += executor.run(feed={"ids": ids[:, None]}, fetch_list=[loss])
        seconds.append(time.perf_counter() - start)
    if losses[-1] >= losses[0]:
        raise RuntimeError("no update reached the table")
    barrier.wait()
    fleet.stop_worker()
    if rank == 0:
        timed = seconds[WARMUP_STEPS:]
        times = {"mean_step_ms": statistics.mean(timed), "median_step_ms": statistics.median(timed)}
        rounded = {name: round(1e3 * value, 3) for name, value in times.items()}
        results.send(
            {"peer": f"fleet {paddle.__version__}", "sync": False, **vars(args), **rounded}
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=["big", "small", "sparse"], required=True)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument(
        "--steps", type=int, default=100, help="timed steps; pushes are merged about 12 at a time"
    )
    args = parser.parse_args()
    if args.workload != "sparse":
        parser.error("fleet has no dense step to time: see --help")
    port = free_port()
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(args.workers)
    receiver, results = context.Pipe(duplex=False)
    server = context.Process(target=run_server, args=(args.workers, port))
    workers = [
        context.Process(target=run_worker, args=(args, rank, port, barrier, results))
        for rank in range(args.workers)
    ]
    run_job(server, workers)
    print(json.dumps(receiver.recv()))  # Printed here so that it follows all that Paddle prints.


if __name__ == "__main__":
    main()
