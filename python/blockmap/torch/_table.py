"""A table on pservers, as PyTorch's autograd and optimizers use it."""

from __future__ import annotations

import zlib
from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._errors import BadInput
from .._job.description import Initializer
from .._job.memory import fits_in_memory
from .._job.served import Pushed, Rows
from .._job.table import Table
from ._first_values import KeyedValues, draw_all
from ._gradient_placeholder import TableGradient
from ._previews import WatchedGradient, call_after_backward_pass, is_in_backward_pass
from ._row_gradient import RowGradient
from ._tensors import to_array

_ADMISSION = ("admit_after", "admit_probability")
_ZEROS = Initializer("fill_constant", (("value", 0.0),))


class GradientOfTable(WatchedGradient):
    served: TorchTable

    def __init__(self, served: TorchTable) -> None:
        super().__init__(served)
        self.rows: RowGradient | None = None
        self.hooks: OrderedDict[int, Any] = OrderedDict()
        self.hooks_after: OrderedDict[int, Any] = OrderedDict()
        """Those of `register_post_accumulate_grad_hook`."""
        self._of_this_pass: tuple[int, RowGradient] | None = None  # Until the hooks have had it.
        self._is_watched = False
        self._own: Rows | None = None
        self._combined: Rows | None = None
        self._share = 1.0

    def _new_rows(self) -> RowGradient:
        return RowGradient(self.served.value, is_hashed=self.served.is_hashed)

    def add(self, rows: Rows) -> None:
        """From within a backward pass."""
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


class TorchTable(Table):
    """Before its job the trainer has its values, and makes them only if the script needs them."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.script_gradient = GradientOfTable(self)
        self.weight: Any = None
        """Once the job has begun."""
        # A digest draws nothing, so the model's other layers get the numbers that they would have.
        self.seed = zlib.crc32(torch.get_rng_state().numpy().data)
        self.copy: TableCopy | None = None
        """For an optimizer on the trainers."""
        self._lent: list[tuple[torch.Tensor, int]] = []  # With their versions then.
        self._keyed: KeyedValues | None = None  # A hashed one's, once it is read before its job.

    @property
    def shown_name(self) -> str:
        return repr(self.value.name) if self.value.name else "a table"

    @property
    def is_held_by_trainers(self) -> bool:
        """Whether a lookup now would use `values_before_job`."""
        is_elsewhere = self.replica is not None or self.is_hashed or self._file is not None
        return not is_elsewhere and fits_in_memory(self.value)

    def values_before_job(self) -> NDArray[Any]:
        """The script may change them in place, and the job starts from trainer 0's."""
        return self.values_to_edit(lambda: draw_all(self.value, self.initializer))

    def read(self) -> NDArray[Any]:
        is_here = self.replica is None and not self.is_hashed
        return self.values_before_job() if is_here else super().read()

    def copy_values(self) -> NDArray[Any]:
        self.take_lent_values_back()
        return self.read().copy() if self.replica is None else self.read()

    @torch.inference_mode(False)
    def lend_values(self) -> torch.Tensor:
        """For a `state_dict`, through which scripts also write."""
        self.take_lent_values_back()
        values = torch.from_numpy(self.read())
        if self.replica is not None:
            self._lent.append((values, values._version))
        return values

    def take_lent_values_back(self) -> None:
        while self._lent:
            values, version = self._lent.pop()
            if values._version != version:
                self.assign(to_array(values))

    def release(self) -> None:
        self.script_gradient.stop_watching()
        self.script_gradient.previews = self.copy = self._keyed = None
        self._lent.clear()

    def look_up(self, ids: NDArray[Any]) -> NDArray[Any]:
        if self.replica is None:
            return self._keys_before_job(ids) if self.is_hashed else self._rows_before_job(ids)
        self.take_lent_values_back()
        return super().look_up(ids)

    def _rows_before_job(self, ids: NDArray[Any]) -> NDArray[Any]:
        count = self.value.shape[0]
        if len(bad := ids[(ids < 0) | (ids >= count)]):
            raise BadInput(f"id {bad[0]} is not one of the {count} rows of {self.shown_name}")
        # A file need not fit in memory.
        first = self.first_values() if self._file is not None else None
        values = self.values_before_job() if first is None else first[1]
        rows: NDArray[Any] = np.asarray(values)[ids]
        return rows

    def _keys_before_job(self, keys: NDArray[Any]) -> NDArray[Any]:
        if self._keyed is None:
            given = (self.first_values() or (0, None))[1]
            assert not isinstance(given, np.ndarray)
            self._keyed = KeyedValues(given)
        admits_all = all(self.settings.get(name) in (None, 1) for name in _ADMISSION)
        rows = self._keyed.look_up(keys, self.value, self.initializer if admits_all else _ZEROS)
        rows[keys == self.padding_idx] = 0
        return rows

    def add_gradient(self, ids: NDArray[Any], values: NDArray[Any]) -> None:
        self.add_rows_of_gradient(self.without_padding(ids, values))

    def add_rows_of_gradient(self, rows: Rows) -> None:
        if self.replica is None:
            raise BadInput("training a table needs the pservers; wrap the model's optimizer first")
        self.script_gradient.add(rows)

    def clear_gradient(self) -> None:
        self.script_gradient.set(None)

    def gradient(self) -> Rows | None:
        return self.script_gradient.to_push()

    def assign(self, values: NDArray[Any] | Rows, *, is_lent: bool = False) -> None:
        """A table whose job is over is then ready for another."""
        self.copy = self._keyed = None
        if self.replica is not None and not self.replica.is_open:
            self._checked(values, "what is loaded")
            self.replica = None
        super().assign(values, is_lent=is_lent)

    def add_rows(self, keys: NDArray[Any], rows: NDArray[Any]) -> None:
        self._keyed = None
        super().add_rows(keys, rows)

    def set_initializer(self, initializer: Any) -> None:
        self._keyed = None
        super().set_initializer(initializer)


class TableCopy:
    """All of a table's values on the trainer, for an optimizer that pservers cannot run."""

    @torch.inference_mode(False)
    def __init__(self, table: TorchTable, dtype: torch.dtype, steps: int) -> None:
        self.values = torch.from_numpy(table.read()).to(dtype)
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
            self.gradient = (rows.sparse() if is_sparse else rows.dense()).to(self.values.dtype)
        if self._before is None and not is_lazy:
            self._before = self.values.clone()
        self.is_in_use = True

    def changed_rows(self) -> Rows:
        if self._before is not None:
            ids = (self.values != self._before).any(1).nonzero()[:, 0]
        elif self.gradient is not None:
            ids = self.gradient.indices()[0]
        else:
            ids = torch.empty(0, dtype=torch.int64, device="cpu")
        self._before = self.gradient = None
        return Rows(to_array(ids), to_array(self.values[ids]))
