"""Optimizers whose step has several parts, moves the weights early, or differentiates again."""

import os
import signal
import types

import pytest
import torch
from jobs import assert_close, assert_same_bits, die, once
from torch import optim
from torch_cases import STEPS, Net, batch, loss_of, own_batch, plain, seeded, values_of, wrapped

import blockmap
from blockmap import BadInput


class TwoParts(optim.Optimizer):
    """It steps with the gradient at a point uphill."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = optim.SGD(self.param_groups[0]["params"], 0.1, momentum=0.5)

    @torch.no_grad()
    def first_step(self):
        for each in self.param_groups[0]["params"]:
            self.state[each]["shift"] = shift = 0.2 * each.grad
            each.data = each + shift
        self.zero_grad()

    @torch.no_grad()
    def second_step(self, zero_grad=False):
        for each in self.param_groups[0]["params"]:
            each.sub_(self.state[each].pop("shift"))
        self.base.step()
        if zero_grad:
            self.zero_grad()

    def step(self, closure):
        self.first_step()
        closure()
        self.second_step(zero_grad=True)


class UpdatingInStep(TwoParts):
    """Its second part only moves back, as where a GradScaler is to decide on the update."""

    @torch.no_grad()
    def second_step(self):
        for each in self.param_groups[0]["params"]:
            each.sub_(self.state[each].pop("shift"))

    def step(self):
        self.base.step()
        self.zero_grad()


class Extrapolating(optim.SGD):
    """It moves the weights before the first pass of its step."""

    def __init__(self, parameters):
        super().__init__(parameters, 0.1)
        self.count = 0

    def step(self, closure):
        self.zero_grad()
        self.count += 1
        self.param_groups[0]["lr"] = 0.1 / self.count
        for each in self.param_groups[0]["params"]:
            each.data = each.data * (1 - 0.1 / self.count)
        super().step(closure)


class Noisy(optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, 0.1)
        self.generator = torch.Generator().manual_seed(1)
        self.second = types.SimpleNamespace(generator=torch.Generator().manual_seed(2))

    def step(self):
        for each in self.param_groups[0]["params"]:
            each.grad += torch.rand(each.shape, generator=self.generator)
            each.grad *= torch.rand(each.shape, generator=self.second.generator)
        super().step()


class KeyedByIds(optim.Optimizer):
    """Its own load puts the state under ids that no parameter has in another process."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for each in self.param_groups[0]["params"]:
            total = self.state[each].setdefault("total", torch.ones_like(each))
            each.data -= each.grad / total.add_(each.grad.abs())

    def state_dict(self):
        by_id = {id(key): entry for key, entry in self.state.items()}
        return {"state": by_id, "pickled": b"\x80\x00", "empty": b""}

    def load_state_dict(self, state):
        assert (state["pickled"], state["empty"]) == (b"\x80\x00", b"")
        self.state.update(state["state"])


def in_two_parts(optimizer, backward):
    backward()
    optimizer.first_step()
    backward()
    optimizer.second_step(zero_grad=True)


def in_two_parts_and_a_step(optimizer, backward):
    backward()
    optimizer.first_step()
    backward()
    optimizer.second_step()
    optimizer.step()


def with_a_pass_and_a_closure(optimizer, backward):
    backward()
    optimizer.step(backward)


def with_a_closure(optimizer, backward):
    optimizer.step(backward)


def as_usual(optimizer, backward):
    optimizer.zero_grad()
    backward()
    optimizer.step()


LOOPS = {
    "two parts": (TwoParts, in_two_parts),
    "two parts and a step": (UpdatingInStep, in_two_parts_and_a_step),
    "two parts in one": (TwoParts, with_a_pass_and_a_closure),
    "extrapolating": (Extrapolating, with_a_closure),
    "noisy": (Noisy, as_usual),
    "ids": (KeyedByIds, as_usual),
}


def train(name, wrap, batches, stop_at=None, first_weights=None):
    make, take_step = LOOPS[name]
    model = seeded(Net)
    optimizer = wrap(make(model.parameters()), model)
    if first_weights is not None:
        model.load_state_dict(first_weights)
    state = {"step": 0} if wrap is plain else optimizer.resume(step=0)
    first = state["step"]
    while state["step"] < STEPS:
        if state["step"] == stop_at and blockmap.rank() == 0 and once("stop"):
            die()
        take_step(optimizer, lambda: loss_of(model, *batches(state["step"])).backward())
        state["step"] += 1
    return values_of(model), first, getattr(optimizer, "steps", None)


