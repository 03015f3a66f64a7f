"""The gradient of a parameter that the trainer holds, from the backward pass to the pservers."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from .._errors import BadInput
from .._job.description import Travel
from .._job.offers import OfferTiming
from .._job.served import Pushed, Rows, Served, dense_of
from ._hooks import as_hook
from ._previews import WatchedGradient, scaled
from ._sparse_gradient import set_sparse_gradient, thawed
from ._tensors import CPU, HALF_TYPES, copy_into, narrowed, place_of, rows_of, type_name, widened
from ._traps import clear_gradient_of, gradient_of


def _weak_hook(method: Callable[[], None]) -> Callable[..., None]:
    """Paddle cannot collect a cycle through a hook."""
    reference = weakref.WeakMethod(method)
    return as_hook(lambda *_: (call := reference()) and call())


class ParameterGradient(WatchedGradient):
    def __init__(self, served: Served, tensor: Any) -> None:
        super().__init__(served)
        self._tensor = tensor
        self._is_half = type_name(tensor.dtype) in HALF_TYPES
        self.minds_sparsity = False
        """Whether its optimizer has other maths for a sparse gradient."""
        self.offer: Callable[[], None] | None = None
        """Set if the pservers' optimizer uses it, which makes it worth sending early."""
        self._buffer: NDArray[Any] | None = None
        self._buffer_address = 0
        self._buffer_view: Any = None
        self._timing = OfferTiming()
        self._hook_before_pass: Any = None
        self._was_dense = served.travel is Travel.DENSE
        self._is_making_rows = False

    def join(self, buffer: NDArray[Any] | None) -> None:
        self._buffer, self._buffer_address = buffer, 0 if buffer is None else buffer.ctypes.data

    def watch_passes(self) -> None:
        """Paddle cannot remove this hook, and takes none while the parameter is frozen."""
        with thawed(self._tensor):
            self._tensor._register_backward_hook(_weak_hook(self._after_pass))

    def _place(self) -> Any:
        return place_of(self._tensor.get_tensor())

    @property
    def exists(self) -> bool:
        return gradient_of(self._tensor) is not None

    def is_dense(self) -> bool:
        """If there is none, whether the last one was."""
        if (gradient := gradient_of(self._tensor)) is not None:
            self._was_dense = not gradient.is_selected_rows()
        return self._was_dense

    def _fill(self, buffer: NDArray[Any], gradient: Any) -> None:
        if gradient.data_ptr() == self._buffer_address:
            return
        gradient = gradient.contiguous()  # Its storage does not keep it alive.
        copy_into(buffer, gradient.get_tensor())
        if self._is_half or self._place() is not CPU:
            return
        view = self._buffer_view
        # Clearing a gradient may take its memory away.
        if view is None or not view._is_initialized() or view.data_ptr() != self._buffer_address:
            self._buffer_view = paddle.Tensor(value=buffer, place=CPU, zero_copy=True)
        # Later passes add to it there, and what the script does to it counts.
        self._tensor._copy_gradient_from(self._buffer_view)

    def _before_pass(self) -> None:
        if not self._is_making_rows:
            super()._before_pass()

    def _after_pass(self) -> None:
        if self.previews is not None and not self._is_making_rows:
            self.previews.note_gradient()
        if self._buffer is None or self.offer is None:
            return
        gradient = gradient_of(self._tensor)
        if gradient is None or gradient.is_selected_rows():
            return
        is_due = self._timing.note_pass()
        if is_due or self._place() is CPU:
            self._fill(self._buffer, gradient)
        if is_due:
            self.offer()

    def _read(self) -> Pushed:
        if (gradient := gradient_of(self._tensor)) is None:
            return None
        by_rows, shape = self.served.travel is Travel.ROWS, self.served.value.shape
        if gradient.is_selected_rows():
            rows = rows_of(gradient.get_selected_rows(), self.served.value)
            return Rows(rows.ids, rows.values.copy()) if by_rows else dense_of(rows, shape)
        values = widened(gradient.numpy())
        return Rows(np.arange(len(values)), values) if by_rows else values

    def _write(self, gradient: Pushed) -> None:
        if gradient is None:
            clear_gradient_of(self._tensor, False)
        elif isinstance(gradient, Rows) and not self.is_dense():
            self._write_rows(gradient)
        else:
            shape, own = self.served.value.shape, gradient_of(self._tensor)
            values = dense_of(gradient, shape) if isinstance(gradient, Rows) else gradient
            # With amp's master_grad, it has more bits than the parameter.
            values = narrowed(values, type_name((self._tensor if own is None else own).dtype))
            self._tensor._copy_gradient_from(paddle.to_tensor(values, place=self._place()))

    def _write_rows(self, rows: Rows) -> None:
        self._is_making_rows = True
        try:
            set_sparse_gradient(self._tensor, rows)
        finally:
            self._is_making_rows = False

    def _show(self, combined: Pushed) -> None:
        super()._show(combined)
        if self._is_half:
            self._shown = self._read()  # Rounding is no edit.
        if self._hook_before_pass is None:
            with thawed(self._tensor):
                self._hook_before_pass = self._tensor.register_hook(_weak_hook(self._before_pass))

    def own_part(self) -> Pushed:
        gradient = gradient_of(self._tensor)
        if gradient is None or self._buffer is None:
            return scaled(self._read(), self._share)
        is_sparse = gradient.is_selected_rows()
        if is_sparse and self.minds_sparsity:
            raise BadInput(
                f"{self.served.value.name!r} has a sparse gradient, which changes Paddle's Adam; "
                "pservers expect one from just the weight of an Embedding(sparse=True) that no "
                "other layer has, so look it up with sparse=False"
            )
        if is_sparse or self._share != 1:
            self._buffer[...] = scaled(self._read(), self._share)
        else:
            self._fill(self._buffer, gradient)
        return self._buffer

    def for_step(self) -> Pushed:
        self._timing.note_step()
        return None if self._tensor.stop_gradient else self.own_part()

    def leave_buffer(self) -> None:
        """The script's gradient gets memory of its own."""
        gradient = gradient_of(self._tensor)
        is_dense = gradient is not None and not gradient.is_selected_rows()
        if is_dense and gradient.data_ptr() == self._buffer_address:
            self._tensor._copy_gradient_from(paddle.to_tensor(gradient.numpy(), place=CPU))

    def release(self) -> None:
        self.leave_buffer()
        if self._hook_before_pass is not None:
            self._hook_before_pass.remove()
        self.offer = self._buffer = self._buffer_view = self._hook_before_pass = None
        super().release()
