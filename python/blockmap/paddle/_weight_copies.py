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
from ._tensors import to_array, type_name, widened


def is_plain_tensor(value: Any) -> bool:
    """Not a table's weight, and with all its elements."""
    is_plain = type(value) in (paddle.Tensor, EagerParamBase)
    return bool(is_plain and value._is_initialized() and value.is_dense())


def _cast(values: NDArray[Any], like: Any) -> Any:
    """As the script would. Some releases of Paddle cut bits off, where NumPy rounds."""
    return paddle.to_tensor(values, place=like.place).astype(like.dtype)


class PaddleWeightCopies(WeightCopies):
    def __init__(self, optimizer: Any, model: Any, served: Mapping[int, Served]) -> None:
        groups = [list(group["params"]) for group in groups_of(optimizer)]
        super().__init__(optimizer, groups, named_tensors(model), served)

    def _is_tensor(self, value: Any) -> bool:
        return isinstance(value, paddle.Tensor)

    def _read(self, tensor: Any) -> NDArray[Any] | None:
        if not (is_plain_tensor(tensor) and "float" in type_name(tensor.dtype)):
            return None
        return widened(to_array(tensor))

    def _write(self, tensor: Any, values: NDArray[Any]) -> None:
        tensor.set_value(_cast(values, tensor))

    def _rounded(self, values: NDArray[Any], like: Any) -> NDArray[Any]:
        return widened(to_array(_cast(values, like)))

    def _tensors_of(self, value: Any) -> Mapping[str, Any] | None:
        return named_tensors(value) if isinstance(value, paddle.nn.Layer) else None
