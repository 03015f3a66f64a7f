"""What an optimizer on the trainers has saved, made fit for a model that has changed since."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import optim

from .._job.continuation import Continuation
from .._job.description import Value
from ._tensors import list_tensors, map_tensors

# Each element's state starts as zero, but for Adagrad's sum. Another must show its own.
_MAY_GROW = (
    *(optim.SGD, optim.ASGD, optim.Adagrad, optim.Adadelta, optim.RMSprop),
    *(optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.SparseAdam),
)


def _grown(value: Value, kept_elements: int, first: float, state: torch.Tensor) -> torch.Tensor:
    if state.dim() == 0 or len(state) * math.prod(value.shape[1:]) != kept_elements:
        return state
    state = state.to_dense()
    return torch.cat(
        [state, state.new_full((value.shape[0] - len(state), *state.shape[1:]), first)]
    )


def _merged(saved: Any, fresh: Any) -> Any:
    """Each saved tensor becomes the first part of the fresh one, or else it raises ValueError."""
    if isinstance(saved, Mapping) and isinstance(fresh, Mapping):
        return {key: _merged(each, fresh.get(key)) for key, each in saved.items()}
    if isinstance(saved, list | tuple) and isinstance(fresh, list | tuple):
        return type(saved)(_merged(*pair) for pair in zip(saved, fresh, strict=True))
    if not any(each.dim() for each in list_tensors(saved)):
        return saved
    if not (isinstance(saved, torch.Tensor) and isinstance(fresh, torch.Tensor)):
        raise ValueError
    if any(old > new for old, new in zip(saved.shape, fresh.shape, strict=True)):
        raise ValueError
    merged = fresh.detach().to_dense().to(saved.device, saved.dtype, copy=True)
    merged[tuple(map(slice, saved.shape))] = saved.to_dense()
    return merged


def _warn(text: str) -> None:
    warnings.warn(f"{text}, so it starts afresh", stacklevel=1)


def carried_over(
    optimizer: optim.Optimizer,
    values: Sequence[Value],
    saved: Sequence[Mapping[str, Any]],
    changed: Continuation,
    fresh_state: Callable[[Value], Any],
) -> dict[str, Any]:
    """`values` are the optimizer's parameters now, and `saved` is of all the earlier optimizers."""
    kind, by_name = type(optimizer).__name__, {each.name: each for each in values}
    first = optimizer.defaults.get("initial_accumulator_value", 0)
    state: dict[str, Any] = {"parameters": {}}
    for each in (each for each in saved if each and each.get("class", kind) == kind):
        # These number their parameters, or join them in one vector, so all must be the same.
        if "state_dict" in each or isinstance(optimizer, optim.LBFGS):
            names = [
                changed.new_names.get(n) for n in each.get("names", each.get("parameters", ()))
            ]
            if names != list(by_name) or not all(map(changed.is_kept_whole, values)):
                _warn(f"the state of {kind} cannot follow the changes of the model")
                continue
            if "state_dict" in each:
                return dict(each)
        state.setdefault("others", each.get("others", {}))
        for old, entry in each.get("parameters", {}).items():
            if (value := by_name.get(changed.new_names.get(old, ""))) is None:
                continue
            if changed.is_kept_whole(value):
                state["parameters"][value.name] = entry
            elif type(optimizer) in _MAY_GROW:
                grow = functools.partial(_grown, value, changed.kept_elements(value.name), first)
                state["parameters"][value.name] = map_tensors(grow, entry)
            elif entry:
                try:
                    state["parameters"][value.name] = _merged(entry, fresh_state(value))
                except ValueError:
                    _warn(f"the state that {kind} has for {value.name!r} cannot grow with it")
    return state
