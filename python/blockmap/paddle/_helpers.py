"""The layers and other objects that a Paddle optimizer holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import paddle
from paddle.base.framework import EagerParamBase

from .._job.helper_objects import Helpers
from .._job.saved_state import Raw
from ._keyed_state import named_tensors
from ._local_state import NOT_STATE
from ._rules import with_nested
from ._tensors import to_raw
from ._weight_copies import is_plain_tensor

_NOT_HELPERS = NOT_STATE | {"_grad_clip", "regularization"}  # `LocalState` has those two.


class PaddleHelpers(Helpers):
    def __init__(self, optimizer: Any, model: Any) -> None:
        super().__init__(model.sublayers(include_self=True), named_tensors(model))
        self._optimizer = optimizer

    def optimizers(self) -> Mapping[str, Any]:
        nested = enumerate(with_nested(self._optimizer))
        return {f"inner{number}" if number else "self": each for number, each in nested}

    def is_frameworks(self, name: str) -> bool:
        return name in _NOT_HELPERS

    def is_saved_elsewhere(self, value: Any) -> bool:
        return any(value is each._learning_rate for each in with_nested(self._optimizer))

    def is_layer(self, value: Any) -> bool:
        return isinstance(value, paddle.nn.Layer)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, paddle.Tensor)

    def memory_of(self, tensor: Any) -> int | None:
        return int(tensor.data_ptr()) if is_plain_tensor(tensor) and tensor.size else None

    def to_raw(self, tensor: Any) -> Raw:
        return to_raw(tensor)

    def mark_of(self, large: Any, samples: int) -> bytes:
        sample = large.detach().reshape([-1])[:: int(large.size) // samples | 1].contiguous()
        return str(large.inplace_version).encode() + to_raw(sample)[2].tobytes()

    def is_parameter(self, value: Any) -> bool:
        return isinstance(value, EagerParamBase)

    def write(self, saved: Any, held: Any) -> None:
        held.set_value(saved.astype(held.dtype))

    def copied(self, saved: Any, held: Any) -> Any:
        return paddle.to_tensor(saved)
