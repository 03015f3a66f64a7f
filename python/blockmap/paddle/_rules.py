"""Paddle's optimizers, regularizers and clips, as ops for pservers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.regularizer import L1Decay, L2Decay

from .._errors import BadInput
from .._job.description import Description, Slots, Value
from ._tensors import HALF_TYPES, type_name

# For each option, its attribute. A group's entry of that name replaces it.
_OPTIONS = {
    name: f"_{name}"
    for name in (
        "beta1",
        "beta2",
        "centered",
        "epsilon",
        "lazy_mode",
        "momentum",
        "regularization_coeff",
        "regularization_method",
        "rescale_grad",
        "rho",
        "use_nesterov",
        "weight_decay",
    )
} | {"initial_accumulator_value": "initial_accumulator_value"}


_UNKNOWN = "unknown"
"""Stands before the class of a clip or a regularizer that pservers lack."""


def _clip_options(clip: Any) -> tuple[Any, ...] | None:
    if clip is None:
        return None
    if type(clip) is paddle.nn.ClipGradByValue:
        return "value", float(clip.min), float(clip.max)
    if type(clip) is paddle.nn.ClipGradByNorm:
        return "norm", float(clip.clip_norm)
    if type(clip) is paddle.nn.ClipGradByGlobalNorm:
        return "global norm", float(clip.clip_norm)
    return _UNKNOWN, type(clip).__name__


def _decay_options(regularizer: Any) -> tuple[str, Any] | None:
    if regularizer is None:
        return None
    if type(regularizer) not in (L1Decay, L2Decay):
        return _UNKNOWN, type(regularizer).__name__
    return type(regularizer).__name__, float(regularizer._coeff)


def _single(value: float) -> float:
    """Paddle's kernels take some options as float32, whatever the parameter's type."""
    return float(np.float32(value))


def groups_of(optimizer: Any) -> list[dict[str, Any]]:
    """An optimizer with a plain list of parameters has one."""
    groups = optimizer._param_groups
    return list(groups) if isinstance(groups[0], dict) else [{"params": groups}]


def parameters_of(optimizer: Any) -> list[Any]:
    return [tensor for group in groups_of(optimizer) for tensor in group["params"]]


def _optimizers_in(value: Any, path: str, depth: int = 2) -> dict[str, Any]:
    if isinstance(value, paddle.optimizer.Optimizer):
        return {path: value}
    if depth == 0 or not isinstance(value, dict | list | tuple):
        return {}
    found: dict[str, Any] = {}
    for number, each in enumerate(value.values() if isinstance(value, dict) else value):
        found |= _optimizers_in(each, f"{path}.{number}", depth - 1)
    return found


def nested_in(optimizer: Any) -> dict[str, Any]:
    """Those that it steps in turn, as LookAhead does, by their places among its attributes."""
    if type(optimizer) in _RULES:  # Each step asks, and their attributes may be long lists.
        return {}
    found = (_optimizers_in(each, name) for name, each in vars(optimizer).items())
    return {path: inner for each in found for path, inner in each.items()}


def with_nested(optimizer: Any) -> list[Any]:
    held = nested_in(optimizer).values()
    return [optimizer, *(each for inner in held for each in with_nested(inner))]


def has_own_method(optimizer: Any, name: str) -> bool:
    return getattr(type(optimizer), name) is not getattr(paddle.optimizer.Optimizer, name)


def _known_class(optimizer: Any) -> type | None:
    return next((kind for kind in type(optimizer).__mro__ if kind in _RULES), None)


def why_pservers_cannot_run(optimizer: Any) -> str:
    """Empty if they can. A subclass that only sets options is as good as its base."""
    name, known = type(optimizer).__name__, _known_class(optimizer)
    if known is None:
        return f"pservers do not have {name}"
    for kind in type(optimizer).__mro__:
        for key, value in {} if kind in known.__mro__ else vars(kind).items():
            if hasattr(value, "__get__") and not key.startswith("__"):
                return f"{name} has a method of its own, {key}"
    if replaced := [key for key in ("step", "minimize") if key in vars(optimizer)]:
        return f"the script has replaced {name}'s {replaced[0]}"
    return ""


def _why_not_with(options: Mapping[str, Any], first: Mapping[str, Any]) -> str:
    """`first` are the options that the plan has."""
    for name, value in options.items():
        if isinstance(value, tuple) and value[0] == _UNKNOWN:
            return f"pservers do not have its {name}, {value[1]}"
        if value != first.get(name):
            return f"its {name} has changed since the plan was made"
    if options.get("rescale_grad", 1) != 1:
        return "Paddle applies rescale_grad on a GPU, and ignores it on a CPU"
    return ""


class Group:
    """One of an optimizer's groups. Of its options, the plan follows only the rate."""

    def __init__(self, optimizer: Any, position: int, number: int) -> None:
        self.optimizer, self._position, self.number = optimizer, position, number
        self.kind = None if why_pservers_cannot_run(optimizer) else _known_class(optimizer)
        self.tensors = list(groups_of(optimizer)[position]["params"])
        self.options = self._options_now() if self.kind else {}
        self.own_options = {id(tensor): self._own_options_now(tensor) for tensor in self.tensors}
        self._first_reasons = {id(each): self._why_not_from_start(each) for each in self.tensors}
        self._constants: dict[str, float] = {}
        self._rates: dict[float, Value] = {}

    def _options_now(self) -> dict[str, Any]:
        optimizer = self.optimizer
        group, attributes = groups_of(optimizer)[self._position], vars(optimizer)
        # Each step of an optimizer with groups sets its attributes from these.
        defaults = optimizer._default_dict if isinstance(optimizer._param_groups[0], dict) else {}
        options: dict[str, Any] = {}
        for name, attribute in _OPTIONS.items():
            if attribute in attributes:
                value = group.get(name, defaults.get(name, attributes[attribute]))
                if callable(value):  # A regularizer, where AdamW takes a number.
                    options[name] = _UNKNOWN, type(value).__name__
                else:
                    options[name] = value if isinstance(value, bool | str) else float(value)
        return options | {
            "amsgrad": bool(attributes.get("_amsgrad")),
            "grad_clip": _clip_options(group.get("grad_clip", optimizer._grad_clip)),
            "regularization": _decay_options(optimizer.regularization),
        }

    def _own_options_now(self, tensor: Any) -> dict[str, Any]:
        return {
            "learning_rate": float(tensor.optimize_attr["learning_rate"]),
            "regularizer": _decay_options(tensor.regularizer),
            "need_clip": tensor.need_clip is not False,
        }

    def _why_not_from_start(self, tensor: Any) -> str:
        if (dtype := type_name(tensor.dtype)) in HALF_TYPES:
            return f"pservers do not compute in {dtype}"
        return _why_not_with(self.own_options[id(tensor)], self.own_options[id(tensor)])

    def reasons_for_trainers(
        self, tensors: Sequence[Any], known: Mapping[int, str]
    ) -> dict[int, str]:
        """Why pservers cannot update some of the `tensors` that it has now, by their ids."""
        common, reasons = _why_not_with(self._options_now(), self.options), {}
        for tensor in tensors:
            if (first := self.own_options.get(id(tensor))) is None:
                reasons[id(tensor)] = "it joined its group after the plan was made"
                continue
            why = known.get(id(tensor)) or common or self._first_reasons[id(tensor)]
            if not why and (now := self._own_options_now(tensor)) != first:
                why = _why_not_with(now, first)
            if why:
                reasons[id(tensor)] = why
        if reasons and (self.options["grad_clip"] or ("",))[0] == "global norm":
            shared = "it is clipped together with a parameter that trainers update"
            return dict.fromkeys(map(id, tensors), shared) | reasons
        return reasons

    def settings(self) -> dict[str, float]:
        return {f"learning_rate.{self.number}": float(self.optimizer.get_lr()), **self._constants}

    def check_is_lazy(self, tensor_id: int, table: Value) -> None:
        kind, options = self.kind, self.options | self.own_options[tensor_id]
        assert kind is not None
        is_adam = kind is paddle.optimizer.Adam
        if not is_adam and kind not in (paddle.optimizer.SGD, paddle.optimizer.Adagrad):
            detail = ""
        elif decay := options["regularizer"] or options["regularization"]:
            detail = f" with {decay[0]}"
        elif is_adam and (options["amsgrad"] or not options["lazy_mode"]):
            detail = " with amsgrad" if options["amsgrad"] else " without lazy_mode"
        else:
            return
        raise BadInput(
            f"{kind.__name__}{detail} would touch every key of the hashed table {table.name!r} in "
            "every step; use SGD, Adagrad or Adam(lazy_mode=True) without decay, or give the table "
            "an optimizer of its own"
        )

    def constant(self, program: Description, name: str, value: float) -> Value:
        self._constants[f"{name}.{self.number}"] = value
        return program.setting(f"{name}.{self.number}")

    def rate(self, program: Description, factor: float) -> Value:
        if factor not in self._rates:
            base = program.setting(f"learning_rate.{self.number}")
            self._rates[factor] = base if factor == 1 else program.affine(base, factor)
        return self._rates[factor]

    def _clipped(self, program: Description, gradients: dict[Value, Value]) -> dict[Value, Value]:
        if self.options["grad_clip"] is None or not gradients:
            return gradients
        kind, *limits = self.options["grad_clip"]
        if kind == "value":
            low, high = limits
            return {p: program.compute("clip", g, min=low, max=high) for p, g in gradients.items()}
        limit = self.constant(program, "clip_norm", limits[0])
        clipped: dict[Value, Value] = {}
        together = [{p: g} for p, g in gradients.items()] if kind == "norm" else [gradients]
        for some in together:
            largest = program.compute("elementwise_max", program.norm(some), limit)
            factor = program.over(limit, largest)
            clipped |= {p: program.times(g, factor) for p, g in some.items()}
        return clipped

    def describe(self, program: Description, values: Mapping[int, Value]) -> dict[int, Update]:
        """Both are by the tensor's id. `values` lacks those that stay with the trainers."""
        updates = {
            id(tensor): Update(program, self, tensor, values[id(tensor)])
            for tensor in self.tensors
            if id(tensor) in values
        }
        gradients = {each.value: program.gradient(each.value) for each in updates.values()}
        to_clip = [each.value for each in updates.values() if each.options["need_clip"]]
        gradients |= self._clipped(program, {value: gradients[value] for value in to_clip})
        for each in updates.values():
            assert self.kind is not None
            _RULES[self.kind](each, gradients[each.value])
        return updates


