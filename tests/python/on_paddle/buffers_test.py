"""Statistics and buffers follow trainer 0's."""

import numpy as np
import paddle
import pytest
from jobs import Launcher, assert_same_bits
from paddle import nn
from paddle.optimizer import SGD
from paddle_cases import arrays, batch

import blockmap
from blockmap.paddle import DistributedOptimizer


class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        paddle.seed(0)
        self.norm, self.out = nn.BatchNorm1D(4), nn.Linear(4, 1)
        self.register_buffer("total", paddle.zeros([]))
        self.register_buffer("signs", paddle.zeros([4], "bool"))
        self.register_buffer("turned", paddle.zeros([4, 2]))
        self.register_buffer("large", paddle.zeros([300, 300]))
        self.register_buffer("mask", paddle.ones([1000, 1000], "bool"))
        self.first_sample = paddle.zeros([4])

    def forward(self, x):
        self.total, self.signs, self.turned = self.total + x.sum(), x[0] > 0, (x[:2] + 0).T
        self.large[7, 5] = x[0, 0]
        self.first_sample = x[0]
        return self.out(self.norm(x)).square().mean()


def own_batch(step, rank):
    return batch(step, slice(rank, None, 2))[0]


def buffers_of(model):
    trained = ("out.", "norm.weight", "norm.bias")
    return {name: each for name, each in arrays(model).items() if not name.startswith(trained)}


def alone(rank, steps):
    """They do not depend on the weights."""
    model = Model()
    for step in range(steps):
        model(own_batch(step, rank))
    return buffers_of(model)


def train(steps_by_rank, *, meets=False, **options):
    model, rank = Model(), blockmap.rank()
    optimizer = DistributedOptimizer(SGD(0.1, model.parameters()), model, **options)
    client = optimizer._replica.client
    before = sum(client.traffic())
    for step in range(steps_by_rank[rank]):
        model(x := own_batch(step, rank)).backward()
        optimizer.step()
        optimizer.clear_grad()
        np.testing.assert_array_equal(model.first_sample, x[0])
    if meets:
        blockmap.barrier()
    seen, traffic = buffers_of(model), sum(client.traffic()) - before
    optimizer.close()
    return {"seen": seen, "closed": buffers_of(model), "traffic": traffic}


def all_jobs():
    return {
        "equal": train([2, 2]),
        "own": train([2, 2], broadcast_buffers=False),
        "first waits": train([1, 3], meets=True),
        "first leaves": train([1, 3]),
        "first goes on": train([3, 1]),
    }


@pytest.fixture(scope="module")
def by_trainers(tmp_path_factory):
    return Launcher(tmp_path_factory.mktemp("jobs")).results(all_jobs)


@pytest.mark.parametrize(
    ("job", "moment", "steps"),
    [
        ("equal", "seen", 2),
        ("first waits", "seen", 1),
        ("first leaves", "seen", 1),
        ("first goes on", "closed", 3),
    ],
)
def test_all_trainers_have_those_of_trainer_zero(by_trainers, job, moment, steps):
    for results in by_trainers:
        assert_same_bits(results[job][moment], alone(0, steps))


def test_a_trainer_may_keep_its_own(by_trainers):
    for rank, results in enumerate(by_trainers):
        assert_same_bits(results["own"]["closed"], alone(rank, 2))


def test_a_large_constant_is_never_sent(by_trainers):
    # `large` goes in both steps, and once more if trainer 0 leaves before the other has counted.
    assert max(results["equal"]["traffic"] for results in by_trainers) < 3 * 300 * 300 * 4 + 20_000
