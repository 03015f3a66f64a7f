"""A layer's parameter that the trainer holds whole."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from .._errors import BadInput
from .._job.description import Travel, Value
from .._job.offers import OfferTiming
from .._job.served import Rows
from .._native import Client
from ._held import HeldStorage
from ._hooks import as_hook
from ._tensors import CPU, copy_into, rows_of, type_name


class Parameter(HeldStorage):
    def __init__(self, name: str, tensor: Any, travel: Travel) -> None:
        super().__init__(Value(name, tuple(tensor.shape), type_name(tensor.dtype)), travel)
        self.tensor = tensor
        self.is_optimized = False
        self.has_company = False
        self.minds_sparsity = False
        """Whether its optimizer has other maths for a sparse gradient."""
        self.offer: Callable[[int], None] | None = None
        self._is_watched = False
        self._buffer_view: Any = None
        self._timing = OfferTiming()

    def storage(self) -> Any:
        return self.tensor.get_tensor()

    def location(self) -> tuple[Any, ...]:
        return *super().location(), self.tensor.is_contiguous()

    def join(self, client: Client) -> None:
        super().join(client)
        self._watch_gradient()

    def _use_own_memory(self) -> None:
        # Paddle can fill only contiguous memory.
        if not self.tensor.is_contiguous():
            self.storage()._share_data_with(self.tensor.detach().contiguous().get_tensor())
        super()._use_own_memory()

    def _watch_gradient(self) -> None:
        is_wanted = self.is_optimized and self.travel is Travel.DENSE
        if self._is_watched or not is_wanted or self.tensor.stop_gradient:
            return
        self._is_watched = True
        # Paddle can neither remove this hook nor collect a cycle through it.
        method = weakref.WeakMethod(self._on_gradient)
        self.tensor._register_backward_hook(as_hook(lambda: (call := method()) and call()))

    def check_may_be_edited(self) -> None:
        if not self.is_optimized and self.tensor._grad_ivar() is not None and self.has_company:
            raise BadInput(
                f"{self.value.name!r} has a gradient and was changed, but is in no wrapped "
                "optimizer; wrap all of them together, as in DistributedOptimizer([a, b], model)"
            )

    def _fill(self, buffer: NDArray[Any], gradient: Any) -> None:
        if gradient.data_ptr() == self._buffer_address:
            return
        copy_into(buffer, gradient.contiguous().get_tensor())
        if self.place() is not CPU:
            return
        view = self._buffer_view
        # Clearing a gradient may take its memory away.
        if view is None or not view._is_initialized() or view.data_ptr() != self._buffer_address:
            self._buffer_view = paddle.Tensor(value=buffer, place=CPU, zero_copy=True)
        # Later passes add to it there, and what the script does to it counts.
        self.tensor._copy_gradient_from(self._buffer_view)

    def _on_gradient(self) -> None:
        gradient = self.tensor._grad_ivar()
        if self._buffer is None or gradient is None or gradient.is_selected_rows():
            return
        is_due = self._timing.note_pass()
        if is_due or self.place() is CPU:
            self._fill(self._buffer, gradient)
        if is_due and self.offer is not None:
            self.offer(self.index)

    def gradient(self) -> NDArray[Any] | Rows | None:
        self._watch_gradient()  # It may have been frozen until now.
        self._timing.note_step()
        gradient = self.tensor._grad_ivar()
        if gradient is None or self.tensor.stop_gradient:
            return None
        is_sparse = gradient.is_selected_rows()
        if self.minds_sparsity and is_sparse != (self.travel is Travel.ROWS):
            raise BadInput(
                f"{self.value.name!r} has a {'sparse' if is_sparse else 'dense'} gradient, which "
                "changes Paddle's Adam; pservers expect a sparse one from just the weights of "
                "Embedding(sparse=True), so give sparse=False to a table that has other uses or "
                "is under to_static"
            )
        rows = rows_of(gradient.get_selected_rows(), self.value) if is_sparse else None
        if self._buffer is None:
            return rows or Rows(np.arange(self.value.shape[0]), gradient.numpy())
        if rows is None:
            self._fill(self._buffer, gradient)
        else:
            self._buffer[...] = 0
            np.add.at(self._buffer, rows.ids, rows.values)
        return self._buffer

    def release(self) -> None:
        gradient = self.tensor._grad_ivar()
        if self.place() is CPU and gradient is not None and not gradient.is_selected_rows():
            self.tensor._copy_gradient_from(paddle.to_tensor(gradient.numpy(), place=CPU))
        self.offer = self._buffer_view = None
        super().release()
