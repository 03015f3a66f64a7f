"""A parameter that the trainer holds whole, in either mode."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import BadInput
from .._job.description import Travel, Value
from .._job.served import Held
from ._tensors import CPU, place_of, share, type_name


class HeldStorage(Held):
    """On the CPU it is a view of the client's buffer. On a GPU it is a copy."""

    def __init__(self, value: Value, travel: Travel) -> None:
        super().__init__(value, travel)
        self._source: NDArray[Any] = np.empty(0)
        self._buffer: NDArray[Any] | None = None
        self._is_view = False
        self._source_address = self._buffer_address = 0

    @abstractmethod
    def storage(self) -> Any: ...

    def place(self) -> Any:
        return place_of(self.storage())

    def values(self) -> NDArray[Any]:
        storage = self.storage()
        shape, dtype = tuple(storage.shape()), type_name(storage._dtype())
        if (shape, dtype) != (self.value.shape, self.value.dtype):
            raise BadInput(
                f"{self.value.name!r} is {dtype} {list(shape)}, but the job has it as "
                f"{self.value.dtype} {list(self.value.shape)}"
            )
        return np.asarray(storage)

    def bind(self, values: NDArray[Any], gradient: NDArray[Any] | None) -> None:
        self._source, self._buffer = values, gradient
        self._source_address = values.ctypes.data
        self._buffer_address = 0 if gradient is None else gradient.ctypes.data
        self._is_view = self.place() is CPU
        if self._is_view:
            share(self.storage(), values)
        self.note_new_values()

    def note_new_values(self) -> None:
        if not self._is_view:
            self.storage().set(self._source, self.place())

    def may_be_edited(self) -> bool:
        if self._is_view:
            storage = self.storage()
            return not storage._is_initialized() or storage._ptr() != self._source_address
        # Paddle does not count a write by `set_value`.
        return not np.array_equal(self.values(), self._source)

    def release(self) -> None:
        if self._is_view:
            share(self.storage(), np.array(self.storage()))
        self._source, self._buffer = np.empty(0), None
