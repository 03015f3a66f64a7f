"""PyTorch's optimizers, as ops for pservers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from numbers import Real
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer

from .._errors import BadInput
from .._job.description import Description, Slots, Value

# These may change from step to step. One that is 0 at first leaves its ops out of the plan.
_SETTINGS = ("lr", "weight_decay", "momentum", "dampening", "alpha", "lr_decay")
_FIXED = ("eps", "maximize", "nesterov", "amsgrad", "centered", "decoupled_weight_decay")
_STOCK = "torch.optim."


def _settings_of(group: Mapping[str, Any]) -> dict[str, float]:
    named = {name: group.get(name) for name in _SETTINGS}
    named |= zip(("beta1", "beta2"), group.get("betas") or (), strict=False)
    # An optimizer that runs on the trainers may mean anything by these names.
    return {name: float(n) for name, n in named.items() if isinstance(n, Real | torch.Tensor)}


def _is_pytorchs(function: Any) -> bool:
    """With all that it wraps. Its name proves nothing, since `functools.wraps` copies that."""
    if function is None:
        return True
    file = Path(function.__code__.co_filename) if inspect.isfunction(function) else Path()
    is_inside = file.is_relative_to(Path(torch.__file__).parent)
    return is_inside and _is_pytorchs(getattr(function, "__wrapped__", None))


def _kind_of(optimizer: Optimizer) -> type | None:
    """The class whose maths it has. A subclass may have a constructor of its own."""
    for kind in type(optimizer).__mro__:
        if kind in _RULES:
            return kind
        # PyTorch gives every class a `step` that wraps the one that it has inherited.
        own = {name for name in vars(kind) if not name.startswith("__")} - {"step", "_abc_impl"}
        if own or not _is_pytorchs(vars(kind).get("step")):
            return None
    return None


def why_pservers_cannot_run(optimizer: Optimizer) -> str:
    """Empty if they can."""
    name = type(optimizer).__name__
    if _kind_of(optimizer) is None:
        return f"pservers do not have the maths of {name}"
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return f"{name} is differentiable"
    return ""


def takes_sparse_gradients(optimizer: Optimizer, group: Mapping[str, Any]) -> bool:
    kinds = torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam
    needs_dense = any(map(group.get, ("weight_decay", "momentum", "fused")))
    return isinstance(optimizer, kinds) and not needs_dense


def gets_sparse_gradient(optimizer: Optimizer, group: Mapping[str, Any], *, is_dense: bool) -> bool:
    """For a table whose gradient in plain PyTorch `is_dense` or not.

    PyTorch's optimizers do the same maths on either kind. A script's own may not.
    """
    is_stock = _kind_of(optimizer) is not None or type(optimizer).__module__.startswith(_STOCK)
    if is_stock or isinstance(optimizer, torch.optim.SparseAdam):
        return takes_sparse_gradients(optimizer, group)
    return not is_dense


def needs_dense_gradient(reader: FrameType) -> bool:
    """Whether it is the step of such an optimizer of PyTorch's, which a script's own may call."""
    if not reader.f_globals.get("__name__", "").startswith(_STOCK):
        return False
    optimizer, group = reader.f_locals.get("self"), reader.f_locals.get("group", {})
    is_step = isinstance(optimizer, Optimizer) and reader.f_code.co_name != "zero_grad"
    return is_step and not takes_sparse_gradients(optimizer, group)


def is_lazy(optimizer: Optimizer, group: Mapping[str, Any]) -> bool:
    """Whether it moves only the rows that have a gradient."""
    return _kind_of(optimizer) is not None and takes_sparse_gradients(optimizer, group)


class Group:
    """One of an optimizer's `param_groups`."""

    def __init__(self, optimizer: Optimizer, position: int, number: int) -> None:
        self.kind = _kind_of(optimizer) or type(optimizer)
        self.optimizer, self.position, self.number = optimizer, position, number
        self.first = dict(self.options)
        self._left_out: set[str] = set()

    @property
    def options(self) -> dict[str, Any]:
        """Loading a state replaces the dict."""
        options: dict[str, Any] = self.optimizer.param_groups[self.position]
        return options

    def uses(self, name: str) -> bool:
        if not self.first[name]:
            self._left_out.add(name)
        return name not in self._left_out

    def setting(self, program: Description, name: str) -> Value:
        return program.setting(f"{name}.{self.number}")

    def check_is_lazy(self, table: Value) -> None:
        moving = [name for name in ("momentum", "weight_decay") if self.first.get(name)]
        if moving or self.kind not in (
            torch.optim.SGD,
            torch.optim.Adagrad,
            torch.optim.SparseAdam,
        ):
            name = " with ".join([self.kind.__name__, *moving[:1]])
            raise BadInput(
                f"{name} would touch every key of the hashed table {table.name!r} in every step; "
                "use SparseAdam, Adagrad or plain SGD, or give the table an optimizer of its own"
            )

    def describe(self, program: Description, parameter: Value, gradient: Value) -> dict[str, Value]:
        """Returns the optimizer's state, under PyTorch's keys."""
        update = _Update(program, self, parameter)
        _RULES[self.kind](
            update, program.affine(gradient, -1) if self.first.get("maximize") else gradient
        )
        return update.state

    def why_outgrown(self) -> str:
        """Empty while the pservers' ops can follow its options."""
        options = self.options
        changed = [name for name in _FIXED if options.get(name) != self.first.get(name)]
        changed += [name for name in self._left_out if options[name]]
        return f"its {changed[0]} has changed since the plan was made" if changed else ""

    def settings(self) -> dict[str, float]:
        return {f"{name}.{self.number}": n for name, n in _settings_of(self.options).items()}


