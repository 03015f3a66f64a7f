"""Paddle's tensors to and from NumPy's arrays and plain bytes.

A `storage` is what `get_tensor()` gives, in dynamic and in static mode alike.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.base.data_feeder import convert_dtype
from paddle.base.framework import EagerParamBase

from .._job.saved_state import Raw, array_of, raw_of
from .._job.served import Rows

CPU = paddle.CPUPlace()
HALF_TYPES = ("float16", "bfloat16")
"""The job holds them as float32."""


@functools.lru_cache(typed=True)
def type_name(dtype: Any) -> str:
    # Paddle gives bfloat16 to NumPy as uint16.
    return str(convert_dtype(dtype)).replace("uint16", "bfloat16")


def to_array(value: Any) -> NDArray[Any]:
    if isinstance(value, paddle.Tensor) and type_name(value.dtype) == "bfloat16":
        value = value.astype("float32")
    return np.asarray(value)


def widened(values: NDArray[Any]) -> NDArray[Any]:
    """Of a floating-point tensor: as float32 if it has 16 bits."""
    if values.dtype == np.uint16:
        return np.asarray(values.astype("u4") << np.uint32(16)).view("f4")
    return values.astype("f4") if values.dtype == np.float16 else values


def narrowed(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """The nearest of that type, as Paddle takes them."""
    if dtype != "bfloat16":
        with np.errstate(over="ignore"):
            return values.astype(dtype, copy=False)
    bits = values.astype("f4").reshape(-1).view("u4")
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), 0x7FC0, rounded.reshape(values.shape)).astype("u2")


def to_raw(value: Any) -> Raw:
    """Of a tensor or a storage."""
    dtype, shape, data = raw_of(np.asarray(value))
    return dtype.replace("uint16", "bfloat16"), shape, data


def from_raw(raw: Raw) -> NDArray[Any]:
    """As Paddle takes it."""
    return array_of((raw[0].replace("bfloat16", "uint16"), raw[1], raw[2]))


def place_of(storage: Any) -> Any:
    """In the form that `storage.set` takes."""
    place = storage._place()
    return CPU if place.is_cpu_place() else paddle.CUDAPlace(place.gpu_device_id())


def share(storage: Any, values: NDArray[Any]) -> None:
    """Makes it a view of `values`. A plain `set` would keep its offset into the old memory."""
    view = type(storage)()
    view.set(values, CPU, True)
    storage._share_data_with(view)


def fetched(values: NDArray[Any], name: str, load: Callable[[Any], None]) -> Any:
    """An entry of a `state_dict`. `paddle.Model.load` calls its `set_value`, which is `load`."""
    tensor = EagerParamBase(list(values.shape), values.dtype.name, name=name, trainable=False)
    share(tensor.get_tensor(), values)
    tensor.set_value = lambda value: load(value)  # noqa: PLW0108 (deepcopy would copy a method's owner)
    return tensor


def copy_into(buffer: NDArray[Any], storage: Any) -> None:
    """From a contiguous storage of the buffer's type. NumPy's way would make two copies."""
    fits = storage._numel() == buffer.size and type_name(storage._dtype()) == type_name(
        buffer.dtype
    )
    if fits and storage._place().is_cpu_place():
        ctypes.memmove(buffer.ctypes.data, storage._ptr(), buffer.nbytes)
    else:
        buffer[...] = widened(np.asarray(storage)).reshape(buffer.shape)


def rows_of(selected_rows: Any, like: Any) -> Rows:
    """`like` is the table's `Value`."""
    ids = np.array(selected_rows.rows(), "int64")
    values = widened(np.asarray(selected_rows.get_tensor())) if len(ids) else np.empty(0)
    return Rows(ids, np.ascontiguousarray(values, like.dtype).reshape(len(ids), *like.shape[1:]))
