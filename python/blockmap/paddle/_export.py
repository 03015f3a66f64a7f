"""Reads what `blockmap export` writes."""

from __future__ import annotations

import os
from typing import Any

from .. import _native
from .._errors import BadInput
from .._job.exported_state import KEYS, state_in
from .._job.replica import load_optimizer_state
from .._job.saved_state import view_of
from .._job.served import Rows
from .._job.table import check_is_whole
from ._embedding import TableWeight
from ._keyed_state import named_tensors
from ._tensors import HALF_TYPES, from_raw, narrowed, type_name


def load_export(model: Any, path: str | os.PathLike[str]) -> None:
    """Loads an export into a layer, which may be a plain one. A tied parameter is stored once.

    If the export has optimizer state, that goes to the layer's wrapped optimizer, now or later.
    """
    stored = _native.map_tensors(path)
    check_is_whole(stored, repr(os.fsdecode(path)))
    found: list[tuple[str, Any]] = []
    for name, tensor in named_tensors(model).items():
        if 0 in tensor.shape:
            continue
        is_hashed = isinstance(tensor, TableWeight) and tensor.table.is_hashed
        if is_hashed != (name + KEYS in stored):
            raise BadInput(
                f"{name!r} is a hashed table in just one of the model and {os.fsdecode(path)!r}"
            )
        # Paddle's own loading would skip it with a warning.
        dtype, shape = type_name(tensor.dtype), list(tensor.shape)
        if is_hashed:
            shape[:1] = stored[name + KEYS][1]
        types = (dtype, "float32") if dtype in HALF_TYPES else (dtype,)
        if name not in stored or stored[name][0] not in types or stored[name][1] != shape:
            raise BadInput(
                f"{os.fsdecode(path)!r} has no {name!r} that is {dtype} {shape}; it is of "
                "another model"
            )
        found.append((name, tensor))
    for name, tensor in found:
        if name + KEYS in stored:
            tensor.table.assign(Rows(from_raw(stored[name + KEYS]), from_raw(stored[name])))
        elif stored[name][0] != type_name(tensor.dtype):
            tensor.set_value(narrowed(from_raw(stored[name]), type_name(tensor.dtype)))
        else:
            tensor.set_value(from_raw(stored[name]))
    load_optimizer_state((tensor, state_in(stored, name, view_of)) for name, tensor in found)
