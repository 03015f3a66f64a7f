"""A Paddle model's statistics and buffers, which follow trainer 0's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from .._job import buffers
from .._native import Client
from ._tensors import from_raw, place_of, to_raw, type_name

_SPECTRAL_VECTORS = ("weight_u", "weight_v")


def is_statistic(name: str, tensor: Any) -> bool:
    """Paddle's layers keep what a forward pass writes in frozen parameters, such as `_mean`."""
    own_name = name.rpartition(".")[2]
    is_frozen = tensor.stop_gradient and (own_name[:1] == "_" or own_name in _SPECTRAL_VECTORS)
    return is_frozen or own_name in ("_mean", "_variance")


def _places_in(layer: Any) -> Iterator[buffers.Place]:
    for key, tensor in layer._parameters.items():
        if tensor is not None and is_statistic(key, tensor):
            yield layer._parameters, key
    # Paddle makes a buffer of any tensor that is assigned to a layer, such as a recurrent state.
    # Those are not persistable, and belong to the trainer's own samples.
    for key in layer._buffers:
        if key not in layer._non_persistable_buffer_names_set:
            yield layer._buffers, key


def _bytes_of(tensor: Any) -> NDArray[Any]:
    return to_raw(tensor)[2]


def _fill(tensor: Any, data: NDArray[Any]) -> None:
    storage = tensor.get_tensor()
    values = from_raw((type_name(tensor.dtype), list(tensor.shape), data))
    if tensor.is_contiguous():
        storage.set(values, place_of(storage))
    else:
        fresh = type(storage)()
        fresh.set(values, place_of(storage))
        storage._share_data_with(fresh)


class Buffers(buffers.Buffers):
    def __init__(self, model: Any, client: Client, rank: int) -> None:
        layers = model.sublayers(include_self=True)
        super().__init__([place for layer in layers for place in _places_in(layer)], client, rank)

    def _size_of(self, tensor: Any) -> int:
        # A table's weight has no memory, though its own method says otherwise.
        has_values = paddle.Tensor._is_initialized(tensor) and tensor.is_dense()
        return int(tensor.size) * int(tensor.element_size()) if has_values else 0

    def _join(self, tensors: Sequence[Any]) -> NDArray[Any]:
        return np.concatenate(list(map(_bytes_of, tensors)))

    def _mark_of(self, large: Any, samples: int) -> tuple[Any, ...]:
        sample = large.detach().reshape([-1])[:: int(large.size) // samples | 1].contiguous()
        return large.data_ptr(), large.inplace_version, _bytes_of(sample).tobytes()

    def _overwrite(self, tensors: Sequence[Any], parts: Sequence[NDArray[Any]]) -> None:
        for tensor, data in zip(tensors, parts, strict=True):
            if not np.array_equal(_bytes_of(tensor), data):
                _fill(tensor, data.copy())
