"""Reads what `blockmap export` writes."""

from __future__ import annotations

import os

import torch

from .. import _native
from .._errors import BadInput
from .._job.table import check_is_whole
from ._tensors import from_raw


def load_export(model: torch.nn.Module, path: str | os.PathLike[str]) -> None:
    """Loads an export into a model, which may be a plain one. A tied parameter is stored once."""
    stored = _native.map_tensors(path)
    check_is_whole(stored, repr(os.fsdecode(path)))
    first_names: dict[int, str] = {}
    state = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        source = first_names.setdefault(id(tensor), name)
        if source in stored:
            state[name] = from_raw(stored[source])
        elif not name.endswith("_extra_state") and tensor.numel() > 0:
            raise BadInput(f"{os.fsdecode(path)!r} has no {source!r}; it is of another model")
        else:
            state[name] = tensor
    model.load_state_dict(state)
