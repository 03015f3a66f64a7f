"""What the pservers hold of an optimizer's `state_dict`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from .._errors import BadInput
from .._job.description import Value
from .._job.replica import Replica, Writes
from .._job.served import Rows, Served
from ._rules import Update
from ._tensors import CPU, to_array

_KEYS = "keys"
"""A hashed table's state has them, and a row of each tensor for each."""


class ServedState:
    """One parameter's. Its parts go by the optimizer's names for its accumulators."""

    def __init__(
        self, tensor: Any, served: Served, values: Mapping[str, Value], first: Mapping[str, float]
    ) -> None:
        """`first` has the values that parts start with. One that `values` lacks stays so."""
        self.tensor, self._served, self._values, self._first = tensor, served, values, first

    @classmethod
    def of_update(cls, update: Update, served: Served) -> ServedState:
        name = update.group.optimizer._name
        prefix = "" if name is None else f"{name}_"
        values = {prefix + kind: value for kind, (value, _) in update.state.items()}
        first = {prefix + kind: start for kind, (_, start) in update.state.items()}
        idle = {prefix + kind: 0.0 for kind in update.idle_state}
        return cls(update.tensor, served, values, first | idle)

    @classmethod
    def of_own_optimizer(cls, weight: Any, replica: Replica) -> ServedState:
        values = {f"own_{kind}": each for kind, each in replica.state_of(weight.table).items()}
        return cls(weight, weight.table, values, {})

    def _is_by_key(self, value: Value) -> bool:
        return self._served.state_width is not None and len(value.shape) == 2

    def _stem(self, kind: str) -> str:
        """Paddle's key, less the number that makes it unique in a process."""
        return f"{self.tensor.name}_{kind}"

    def accumulators(
        self, replica: Replica, read: Callable[[Value], NDArray[Any]]
    ) -> dict[str, NDArray[Any]]:
        own = self._served.value
        idle = self._first.keys() - self._values.keys()
        arrays: dict[str, NDArray[Any]] = {kind: np.zeros(own.shape, own.dtype) for kind in idle}
        if any(map(self._is_by_key, self._values.values())):
            arrays[_KEYS] = np.array(replica.read_keys(own))
        for kind, value in self._values.items():
            if self._is_by_key(value):
                rows = replica.read_keyed_state(value, len(arrays[_KEYS]))
                arrays[kind] = np.array(rows[:, : self._served.state_width])
            else:
                arrays[kind] = read(value)
        return arrays

    def entries(self, accumulators: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
        """As a `state_dict` has them."""
        arrays = {f"{self._stem(kind)}_0": array for kind, array in accumulators.items()}
        return {
            key: paddle.Tensor(value=array, place=CPU, zero_copy=True, name=key)
            for key, array in arrays.items()
        }

    def _shaped(self, stem: str, value: Value, by_stem: Mapping[str, Any]) -> NDArray[Any] | Rows:
        found = to_array(by_stem[stem])
        if self._is_by_key(value):
            keys = to_array(by_stem.get(self._stem(_KEYS), ()))
            if found.shape != (len(keys), self._served.state_width):
                raise BadInput(f"the state's '{stem}_0' lacks its keys, or is of another model")
            return Rows(keys, found)
        if found.size != math.prod(value.shape):
            raise BadInput(f"the state's '{stem}_0' is of another model")
        return found.reshape(value.shape)

    def writes(self, by_stem: Mapping[str, Any], *, is_complete: bool) -> Writes:
        """If the state `is_complete`, only a frozen parameter may lack its part, which then
        restarts. A table's own optimizer, which a plain state knows nothing of, keeps what it has.
        """
        writes: dict[Value, NDArray[Any] | Rows] = {}
        for kind, value in self._values.items():
            if (stem := self._stem(kind)) in by_stem:
                writes[value] = self._shaped(stem, value, by_stem)
            elif not (is_complete and kind in self._first):
                continue
            elif self.tensor.stop_gradient and not self._is_by_key(value):
                writes[value] = np.broadcast_to(self._first[kind], value.shape)
            else:
                raise BadInput(
                    f"the state has no '{stem}_0'; Paddle numbers layers as they are made, so "
                    "make them in the order in which the saving script did"
                )
        return writes


def writes_of(
    state: Mapping[str, Any], parts: list[ServedState], *, is_complete: bool
) -> dict[Value, Any]:
    by_stem = {key.rpartition("_")[0]: values for key, values in state.items()}
    return {
        k: v for each in parts for k, v in each.writes(by_stem, is_complete=is_complete).items()
    }
