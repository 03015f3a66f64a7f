"""Makes the other trainers' buffers follow trainer 0's, as DistributedDataParallel does.

Trainer 0 sends them along with any step before which one has changed. So a model whose buffers are
constants sends nothing, and no trainer waits for another when it evaluates.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._job.saved_state import Raw, raw_of, view_of
from .._native import BroadcastTime, Client

# A larger one is watched by its version and by a sample of its values, and sent only if it changes.
_MAX_SMALL_BYTES = 1 << 18
_SAMPLED_ELEMENTS = 4096


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1).contiguous().view(torch.uint8).cpu()


def _joined(parts: list[torch.Tensor]) -> NDArray[Any]:
    return torch.cat(parts).numpy() if parts else np.empty(0, "uint8")


class Buffers:
    def __init__(self, model: torch.nn.Module, client: Client, rank: int) -> None:
        self._client, self._is_sender = client, rank == 0
        self._places = [(each._buffers, key) for each in model.modules() for key in each._buffers]
        self._small: NDArray[Any] | None = None
        self._marks: dict[int, tuple[Any, ...]] = {}
        self._large_in_flux: set[int] = set()
        self._last: Mapping[str, Raw] | None = None  # Once trainer 0 has finished.
        if self._is_sender:
            self._have_changed()

    def __bool__(self) -> bool:
        return bool(self._places)

    def _tensors(self) -> Iterator[tuple[int, torch.Tensor]]:
        for index, (buffers, key) in enumerate(self._places):
            tensor = buffers.get(key)
            if tensor is not None and tensor.layout == torch.strided and not tensor.is_meta:
                yield index, tensor

    def _have_changed(self) -> bool:
        small, has_changed = [], False
        for index, tensor in self._tensors():
            if tensor.nbytes <= _MAX_SMALL_BYTES:
                small.append(_bytes_of(tensor))
                continue
            step = tensor.numel() // _SAMPLED_ELEMENTS | 1
            sample = _bytes_of(tensor.detach().reshape(-1)[::step]).numpy().tobytes()
            mark = tensor.data_ptr(), tensor.is_inference() or tensor._version, sample
            if self._marks.get(index, mark) != mark or (
                index not in self._marks and self._small is not None
            ):
                self._large_in_flux.add(index)
                has_changed = True
            self._marks[index] = mark
        before, self._small = self._small, _joined(small)
        return has_changed or before is None or not np.array_equal(before, self._small)

    def _send(self, time: BroadcastTime) -> None:
        sent = {
            index: _bytes_of(tensor)
            for index, tensor in self._tensors()
            if tensor.nbytes <= _MAX_SMALL_BYTES or index in self._large_in_flux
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

    @torch.inference_mode()  # The script may have made a buffer in that mode.
    def take(self, received: Mapping[str, Raw] | None) -> None:
        if (received := received or self._last) is None:
            return
        if "is_last" in received:
            self._last = received
        tensors, start = dict(self._tensors()), 0
        for index, size in view_of(received["sizes"]).reshape(-1, 2).tolist():
            values = received["buffers"][2][start : (start := start + size)]
            # A cache may have another length on each trainer.
            if (tensor := tensors.get(index)) is None or tensor.nbytes != size:
                continue
            if not np.array_equal(_bytes_of(tensor).numpy(), values):
                tensor.data.copy_(torch.tensor(values).view(tensor.dtype).reshape(tensor.shape))
