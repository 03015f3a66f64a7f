"""An optimizer on the trainers goes on with its state when the model has changed.

Each parameter's gradient depends on that parameter alone. So the plain run has every parameter and
row from the start, and gives the later ones a gradient of zero until the model changes.
"""

import types

import numpy as np
import paddle
import pytest
from jobs import assert_close
from paddle import nn
from paddle.incubate import LookAhead, ModelAverage
from paddle.optimizer import LBFGS, SGD, Adam, Momentum, Optimizer
from paddle_cases import arrays

import blockmap
from blockmap import BadInput
from blockmap.paddle import DistributedOptimizer

FIRST = {"a": 4, "b": 3, "c": 2}
CHANGES = {
    "gained": ({"d": 5, **FIRST}, {}),
    "lost": ({"b": 3, "c": 2}, {}),
    "grown": (FIRST | {"a": 6}, {}),
    "renamed": ({"c": 2, "e": 4, "b": 3}, {"rename": {"a": "e"}}),
}


def model_of(rows, make=None):
    """A row's first values depend only on its number. LBFGS would magnify float32's rounding."""
    dtype = "float64" if make is lbfgs else "float32"
    model = nn.Layer()
    for name, n in rows.items():
        model.add_parameter(name, model.create_parameter([n, 2], dtype=dtype))
        getattr(model, name).set_value(np.cos(np.arange(2 * n, dtype=dtype)).reshape(n, 2))
    return model


def train(model, optimizer, steps, rows, make):
    for step in steps:

        def closure(step=step):
            optimizer.clear_grad()
            loss = sum(each.sum() * 0 for each in model.parameters())
            loss += sum((getattr(model, k)[:n] - step / n).cosh().sum() for k, n in rows.items())
            loss.backward()
            return loss

        if make is lbfgs:
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()
    return arrays(model)


def job(make, rows, steps, **settings):
    blockmap.configure(**settings)
    model = model_of(rows, make)
    optimizer = DistributedOptimizer(make(model.parameters()), model)
    values = train(model, optimizer, steps, rows, make)
    optimizer.close()
    return values


class InAttributes(Optimizer):
    """It keeps state by a parameter's id and by its position, and makes some only in its step."""

    def __init__(self, parameters):
        super().__init__(0.1, parameters)
        self.count, self.totals = 0, {}
        self.slow = [each.detach().clone() for each in parameters]

    @paddle.no_grad()
    def step(self):
        self.count += 1
        for n, each in enumerate(self._parameter_list):
            total = self.totals.get(id(each), paddle.full_like(each, 2)) + each.grad.abs()
            self.totals[id(each)] = total
            self.slow[n] = (self.slow[n] + each - each.grad / total / self.count) / 2
            each.set_value(self.slow[n])


class InStateDict(SGD):
    """Only its `state_dict` can save its state, which goes by Paddle's names."""

    def __init__(self, parameters):
        super().__init__(0.1, parameters)
        self.held = types.SimpleNamespace(totals={})

    @paddle.no_grad()
    def step(self):
        totals = self.held.totals
        for each in self._parameter_list:
            key = f"{each.name}_total"
            totals[key] = totals.get(key, paddle.full_like(each, 2)) + each.grad.abs()
            each.set_value(each - each.grad / totals[key])

    def state_dict(self):
        return dict(self.held.totals)

    def set_state_dict(self, state):
        self.held.totals = dict(state)


class FlatMaster(Optimizer):
    def __init__(self, parameters):
        super().__init__(0.1, parameters)
        values = paddle.concat([each.detach().flatten() for each in parameters])
        self.master = paddle.create_parameter(values.shape, values.dtype)
        self.master.set_value(values)
        self.inner = Adam(0.1, parameters=[self.master])

    @paddle.no_grad()
    def step(self):
        tensors = self._parameter_list
        self.master._copy_gradient_from(paddle.concat([each.grad.flatten() for each in tensors]))
        self.inner.step()
        parts = self.master.split([2 * len(each) for each in tensors])
        for each, part in zip(tensors, parts, strict=True):
            each.set_value(part.reshape(each.shape))


def look_ahead(parameters):
    return LookAhead(Momentum(0.1, parameters=parameters), k=2)


