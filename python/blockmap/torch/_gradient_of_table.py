"""Collects a table's gradient from backward passes, and shows it to the script."""

from __future__ import annotations

from collections import OrderedDict
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .._job.served import Pushed, Rows
from ._gradient_placeholder import TableGradient
from ._previews import WatchedGradient, call_after_backward_pass, is_in_backward_pass
from ._row_gradient import RowGradient
from ._tensors import to_array

if TYPE_CHECKING:
    from ._table import TorchTable


class GradientOfTable(WatchedGradient):
    served: TorchTable

    def __init__(self, served: TorchTable) -> None:
        super().__init__(served)
        self.rows: RowGradient | None = None
        self.is_dense = False
        """Whether plain PyTorch would have made the latest gradient a dense tensor."""
        self.hooks: OrderedDict[int, Any] = OrderedDict()
        self.hooks_after: OrderedDict[int, Any] = OrderedDict()
        """Those of `register_post_accumulate_grad_hook`."""
        self._of_this_pass: tuple[int, RowGradient] | None = None  # Until the hooks have had it.
        self._is_watched = False
        self._own: Rows | None = None
        self._combined: Rows | None = None
        self._share = 1.0

    def _new_rows(self) -> RowGradient:
        table = self.served
        with torch._C.DisableTorchFunctionSubclass():
            device = torch.device("cpu") if table.weight is None else table.weight.device
        return RowGradient(table.value, device, is_hashed=table.is_hashed)

    @property
    def has_begun(self) -> bool:
        return self.rows is not None or self._of_this_pass is not None

    def add(self, rows: Rows, *, is_dense: bool) -> None:
        """From within a backward pass."""
        self.is_dense = is_dense or (self.is_dense and self.has_begun)
        if self.hooks or self.hooks_after:
            current = torch._C._current_graph_task_id()
            if self._of_this_pass is None or self._of_this_pass[0] != current:
                self._of_this_pass = current, self._new_rows()
                of_this_pass = self._of_this_pass[1]
                call_after_backward_pass(lambda: self._run_hooks(of_this_pass))
            self._of_this_pass[1].add(rows)
        else:
            self._accumulate(rows)
        if self.previews is not None:
            self.previews.note_gradient()

    def _accumulate(self, rows: Rows) -> None:
        self._go_on_from_combined()
        self.rows = self.rows or self._new_rows()
        self.rows.add(rows)
        if self.previews is not None:
            self.rows.before_use = self._before_use

    def _run_hooks(self, rows: RowGradient) -> None:
        """As for any parameter, they get the gradient of all its uses in the pass at once."""
        self._of_this_pass, gradient = None, TableGradient.of(rows)
        for hook in list(self.hooks.values()):
            gradient = gradient if (changed := hook(gradient)) is None else changed
        self.is_dense |= not (isinstance(gradient, TableGradient) or gradient.is_sparse)
        self._accumulate(self._rows_of(gradient).rows())
        for hook in list(self.hooks_after.values()):
            hook(self.served.weight)

    def _rows_of(self, gradient: torch.Tensor) -> RowGradient:
        if isinstance(gradient, TableGradient):
            return gradient.rows
        rows = self._new_rows()
        if gradient.is_sparse:
            values = np.array(to_array(gradient._values()), self.served.value.dtype)
            rows.set_rows(Rows(np.array(to_array(gradient._indices()[0])), values))
        else:
            rows.dense().copy_(gradient.detach())
        return rows

    def get(self) -> TableGradient | None:
        if self.rows is None and self._is_watched and self.previews and not is_in_backward_pass():
            self.previews.look()
        return None if self.rows is None else TableGradient.of(self.rows)

    def set(self, gradient: torch.Tensor | None) -> None:
        if gradient is not None and not isinstance(gradient, TableGradient):
            self.is_dense = not gradient.is_sparse
        self.rows = None if gradient is None else self._rows_of(gradient)
        self._is_watched, self._share = False, 1.0

    def _before_use(self, rows: RowGradient) -> None:
        if self.previews is None or is_in_backward_pass():
            return
        if rows is self.rows:
            self.previews.look()
        else:
            combined = self.previews.combine_earlier(self.served, rows.rows())
            rows.set_rows(combined if isinstance(combined, Rows) else None)
        rows.before_use = None

    def to_push(self) -> Rows | None:
        if self.rows is None:
            return None
        rows = self.rows.rows()
        return rows if self._share == 1 else Rows(rows.ids, rows.values * self._share)

    def _go_on_from_combined(self) -> None:
        if self.previews is not None and self._look is not None:
            self.previews.settle_before_more(self)
        if self.rows is not None and self._share != 1:
            self.rows.set_rows(self.to_push())
        self._share = 1.0

    def watch(self) -> bool:
        self._go_on_from_combined()
        self._is_watched = self.served.weight.requires_grad
        if self.rows is not None:
            self.rows.before_use = self._before_use
        return True

    def stop_watching(self) -> None:
        self._is_watched = False
        if self.rows is not None:
            self.rows.before_use = None

    def end_step(self) -> None:
        self.stop_watching()
        if self.served.has_own_optimizer:
            self.set(None)

    def _show(self, combined: Pushed) -> None:
        assert not isinstance(combined, np.ndarray)
        self.stop_watching()
        self._own, self._combined, self._share = self.to_push(), combined, 1.0
        self.rows = None if combined is None else self.rows or self._new_rows()
        if self.rows is not None:
            self.rows.set_rows(combined)

    def _is_edited(self) -> bool:
        if self.rows is None or self._combined is None:
            return (self.rows is None) != (self._combined is None)
        now, shown = self.rows.rows(), self._combined
        return not all(
            np.array_equal(a[np.argsort(now.ids)], b[np.argsort(shown.ids)], equal_nan=True)
            for a, b in zip(now, shown, strict=True)
        )

    def _is_zero(self) -> bool:
        return self.rows is None or not self.rows.rows().values.any()

    def _go_back_to_own(self) -> None:
        if self.rows is not None:
            self.rows.set_rows(self._own)
            self.rows.before_use = self._before_use
        self.rows = None if self._own is None else self.rows
        self._own = self._combined = None

    def _keep_combined(self, share: float) -> None:
        self._own, self._combined, self._share = None, None, share
