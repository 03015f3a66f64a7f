"""A table on pservers, and its gradient as a Paddle script sees it."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.base.framework import _current_expected_place

from .._errors import BadInput
from .._job.served import Pushed, Rows, Served
from .._job.table import Table
from ._previews import WatchedGradient, scaled
from ._table_copy import TableCopy


class RowsGradient(paddle.Tensor):
    """The rows that were looked up, each once. Like Paddle's sparse gradient it has `rows()`."""

    ids: NDArray[Any]

    def rows(self) -> list[int]:
        return list(self.ids.tolist())

    def __getitem__(self, *_: Any) -> Any:
        raise BadInput(
            "the gradient of a table on pservers has only the rows that were looked up, so an id "
            "is no index of it; weight.gradient() gives those rows and their ids"
        )

    __setitem__ = __getitem__


class GradientOfTable(WatchedGradient):
    def __init__(self, served: Served) -> None:
        super().__init__(served)
        self._parts: list[Rows] = []
        self._tensor: RowsGradient | None = None  # In their place, once the script has asked.
        self.is_unscaled = False

    @property
    def exists(self) -> bool:
        return self._tensor is not None or bool(self._parts)

    def add(self, rows: Rows) -> None:
        """From within a backward pass."""
        self._before_pass()
        if self._tensor is not None:
            self._write(self._read())
        self._parts.append(rows)
        self.is_unscaled = False
        if self.previews is not None:
            self.previews.note_gradient()

    def clear(self) -> None:
        self._write(None)
        self.is_unscaled = False
        self.note_cleared()

    def get(self) -> RowsGradient | None:
        """None if it has no rows, since Paddle's ops fail on an empty tensor."""
        self.look()
        if self._tensor is None and (rows := self._read()) is not None and len(rows.ids) > 0:
            ids, places = np.unique(rows.ids, return_inverse=True)
            values = np.zeros((len(ids), rows.values.shape[1]), rows.values.dtype)
            np.add.at(values, places, rows.values)
            self._tensor = RowsGradient(value=values, place=_current_expected_place())
            self._tensor.ids, self._parts = ids, []
            if self._shown is not None and not self.is_unscaled:
                self._shown = self._read()  # Another order of the rows is no edit.
        return self._tensor

    def seen_rows(self) -> Rows | None:
        self.look()
        return self._read()

    def set(self, values: Any) -> None:
        tensor = self.get()
        if tensor is None or not isinstance(values, paddle.Tensor) or values.shape != tensor.shape:
            raise BadInput(
                "the gradient of a table on pservers has only the rows that were looked up; "
                "replace it by a tensor of its own shape, or by None"
            )
        tensor.set_value(values.detach().astype(tensor.dtype))

    def unscale(self, scale: float) -> bool:
        """Returns whether it has overflowed. Two optimizers may both bring it to a scaler."""
        if (rows := self.seen_rows()) is None:
            return False
        if not self.is_unscaled and self._tensor is not None:
            self._tensor.scale_(1 / scale)
        elif not self.is_unscaled:
            self._write(scaled(rows, 1 / scale))
        self.is_unscaled = True
        return not np.isfinite(rows.values).all()

    def _read(self) -> Rows | None:
        if self._tensor is not None:
            return Rows(self._tensor.ids, self._tensor.numpy())
        if len(self._parts) > 1:
            ids, values = zip(*self._parts, strict=True)
            self._parts = [Rows(np.concatenate(ids), np.concatenate(values))]
        return self._parts[0] if self._parts else None

    def _write(self, gradient: Pushed) -> None:
        """No copy is needed, since nothing changes a part in place."""
        assert not isinstance(gradient, np.ndarray)
        self._tensor, self._parts = None, [] if gradient is None else [gradient]

    def own_part(self) -> Rows | None:
        rows = scaled(self._read(), self._share)
        assert not isinstance(rows, np.ndarray)
        return rows


class PaddleTable(Table):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.script_gradient = GradientOfTable(self)
        # Reading it draws nothing, so other layers get the numbers that they would have.
        self.seed: int = paddle.base.core.default_cpu_generator().initial_seed()
        self.copy: TableCopy | None = None
        """For an optimizer on the trainers."""

    @property
    def is_ahead_of_pservers(self) -> bool:
        return self.copy is not None and self.copy.is_ahead

    def look_up(self, ids: NDArray[Any]) -> NDArray[Any]:
        if self.copy is not None and self.copy.is_ahead:
            return self.copy.look_up(ids)
        return super().look_up(ids)

    def assign(self, values: NDArray[Any] | Rows, *, is_lent: bool = False) -> None:
        """A table whose job is over is then ready for another."""
        self.copy = None
        if self.replica is not None and not self.replica.is_open:
            self._checked(values, "what is loaded")
            self.replica = None
        super().assign(values, is_lent=is_lent)

    def add_gradient(self, ids: NDArray[Any], values: NDArray[Any]) -> None:
        """Paddle's sparse gradient keeps the padding's row, and so does a table with rows."""
        self.job("training")
        if self.is_hashed:
            self.script_gradient.add(self.without_padding(ids, values))
        else:
            self.script_gradient.add(Rows(ids, np.ascontiguousarray(values, self.value.dtype)))

    @property
    def has_gradient(self) -> bool:
        return self.script_gradient.exists

    def clear_gradient(self) -> None:
        self.script_gradient.clear()

    def gradient(self) -> Rows | None:
        return self.script_gradient.own_part()