class Update:
    """One parameter's."""

    def __init__(self, program: Description, group: Group, tensor: Any, value: Value) -> None:
        self.program, self.group, self.tensor, self.value = program, group, tensor, value
        self.options = group.options | group.own_options[id(tensor)]
        self.state: dict[str, tuple[Value, float]] = {}
        """With its first value, under the name of Paddle's accumulator."""
        self.idle_state: list[str] = []
        """Accumulators that Paddle keeps and leaves at zero."""
        self.sparse_betas: dict[Value, float] = {}
        """By their power, if Adam has the maths for a sparse gradient."""

    def accumulator(self, name: str, start: float = 0) -> Value:
        self.state[name] = self.program.state(self.value, name, start), start
        return self.state[name][0]

    def power(self, name: str, start: float) -> Value:
        self.state[name] = self.program.counter(self.value, name, start, self.value.dtype), start
        return self.state[name][0]

    def regularized(self, gradient: Value) -> Value:
        decay = self.options["regularizer"] or self.options["regularization"]
        if decay is None:
            return gradient
        base = self.program.compute("sign", self.value) if decay[0] == "L1Decay" else self.value
        return self.program.add(self.program.affine(base, decay[1]), gradient)

    def apply(
        self,
        op: str,
        gradient: Value,
        updated: Mapping[str, Value],
        read: Mapping[str, Value] | None = None,
        **attributes: Any,
    ) -> None:
        written = {"Param": self.value, **updated}
        rate = self.group.rate(self.program, self.options["learning_rate"])
        inputs: Slots = {**written, **(read or {}), "Grad": gradient, "LearningRate": rate}
        self.program.op(op, inputs, {f"{k}Out": v for k, v in written.items()}, **attributes)