class _Update:
    """One parameter's, while it is being written."""

    def __init__(self, program: Description, group: Group, parameter: Value) -> None:
        self.program, self.group, self.parameter = program, group, parameter
        self.state: dict[str, Value] = {}

    def setting(self, name: str) -> Value:
        return self.group.setting(self.program, name)

    def tensor(self, key: str, start: float = 0) -> Value:
        self.state[key] = self.program.state(self.parameter, key, start)
        return self.state[key]

    def step(self) -> Value:
        """This step's number, from 1, among those in which the parameter had a gradient."""
        count = self.state["step"] = self.program.counter(self.parameter, "step", 0, "float64")
        return self.program.affine(count, 1, 1, out=count)

    def with_decay(self, gradient: Value) -> Value:
        if not self.group.uses("weight_decay"):
            return gradient
        decay = self.program.times(self.parameter, self.setting("weight_decay"))
        return self.program.add(decay, gradient)

    def apply(
        self,
        op: str,
        gradient: Value,
        rate: Value | None = None,
        updated: Mapping[str, Value] | None = None,
        read: Mapping[str, Value] | None = None,
        **attributes: Any,
    ) -> None:
        written = {"Param": self.parameter, **(updated or {})}
        inputs: Slots = {**written, **(read or {})}
        inputs |= {"Grad": gradient, "LearningRate": rate or self.setting("lr")}
        if "step" in self.state:
            inputs["Counter"] = self.state["step"]
        self.program.op(op, inputs, {f"{k}Out": v for k, v in written.items()}, **attributes)


def _sgd(update: _Update, gradient: Value) -> None:
    program, group = update.program, update.group
    direction = gradient = update.with_decay(gradient)
    if group.uses("momentum"):
        momentum, added = update.setting("momentum"), gradient
        if group.uses("dampening"):
            # The first gradient is taken whole.
            is_later = program.compute("sign", program.affine(update.step(), 1, -1))
            loss = program.times(is_later, update.setting("dampening"))
            added = program.times(gradient, program.affine(loss, -1, 1))
        buffer = update.tensor("momentum_buffer")
        direction = program.add(program.times(buffer, momentum), added, out=buffer)
        if group.first["nesterov"]:
            direction = program.add(program.times(buffer, momentum), gradient)
    update.apply("sgd", direction)