def train_with_a_kill(name):
    return train(name, wrapped, own_batch, 5)


@pytest.mark.parametrize("name", LOOPS)
def test_a_killed_job_goes_on_from_a_checkpoint_to_the_plain_result(launcher, name):
    flags = ["--checkpoints=saved", "--checkpoint-every=2", "--max-restarts=1"]
    for got, first, steps in launcher.results(train_with_a_kill, name, flags=flags):
        assert (first > 0, steps) == (True, STEPS)
        assert_close(got, train(name, plain, batch)[0])


def reduce_between_the_parts(stop_at):
    model = seeded(Net)
    optimizer = wrapped(TwoParts(model.parameters()), model)
    state = optimizer.resume(step=0)
    first = state["step"]
    while state["step"] < STEPS:
        loss_of(model, *own_batch(state["step"])).backward()
        optimizer.first_step()
        if state["step"] == stop_at and blockmap.rank() == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        blockmap.all_reduce(1.0)
        loss_of(model, *own_batch(state["step"])).backward()
        optimizer.second_step(zero_grad=True)
        state["step"] += 1
    return values_of(model), first


def test_a_stop_between_the_parts_saves_no_moved_weights(launcher, tmp_path):
    flags = [f"--checkpoints={tmp_path}/saved"]
    assert launcher.run(reduce_between_the_parts, 2, flags=flags).results == []
    for got, first in launcher.results(reduce_between_the_parts, None, flags=[*flags, "--resume"]):
        assert first >= 2
        assert_close(got, train("two parts", plain, batch)[0])


def replace_a_trainer_within_a_closure():
    model = seeded(Net)
    optimizer = wrapped(Extrapolating(model.parameters()), model)
    state = optimizer.resume(step=0)
    first = state["step"]

    def backward():
        loss = loss_of(model, *own_batch(state["step"]))
        if (state["step"], blockmap.rank()) == (3, 1) and once("kill"):
            die()
        loss.backward()

    while state["step"] < STEPS:
        optimizer.step(backward)
        state["step"] += 1
    return values_of(model), first


def test_a_new_trainer_gets_the_state_from_before_the_step_that_it_died_in(launcher):
    results = launcher.results(replace_a_trainer_within_a_closure, flags=["--max-restarts=1"])
    assert [first for _, first in results] == [0, 3]
    assert_close(results[0][0], train("extrapolating", plain, batch)[0])
    assert_same_bits(results[1][0], results[0][0])


def test_a_loop_that_moves_the_weights_may_not_overwrite_the_restored_ones(launcher, tmp_path):
    flags = [f"--checkpoints={tmp_path}/saved", "--checkpoint-every=2"]
    assert launcher.run(train_with_a_kill, "two parts", trainers=1, flags=flags).returncode != 0
    blockmap.configure(checkpoints=tmp_path / "saved")
    with pytest.raises(BadInput, match="cannot go on from its checkpoint"):
        train("two parts", wrapped, batch, first_weights=Net().state_dict())


class Newton(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        (weight,) = self.param_groups[0]["params"]
        (curvature,) = torch.autograd.grad(weight.grad, weight)
        weight.data -= weight.grad.detach() / curvature


def take_newtons_step():
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = wrapped(Newton(model.parameters()), model)
    (model(torch.tensor([1.0 + blockmap.rank()])) - 3).square().backward(create_graph=True)
    optimizer.step()
    return model.weight.item()


@pytest.mark.filterwarnings("ignore:Using backward")
def test_second_derivatives_work_alone_and_are_refused_on_two_trainers(launcher):
    assert take_newtons_step() == pytest.approx(3)
    done = launcher.run(take_newtons_step)
    assert (done.returncode != 0, done.results) == (True, [])
    assert "Newton differentiates the gradients" in done.stderr


def test_what_is_no_optimizer_is_named():
    with pytest.raises(BadInput, match=r"SimpleNamespace is not a torch\.optim\.Optimizer"):
        wrapped(types.SimpleNamespace(), Net())


def test_an_object_whose_state_dict_is_no_method_is_refused_by_name(tmp_path):
    blockmap.configure(checkpoints=tmp_path)
    model = Net()
    optimizer = wrapped(optim.SGD(model.parameters(), 0.1), model)
    with pytest.raises(BadInput, match=r"'average'.* is a SimpleNamespace, which a checkpoint"):
        optimizer.resume(average=types.SimpleNamespace(state_dict={}))
        optimizer.save_checkpoint()
