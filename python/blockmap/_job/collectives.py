"""What all trainers do together, between steps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from .._errors import BadInput
from .place import find_place
from .session import Session


def _meet(purpose: str, reduction: str, values: Any) -> None:
    if Session.current is not None:
        Session.current.meet(purpose, reduction, values)
    elif find_place().trainers > 1:
        raise BadInput(
            f"{purpose} goes through the pservers, so it comes after the optimizer is wrapped and "
            "before it is closed"
        )


def barrier() -> None:
    """Waits for every trainer that has not finished. Those with more data go on meanwhile."""
    _meet("barrier()", "sum", np.empty(0))


def _as_array(value: Any) -> Any:
    # Tensors of either framework, on any device and in any type.
    array = np.asarray(value.tolist() if hasattr(value, "tolist") else value)
    if array.dtype.kind not in "biuf":
        raise BadInput(f"all_reduce() takes numbers, not {value!r}")
    return array.astype("float64")


def all_reduce(values: Any, op: Literal["sum", "mean", "min", "max"] = "sum") -> Any:
    """Combines all trainers' `values` in float64, and gives each the same result.

    A number gives a float, a sequence or a tensor a NumPy array, and a dict of those a dict. There
    may be 65,000 numbers in all. It waits as `barrier` does.
    """
    if op not in ("sum", "mean", "min", "max"):
        raise BadInput(f"op must be 'sum', 'mean', 'min' or 'max', not {op!r}")
    is_dict = isinstance(values, Mapping)
    named = {k: _as_array(v) for k, v in (values if is_dict else {"": values}).items()}
    names = sorted(named, key=repr)
    # The last counts the trainers, of whom some may have finished.
    flat = np.concatenate([*(named[name].reshape(-1) for name in names), np.ones(1)])
    purpose = f"all_reduce({', '.join(map(str, names))}, op={op!r})".replace("(, ", "(")
    _meet(purpose, "sum" if op == "mean" else op, flat)
    if op == "mean":
        flat /= flat[-1]
    start = 0
    for name in names:
        piece = flat[start : (start := start + named[name].size)].reshape(named[name].shape)
        named[name] = piece if piece.ndim > 0 else float(piece)
    return named if is_dict else named[""]
