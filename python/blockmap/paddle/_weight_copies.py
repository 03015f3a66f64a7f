"""Finds and updates the copies of weights in a Paddle optimizer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import paddle
from numpy.typing import NDArray
from paddle.base.framework import EagerParamBase

from .._job.served import Served
from .._job.weight_copies import WeightCopies
from ._keyed_state import named_tensors
from ._rules import groups_of
from ._tensors import narrowed, to_array, type_name, widened


class PaddleWeightCopies(WeightCopies):
    def __init__(self, optimizer: Any, model: Any, served: Mapping[int, Served]) -> None:
        groups = [list(group["params"]) for group in groups_of(optimizer)]
        super().__init__(optimizer, groups, named_tensors(model), served)

    def _is_tensor(self, value: Any) -> bool:
        return isinstance(value, paddle.Tensor)

    def _read(self, tensor: Any) -> NDArray[Any] | None:
        is_own = type(tensor) in (paddle.Tensor, EagerParamBase) and tensor._is_initialized()
        if not (is_own and tensor.is_dense() and "float" in type_name(tensor.dtype)):
            return None
        return widened(to_array(tensor))

    def _write(self, tensor: Any, values: NDArray[Any]) -> None:
        tensor.set_value(narrowed(values, type_name(tensor.dtype)))
