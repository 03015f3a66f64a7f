"""A PyTorch model's buffers, which follow trainer 0's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from .._job import buffers
from .._native import Client


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A view, if it is contiguous."""
    return tensor.data.contiguous().view(-1).view(torch.uint8)


class Buffers(buffers.Buffers):
    def __init__(self, model: torch.nn.Module, client: Client, rank: int) -> None:
        places = [(each._buffers, key) for each in model.modules() for key in each._buffers]
        super().__init__(places, client, rank)

    def _size_of(self, tensor: torch.Tensor) -> int:
        return int(tensor.nbytes) if tensor.layout == torch.strided and not tensor.is_meta else 0

    def _join(self, tensors: Sequence[torch.Tensor]) -> NDArray[Any]:
        # One copy from the device serves for all.
        device = tensors[0].device
        joined: NDArray[Any] = torch.cat([_bytes_of(t).to(device) for t in tensors]).cpu().numpy()
        return joined

    def _mark_of(self, large: torch.Tensor, samples: int) -> tuple[Any, ...]:
        sample = self._join([large.data.reshape(-1)[:: large.numel() // samples | 1]])
        return large.data_ptr(), large.is_inference() or large._version, sample.tobytes()

    @torch.inference_mode()  # The script may have made a buffer in that mode.
    def _overwrite(self, tensors: Sequence[torch.Tensor], parts: Sequence[NDArray[Any]]) -> None:
        for tensor, values in zip(tensors, map(torch.from_numpy, parts), strict=True):
            if tensor.is_contiguous():
                _bytes_of(tensor).copy_(values)
            # One that is expanded cannot be written, and is the same everywhere.
            elif not torch.equal(_bytes_of(tensor).cpu(), values):
                tensor.data.copy_(values.clone().view(tensor.dtype).reshape(tensor.shape))
