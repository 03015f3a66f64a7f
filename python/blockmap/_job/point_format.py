"""The bytes of a resume point, which holds what saved_state.py can.

One is made at every step, and the random generators alone would take JSON milliseconds. So it is a
pickle, whose reader can call only the few functions below. It never reaches a disk.
"""

from __future__ import annotations

import io
import pickle
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import BadInput
from .saved_state import Tensors, in_memory_order, memory_order

MAX_BYTES = 1 << 20
_PLAIN_TYPES: tuple[Any, ...] = (int, float, str, list, tuple, set)


class TooLarge(Exception):
    """The value has more than MAX_BYTES."""


def _same(value: Any) -> Any:
    return value


def _counter(counts: dict[Any, Any]) -> Counter[Any]:
    return Counter(counts)


def _array(dtype: str, shape: tuple[int, ...], data: bytes) -> NDArray[Any]:
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _tensor(raw: Any) -> Any:
    raise NotImplementedError("a reader has its framework's function in place of this one")


def _permuted(tensor: Any, order: list[int]) -> Any:
    return in_memory_order(tensor, order)


_FUNCTIONS = {each.__name__: each for each in (_same, _counter, _array, _tensor, _permuted)}


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, framework: Tensors) -> None:
        super().__init__(file, protocol=4)
        self._framework, self._array_bytes = framework, 0

    def reducer_override(self, value: Any) -> Any:
        """Pickle does not call it for numbers, text and the plain containers."""
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            self._array_bytes += value.nbytes
            if self._array_bytes > MAX_BYTES:
                raise TooLarge
            return _array, (value.dtype.str, value.shape, value.tobytes())
        if _FUNCTIONS.get(getattr(value, "__name__", "")) is value:
            return NotImplemented
        if (raw := self._framework.to_raw(value)) is not None:
            order = memory_order(value)
            return (_permuted, (value.contiguous(), order)) if order else (_tensor, (raw,))
        if isinstance(value, np.generic):
            return _same, (value.item(),)
        if isinstance(value, Mapping):
            return _counter if isinstance(value, Counter) else _same, (dict(value),)
        for kind in _PLAIN_TYPES:
            if isinstance(value, kind):
                return _same, (str.__str__(value) if kind is str else kind(value),)
        raise BadInput(f"its state has a {type(value).__name__}, which cannot be saved")


class _Reader(pickle.Unpickler):
    def __init__(self, data: bytes, framework: Tensors) -> None:
        super().__init__(io.BytesIO(data))
        self._functions = _FUNCTIONS | {_tensor.__name__: framework.from_raw}

    def find_class(self, module: str, name: str) -> Any:
        if module != __name__ or name not in self._functions:
            raise BadInput(f"the state of the lost trainer asks for {module}.{name}")
        return self._functions[name]


def dump(value: Any, framework: Tensors) -> bytes:
    _Writer(file := io.BytesIO(), framework).dump(value)
    if file.tell() > MAX_BYTES:
        raise TooLarge
    return file.getvalue()


def load(data: bytes, framework: Tensors) -> Any:
    return _Reader(data, framework).load()
