"""A lost Paddle trainer is replaced alone, and the job ends with the bits of an unbroken one."""

import paddle
import pytest
from jobs import assert_same_bits, die, once
from paddle import nn
from paddle_cases import arrays
from static_cases import build, classifier_of, feed_of

import blockmap
from blockmap.paddle import DistributedExecutor, DistributedOptimizer, Embedding


def train_layer(victims):
    paddle.seed(0)
    table = Embedding(None, 2, optimizer="adagrad", learning_rate=0.1)
    model = nn.Sequential(table, nn.BatchNorm1D(2), nn.Linear(2, 1))
    rate = paddle.optimizer.lr.ExponentialDecay(0.1, 0.9)
    inner = paddle.optimizer.Adam(rate, parameters=model[1:].parameters())
    optimizer = DistributedOptimizer(inner, model)
    state = optimizer.resume(step=0)
    first_step = state["step"]
    while state["step"] < 8:
        keys = paddle.arange(4) * (1 + blockmap.rank()) + state["step"]
        (model(keys) - 1).square().mean().backward()
        if (place := (blockmap.rank(), state["step"])) in victims and once(place):
            die()
        optimizer.step()
        optimizer.clear_grad()
        rate.step()
        state["step"] += 1
    return arrays(model), first_step


def train_program(victims):
    main, startup, loss = build(
        classifier_of(lambda given: nn.Linear(4, 4)(given.x), lambda: paddle.optimizer.Adam(0.1))
    )
    paddle.static.Executor().run(startup)
    executor = DistributedExecutor(main, startup)
    state, take_step = executor.resume(step=0), executor._replica.step
    first_step = state["step"]

    def die_or_step(*arguments):
        if (place := (blockmap.rank(), executor._replica.client.steps())) in victims and once(
            place
        ):
            die()
        take_step(*arguments)

    executor._replica.step = die_or_step  # A run has no line of the script's before its update.
    while state["step"] < 8:
        executor.run(feed_of(2 * state["step"] + blockmap.rank()), [loss])
        state["step"] += 1
    return executor.state_dict(), first_step


@pytest.mark.parametrize("train", [train_layer, train_program])
def test_each_trainer_goes_on_from_the_step_in_which_it_died(launcher, train):
    want = launcher.results(train, [])
    got = launcher.results(train, [(0, 3), (1, 6)], flags=["--max-restarts=2"])
    assert [first_step for _, first_step in got] == [3, 6]
    for (values, _), (wanted, _) in zip(got, want, strict=True):
        assert_same_bits(values, wanted)
