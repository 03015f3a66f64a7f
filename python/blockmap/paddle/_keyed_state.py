"""A hashed table in a layer's `state_dict`: its keys, and then their rows.

Paddle loads a state by comparing each entry's shape and calling its `set_value`, with no hook.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.base.framework import EagerParamBase

from .._job.exported_state import KEYS
from .._job.served import Rows
from .._job.table import Table
from ._tensors import CPU, fetched, to_array


class _AnySize:
    __hash__ = object.__hash__

    def __eq__(self, _: object) -> bool:
        return True

    def __repr__(self) -> str:
        return "any"


class _Loading:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._keys: NDArray[Any] | None = None

    def set_keys(self, value: Any) -> None:
        self._keys = np.array(to_array(value))

    def set_rows(self, value: Any) -> None:
        rows = np.array(to_array(value))
        self._table.assign(rows if self._keys is None else Rows(self._keys, rows))


class KeyedPart(EagerParamBase):
    """Stands for the keys or the rows without fetching them. The table judges what is loaded."""

    weight: Any
    is_keys: bool

    @property
    def shape(self) -> list[Any]:
        return [_AnySize()] * (1 if self.is_keys else 2)

    def _is_initialized(self) -> bool:
        return True

    def numpy(self, *_: Any) -> NDArray[Any]:
        stored: Rows = self.weight.table.read_keyed()
        return stored.ids if self.is_keys else stored.values

    def cpu(self) -> Any:
        """What `paddle.save` asks for."""
        return paddle.Tensor(value=self.numpy(), place=CPU, zero_copy=True, name=self.name)


def keyed_state(weight: Any, name: str, *, is_fetched: bool) -> dict[str, Any]:
    table, loading = weight.table, _Loading(weight.table)
    if is_fetched:
        stored = table.read_keyed()
        keys = fetched(stored.ids, weight.name + KEYS, loading.set_keys)
        rows = fetched(stored.values, weight.name, loading.set_rows)
    else:
        keys, rows = (
            KeyedPart([1], table.value.dtype, name=weight.name + end) for end in (KEYS, "")
        )
        for part, load in ((keys, loading.set_keys), (rows, loading.set_rows)):
            part.weight, part.is_keys, part.set_value = weight, part is keys, load
    return {name + KEYS: keys, name: rows}


def named_tensors(model: Any) -> dict[str, Any]:
    """Parameters and buffers, each under its first name. No table is fetched."""
    named: dict[int, tuple[str, Any]] = {}
    for name, entry in model.state_dict(use_hook=False).items():
        if not isinstance(entry, KeyedPart):
            named.setdefault(id(entry), (name, entry))
        elif not entry.is_keys:
            named.setdefault(id(entry.weight), (name, entry.weight))
    return dict(named.values())
