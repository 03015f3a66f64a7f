"""The variables of a static program, in Paddle's scope."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._job.description import Travel, Value
from .._job.served import Rows, Served
from .._native import Client
from ._held import HeldStorage
from ._tensors import CPU, copy_into, rows_of, share

# More than the one byte that such a variable has.
_WITHHELD = [1, 1, 1, 1, 1, 1, 1, 2]


class Scope:
    def __init__(self, scope: Any, place: Any) -> None:
        self.inner = scope
        self.place = CPU if isinstance(place, type(CPU)) else place
        self.selected_rows: set[str] = set()
        """Asking a variable for the wrong kind of content is an error."""

    def variable(self, name: str) -> Any:
        return self.inner.find_var(name) or self.inner.var(name)

    def storage(self, name: str) -> Any:
        variable = self.variable(name)
        holder = variable.get_selected_rows() if name in self.selected_rows else variable
        return holder.get_tensor()

    def has_value(self, name: str) -> bool:
        if self.inner.find_var(name) is None:
            return False
        storage = self.storage(name)
        return bool(storage._is_initialized() and storage.shape() != _WITHHELD)

    def is_withheld(self, name: str) -> bool:
        return self.inner.find_var(name) is not None and self.storage(name).shape() == _WITHHELD

    def withhold(self, name: str) -> None:
        """Frees it and makes reading it an error, so that Paddle cannot save a stale value.

        It would save a cleared one as empty, and its executors keep pointers to an erased one.
        """
        share(self.storage(name), np.zeros(1, "u1"))
        self.storage(name)._set_dims(_WITHHELD)

    def get(self, name: str) -> NDArray[Any]:
        return np.asarray(self.storage(name))

    def set(self, name: str, values: NDArray[Any]) -> Any:
        """Keeps `values`, and returns the storage."""
        storage = self.storage(name)
        if self.place is CPU:
            share(storage, values)
        else:
            storage.set(values, self.place)
        return storage


class ScopeParameter(HeldStorage):
    def __init__(self, scope: Scope, value: Value, travel: Travel, gradient: str) -> None:
        super().__init__(value, travel)
        self._scope, self._gradient = scope, gradient

    def storage(self) -> Any:
        return self._scope.storage(self.value.name)

    def place(self) -> Any:
        return self._scope.place

    def join(self, client: Client) -> None:
        super().join(client)
        if self._is_view and self._buffer is not None:
            self._scope.set(self._gradient, self._buffer)

    def gradient(self) -> NDArray[Any] | Rows:
        if self._buffer is None:
            return rows_of(self._scope.variable(self._gradient).get_selected_rows(), self.value)
        storage = self._scope.storage(self._gradient)
        # Most ops write it where it is. Some hand over memory of their own.
        if storage._ptr() != self._buffer_address:
            copy_into(self._buffer, storage)
        return self._buffer

    def release(self) -> None:
        self._scope.storage(self._gradient)._clear()
        super().release()


class ScopeTable(Served):
    """Paddle sees a compact table of the rows that were last pulled."""

    def __init__(self, scope: Scope, value: Value, gradient: str) -> None:
        super().__init__(value, Travel.REMOTE)
        self._scope, self._gradient = scope, gradient
        self.pulled_ids: NDArray[Any] = np.empty(0, "int64")

    def gradient(self) -> Rows:
        if self._gradient not in self._scope.selected_rows:
            return Rows(self.pulled_ids, self._scope.get(self._gradient))
        compact = rows_of(self._scope.variable(self._gradient).get_selected_rows(), self.value)
        return Rows(self.pulled_ids[compact.ids], compact.values)
