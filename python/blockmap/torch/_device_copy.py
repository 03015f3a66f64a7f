"""A parameter's memory on a GPU, which gets the job's values and may be written by the script."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray

from . import _staging

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _have_same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    integer = _INTEGERS[first.element_size()]
    return bool(torch.equal(first.view(integer), second.view(integer)))


class DeviceCopy:
    """The job's values lie on the device a second time, so that a step finds the script's writes
    without fetching every weight. A version counter would miss a write through `data`."""

    def __init__(self, memory: torch.Tensor) -> None:
        self._memory = memory
        self._job_values: torch.Tensor | None = None
        self._uploaded: torch.Tensor | None = None  # A frozen one's `_job_values`, on the host.

    def forget(self) -> None:
        """The job's values may change without a `load`."""
        self._job_values = self._uploaded = None

    def load(self, values: NDArray[Any], *, is_frozen: bool) -> None:
        """It does not wait for the device, and is done with `values` when it returns."""
        memory, given = self._memory, torch.from_numpy(values).to(self._memory.dtype)
        # Another trainer may have trained what is frozen here, so only the values can tell.
        if self._uploaded is None or not _have_same_bits(self._uploaded, given):
            self.forget()
            pinned = _staging.empty_on_host(memory.shape, memory.dtype, memory.device).copy_(given)
            self._job_values = _staging.upload(pinned, memory.device)
            self._uploaded = pinned if is_frozen else None
        memory.copy_(self._job_values)

    def is_edited(self, differs_from_job: Callable[[], bool]) -> bool:
        """`differs_from_job` compares on the host, and is called only if the device cannot tell."""
        if self._job_values is not None and _have_same_bits(self._memory, self._job_values):
            return False
        self.forget()
        if differs_from_job():
            return True
        self._job_values = self._memory.clone()
        return False
