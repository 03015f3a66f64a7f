"""A layer's parameter that the trainer holds whole."""

from __future__ import annotations

from typing import Any

from .._errors import BadInput
from .._job.description import Travel, Value
from .._job.served import Pushed, changed_rows
from .._native import Client
from ._held import HeldStorage
from ._parameter_gradient import ParameterGradient
from ._tensors import type_name
from ._traps import gradient_of


class Parameter(HeldStorage):
    def __init__(self, name: str, tensor: Any, travel: Travel) -> None:
        super().__init__(Value(name, tuple(tensor.shape), type_name(tensor.dtype)), travel)
        self.tensor = tensor
        self.is_optimized = False
        self.has_company = False
        self.script_gradient = ParameterGradient(self, tensor)

    def storage(self) -> Any:
        return self.tensor.get_tensor()

    def location(self) -> tuple[Any, ...]:
        return *super().location(), self.tensor.is_contiguous()

    def join(self, client: Client) -> None:
        super().join(client)
        self.script_gradient.join(self._buffer)

    def _use_own_memory(self) -> None:
        # Paddle can fill only contiguous memory.
        if not self.tensor.is_contiguous():
            copy = self.tensor.detach().contiguous()  # Its storage does not keep it alive.
            self.storage()._share_data_with(copy.get_tensor())
        super()._use_own_memory()

    def set_trained_elsewhere(self, is_so: bool) -> None:
        """Its gradient is then `paddle.DataParallel`'s to reduce."""
        self.is_trained_elsewhere = is_so
        if is_so and self._is_view:
            copy = self.tensor.detach().clone()
            self.storage()._share_data_with(copy.get_tensor())
            self.adopt_new_memory()

    def check_may_be_edited(self) -> None:
        is_loose = not (self.is_optimized or self.is_trained_elsewhere)
        if is_loose and gradient_of(self.tensor) is not None and self.has_company:
            raise BadInput(
                f"{self.value.name!r} has a gradient and was changed, but is in no wrapped "
                "optimizer; wrap all of them together, as in DistributedOptimizer([a, b], model)"
            )

    def gradient(self) -> Pushed:
        return self.script_gradient.for_step()

    def new_values(self) -> Pushed:
        """What an optimizer on the trainer has made of it, in the form of a gradient."""
        if self.has_moved():
            self.adopt_new_memory()
        if not self.is_edited():
            return None
        if self._buffer is None:
            return changed_rows(self.values(), self._job_values)
        self.script_gradient.leave_buffer()
        self._buffer[...] = self.values()
        return self._buffer
