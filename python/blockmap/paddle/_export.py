"""Reads what `blockmap export` writes."""

from __future__ import annotations

import os
from typing import Any

from .. import _native
from .._errors import BadInput
from ._tensors import from_raw, type_name


def load_export(model: Any, path: str | os.PathLike[str]) -> None:
    """Loads an export into a layer, which may be a plain one. A tied parameter is stored once."""
    stored = _native.map_tensors(path)
    found: dict[int, tuple[str, Any]] = {}
    for name, tensor in model.state_dict(use_hook=False).items():
        if id(tensor) in found or 0 in tensor.shape:
            continue
        # Paddle's own loading would skip it with a warning.
        wanted = (type_name(tensor.dtype), list(tensor.shape))
        if name not in stored or stored[name][:2] != wanted:
            raise BadInput(
                f"{os.fsdecode(path)!r} has no {name!r} that is {wanted[0]} {wanted[1]}; it is of "
                "another model"
            )
        found[id(tensor)] = name, tensor
    for name, tensor in found.values():
        tensor.set_value(from_raw(stored[name]))
