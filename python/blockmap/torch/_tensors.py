"""PyTorch's tensors to and from NumPy's arrays and plain bytes."""

from __future__ import annotations

from typing import Any

import torch
from numpy.typing import NDArray

from .._errors import BadInput
from .._job.saved_state import Raw


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_array(tensor: torch.Tensor) -> NDArray[Any]:
    """Without a copy where that is possible."""
    tensor = tensor.detach().cpu()
    if tensor.is_sparse:
        tensor = tensor.to_dense()
    array: NDArray[Any] = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    return array


def _count_holders(tensor: torch.Tensor) -> int:
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))


def count_aliases(tensor: torch.Tensor) -> int:
    """The other tensors and arrays that are views of its memory."""
    return _count_holders(tensor) - _count_holders(torch.empty(0, device="cpu"))


def to_raw(tensor: torch.Tensor) -> Raw:
    # A copy, here and below, since a tensor that NumPy has seen can no longer be resized.
    flat = tensor.detach().to("cpu", copy=True).contiguous().reshape(-1)
    return type_name(tensor.dtype), list(tensor.shape), flat.view(torch.uint8).numpy()


def from_raw(raw: Raw) -> torch.Tensor:
    if not hasattr(torch, raw[0]):
        raise BadInput("a tensor to load has a type that blockmap lacks; save it as float32")
    tensor = torch.empty(raw[1], dtype=getattr(torch, raw[0]))
    tensor.reshape(-1).view(torch.uint8).numpy()[:] = raw[2]
    return tensor.clone()
