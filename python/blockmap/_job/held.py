"""A parameter that the trainer holds whole, and how the script's writes to it are found."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._native import Client
from .description import Travel, Value
from .served import Served


def have_same_bits(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """They have one type and shape, and any strides."""
    bits = f"u{first.itemsize}"
    return bool(np.array_equal(first.view(bits), second.view(bits)))


class Held(Served):
    """The framework's tensor is either a view of the job's values, or a copy of them.

    A view is the client's memory, and the client knows whether it was written. A copy stays in the
    framework's memory, on any device and in any layout. It is compared with the job's values before
    a step, and gets the new ones afterwards.
    """

    _client: Client

    def __init__(self, value: Value, travel: Travel) -> None:
        super().__init__(value, travel)
        self.is_optimized = True
        self.is_in_mid_step = False
        """Whether an optimizer may have moved it on the way to the values that its step sends."""
        self.is_trained_elsewhere = False
        """As by DistributedDataParallel. Its values then go to the job only to be saved."""
        self.is_left_out = False
        """Of the step under way, which is another optimizer's."""
        self._is_view = False
        self._job_values: NDArray[Any] = np.empty(0)
        self._buffer: NDArray[Any] | None = None
        """Where a dense gradient goes."""
        self._bound: tuple[Any, ...] = ()

    @abstractmethod
    def values(self) -> NDArray[Any]:
        """What the framework has now. It need not be a copy."""

    @abstractmethod
    def location(self) -> tuple[Any, ...]:
        """The tensor's address, and then whatever else decides where each element lies."""

    @abstractmethod
    def _can_be_view(self) -> bool:
        """Whether the script would not notice if the copy were given the client's memory."""

    @abstractmethod
    def _use_view(self, view: NDArray[Any]) -> None: ...

    @abstractmethod
    def _use_own_memory(self) -> None:
        """Makes the memory that the tensor has now the one that `_load` fills."""

    @abstractmethod
    def _load(self, values: NDArray[Any]) -> None: ...

    def check_may_be_edited(self) -> None:
        """Raises if the script's change to it should not become the job's."""

    def _shaped(self, data: NDArray[Any]) -> NDArray[Any]:
        return data.view(self.value.dtype).reshape(self.value.shape)

    def join(self, client: Client) -> None:
        """Gives the tensor the job's values."""
        self._client = client
        self._job_values = self._shaped(client.job_values(self.index))
        if self.travel is Travel.DENSE:
            self._buffer = self._shaped(client.gradient(self.index))
        self._become_copy()
        self.become_view_if_possible()
        if not (self._is_view or self.job_has(self.values())):
            self._load(self._job_values)

    def _become_copy(self) -> None:
        # The script may have kept the view, and then no step may change that any more.
        self._client.detach(self.index)
        self._is_view = False
        self._use_own_memory()
        self._bound = self.location()

    def become_view_if_possible(self) -> None:
        """It must have no write that the job lacks."""
        if not self._is_view and self._can_be_view():
            self._use_view(self._shaped(self._client.parameter(self.index)))
            self._is_view, self._bound = True, self.location()

    def has_moved(self) -> bool:
        """Whether the script has given it other memory, as by `p.data = x`."""
        return self.location() != self._bound

    def adopt_new_memory(self) -> None:
        self.values()  # It refuses another type or shape.
        self._become_copy()

    def job_has(self, values: NDArray[Any]) -> bool:
        return have_same_bits(values, self._job_values)

    def is_edited(self) -> bool:
        """It must not have moved."""
        if self._is_view:
            return self._client.is_parameter_edited(self.index)
        return not self.job_has(self.values())

    def note_new_values(self) -> None:
        if self.is_trained_elsewhere:
            return
        if self._is_view:
            self._client.reset_parameter(self.index)
        else:
            self._load(self._job_values)

    def release(self) -> None:
        """The tensor keeps its values, and does without the client from now on."""
        self._client.detach(self.index)
        self._is_view, self._job_values, self._buffer = False, np.empty(0), None


def set_in_mid_step(served: Iterable[Served], *, is_so: bool) -> None:
    """While an optimizer moves these between passes, a save must get them from before the step."""
    for each in served:
        if isinstance(each, Held):
            each.is_in_mid_step = is_so
