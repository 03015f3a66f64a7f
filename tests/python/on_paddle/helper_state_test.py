"""A job goes on with the state in the layers and other objects that its optimizer holds."""

import copy
import types

import numpy as np
import paddle
import pytest
from jobs import assert_close, assert_same_bits, die, once
from paddle import nn
from paddle.optimizer import Adam, Optimizer
from paddle_cases import arrays

import blockmap
from blockmap import BadInput
from blockmap.paddle import DistributedOptimizer


def make_model(seed=0, extra=()):
    paddle.seed(seed)
    return nn.Sequential(nn.Linear(5, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 1), *extra)


def train(model, optimizer, steps=range(6)):
    for step in steps:
        optimizer.clear_grad()
        inputs = np.cos(np.arange(15, dtype="f4") + step).reshape(3, 5)
        (model(paddle.to_tensor(inputs)) - 1).square().mean().backward()
        optimizer.step()
    return arrays(model)


class WithNumbers(Optimizer):
    def __init__(self, model):
        super().__init__(0.1, model.parameters())
        self.model, self.warmup = model, types.SimpleNamespace(count=0)

    def pairs(self):
        return ()

    @paddle.no_grad()
    def step(self):
        self.warmup.count += 1
        for each in self._parameter_list:
            each.set_value(each - each.grad * self.warmup.count / 60)
        for fast, slow in self.pairs():
            slow.set_value(((slow.astype(fast.dtype) + fast) / 2).astype(slow.dtype))
            fast.set_value(slow.astype(fast.dtype))


class WithLayer(WithNumbers):
    def __init__(self, model):
        super().__init__(model)
        self.slow = copy.deepcopy(model)

    def pairs(self):
        return zip(self.model.parameters(), self.slow.parameters(), strict=True)


class WithHalfCopies(WithNumbers):
    def __init__(self, model):
        super().__init__(model)
        self.slow = [each.detach().astype("float16") for each in model.parameters()]

    def pairs(self):
        return zip(self.model.parameters(), self.slow, strict=True)


def job(make, steps, model, **settings):
    blockmap.configure(**settings)
    optimizer = DistributedOptimizer(make(model), model)
    values = train(model, optimizer, steps)
    optimizer.close()
    return values


@pytest.mark.parametrize("make", [WithNumbers, WithLayer, WithHalfCopies])
def test_it_survives_two_resumes(tmp_path, make):
    for seed, steps in enumerate((range(3), range(3, 4), range(4, 6))):
        got = job(make, steps, make_model(seed), checkpoints=tmp_path, exact_resume=False)
    model = make_model()
    assert_same_bits(got, train(model, make(model)))


@pytest.mark.parametrize("make", [WithLayer, WithHalfCopies])
def test_copies_follow_the_checkpoint_when_the_optimizer_is_another(tmp_path, make):
    model = make_model()
    job(lambda it: Adam(0.1, parameters=it.parameters()), range(3), model, checkpoints=tmp_path)
    got = job(make, range(3, 6), make_model(), continue_from=tmp_path, checkpoints=tmp_path / "b")
    assert_close(got, train(model, make(model), range(3, 6)))


def test_a_held_layer_is_refused_for_a_changed_model_until_it_is_to_start_afresh(tmp_path):
    job(WithLayer, range(3), make_model(), checkpoints=tmp_path / "a")
    folders = {"continue_from": tmp_path / "a", "checkpoints": tmp_path / "b"}
    with pytest.raises(BadInput, match=r"self\.slow.* is not kept by parameter .* is new"):
        job(WithLayer, range(3, 6), make_model(extra=[nn.Linear(1, 1)]), **folders)
    model = make_model(extra=[nn.Linear(1, 1)])
    job(WithLayer, range(3, 6), model, **folders, fresh_optimizers="WithLayer")


class Extrapolating(Optimizer):
    """It counts and moves the weights before the pass of its step."""

    def __init__(self, model):
        super().__init__(0.1, model.parameters())
        self.count = 0

    @paddle.no_grad()
    def step(self, closure):
        self.count += 1
        self.clear_grad()
        for each in self._parameter_list:
            each.set_value(each * (1 - 0.1 / self.count))
        with paddle.enable_grad():
            closure()
        for each in self._parameter_list:
            each.set_value(each - 0.1 * each.grad / self.count)


def train_with_a_closure(is_wrapped):
    model = make_model()
    optimizer, state = Extrapolating(model), {"step": 0}
    if is_wrapped:
        optimizer = DistributedOptimizer(optimizer, model)
        state = optimizer.resume(step=0)
    first = state["step"]

    def closure():
        loss = (model(paddle.ones([1, 5]) + state["step"]) - 1).square().mean()
        if is_wrapped and (state["step"], blockmap.rank()) == (3, 1) and once("kill"):
            die()
        loss.backward()

    while state["step"] < 6:
        optimizer.step(closure)
        state["step"] += 1
    return arrays(model), first


def test_a_new_trainer_and_a_checkpoint_have_no_half_of_a_step(launcher, tmp_path):
    want, _ = train_with_a_closure(False)
    results = launcher.results(train_with_a_closure, True, flags=["--max-restarts=1"])
    assert [first for _, first in results] == [0, 3]
    flags = [f"--checkpoints={tmp_path}/saved", "--checkpoint-every=2"]
    assert launcher.run(train_with_a_closure, True, flags=flags).returncode != 0
    (resumed,) = launcher.results(
        train_with_a_closure, True, trainers=1, flags=[*flags, "--resume"]
    )
    assert resumed[1] == 2
    for got, _ in (*results, resumed):
        assert_close(got, want)