def _sgd(update: Update, gradient: Value) -> None:
    update.apply("sgd", update.regularized(gradient), {})


def _momentum(update: Update, gradient: Value) -> None:
    options = update.options
    # The op itself applies an L2 decay.
    method, decay = options["regularization_method"], options["regularization_coeff"]
    own = options["regularizer"]
    if own is not None and own[0] == "L2Decay":
        method, decay = "l2_decay", own[1]
    else:
        gradient = update.regularized(gradient)
        method = method if own is None else ""
    update.apply(
        "momentum",
        gradient,
        {"Velocity": update.accumulator("velocity")},
        mu=_single(options["momentum"]),
        use_nesterov=bool(options["use_nesterov"]),
        regularization_method=method,
        regularization_coeff=_single(decay),
    )


def _adam(update: Update, gradient: Value) -> None:
    options, optimizer = update.options, update.group.optimizer
    state, read = {}, {}
    for n in (1, 2):
        beta = options[f"beta{n}"]
        state[f"Moment{n}"] = update.accumulator(f"moment{n}")
        state[f"Beta{n}Pow"] = update.power(f"beta{n}_pow_acc", beta)
        if update.value.dtype == "float64":  # An attribute advances the power in float32.
            read[f"Beta{n}Tensor"] = update.group.constant(update.program, f"beta{n}", beta)
    if options["amsgrad"]:
        state["Moment2Max"] = update.accumulator("moment2_max")
    attributes = {
        "beta1": _single(options["beta1"]),
        "beta2": _single(options["beta2"]),
        "epsilon": options["epsilon"],
        "amsgrad": options["amsgrad"],
        "lazy_mode": bool(options["lazy_mode"]),
    }
    if is_adamw := update.group.kind is paddle.optimizer.AdamW:
        decays, ratio = optimizer._apply_decay_param_fun, optimizer._lr_ratio
        attributes["coeff"] = _single(options["weight_decay"])
        attributes["with_decay"] = decays is None or bool(decays(update.tensor.name))
        attributes["lr_ratio"] = 1.0 if ratio is None else float(ratio(update.tensor))
    gradient = update.regularized(gradient)
    if gradient.by_rows:
        update.sparse_betas = {state[f"Beta{n}Pow"]: options[f"beta{n}"] for n in (1, 2)}
    update.apply("adamw" if is_adamw else "adam", gradient, state, read, **attributes)


