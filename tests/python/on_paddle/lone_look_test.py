"""One rank looks at gradients, while the other waits for it in a collective of Paddle's."""

import os

import numpy as np
import paddle
from jobs import assert_close
from paddle_cases import Net, arrays, batch

import blockmap


def log_on_one_rank(is_job):
    model = Net("remote" if is_job else "dense")
    optimizer, norms = paddle.optimizer.SGD(0.05, parameters=model.parameters()), []
    if is_job:
        os.environ.update(PADDLE_DISTRI_BACKEND="gloo", GLOO_SOCKET_IFNAME="lo")
        paddle.distributed.init_parallel_env()
        optimizer = blockmap.paddle.DistributedOptimizer(optimizer, model)
    for step in range(3):
        model(*batch(step, slice(blockmap.rank(), None, blockmap.trainers()))).backward()
        norm = paddle.to_tensor(
            [0 if blockmap.rank() else float(model.out.weight.grad.norm())], "float32"
        )
        if is_job:
            paddle.distributed.all_reduce(norm)
        norms.append(norm.item())
        optimizer.step()
        optimizer.clear_grad()
    return arrays(model) | {"norms": np.array(norms, "f")}


def test_it_equals_one_process(launcher):
    for got in launcher.results(log_on_one_rank, True):
        assert_close(got, log_on_one_rank(False))
