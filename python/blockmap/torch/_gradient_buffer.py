"""The client's buffer for a dense gradient, which is lent to the parameter as its `grad`."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray

from . import _staging


def _nothing() -> None:
    return None


class GradientBuffer:
    @torch.inference_mode(False)
    def __init__(self, name: str, array: NDArray[Any]) -> None:
        self._name, self.array, self._tensor = name, array, torch.from_numpy(array)
        # The last `grad` that was a view of the buffer, and the array behind all views of that.
        self._lent: Callable[[], torch.Tensor | None] = _nothing
        self._lent_array: Callable[[], Any] = _nothing

    def holds(self, gradient: torch.Tensor) -> bool:
        return not gradient.is_sparse and gradient.data_ptr() == self._tensor.data_ptr()

    def take_back(self) -> bool:
        """A script may have kept an earlier gradient. Returns whether no view of it is left."""
        if (kept := self._lent()) is not None and self.holds(kept):
            kept.data = kept.data.clone()
        self._lent = _nothing
        return self._lent_array() is None

    def fill(self, gradient: torch.Tensor, share: float = 1) -> None:
        if not self.take_back():
            warnings.warn(
                f"a view of an earlier gradient of {self._name!r} is still held, and now shows the "
                "new one; keep a clone()",
                stacklevel=1,
            )
        dense = gradient.detach().to_dense()
        self._tensor.copy_(dense if _staging.is_on_host(dense) else _staging.download([dense])[0])
        if share != 1:
            self._tensor.mul_(share)

    def lend_to(self, gradient: torch.Tensor) -> None:
        """Later passes add to it in place, and what the script does to it counts."""
        array = self.array.view()
        gradient.data = torch.from_numpy(array)
        self._lent, self._lent_array = weakref.ref(gradient), weakref.ref(array)

    def note_holder(self, gradient: torch.Tensor) -> None:
        """The memory of the gradient that it was lent to may have gone to this one."""
        if self.holds(gradient):
            self._lent = weakref.ref(gradient)
