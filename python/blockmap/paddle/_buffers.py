"""Makes the other trainers' statistics and buffers follow trainer 0's.

Trainer 0 sends them along with any step before which one has changed. So a model whose buffers are
constants sends nothing, and no trainer waits for another when it evaluates.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from .._job.saved_state import Raw, raw_of, view_of
from .._native import BroadcastTime, Client
from ._tensors import from_raw, place_of, to_raw, type_name

_SPECTRAL_VECTORS = ("weight_u", "weight_v")
# A larger one is watched by its version and by a sample of its values, and sent only if it changes.
_MAX_SMALL_ELEMENTS = 1 << 16
_SAMPLED_ELEMENTS = 4096


def is_statistic(name: str, tensor: Any) -> bool:
    """Paddle's layers keep what a forward pass writes in frozen parameters, such as `_mean`."""
    own_name = name.rpartition(".")[2]
    is_frozen = tensor.stop_gradient and (own_name[:1] == "_" or own_name in _SPECTRAL_VECTORS)
    return is_frozen or own_name in ("_mean", "_variance")


def _places_in(layer: Any) -> Iterator[tuple[Mapping[str, Any], str]]:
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


def _joined(parts: list[NDArray[Any]]) -> NDArray[Any]:
    return np.concatenate(parts) if parts else np.empty(0, "uint8")


def _mark_of(large: Any) -> tuple[Any, ...]:
    step = int(large.size) // _SAMPLED_ELEMENTS | 1
    sample = large.detach().reshape([-1])[::step].contiguous()
    return large.data_ptr(), large.inplace_version, _bytes_of(sample).tobytes()


def _overwrite(tensor: Any, data: NDArray[Any]) -> None:
    storage = tensor.get_tensor()
    values = from_raw((type_name(tensor.dtype), list(tensor.shape), data))
    if tensor.is_contiguous():
        storage.set(values, place_of(storage))
    else:
        fresh = type(storage)()
        fresh.set(values, place_of(storage))
        storage._share_data_with(fresh)


class Buffers:
    def __init__(self, model: Any, client: Client, rank: int) -> None:
        self._client, self._is_sender = client, rank == 0
        layers = model.sublayers(include_self=True)
        self._places = [place for layer in layers for place in _places_in(layer)]
        self._small: NDArray[Any] | None = None
        self._marks: dict[int, tuple[Any, ...]] = {}
        self._large_in_flux: set[int] = set()
        self._last: Mapping[str, Raw] | None = None  # Once trainer 0 has finished.
        if self._is_sender:
            self._have_changed()

    def __bool__(self) -> bool:
        return bool(self._places)

    def _tensors(self) -> Iterator[tuple[int, Any]]:
        for index, (holder, key) in enumerate(self._places):
            tensor = holder.get(key)
            # A table's weight has no memory, though its own method says otherwise.
            if tensor is not None and paddle.Tensor._is_initialized(tensor) and tensor.is_dense():
                yield index, tensor

    def _have_changed(self) -> bool:
        small, has_changed = [], False
        for index, tensor in self._tensors():
            if tensor.size <= _MAX_SMALL_ELEMENTS:
                small.append(_bytes_of(tensor))
                continue
            mark = _mark_of(tensor)
            if self._small is not None and self._marks.get(index) != mark:
                self._large_in_flux.add(index)
                has_changed = True
            self._marks[index] = mark
        before, self._small = self._small, _joined(small)
        return has_changed or before is None or not np.array_equal(before, self._small)

    def _send(self, time: BroadcastTime) -> None:
        sent = {
            index: _bytes_of(tensor)
            for index, tensor in self._tensors()
            if tensor.size <= _MAX_SMALL_ELEMENTS or index in self._large_in_flux
        }
        sizes = np.array([(index, len(each)) for index, each in sent.items()], "int64")
        tensors = {"buffers": raw_of(_joined(list(sent.values()))), "sizes": raw_of(sizes)}
        if time is BroadcastTime.next_step_or_end:
            tensors["is_last"] = raw_of(np.ones(1, "bool"))
        self._client.broadcast(tensors, time)

    def before_step(self, *, is_idle: bool) -> None:
        """While trainer 0 has no batch, the others' buffers change and its own do not."""
        if self._is_sender and (self._have_changed() or is_idle):
            self._send(BroadcastTime.next_step)

    def before_leaving(self) -> None:
        if self._is_sender:
            self._have_changed()
            self._send(BroadcastTime.next_step_or_end)

    def take(self, received: Mapping[str, Raw] | None) -> None:
        if (received := received or self._last) is None:
            return
        if "is_last" in received:
            self._last = received
        tensors, start = dict(self._tensors()), 0
        for index, size in view_of(received["sizes"]).reshape(-1, 2).tolist():
            data = received["buffers"][2][start : (start := start + size)]
            if (tensor := tensors.get(index)) is None:
                continue
            # A cache may have another length on each trainer.
            if len(own := _bytes_of(tensor)) == size and not np.array_equal(own, data):
                _overwrite(tensor, data.copy())