def _adam_inputs(update: _Update) -> dict[str, Value]:
    # Not running products, since a scheduler may change the betas.
    step, inputs = update.step(), {}
    for n in (1, 2):
        beta = inputs[f"Beta{n}Tensor"] = update.setting(f"beta{n}")
        inputs[f"Beta{n}Pow"] = update.program.compute("elementwise_pow", beta, step)
    return inputs


def _moments(update: _Update) -> dict[str, Value]:
    return {"Moment1": update.tensor("exp_avg"), "Moment2": update.tensor("exp_avg_sq")}


def _adam(update: _Update, gradient: Value) -> None:
    program, options, parameter = update.program, update.group.first, update.parameter
    gradient = program.dense(gradient, parameter)
    if options.get("decoupled_weight_decay") or update.group.kind is torch.optim.AdamW:
        decay = program.times(update.setting("lr"), update.setting("weight_decay"))
        program.times(parameter, program.affine(decay, -1, 1), out=parameter)
    else:
        gradient = update.with_decay(gradient)
    read, moments = _adam_inputs(update), _moments(update)
    if amsgrad := bool(options["amsgrad"]):
        moments["Moment2Max"] = update.tensor("max_exp_avg_sq")
    epsilon = float(options["eps"])
    update.apply("adam", gradient, None, moments, read, epsilon=epsilon, amsgrad=amsgrad)


def _sparse_adam(update: _Update, gradient: Value) -> None:
    program, read = update.program, _adam_inputs(update)
    # The op multiplies epsilon by this root, as Adam does and SparseAdam does not.
    inverse_root = program.compute("rsqrt", program.affine(read["Beta2Pow"], -1, 1))
    read["EpsilonTensor"] = program.affine(inverse_root, update.group.first["eps"])
    update.apply("adam", gradient, None, _moments(update), read, lazy_mode=True)


def _adagrad(update: _Update, gradient: Value) -> None:
    program, options = update.program, update.group.first
    slowing = program.times(program.affine(update.step(), 1, -1), update.setting("lr_decay"))
    rate = program.over(update.setting("lr"), program.affine(slowing, 1, 1))
    # PyTorch takes it from the optimizer, whatever the group says.
    start = update.group.optimizer.defaults["initial_accumulator_value"]
    sums = {"Moment": update.tensor("sum", start)}
    update.apply("adagrad", update.with_decay(gradient), rate, sums, epsilon=float(options["eps"]))


def _rmsprop(update: _Update, gradient: Value) -> None:
    program, group = update.program, update.group
    gradient = update.with_decay(program.dense(gradient, update.parameter))
    update.step()
    old = update.setting("alpha")
    new = program.affine(old, -1, 1)

    def average(key: str, value: Value) -> Value:
        mean = update.tensor(key)
        return program.add(program.times(mean, old), program.times(value, new), out=mean)

    variance = average("square_avg", program.compute("square", gradient))
    if group.first["centered"]:
        squared_mean = program.compute("square", average("grad_avg", gradient))
        variance = program.compute("elementwise_sub", variance, squared_mean)
    spread = program.affine(program.compute("sqrt", variance), 1, group.first["eps"])
    direction = program.over(gradient, spread)
    if group.uses("momentum"):
        buffer = update.tensor("momentum_buffer")
        kept = program.times(buffer, update.setting("momentum"))
        direction = program.add(kept, direction, out=buffer)
    update.apply("sgd", direction)


_RULES: dict[type, Callable[[_Update, Value], None]] = {
    torch.optim.SGD: _sgd,
    torch.optim.Adam: _adam,
    torch.optim.AdamW: _adam,
    torch.optim.SparseAdam: _sparse_adam,
    torch.optim.Adagrad: _adagrad,
    torch.optim.RMSprop: _rmsprop,
}
