"""The optimizer state in an export, on its way to the pservers.

An export names each tensor of state after its parameter, as in `linear.weight@exp_avg`. Here a
parameter's state goes by the rest of those names, so that it can be loaded under another name.
"""

from __future__ import annotations

import json
import math
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from numpy.typing import NDArray

from .._plan import Plan
from .description import Value
from .served import Rows, Served

KEYS = "@keys"
"""Follows a hashed table's name, in an export and in a `state_dict`."""

State = dict[str, NDArray[Any] | Rows]

# By the id of a parameter whose optimizer has yet to be wrapped. Tensors do not compare as keys.
_waiting: dict[int, tuple[object, State]] = {}


def state_in(tensors: Mapping[str, Any], name: str, to_array: Callable[[Any], Any]) -> State:
    state: State = {}
    keys = to_array(tensors[name + KEYS]) if name + KEYS in tensors else None
    for key, tensor in tensors.items():
        if key.startswith(f"{name}@") and key != name + KEYS:
            values = to_array(tensor)
            is_by_key = keys is not None and values.ndim == 2
            state[key.removeprefix(name)] = Rows(keys, values) if is_by_key else values  # type: ignore[arg-type]
    return state


def keep_for(parameter: Any, state: State) -> None:
    key = id(parameter)
    _waiting.pop(key, None)
    if state:
        _waiting[key] = weakref.ref(parameter, lambda _: _waiting.pop(key, None)), state


def take_from(parameter: Any) -> State:
    return _waiting.pop(id(parameter), (None, {}))[1]


def _fits(given: NDArray[Any] | Rows, value: Value, width_of_a_key: int | None) -> bool:
    if isinstance(given, Rows):
        return given.values.shape == (len(given.ids), width_of_a_key)
    return given.size == math.prod(value.shape)


def state_in_plan(plan: Plan) -> dict[str, dict[str, Value]]:
    """By the name of a parameter, and then by the rest of its own."""
    held: dict[str, dict[str, Value]] = {}
    for entry in json.loads(plan.files["block_map.json"])["persistables"]:
        if entry["class"] in ("state", "replicated"):
            owner, mark, rest = entry["name"].partition("@")
            value = Value(entry["name"], tuple(entry["shape"]), entry["dtype"])
            held.setdefault(owner, {})[mark + rest] = value
    return held


def writes_of(states: Mapping[Served, State], plan: Plan) -> dict[Value, NDArray[Any] | Rows]:
    """Another optimizer's state means nothing to this job's, which then starts afresh."""
    writes: dict[Value, NDArray[Any] | Rows] = {}
    if not any(states.values()):
        return writes
    held = state_in_plan(plan)
    for served, state in states.items():
        values = held.get(served.value.name, {})
        if state.keys() == values.keys() and all(
            _fits(state[key], value, served.state_width) for key, value in values.items()
        ):
            for key, given in state.items():
                shape = values[key].shape
                writes[values[key]] = given if isinstance(given, Rows) else given.reshape(shape)
        elif state and values:
            warnings.warn(
                "the export has the state of another optimizer, so this job's starts afresh",
                stacklevel=1,
            )
    return writes
