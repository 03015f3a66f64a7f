"""PyTorch's tensors to and from NumPy's arrays and plain bytes."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray

from .._errors import BadInput
from .._job.description import is_known_type
from .._job.saved_state import Raw

HALF_TYPES = (torch.bfloat16, torch.float16)


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def served_type(dtype: torch.dtype) -> str:
    """Pservers keep 16-bit numbers as float32, which holds each of them exactly."""
    return "float32" if dtype in HALF_TYPES else type_name(dtype)


def check_are_ids(tensor: torch.Tensor) -> None:
    if tensor.dtype not in (torch.int32, torch.int64):
        raise BadInput(f"ids must be int32 or int64, not {type_name(tensor.dtype)}")


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Through lists, tuples and dicts, as in the arguments of a call."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(change, each) for each in value])
    if type(value) is dict:
        return {key: map_tensors(change, each) for key, each in value.items()}
    return value


def list_tensors(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(found.append, value)
    return found


def as_storable(tensor: torch.Tensor) -> torch.Tensor:
    """One of a type that plans and checkpoints lack, such as float8, is stored as its bytes."""
    if is_known_type(type_name(tensor.dtype)):
        return tensor
    return tensor.detach().contiguous().unsqueeze(-1).view(torch.uint8)


def from_storable(stored: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    is_bytes = stored.dtype == torch.uint8 and not is_known_type(type_name(dtype))
    return stored.view(dtype).squeeze(-1) if is_bytes else stored


def to_array(tensor: torch.Tensor) -> NDArray[Any]:
    """Without a copy where that is possible."""
    tensor = tensor.detach().cpu()
    if tensor.is_sparse:
        tensor = tensor.to_dense()
    array: NDArray[Any] = (tensor.float() if tensor.dtype in HALF_TYPES else tensor).numpy()
    return array


def _count_holders(tensor: torch.Tensor) -> int:
    """A storage's reference count follows its table of virtual functions.

    PyTorch's own function for it is missing from the CPU builds of 2.7 and earlier.
    """
    storage = tensor.untyped_storage()
    return ctypes.c_uint32.from_address(storage._cdata + ctypes.sizeof(ctypes.c_void_p)).value


def count_aliases(tensor: torch.Tensor) -> int:
    """The other tensors and arrays that are views of its memory."""
    return _count_holders(tensor) - _count_holders(torch.empty(0, device="cpu"))


def to_raw(tensor: torch.Tensor) -> Raw:
    # A copy, here and below, since a tensor that NumPy has seen can no longer be resized.
    flat = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format).reshape(-1)
    return type_name(tensor.dtype), list(tensor.shape), flat.view(torch.uint8).numpy()


def from_raw(raw: Raw) -> torch.Tensor:
    if not hasattr(torch, raw[0]):
        raise BadInput("a tensor to load has a type that blockmap lacks; save it as float32")
    tensor = torch.empty(raw[1], dtype=getattr(torch, raw[0]), device="cpu")
    tensor.reshape(-1).view(torch.uint8).numpy()[:] = raw[2]
    return tensor.clone()
