"""A table as an optimizer on the trainers sees it."""

from __future__ import annotations

from types import FrameType

import torch

from .._job.served import Rows
from .._job.table import Table
from ._row_gradient import RowGradient
from ._rules import needs_dense_gradient
from ._tensors import to_array


class TableCopy:
    """All of a table's values on the trainer, for an optimizer that pservers cannot run."""

    @torch.inference_mode(False)
    def __init__(self, table: Table, device: torch.device, dtype: torch.dtype, steps: int) -> None:
        self.values = torch.from_numpy(table.read()).to(device, dtype)
        self.steps = steps
        """After which these are the job's values."""
        self.gradient: torch.Tensor | None = None
        self.is_in_use = False
        """Whether the table's weight stands for it now."""
        self._before: torch.Tensor | None = None

    def begin_update(self, rows: RowGradient | None, *, is_sparse: bool, is_lazy: bool) -> None:
        """A lazy optimizer moves only the rows of its gradient."""
        self.gradient = None
        if rows is not None:
            self.gradient = (rows.sparse() if is_sparse else rows.dense()).to(self.values)
        if self._before is None and not is_lazy:
            self._before = self.values.clone()
        self.is_in_use = True

    def gradient_for(self, reader: FrameType) -> torch.Tensor | None:
        if self.gradient is not None and self.gradient.is_sparse and needs_dense_gradient(reader):
            self.gradient = self.gradient.to_dense()
        return self.gradient

    def changed_rows(self) -> Rows:
        if self._before is not None:
            ids = (self.values != self._before).any(1).nonzero()[:, 0]
        elif self.gradient is not None:
            ids = self.gradient.indices()[0]
        else:
            ids = torch.empty(0, dtype=torch.int64, device="cpu")
        self._before = self.gradient = None
        return Rows(to_array(ids), to_array(self.values[ids]))
