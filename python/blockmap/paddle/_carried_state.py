"""What an optimizer on the trainers has saved, made fit for a model that has changed since."""

from __future__ import annotations

import collections
import contextlib
import copy
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import paddle
from paddle.base.layer_helper import LayerHelper

from .._job.continuation import Continuation
from ._rules import nested_in


def _fresh_accumulators(optimizer: Any, tensor: Any) -> dict[str, Any]:
    """By their kinds, as the optimizer would make them for the parameter. Empty if it cannot."""
    trial = copy.copy(optimizer)
    trial._accumulators, trial._accumulators_holder = collections.defaultdict(dict), {}
    trial._master_weights, trial._opti_name_list = {}, []
    trial._already_create_accumulator = trial._already_create_accumulater = set()
    trial.helper = LayerHelper(type(optimizer).__name__)
    with paddle.no_grad(), paddle.utils.unique_name.guard(), contextlib.suppress(Exception):
        stand_in = paddle.create_parameter(
            tensor.shape, tensor.dtype, default_initializer=paddle.nn.initializer.Constant()
        )
        trial._create_accumulators(paddle.base.default_main_program().global_block(), [stand_in])
    return {kind: each for kind, held in trial._accumulators.items() for each in held.values()}


def _merged(saved: Any, fresh: Any) -> Any:
    """`saved` as the first part of `fresh`. None if it is no such part."""
    if math.prod(saved.shape) == 1 and (fresh is None or math.prod(fresh.shape) == 1):
        return saved
    if fresh is None or len(fresh.shape) != len(saved.shape):
        return None
    if any(old > new for old, new in zip(saved.shape, fresh.shape, strict=True)):
        return None
    merged = fresh.detach().astype(saved.dtype).clone()
    merged[tuple(slice(0, size) for size in saved.shape)] = saved
    return merged


def _grown_accumulators(optimizer: Any, name: str, tensor: Any, saved: list[Any]) -> list[Any]:
    """`saved` are those of the parameter, each with its values last."""
    fresh = _fresh_accumulators(optimizer, tensor) if saved else {}
    grown = [(*each[:-1], _merged(each[-1], fresh.get(each[0]))) for each in saved]
    if all(each[-1] is not None for each in grown):
        return grown
    message = f"the state that {type(optimizer).__name__} has for {name!r} cannot grow with it"
    warnings.warn(f"{message}, so it starts afresh", stacklevel=1)
    return []


def _grown_among(tensors: Mapping[str, Any], changed: Continuation) -> list[str]:
    return [k for k, v in tensors.items() if 0 < changed.kept_elements(k) < math.prod(v.shape)]


def _carried_state(
    optimizer: Any,
    state: Mapping[str, Any],
    changed: Continuation,
    tensors: Mapping[str, Any],
    *,
    is_same: bool,
) -> dict[str, Any]:
    names = {old: new for old, new in changed.new_names.items() if new in tensors}
    grown, nested = _grown_among(tensors, changed), nested_in(optimizer)
    renamed = [
        (kind, names[old], *rest) for kind, old, *rest in state["accumulators"] if old in names
    ]
    accumulators = [each for each in renamed if each[1] not in grown]
    for name in grown:
        own = [each for each in renamed if each[1] == name]
        accumulators += _grown_accumulators(optimizer, name, tensors[name], own)
    carried = {
        "master_weights": {
            names[old]: _merged(values, tensors[names[old]]) if names[old] in grown else values
            for old, values in state["master_weights"].items()
            if old in names
        },
        "accumulators": accumulators,
        "nested": {
            name: _carried_state(nested[name], each, changed, tensors, is_same=is_same)
            for name, each in state["nested"].items()
            if name in nested
        },
    }
    if is_same:
        return {**state, **carried}
    if state["attributes"] or state["state_dict"] is not None:
        warnings.warn(
            "an optimizer keeps state in attributes of its own, which cannot follow the changes of "
            "the model, so those start afresh",
            stacklevel=1,
        )
    return carried | {"loaded": {}, "attributes": {}, "state_dict": None}


def _joined(states: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Each has some of the parameters. What belongs to none comes from the first."""
    return {
        **states[0],
        "master_weights": {k: v for each in states for k, v in each["master_weights"].items()},
        "accumulators": [entry for each in states for entry in each["accumulators"]],
    }


def carried_over(
    optimizer: Any,
    saved: Sequence[Mapping[str, Any]],
    changed: Continuation,
    tensors: Mapping[str, Any],
) -> dict[str, Any]:
    """`saved` is of all the earlier routings, and `tensors` are this optimizer's parameters now."""
    kind, grown = type(optimizer).__name__, _grown_among(tensors, changed)
    names, states = [], []
    for each in (each for each in saved if each.get("class") == kind):
        new_names = [changed.new_names.get(old) for old in each["parameters"]]
        if now := [name for name in new_names if name in tensors]:
            is_same = now == each["parameters"] and not grown
            is_same &= all(changed.new_names.get(name) == name for name in tensors)
            names += now
            states.append(
                _carried_state(optimizer, each["state"], changed, tensors, is_same=is_same)
            )
    return {"class": kind, "parameters": names, "state": _joined(states)} if states else {}
