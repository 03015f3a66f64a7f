"""A parameter that the trainer holds whole."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._errors import BadInput
from .._job.description import Travel, Value
from .._job.held import Held
from .._job.offers import OfferTiming
from .._job.served import Rows
from .._native import Client
from ._tensors import count_aliases, to_array, type_name


def _nothing() -> None:
    return None


class Parameter(Held):
    """One that is contiguous, on the CPU and alone in its memory is a view. Any other is a copy."""

    def __init__(self, name: str, tensor: torch.nn.Parameter, travel: Travel) -> None:
        super().__init__(Value(name, tuple(tensor.shape), type_name(tensor.dtype)), travel)
        self.tensor = tensor
        self.is_optimized = False
        self.has_company = False
        self.offer: Callable[[int], None] | None = None
        self._memory = self._buffer_tensor = torch.empty(0)
        # The last `grad` that was a view of the buffer, and the array behind all views of that.
        self._lent: Callable[[], torch.Tensor | None] = _nothing
        self._lent_array: Callable[[], Any] = _nothing
        self._hook: Any = None
        self._timing = OfferTiming()
        self._last_gradient: tuple[int, int] | None = None

    def location(self) -> tuple[Any, ...]:
        tensor = self.tensor
        return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride()

    def values(self) -> NDArray[Any]:
        now = Value(self.value.name, tuple(self.tensor.shape), type_name(self.tensor.dtype))
        if now != self.value:
            raise BadInput(
                f"{now.name!r} has become {now.dtype} {list(now.shape)}; give the model its types "
                "and shapes before the optimizer is wrapped"
            )
        # After `numpy()` its memory would look like NumPy's own.
        return np.from_dlpack(self.tensor.detach().cpu())

    @torch.inference_mode(False)
    def join(self, client: Client) -> None:
        super().join(client)
        if self._buffer is not None:
            self._buffer_tensor = torch.from_numpy(self._buffer)
        self._watch_gradient()

    def _is_like_the_buffers(self) -> bool:
        return bool(self.tensor.is_cpu and self.tensor.is_contiguous())

    def _can_be_view(self) -> bool:
        tensor = self.tensor
        return (
            self._is_like_the_buffers()
            and count_aliases(tensor) == 1  # That is `_memory`.
            # NumPy, another process or a device could write to it without a tensor.
            and tensor.untyped_storage().resizable()
            and not (tensor.is_shared() or tensor.is_pinned())
        )

    @torch.inference_mode(False)
    def _use_view(self, view: NDArray[Any]) -> None:
        self.tensor.data, self._memory = torch.from_numpy(view), torch.empty(0)

    def _use_own_memory(self) -> None:
        self._memory = self.tensor.data

    @torch.inference_mode()  # The script may have made the memory in that mode.
    def _load(self, values: NDArray[Any]) -> None:
        self._memory.copy_(torch.from_numpy(values))

    def _watch_gradient(self) -> None:
        if self._hook is None and self.is_optimized and self.tensor.requires_grad:
            self._hook = self.tensor.register_post_accumulate_grad_hook(self._on_gradient)

    def note_new_values(self) -> None:
        super().note_new_values()
        # So that autograd refuses a graph of the old values, as after PyTorch's own step.
        if self.is_optimized and self.tensor.grad is not None:
            torch.autograd.graph.increment_version(self.tensor)

    def check_may_be_edited(self) -> None:
        if not self.is_optimized and self.tensor.grad is not None and self.has_company:
            raise BadInput(
                f"{self.value.name!r} has a gradient and was changed, but is in no wrapped "
                "optimizer; wrap all of them together, as in DistributedOptimizer([a, b], model)"
            )

    def _take_buffer_back(self) -> bool:
        """A script may have kept an earlier gradient. Returns whether no view of it is left."""
        if (kept := self._lent()) is not None:
            kept.data = kept.data.clone()
        self._lent = _nothing
        return self._lent_array() is None

    def _is_in_buffer(self, gradient: torch.Tensor) -> bool:
        return bool(gradient.data_ptr() == self._buffer_tensor.data_ptr())

    def _fill_buffer(self, gradient: torch.Tensor) -> None:
        if self._is_in_buffer(gradient):
            return
        if not self._take_buffer_back():
            warnings.warn(
                f"a view of an earlier gradient of {self.value.name!r} is still held, and now "
                "shows the new one; keep a clone()",
                stacklevel=1,
            )
        self._buffer_tensor.copy_(gradient)
        if self._is_like_the_buffers() and self._buffer is not None:
            # Later passes add to it there, and what the script does to it counts.
            array = self._buffer.view()
            self.tensor.grad = torch.from_numpy(array)
            self._lent, self._lent_array = weakref.ref(self.tensor.grad), weakref.ref(array)

    def _on_gradient(self, _: torch.Tensor) -> None:
        gradient = self.tensor.grad
        if gradient is None:
            return
        # With a graph of its own, it is the script's to differentiate.
        if self.travel is Travel.DENSE and not gradient.is_sparse and not gradient.requires_grad:
            is_due = self._timing.note_pass()
            is_free = self._is_in_buffer(gradient) or self._take_buffer_back()
            if is_free and (is_due or self._is_like_the_buffers()):
                self._fill_buffer(gradient)
            if is_free and is_due and self.offer is not None:
                self.offer(self.index)
        self._last_gradient = self._gradient_mark()

    def _gradient_mark(self) -> tuple[int, int] | None:
        gradient = self.tensor.grad
        return None if gradient is None else (id(gradient), gradient._version)

    @property
    def has_new_gradient(self) -> bool:
        return self._last_gradient is not None and self._last_gradient == self._gradient_mark()

    def gradient(self) -> NDArray[Any] | Rows | None:
        self._watch_gradient()  # It may have been frozen until now.
        gradient, last = self.tensor.grad, self._last_gradient
        was_changed = gradient is not None and last not in (None, self._gradient_mark())
        self._timing.note_step(was_changed_afterwards=was_changed)
        self._last_gradient = None
        if was_changed and self.has_company:
            warnings.warn(
                "gradients were changed between backward() and step(), which acts on this "
                "trainer's own; to clip the combined gradient, give max_grad_norm in its place",
                stacklevel=1,
            )
        if gradient is None:
            return None
        gradient = gradient.detach()
        if self.travel is Travel.DENSE:
            self._fill_buffer(gradient.to_dense() if gradient.is_sparse else gradient)
            return self._buffer
        if gradient.is_sparse and gradient.sparse_dim() == 1:
            ids, values = to_array(gradient._indices()[0]), to_array(gradient._values())
        else:
            ids, values = np.arange(len(gradient)), to_array(gradient)
        return Rows(np.ascontiguousarray(ids), np.ascontiguousarray(values))

    @torch.inference_mode(False)
    def release(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        # Memory of PyTorch's own lets the client's go, and lets a later job make it a view again.
        if self._is_view and not self.has_moved() and count_aliases(self.tensor) == 0:
            self.tensor.data = self.tensor.data.clone()
        self._take_buffer_back()
        self._memory = self._buffer_tensor = torch.empty(0)
        super().release()
