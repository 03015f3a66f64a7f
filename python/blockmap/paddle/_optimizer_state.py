"""An optimizer's `state_dict`, from and to the pservers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from .._errors import BadInput
from .._job.description import Value
from ._rules import Update
from ._tensors import CPU, to_array


def _stem(update: Update, accumulator: str) -> str:
    """Paddle's key, less the number that makes it unique in a process."""
    parts = (update.tensor.name, update.group.optimizer._name, accumulator)
    return "_".join(part for part in parts if part is not None)


def read_state(read: Callable[[Value], NDArray[Any]], updates: Iterable[Update]) -> dict[str, Any]:
    arrays = {}
    for update in updates:
        for name, (value, _) in update.state.items():
            arrays[f"{_stem(update, name)}_0"] = read(value)
        for name in update.idle_state:
            arrays[f"{_stem(update, name)}_0"] = np.zeros(update.value.shape, update.value.dtype)
    return {
        key: paddle.Tensor(value=array, place=CPU, zero_copy=True, name=key)
        for key, array in arrays.items()
    }


def writes_of(
    state: Mapping[str, Any], updates: Iterable[Update], *, is_complete: bool
) -> dict[Value, NDArray[Any]]:
    """If `state` `is_complete`, only a frozen parameter may lack its part, which then restarts."""
    by_stem = {key.rpartition("_")[0]: values for key, values in state.items()}
    writes = {}
    for update in updates:
        for name, (value, start) in update.state.items():
            stem = _stem(update, name)
            if stem in by_stem:
                found = to_array(by_stem[stem])
                if found.size != math.prod(value.shape):
                    raise BadInput(f"the state's '{stem}_0' is of another model")
                writes[value] = found.reshape(value.shape)
            elif is_complete and update.tensor.stop_gradient:
                writes[value] = np.broadcast_to(start, value.shape)
            elif is_complete:
                raise BadInput(
                    f"the state has no '{stem}_0'; Paddle numbers layers as they are made, so "
                    "make them in the order in which the saving script did"
                )
    return writes