def lbfgs(parameters):
    """At a higher rate it diverges, and its result then depends on the order of parameters."""
    return LBFGS(0.1, max_iter=2, parameters=parameters)


def continued(tmp_path, make, change, **settings):
    rows, flags = CHANGES[change]
    if not (tmp_path / "first").exists():
        job(make, FIRST, range(3), checkpoints=tmp_path / "first")
    folders = {"continue_from": tmp_path / "first", "checkpoints": tmp_path / change}
    return job(make, rows, range(3, 6), **folders, **flags, **settings)


def in_one_process(make, change, *, starts_afresh=False):
    rows = {"a" if name == "e" else name: n for name, n in CHANGES[change][0].items()}
    model = model_of(FIRST | rows, make)
    optimizer = make(model.parameters())
    train(model, optimizer, range(3), FIRST, make)
    if starts_afresh:
        optimizer = make([getattr(model, name) for name in rows])
    values = train(model, optimizer, range(3, 6), rows, make)
    return {name: values["a" if name == "e" else name] for name in CHANGES[change][0]}


@pytest.mark.parametrize("make", [InAttributes, InStateDict, look_ahead, lbfgs])
def test_it_equals_one_process_that_had_all_parameters(tmp_path, make):
    for change in CHANGES:
        if (make, change) != (lbfgs, "lost"):
            assert_close(continued(tmp_path, make, change), in_one_process(make, change))


@pytest.mark.skipif(not hasattr(paddle.optimizer, "Rprop"), reason="this Paddle lacks Rprop")
def test_rprop_goes_on_although_its_options_turn_into_tensors(tmp_path):
    def make(parameters):
        return paddle.optimizer.Rprop(0.1, parameters=parameters)

    for change in CHANGES:
        assert_close(continued(tmp_path, make, change), in_one_process(make, change))


def test_a_nested_optimizer_of_master_weights_survives_only_a_resume_and_a_rename(tmp_path):
    model = model_of(FIRST)
    want = train(model, FlatMaster(model.parameters()), range(6), FIRST, FlatMaster)
    with pytest.raises(BadInput, match=r"FlatMaster .* nested optimizer .* 'e' has another"):
        continued(tmp_path, FlatMaster, "renamed")
    folders = {"continue_from": tmp_path / "first", "checkpoints": tmp_path / "second"}
    got = job(FlatMaster, {"a": 4, "b": 3, "e": 2}, range(3, 6), rename={"c": "e"}, **folders)
    assert_close(got, {"a": want["a"], "b": want["b"], "e": want["c"]})
    got = job(FlatMaster, FIRST, range(3, 6), checkpoints=tmp_path / "first", exact_resume=False)
    assert_close(got, want)


@pytest.mark.parametrize("make", [InAttributes, FlatMaster, look_ahead])
def test_copies_of_weights_follow_the_checkpoint_when_the_optimizer_starts_afresh(tmp_path, make):
    name = type(make(model_of(FIRST).parameters())).__name__
    got = continued(tmp_path, make, "renamed", fresh_optimizers=name)
    assert_close(got, in_one_process(make, "renamed", starts_afresh=True))


def test_a_model_average_of_new_rows_is_their_first_values(tmp_path):
    def make(parameters):
        return ModelAverage(1.0, parameters, min_average_window=2, max_average_window=2)

    job(make, FIRST, range(3), checkpoints=tmp_path / "first")
    blockmap.configure(checkpoints=tmp_path / "second", continue_from=tmp_path / "first")
    model = model_of(CHANGES["grown"][0])
    want, average = arrays(model), make(model.parameters())
    DistributedOptimizer(average, model)
    with average.apply():
        assert_close(arrays(model), want)


def test_what_cannot_follow_is_refused_until_it_is_to_start_afresh(tmp_path):
    with pytest.raises(BadInput, match=r"LBFGS .* 'a' is gone.*fresh_optimizers=\['LBFGS'\]"):
        continued(tmp_path, lbfgs, "lost")
    got = continued(tmp_path, lbfgs, "lost", fresh_optimizers=["LBFGS"])
    assert_close(got, in_one_process(lbfgs, "lost", starts_afresh=True))
