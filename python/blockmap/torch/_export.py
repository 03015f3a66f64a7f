"""Reads what `blockmap export` writes."""

from __future__ import annotations

import os
from collections.abc import Iterator

import torch

from .. import _native
from .._errors import BadInput
from .._job.exported_state import KEYS, state_in
from .._job.replica import load_optimizer_state
from .._job.saved_state import view_of
from .._job.table import check_is_whole
from ._embedding import TableModule
from ._tensors import from_raw, from_storable


def _plain(name: str) -> str:
    """Without what torch.compile puts in the names of a module's tensors."""
    return name.replace("_orig_mod.", "")


def _named_tensors(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor, bool]]:
    """Those of a `state_dict`, without fetching a table, and whether each is a hashed table."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        is_hashed = isinstance(module, TableModule) and module.table.is_hashed
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and key not in module._non_persistent_buffers_set:
                yield f"{prefix}.{key}" if prefix else key, tensor, is_hashed


def load_export(model: torch.nn.Module, path: str | os.PathLike[str]) -> None:
    """Loads an export into a model, which may be a plain one. A tied parameter is stored once.

    If the export has optimizer state, that goes to the model's wrapped optimizer, now or later.
    """
    model = getattr(model, "_orig_mod", model)
    stored = {_plain(name): raw for name, raw in _native.map_tensors(path).items()}
    shown = repr(os.fsdecode(path))
    check_is_whole(stored, shown)
    firsts: dict[int, tuple[str, torch.Tensor]] = {}
    values = {}
    for name, tensor, is_hashed in _named_tensors(model):
        source = firsts.setdefault(id(tensor), (_plain(name), tensor))[0]
        for end in ("", KEYS) if is_hashed else ("",):
            if source + end in stored:
                values[name + end] = from_storable(from_raw(stored[source + end]), tensor.dtype)
            elif tensor.numel() > 0:
                raise BadInput(f"{shown} has no {source + end!r}; it is of another model")
    model.load_state_dict(values, strict=False)
    load_optimizer_state((t, state_in(stored, name, view_of)) for name, t in firsts.values())