def _adagrad(update: Update, gradient: Value) -> None:
    sums = {"Moment": update.accumulator("moment", update.options["initial_accumulator_value"])}
    epsilon = _single(update.options["epsilon"])
    update.apply("adagrad", update.regularized(gradient), sums, epsilon=epsilon)


def _rmsprop(update: Update, gradient: Value) -> None:
    options = update.options
    state = {
        "Moment": update.accumulator("momentum"),
        "MeanSquare": update.accumulator("mean_square"),
    }
    if options["centered"]:
        state["MeanGrad"] = update.accumulator("mean_grad")
    else:
        update.idle_state.append("mean_grad")
    update.apply(
        "rmsprop",
        update.regularized(gradient),
        state,
        epsilon=_single(options["epsilon"]),
        decay=_single(options["rho"]),
        momentum=_single(options["momentum"]),
        centered=bool(options["centered"]),
    )


_RULES: dict[type, Callable[[Update, Value], None]] = {
    paddle.optimizer.SGD: _sgd,
    paddle.optimizer.Momentum: _momentum,
    paddle.optimizer.Adam: _adam,
    paddle.optimizer.AdamW: _adam,
    paddle.optimizer.Adagrad: _adagrad,
    paddle.optimizer.RMSProp: _rmsprop,
}
