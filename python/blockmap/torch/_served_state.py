"""One parameter's optimizer state on the pservers, as an entry of PyTorch's `optimizer.state`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from .._errors import BadInput
from .._job.description import Value
from .._job.memory import fits_in_memory
from .._job.replica import Replica, Writes
from .._job.served import Rows
from ._served import TorchServed
from ._table import TorchTable
from ._tensors import to_array
from ._unfetched_state import UnfetchedState

Entry = dict[str, Any]

_KEYS = "keys"
"""A hashed table's entry has them, and a row of each tensor for each."""


class ServedState:
    def __init__(
        self,
        replica: Replica,
        served: TorchServed,
        values: Mapping[str, Value],
        optimizer: Optimizer | None,
    ) -> None:
        """Without an `optimizer`, it is the state of a table's own."""
        self._replica, self._served, self._values = replica, served, values
        self._optimizer = optimizer
        self._is_hashed = isinstance(served, TorchTable) and served.is_hashed
        self.names = frozenset([*values, _KEYS] if self._is_hashed else values)

    def _is_by_key(self, value: Value) -> bool:
        return self._is_hashed and len(value.shape) == 2

    @torch.inference_mode(False)
    def read(self) -> Entry:
        """Empty until the parameter's first step, except under Adagrad, as in PyTorch."""
        replica, optimizer, values = self._replica, self._optimizer, dict(self._values)
        entry: Entry = {}
        is_made_at_first_step = optimizer and not isinstance(optimizer, torch.optim.Adagrad)
        if optimizer and "step" in values:
            count = int(replica.read(values.pop("step"))[0])
            if count == 0 and is_made_at_first_step:
                return {}
            if isinstance(optimizer, torch.optim.SparseAdam):
                entry["step"] = count
            elif not isinstance(optimizer, torch.optim.SGD):
                entry["step"] = torch.tensor(float(count), device="cpu")
        if values and self._is_hashed:
            entry[_KEYS] = torch.from_numpy(replica.read_keys(self._served.value))
        for name, value in values.items():
            if isinstance(self._served, TorchTable) and not fits_in_memory(
                whole := self._whole(value, entry)
            ):
                entry[name] = UnfetchedState.of(whole)
            elif self._is_by_key(value):
                rows = replica.read_keyed_state(value, len(entry[_KEYS]))
                entry[name] = torch.from_numpy(rows[:, : self._served.state_width])
            elif isinstance(self._served, TorchTable):
                device = self._served.device_for_all_rows(self._served.weight.device)
                entry[name] = torch.from_numpy(replica.read(value)).to(device)
            else:
                entry[name] = torch.from_numpy(replica.read(value)).to(self._served.tensor.device)
        has_no_count = is_made_at_first_step and "step" not in self._values
        is_used = (isinstance(each, UnfetchedState) or each.any() for each in entry.values())
        return {} if has_no_count and not any(is_used) else entry

    def _whole(self, value: Value, entry: Entry) -> Value:
        if not self._is_by_key(value):
            return value
        return Value(value.name, (len(entry[_KEYS]), self._served.state_width or 0), value.dtype)

    def _first_value(self, name: str) -> float:
        if name == "sum" and self._optimizer is not None:
            return float(self._optimizer.defaults["initial_accumulator_value"])
        return 0.0

    def writes(self, entry: Mapping[str, Any], *, is_complete: bool = True) -> Writes:
        """If the entry `is_complete`, what it lacks goes back to its first values."""
        writes: dict[Value, Any] = {}
        for name, value in self._values.items():
            # SGD counts no steps, and dampens once it has a buffer.
            has_buffer = name == "step" and entry.get("momentum_buffer") is not None
            given = entry.get(name, 1 if has_buffer else None)
            if isinstance(given, UnfetchedState):
                if given.value.name != value.name:
                    raise given.refusal(f"a change of {value.name!r}")
                continue
            # What an optimizer makes for a table before the job has no values of its own.
            if isinstance(given, torch.Tensor) and given.numel() > 1 and not any(given.stride()):
                given = None if self._first_value(name) == given[0, 0] else given
            if given is None and not is_complete:
                continue
            array = to_array(given) if isinstance(given, torch.Tensor) else given
            if self._is_by_key(value):
                writes[value] = self._rows(name, array, entry.get(_KEYS))
            elif given is None:
                writes[value] = np.broadcast_to(self._first_value(name), value.shape)
            elif np.size(array) == math.prod(value.shape):
                writes[value] = np.reshape(array, value.shape)
            else:
                raise BadInput(f"the state's {value.name!r} is of another model")
        return writes

    def _rows(self, name: str, given: Any, keys: torch.Tensor | None) -> Rows:
        table, width = self._served.value, self._served.state_width
        if given is None:
            ids = self._replica.read_keys(table)
            return Rows(ids, np.broadcast_to(self._first_value(name), (len(ids), width or 0)))
        if keys is None or np.shape(given) != (len(keys), width):
            raise BadInput(f"the state of {table.name!r} lacks its keys, or is of another model")
        return Rows(to_array(keys), given)


def checked_whole(entry: Entry) -> Entry:
    """For a copy that must outlast the pservers' state."""
    for each in entry.values():
        if isinstance(each, UnfetchedState):
            raise each.refusal("a copy of the optimizer's state")
    return entry


def is_same_entry(first: Mapping[str, Any], second: Mapping[str, Any], state: ServedState) -> bool:
    """In what the pservers hold of them."""

    def is_same(one: Any, other: Any) -> bool:
        if one is None or other is None:
            return one is other
        if isinstance(one, UnfetchedState) or isinstance(other, UnfetchedState):
            return getattr(one, "value", None) == getattr(other, "value", None)
        one, other = (to_array(torch.as_tensor(each, device="cpu")) for each in (one, other))
        return bool(np.array_equal(one, other, equal_nan=True))

    return all(is_same(first.get(name), second.get(name)) for name in state.names)
