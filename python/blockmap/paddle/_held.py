"""A parameter that the trainer holds whole, in either mode."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import BadInput
from .._job.description import Travel, Value
from .._job.held import Held
from .._native import Client
from ._tensors import CPU, HALF_TYPES, narrowed, place_of, share, type_name, widened


class HeldStorage(Held):
    """On the CPU it starts as a view. On a GPU it is a copy, and so it is once the script has given
    it other memory: Paddle does not tell whether another tensor has that memory too."""

    def __init__(self, value: Value, travel: Travel) -> None:
        self._dtype, self.is_half = value.dtype, value.dtype in HALF_TYPES
        super().__init__(replace(value, dtype="float32") if self.is_half else value, travel)
        self._memory: Any = None
        self._has_joined = False
        self._buffer_address = 0

    @abstractmethod
    def storage(self) -> Any: ...

    def place(self) -> Any:
        return place_of(self.storage())

    def values(self) -> NDArray[Any]:
        storage = self.storage()
        shape, dtype = tuple(storage.shape()), type_name(storage._dtype())
        if (shape, dtype) != (self.value.shape, self._dtype):
            raise BadInput(
                f"{self.value.name!r} is {dtype} {list(shape)}, but the job has it as "
                f"{self._dtype} {list(self.value.shape)}; give it its type and shape before the "
                "job begins"
            )
        return widened(np.asarray(storage)) if self.is_half else np.asarray(storage)

    def location(self) -> tuple[Any, ...]:
        storage = self.storage()
        return (storage._ptr(), storage.shape()) if storage._is_initialized() else (0,)

    def join(self, client: Client) -> None:
        super().join(client)
        self._has_joined = True
        self._buffer_address = 0 if self._buffer is None else self._buffer.ctypes.data

    def _can_be_view(self) -> bool:
        return not self._has_joined and not self.is_half and self.place() is CPU

    def _use_view(self, view: NDArray[Any]) -> None:
        share(self.storage(), view)
        self._memory = None

    def _use_own_memory(self) -> None:
        storage = self.storage()
        # A scope may lack it when the job begins, or have a number in another shape.
        if not storage._is_initialized() or tuple(storage.shape()) != self.value.shape:
            storage.set(self._job_values, self.place())
        self._memory = type(storage)()
        self._memory._share_data_with(storage)

    def _load(self, values: NDArray[Any]) -> None:
        values = narrowed(values, self._dtype) if self.is_half else values
        self._memory.set(values, place_of(self._memory))

    def release(self) -> None:
        super().release()
        self._memory = None
