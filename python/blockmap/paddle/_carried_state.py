"""What an optimizer on the trainers has saved, made fit for a model that has changed since."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import paddle

from .._job.continuation import Continuation

# The state of each element starts as zero. Of another optimizer's we cannot know.
_MAY_GROW = ("SGD", "Momentum", "Adam", "AdamW", "Adamax", "Adadelta", "RMSProp", "Lamb")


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
            (kind, names[old], is_of_master, values if "_pow_" in kind else fitted(old, values))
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


def _joined(states: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Each has some of the parameters. What belongs to none comes from the first."""
    return {
        **states[0],
        "master_weights": {k: v for each in states for k, v in each["master_weights"].items()},
        "accumulators": [entry for each in states for entry in each["accumulators"]],
    }


def carried_over(
    kind: str, saved: Sequence[Mapping[str, Any]], changed: Continuation, tensors: Mapping[str, Any]
) -> dict[str, Any]:
    """`saved` is of all the earlier routings, and `tensors` are this optimizer's parameters now."""
    grown = [k for k, v in tensors.items() if 0 < changed.kept_elements(k) < math.prod(v.shape)]
    kept = {k: v for k, v in tensors.items() if k not in grown or kind in _MAY_GROW}
    names, states = [], []
    for each in (each for each in saved if each.get("class") == kind):
        new_names = [changed.new_names.get(old) for old in each["parameters"]]
        for name in (name for name in grown if name in new_names and name not in kept):
            message = f"the state that {kind} has for {name!r} cannot grow with it"
            warnings.warn(f"{message}, so it starts afresh", stacklevel=1)
        if now := [name for name in new_names if name in kept]:
            is_same = now == each["parameters"] and not grown
            is_same &= all(changed.new_names.get(name) == name for name in tensors)
            names += now
            states.append(_carried_state(each["state"], changed, kept, is_same=is_same))
    return {"class": kind, "parameters": names, "state": _joined(states)} if states else {}
