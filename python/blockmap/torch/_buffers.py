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
    """A view, if it is contiguous."""
    return tensor.data.contiguous().view(-1).view(torch.uint8)


def _joined(parts: list[torch.Tensor]) -> NDArray[Any]:
    """One copy from the device serves for all."""
    if not parts:
        return np.empty(0, "uint8")
    device = parts[0].device
    joined = torch.cat([each if each.device == device else each.to(device) for each in parts])
    return joined.cpu().numpy()  # type: ignore[no-any-return]


class Buffers:
    def __init__(self, model: torch.nn.Module, client: Client, rank: int) -> None:
        self._client, self._is_sender = client, rank == 0
        self._places = [(each._buffers, key) for each in model.modules() for key in each._buffers]
        self._small: NDArray[Any] | None = None
        self._small_sizes: list[tuple[int, int]] = []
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
        small = {}
        has_changed = False
        for index, tensor in self._tensors():
            if tensor.nbytes <= _MAX_SMALL_BYTES:
                small[index] = _bytes_of(tensor)
                continue
            step = tensor.numel() // _SAMPLED_ELEMENTS | 1
            sample = _joined([_bytes_of(tensor.data.reshape(-1)[::step])]).tobytes()
            mark = tensor.data_ptr(), tensor.is_inference() or tensor._version, sample
            if self._small is not None and self._marks.get(index) != mark:
                self._large_in_flux.add(index)
                has_changed = True
            self._marks[index] = mark
        before, self._small = self._small, _joined(list(small.values()))
        self._small_sizes = [(index, each.numel()) for index, each in small.items()]
        return has_changed or before is None or not np.array_equal(before, self._small)

    def _send(self, time: BroadcastTime) -> None:
        """The small ones as they were last looked at."""
        assert self._small is not None
        values, sizes = self._small, list(self._small_sizes)
        for index, tensor in self._tensors() if self._large_in_flux else ():
            if index in self._large_in_flux and tensor.nbytes > _MAX_SMALL_BYTES:
                values = np.concatenate([values, _joined([_bytes_of(tensor)])])
                sizes.append((index, tensor.nbytes))
        tensors = {"buffers": raw_of(values), "sizes": raw_of(np.array(sizes, "int64"))}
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
        tensors, sizes = dict(self._tensors()), view_of(received["sizes"]).reshape(-1, 2).tolist()
        if not tensors or not sizes:
            return
        joined = torch.tensor(received["buffers"][2], device=next(iter(tensors.values())).device)
        for (index, size), values in zip(sizes, joined.split([n for _, n in sizes]), strict=True):
            # A cache may have another length on each trainer.
            if (tensor := tensors.get(index)) is None or tensor.nbytes != size:
                continue
            if tensor.is_contiguous():
                _bytes_of(tensor).copy_(values)
            # One that is expanded cannot be written, and is the same everywhere.
            elif not torch.equal(_bytes_of(tensor), values.to(tensor.device)):
                tensor.data.copy_(values.clone().view(tensor.dtype).reshape(tensor.shape))
