"""A parameter that the trainer holds whole."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._errors import BadInput
from .._job.description import Travel, Value
from .._job.held import Held
from .._job.served import Rows
from .._native import Client
from . import _staging
from ._device_copy import DeviceCopy
from ._parameter_gradient import ParameterGradient
from ._tensors import HALF_TYPES, count_aliases, served_type, type_name
from ._traps import gradient_of


def _no_memory() -> torch.Tensor:
    return torch.empty(0, device="cpu")


class Parameter(Held):
    """One that is contiguous, on the CPU and alone in its memory is a view. Any other is a copy."""

    def __init__(self, name: str, tensor: torch.nn.Parameter, travel: Travel) -> None:
        super().__init__(Value(name, tuple(tensor.shape), served_type(tensor.dtype)), travel)
        self.tensor = tensor
        self.script_gradient = ParameterGradient(self, tensor)
        self.is_optimized = False
        self.has_company = False
        self._dtype = tensor.dtype
        self._memory = _no_memory()
        self._on_device: DeviceCopy | None = None

    def location(self) -> tuple[Any, ...]:
        tensor = self.tensor
        return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride()

    def values(self) -> NDArray[Any]:
        tensor = self.tensor.detach()
        if (tensor.dtype, tensor.shape) != (self._dtype, self.value.shape):
            raise BadInput(
                f"{self.value.name!r} has become {type_name(tensor.dtype)} {list(tensor.shape)}; "
                "give the model its types and shapes before the optimizer is wrapped"
            )
        # After `numpy()` its memory would look like NumPy's own.
        return np.from_dlpack((tensor.float() if tensor.dtype in HALF_TYPES else tensor).cpu())

    def join(self, client: Client) -> None:
        super().join(client)
        self.script_gradient.join(self._buffer)

    def _can_be_view(self) -> bool:
        tensor = self.tensor
        return (
            _staging.is_on_host(tensor)
            and tensor.is_contiguous()
            and tensor.dtype not in HALF_TYPES
            and not self.is_trained_elsewhere
            and count_aliases(tensor) == 1  # That is `_memory`.
            # NumPy, another process or a device could write to it without a tensor.
            and tensor.untyped_storage().resizable()
            and not (tensor.is_shared() or tensor.is_pinned())
        )

    @torch.inference_mode(False)
    def _use_view(self, view: NDArray[Any]) -> None:
        self.tensor.data, self._memory = torch.from_numpy(view), _no_memory()

    def _use_own_memory(self) -> None:
        self._memory = self.tensor.data
        self._on_device = None if _staging.is_on_host(self._memory) else DeviceCopy(self._memory)

    @torch.inference_mode()  # The script may have made the memory in that mode.
    def _load(self, values: NDArray[Any]) -> None:
        if self._on_device is None:
            self._memory.copy_(torch.from_numpy(values))
        else:
            self._on_device.load(values, is_frozen=not self.tensor.requires_grad)

    def is_edited(self) -> bool:
        if self._on_device is None or self.is_trained_elsewhere:
            return super().is_edited()
        return self._on_device.is_edited(super().is_edited)

    def note_new_values(self) -> None:
        if self._on_device is not None and self.is_trained_elsewhere:
            self._on_device.forget()
        super().note_new_values()
        # So that autograd refuses a graph of the old values, as after PyTorch's own step.
        if self.is_optimized and not self.is_left_out and gradient_of(self.tensor) is not None:
            torch.autograd.graph.increment_version(self.tensor)

    def check_may_be_edited(self) -> None:
        """An optimizer that is not wrapped may have moved it by this trainer's own gradient."""
        gradient = self.script_gradient
        is_alike, gradient.has_been_combined = gradient.has_been_combined, False
        is_loose = not (is_alike or self.is_optimized or self.is_trained_elsewhere)
        if is_loose and self.has_company and gradient_of(self.tensor) is not None:
            raise BadInput(
                f"{self.value.name!r} has a gradient and was changed, but is in no wrapped "
                "optimizer; wrap all of them together, as in DistributedOptimizer([a, b], model)"
            )

    def gradient(self) -> NDArray[Any] | Rows | None:
        return self.script_gradient.for_step()

    def new_values(self) -> NDArray[Any] | Rows | None:
        """What an optimizer on the trainer has made of it, in the form of a gradient."""
        if self.has_moved():
            self.adopt_new_memory()
        if not self.is_edited():
            return None
        if self._buffer is not None:
            return self.script_gradient.send_values_instead()
        values = self.values()
        has_changed = (values != self._job_values).reshape(len(values), -1).any(1)
        return Rows(np.flatnonzero(has_changed), values[has_changed])

    @torch.inference_mode(False)
    def release(self) -> None:
        self.script_gradient.release()
        # Memory of PyTorch's own lets the client's go, and lets a later job make it a view again.
        if self._is_view and not self.has_moved() and count_aliases(self.tensor) == 0:
            self.tensor.data = self.tensor.data.clone()
        self._memory, self._on_device = _no_memory(), None
        super().release()
