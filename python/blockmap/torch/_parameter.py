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
from .._job.offers import OfferTiming
from .._job.served import Held, Rows
from ._tensors import to_array, type_name


def _nothing() -> None:
    return None


class Parameter(Held):
    """A contiguous one on the CPU is a view of the client's buffer. Any other is copied."""

    def __init__(self, name: str, tensor: torch.nn.Parameter, travel: Travel) -> None:
        super().__init__(Value(name, tuple(tensor.shape), type_name(tensor.dtype)), travel)
        self.tensor = tensor
        self.is_optimized = False
        self.has_company = False
        self.offer: Callable[[int], None] | None = None
        self._source = self._buffer = self._pinned = torch.empty(0)
        # The last `grad` that was a view of the buffer, and the array behind all views of that.
        self._lent: Callable[[], torch.Tensor | None] = _nothing
        self._lent_array: Callable[[], Any] = _nothing
        self._buffer_array: NDArray[Any] | None = None
        self._is_view = False
        self._seen = (0, 0)
        self._hook: Any = None
        self._timing = OfferTiming()
        self._last_gradient: tuple[int, int] | None = None

    def _mark(self) -> tuple[int, int]:
        return self.tensor.data_ptr(), 0 if self._is_view else self.tensor._version

    def values(self) -> NDArray[Any]:
        now = Value(self.value.name, tuple(self.tensor.shape), type_name(self.tensor.dtype))
        if now != self.value:
            raise BadInput(
                f"{now.name!r} has become {now.dtype} {list(now.shape)}; give the model its types "
                "and shapes before the optimizer is wrapped"
            )
        return to_array(self.tensor)

    @torch.inference_mode(False)
    def bind(self, values: NDArray[Any], gradient: NDArray[Any] | None) -> None:
        tensor = self.tensor
        self._source = torch.from_numpy(values)
        self._buffer_array = gradient
        if gradient is not None:
            self._buffer = torch.from_numpy(gradient)
        self._is_view = tensor.device.type == "cpu" and tensor.is_contiguous()
        if self._is_view:
            tensor.data = self._source
        elif tensor.is_cuda and self._pinned.shape != tensor.shape:
            self._pinned = torch.empty_like(self._source).pin_memory()
        self._load()
        self._seen = self._mark()
        self._watch_gradient()

    def _watch_gradient(self) -> None:
        if self._hook is None and self.is_optimized and self.tensor.requires_grad:
            self._hook = self.tensor.register_post_accumulate_grad_hook(self._on_gradient)

    def _load(self) -> None:
        if not self._is_view:
            source = self._source
            if self.tensor.is_cuda:
                source = self._pinned.copy_(source)
            self.tensor.data.copy_(source)

    def note_new_values(self) -> None:
        self._load()
        # So that autograd refuses a graph of the old values, as after PyTorch's own step.
        if self.is_optimized and self.tensor.grad is not None:
            torch.autograd.graph.increment_version(self.tensor)
        if not self._is_view:
            self._seen = self._mark()

    def may_be_edited(self) -> bool:
        return self._mark() != self._seen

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
        return bool(gradient.data_ptr() == self._buffer.data_ptr())

    def _fill_buffer(self, gradient: torch.Tensor) -> None:
        if self._is_in_buffer(gradient):
            return
        if not self._take_buffer_back():
            warnings.warn(
                f"a view of an earlier gradient of {self.value.name!r} is still held, and now "
                "shows the new one; keep a clone()",
                stacklevel=1,
            )
        if gradient.is_cuda:
            gradient = self._pinned.copy_(gradient)
        self._buffer.copy_(gradient)
        if self._is_view and self._buffer_array is not None:
            # Later passes add to it there, and what the script does to it counts.
            array = self._buffer_array.view()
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
            if is_free and (self._is_view or is_due):
                self._fill_buffer(gradient)
            if is_free and is_due and self.offer is not None:
                self.offer(self.index)
        self._last_gradient = self._gradient_mark()

    def _gradient_mark(self) -> tuple[int, int] | None:
        gradient = self.tensor.grad
        return None if gradient is None else (id(gradient), gradient._version)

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
            return self._buffer_array
        if gradient.is_sparse and gradient.sparse_dim() == 1:
            ids, values = to_array(gradient._indices()[0]), to_array(gradient._values())
        else:
            ids, values = np.arange(len(gradient)), to_array(gradient)
        return Rows(np.ascontiguousarray(ids), np.ascontiguousarray(values))

    def release(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        if self._is_view:
            self.tensor.data = self.tensor.data.clone()
        self._take_buffer_back()
        self._source = self._buffer = torch.empty(0)
        self._buffer_array = None
