"""All of a table's values on the trainer, for an optimizer that pservers cannot run."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.base.framework import EagerParamBase

from .._job.served import Rows, changed_rows, dense_of
from ._sparse_gradient import set_sparse_gradient
from ._tensors import place_of
from ._traps import clear_gradient_of


class TableCopy:
    def __init__(self, weight: Any, values: NDArray[Any], steps: int) -> None:
        self._weight, self._weight_class = weight, type(weight)
        self._job_values, self._tensor = values, paddle.to_tensor(values)
        self.steps = steps
        """After which these are the job's values."""
        self.is_ahead = False
        """Whether an optimizer may have changed it since. A closure then looks rows up here."""

    def lend(self, gradient: Rows | None, *, is_sparse: bool) -> None:
        """Makes the table's weight an ordinary parameter with these values, until `take_back`."""
        weight, self.is_ahead = self._weight, True
        weight.__class__ = EagerParamBase
        weight.get_tensor()._share_data_with(self._tensor.get_tensor())
        if gradient is not None and is_sparse and len(gradient.ids) > 0:
            set_sparse_gradient(weight, gradient)
        elif gradient is not None:
            values = dense_of(gradient, self._job_values.shape)
            place = place_of(weight.get_tensor())
            weight._copy_gradient_from(paddle.to_tensor(values, place=place))

    def take_back(self) -> None:
        weight = self._weight
        if type(weight) is self._weight_class:
            return
        # The optimizer may have given it other memory.
        self._tensor.get_tensor()._share_data_with(weight.get_tensor())
        clear_gradient_of(weight, False)
        weight.get_tensor()._clear()
        weight.__class__ = self._weight_class

    def look_up(self, ids: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(self._tensor.get_tensor())[ids]  # type: ignore[no-any-return]

    def take_changes(self, steps: int) -> Rows:
        """Once the job has taken `steps`, they will be its own."""
        rows = changed_rows(np.asarray(self._tensor.get_tensor()), self._job_values)
        self._job_values[rows.ids] = rows.values
        self.steps, self.is_ahead = steps, False
        return rows
