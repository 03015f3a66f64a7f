"""The gradient of a parameter that the trainer holds, from the backward pass to the pservers."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._job.held import have_same_bits
from .._job.offers import OfferTiming
from .._job.served import Pushed, Rows, Served
from . import _staging
from ._gradient_buffer import GradientBuffer
from ._previews import WatchedGradient
from ._tensors import to_array, type_name
from ._traps import (
    OwnGradient,
    free_gradient,
    free_parameter,
    gradient_of,
    trap_gradient,
    trap_parameter,
)

_unwatched = torch._C.DisableTorchFunctionSubclass


def _rows_of(gradient: torch.Tensor) -> Rows:
    gradient = gradient.detach()
    if gradient.is_sparse and gradient.sparse_dim() == 1:
        ids, values = to_array(gradient._indices()[0]), to_array(gradient._values())
    else:
        ids, values = np.arange(len(gradient)), to_array(gradient)
    return Rows(np.ascontiguousarray(ids), np.ascontiguousarray(values))


def _can_swap(first: torch.Tensor, second: torch.Tensor) -> bool:
    return not (first.is_sparse or second.is_sparse or first.requires_grad or second.requires_grad)


class ParameterGradient(WatchedGradient):
    def __init__(self, served: Served, parameter: torch.Tensor) -> None:
        super().__init__(served)
        self._parameter = parameter
        self.offer: Callable[[], None] | None = None
        """Set if the pservers' optimizer uses it, which makes it worth sending early."""
        self._buffer: GradientBuffer | None = None
        self._hooks: dict[str, Any] = {}
        self._timing = OfferTiming()
        self._after_last_pass: tuple[int, int] | None = None
        self._own: torch.Tensor | None = None
        self._combined: Pushed = None
        # A combined gradient that has taken the own one's place, and this trainer's share of it.
        self._shared: tuple[weakref.ref[torch.Tensor], float] | None = None
        self._was_shown = False  # Since the last backward pass.
        self.has_been_combined = False

    def join(self, buffer: NDArray[Any] | None) -> None:
        if buffer is not None:
            self._buffer = GradientBuffer(self.served.value.name, buffer)
        self._add_hook("register_post_accumulate_grad_hook", self._on_pass)

    def _add_hook(self, method: str, hook: Callable[[torch.Tensor], None]) -> None:
        """PyTorch takes one only while a parameter needs a gradient, and it may be thawed later."""
        parameter, is_thawed = self._parameter, self._parameter.requires_grad
        if method not in self._hooks and not parameter.is_inference():
            self._hooks[method] = getattr(parameter.requires_grad_(), method)(hook)
            parameter.requires_grad_(is_thawed)

    def _can_borrow_buffer(self) -> bool:
        parameter = self._parameter
        has_type = type_name(parameter.dtype) == self.served.value.dtype
        return bool(has_type and _staging.is_on_host(parameter) and parameter.is_contiguous())

    def _move_to(self, buffer: GradientBuffer, gradient: torch.Tensor) -> None:
        if not buffer.holds(gradient):
            buffer.fill(gradient)
            if self._can_borrow_buffer() and not gradient._is_view():
                buffer.lend_to(gradient)

    def _on_pass(self, _: torch.Tensor) -> None:
        with _unwatched():
            gradient, buffer = gradient_of(self._parameter), self._buffer
            if gradient is None:
                return
            # With a graph of its own, it is the script's to differentiate.
            is_plain = not gradient.is_sparse and not gradient.requires_grad
            # One on a GPU waits for the step. A copy now would stall the pass, and the step would
            # have to repeat it, since a write through `grad.data` leaves no trace.
            if self.offer and buffer and is_plain and _staging.is_on_host(gradient):
                is_due = self._timing.note_pass()
                is_free = buffer.holds(gradient) or buffer.take_back()
                if is_free and (is_due or self._can_borrow_buffer()):
                    self._move_to(buffer, gradient)
                if is_free and is_due:
                    self.offer()
            self._after_last_pass, self._was_shown = self._mark(), False
        if self.previews is not None:
            self.previews.note_gradient()

    def _mark(self) -> tuple[int, int] | None:
        gradient = gradient_of(self._parameter)
        return None if gradient is None else (id(gradient), gradient._version)

    @property
    def is_new(self) -> bool:
        """Whether a backward pass has left it since the last step."""
        with _unwatched():
            if self._after_last_pass is None or gradient_of(self._parameter) is None:
                return False
            return self._after_last_pass == self._mark() or not self._is_zero()

    def _share(self, gradient: torch.Tensor) -> float:
        return self._shared[1] if self._shared and self._shared[0]() is gradient else 1

    def _pushed(self, gradient: torch.Tensor) -> Pushed:
        share = self._share(gradient)
        if self._buffer is None:
            return _rows_of(gradient if share == 1 else gradient * share)
        if share != 1 or not self._buffer.holds(gradient):
            self._buffer.fill(gradient, share)
        return self._buffer.array

    def to_push(self) -> Pushed:
        with _unwatched():
            gradient = gradient_of(self._parameter)
            return None if gradient is None else self._pushed(gradient)

    def for_step(self) -> Pushed:
        with _unwatched():
            gradient, last = gradient_of(self._parameter), self._after_last_pass
            was_changed = gradient is not None and last not in (None, self._mark())
            # A preview uses what was offered, whatever the script does afterwards.
            self._timing.note_step(was_changed_afterwards=was_changed and not self._was_shown)
        return self.to_push()

    def send_values_instead(self) -> NDArray[Any]:
        """Puts the parameter's new values where its gradient would go."""
        assert self._buffer is not None
        with _unwatched():
            self._buffer.fill(self._parameter)
        return self._buffer.array

    def end_step(self) -> None:
        self._after_last_pass = None
        if self.previews is not None:
            self.stop_watching()

    def watch(self) -> bool:
        if self._look is not None or self._shared is not None:
            self._go_on_from_combined()
        if (gradient := gradient_of(self._parameter)) is not None:
            free_parameter(self._parameter)
            trap_gradient(gradient, self._find_combined)
        elif self._parameter.requires_grad and self.previews is not None:
            trap_parameter(self._parameter, self.previews.look)
        return gradient is None or not gradient._is_view()

    def stop_watching(self) -> None:
        free_parameter(self._parameter)
        free_gradient(gradient_of(self._parameter))

    def _go_on_from_combined(self) -> None:
        assert self.previews is not None
        self.previews.settle_before_more(self)
        gradient = gradient_of(self._parameter)
        if gradient is not None and (share := self._share(gradient)) != 1:
            gradient.detach().mul_(share)
        self._shared = None

    def _before_pass(self, _: torch.Tensor) -> None:
        if self._look is not None or self._shared is not None:
            with _unwatched():
                self.watch()

    def _find_combined(self, own: OwnGradient) -> torch.Tensor:
        if self.previews is not None and own is gradient_of(self._parameter):
            self.previews.look()
        elif self.previews is not None:
            with _unwatched():
                # The answer goes where the current gradient's has gone.
                if isinstance(self._combined, np.ndarray):
                    self._combined = self._combined.copy()
                combined = self.previews.combine_earlier(self.served, self._pushed(own))
                own.combined = self._tensor_of(combined, own)
        if isinstance(own, OwnGradient) and own.combined is not None:
            return own.combined
        free_gradient(own)  # It has the combined values itself, or there are none.
        return own

    @torch.inference_mode(False)
    def _tensor_of(self, combined: Pushed, own: torch.Tensor | None) -> torch.Tensor | None:
        parameter = self._parameter
        if combined is None:
            return None
        if isinstance(combined, Rows):
            ids, values = (torch.tensor(each, device="cpu") for each in combined)
            tensor = torch.sparse_coo_tensor(
                ids[None],
                values,
                parameter.shape,
                device="cpu",
                check_invariants=False,
                is_coalesced=True,
            ).to(parameter.device, parameter.dtype)
            return tensor if own is None or own.is_sparse else tensor.to_dense()
        with torch.enable_grad():
            has_graph = own is not None and own.requires_grad
            tensor = own.clone() if own is not None and has_graph else torch.empty_like(parameter)
        tensor.data.copy_(torch.from_numpy(combined))
        return tensor

    def _put(self, values: torch.Tensor | None) -> None:
        """Into the tensor that is the gradient, where that can be, since the script may hold it."""
        gradient = gradient_of(self._parameter)
        if values is None or gradient is None or not _can_swap(gradient, values):
            self._parameter.grad = values
        elif gradient._is_view():
            gradient.detach().copy_(values)
        else:
            gradient.data = values
            if self._buffer is not None:
                self._buffer.note_holder(gradient)

    @torch.inference_mode(False)
    def _show(self, combined: Pushed) -> None:
        with _unwatched():
            free_parameter(self._parameter)
            self._own = own = gradient_of(self._parameter)
            shown = self._tensor_of(combined, own)
            if own is not None and shown is not None and _can_swap(own, shown):
                free_gradient(own)
                self._own = own.clone() if own._is_view() else own.data
                if self._buffer is not None:
                    self._buffer.note_holder(self._own)
            elif isinstance(own, OwnGradient):
                own.combined = shown
            self._put(shown)
            self._combined, self._was_shown, self.has_been_combined = combined, True, True
        self._add_hook("register_hook", self._before_pass)

    def _is_edited(self) -> bool:
        with _unwatched():
            now, shown = gradient_of(self._parameter), self._tensor_of(self._combined, self._own)
            if now is None or shown is None or now.is_sparse != shown.is_sparse:
                return now is not shown
            if not now.is_sparse:
                return not have_same_bits(to_array(now), to_array(shown))
            return not all(map(np.array_equal, _rows_of(now), _rows_of(shown)))

    def _is_zero(self) -> bool:
        with _unwatched():
            gradient = gradient_of(self._parameter)
            if gradient is None:
                return True
            return not (gradient._values() if gradient.is_sparse else gradient).any()

    def _go_back_to_own(self) -> None:
        with _unwatched():
            self._put(self._own)
        self._own = self._combined = None
        if (own := gradient_of(self._parameter)) is not None:
            trap_gradient(own, self._find_combined)

    def _keep_combined(self, share: float) -> None:
        gradient, self._own, self._combined = gradient_of(self._parameter), None, None
        self._shared = None if gradient is None or share == 1 else (weakref.ref(gradient), share)

    @torch.inference_mode(False)
    def release(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()
        self.stop_watching()
        self._own = self._combined = self._look = self.previews = self.offer = None
        if self._buffer is not None:
            with _unwatched():
                self._buffer.take_back()
        self._buffer = None
