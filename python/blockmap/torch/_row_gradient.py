"""A table's gradient, which is zero in all but a few rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._errors import BadInput
from .._job.description import Value
from .._job.memory import check_fits_in_memory
from .._job.served import Rows
from ._tensors import to_array


class RowGradient:
    """It is a list of parts until the script uses it, and from then on one compact tensor.

    That tensor has a row for each distinct id, and one more which stands for all other rows. So
    whatever acts on each element can act on it in place of the whole gradient. It lies on the
    weight's device, since scripts combine it with the gradients of other parameters.
    """

    def __init__(self, table: Value, device: torch.device, *, is_hashed: bool) -> None:
        self.table, self.device, self.is_hashed = table, device, is_hashed
        self.before_use: Callable[[RowGradient], None] | None = None
        self._parts: list[Rows] = []
        self._ids: NDArray[Any] = np.empty(0, "int64")
        self._compact: torch.Tensor | None = None
        # Once it is widened: the ids that it had before. Lazy optimizers move no others for zeros.
        self._touched: NDArray[Any] | None = None

    def like(self, ids: NDArray[Any], compact: torch.Tensor) -> RowGradient:
        other = RowGradient(self.table, compact.device, is_hashed=self.is_hashed)
        other._ids, other._compact = ids, compact
        other._touched = self._ids if self._touched is None else self._touched
        return other

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.table.dtype) if self._compact is None else self._compact.dtype

    def move_to(self, device: torch.device) -> None:
        self.device = device
        self._compact = None if self._compact is None else self._compact.to(device)

    def set_rows(self, rows: Rows | None) -> None:
        self._parts, self._compact, self._touched = [] if rows is None else [rows], None, None

    def add(self, rows: Rows) -> None:
        if self._compact is not None:
            self.set_rows(self.rows())
        self._parts.append(rows)

    def rows(self) -> Rows:
        """Ids may repeat. It is no use by the script."""
        if self._compact is None:
            if len(self._parts) != 1:
                empty = Rows(self._ids[:0], np.empty((0, self.table.shape[1]), self.table.dtype))
                self._parts = [Rows(*map(np.concatenate, zip(empty, *self._parts, strict=True)))]
            return self._parts[0]
        if self._compact[-1].any() and not self.has_every_row:
            self._add_other_rows()
        values = np.ascontiguousarray(to_array(self._compact[:-1]), self.table.dtype)
        if self._touched is None:
            return Rows(self._ids, values)
        is_sent = values.any(1) | np.isin(self._ids, self._touched)
        return Rows(self._ids[is_sent], values[is_sent])

    @property
    def has_every_row(self) -> bool:
        return not self.is_hashed and len(self._ids) == self.table.shape[0]

    @torch.inference_mode(False)
    def compact(self) -> tuple[NDArray[Any], torch.Tensor]:
        """The distinct ids in ascending order, and the tensor, which may be changed in place."""
        if self.before_use is not None:
            self.before_use(self)
        if self._compact is None:
            rows = self.rows()
            self._ids, places = np.unique(rows.ids, return_inverse=True)
            values = torch.tensor(rows.values, device="cpu")
            # On the host, since a GPU would add a repeated id's rows in any order.
            sums = values.new_zeros(len(self._ids) + 1, values.shape[1])
            self._compact = sums.index_add_(0, torch.from_numpy(places), values).to(self.device)
        return self._ids, self._compact

    @torch.inference_mode(False)
    def over(self, ids: NDArray[Any]) -> torch.Tensor:
        """The compact tensor for these ids, which include its own. With more it is a copy."""
        own, compact = self.compact()
        if len(own) == len(ids):
            return compact
        wider = compact[-1].expand(len(ids) + 1, -1).clone()
        wider[torch.from_numpy(np.searchsorted(ids, own))] = compact[:-1]
        return wider

    def widen(self, ids: NDArray[Any]) -> None:
        own = self.compact()[0]
        if len(own) < len(ids):
            self._touched = own if self._touched is None else self._touched
            self._ids, self._compact = ids, self.over(ids)

    def _add_other_rows(self) -> None:
        name = self.table.name
        if self.is_hashed:
            raise BadInput(
                f"this needs the gradient of every key of the hashed table {name!r}, and pservers "
                "take only that of the keys that were looked up; act on weight.grad.values()"
            )
        check_fits_in_memory(
            self.table, f"the whole gradient of {name!r}", "act on weight.grad.values()"
        )
        use, self.before_use = self.before_use, None
        self.widen(np.arange(self.table.shape[0]))
        self.before_use = use

    def dense(self) -> torch.Tensor:
        """All rows, which may be changed in place."""
        self.compact()
        if not self.has_every_row:
            self._add_other_rows()
        return self.compact()[1][:-1]

    def sparse(self) -> torch.Tensor:
        self.compact()
        ids, values = self.rows()
        return torch.sparse_coo_tensor(
            torch.tensor(ids, device="cpu")[None],
            torch.from_numpy(values),
            self.table.shape,
            device="cpu",
            check_invariants=False,
            is_coalesced=True,
        ).to(self.device)
