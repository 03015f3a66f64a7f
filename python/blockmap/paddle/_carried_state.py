"""What an optimizer on the trainers has saved, made fit for a model that has changed since."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import Any

import paddle

from .._job.continuation import Continuation


def _grown(state: Any, kept_elements: int, shape: list[int], rest: Any = None) -> Any:
    """State that has a row for each of its parameter's gets zeros, or those of `rest`."""
    if kept_elements == math.prod(shape) or state.shape[1:] != shape[1:]:
        return state
    if math.prod(state.shape) != kept_elements:
        return state
    rows = state.shape[0]
    new = paddle.zeros([shape[0] - rows, *shape[1:]]) if rest is None else rest[rows:].detach()
    return paddle.concat([state, new.astype(state.dtype)])


def _carried_state(
    state: Mapping[str, Any], changed: Continuation, tensors: Mapping[str, Any], *, is_same: bool
) -> dict[str, Any]:
    names = {old: new for old, new in changed.new_names.items() if new in tensors}

    def fitted(old: str, values: Any, rest: Any = None) -> Any:
        return _grown(values, changed.kept_elements(names[old]), tensors[names[old]].shape, rest)

    carried = {
        "master_weights": {
            names[old]: fitted(old, values, tensors[names[old]])
            for old, values in state["master_weights"].items()
            if old in names
        },
        "accumulators": [
            (kind, names[old], is_of_master, fitted(old, values))
            for kind, old, is_of_master, values in state["accumulators"]
            if old in names
        ],
        "nested": {
            name: _carried_state(each, changed, tensors, is_same=is_same)
            for name, each in state["nested"].items()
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


def carried_over(
    saved: Mapping[str, Any], changed: Continuation, tensors: Mapping[str, Any]
) -> dict[str, Any]:
    """`saved` is a routing's, and `tensors` are that optimizer's parameters now, by their names."""
    if not saved:
        return {}
    now = [name for old in saved["parameters"] if (name := changed.new_names.get(old)) in tensors]
    is_same = now == saved["parameters"] and all(
        changed.new_names.get(name) == name and changed.kept_elements(name) == math.prod(each.shape)
        for name, each in tensors.items()
    )
    state = _carried_state(saved["state"], changed, tensors, is_same=is_same)
    return {**saved, "parameters": now, "state": state}
