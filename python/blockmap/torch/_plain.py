"""Turns tables back into PyTorch's own modules."""

from __future__ import annotations

from typing import TypeVar

import torch

from .._errors import BadInput
from .._job.mapped_export import sources
from .._job.reader import Reader
from . import _torchrec
from ._embedding import Embedding, EmbeddingBag, TableModule
from ._export import stop_watching_passes

_Model = TypeVar("_Model", bound=torch.nn.Module)
_PLAIN = {Embedding: torch.nn.Embedding, EmbeddingBag: torch.nn.EmbeddingBag}


def restore_embeddings(model: _Model) -> _Model:
    """Makes each bounded table a `torch.nn.Embedding` or `EmbeddingBag` with its present values.

    It undoes `convert_embeddings`, in place. Hashed tables stay as they are. Returns the model.
    """
    tables = {k: v for k, v in model.named_modules() if isinstance(v, TableModule)}
    bounded = {name: each for name, each in tables.items() if not each.table.is_hashed}
    for name, module in bounded.items():
        if module.table.replica is not None or isinstance(module.table.source, Reader):
            raise BadInput(
                f"pservers hold the table {name!r}; load an export or a state_dict() into another "
                "model, and restore that one"
            )
        if type(module) not in _PLAIN:
            raise BadInput(
                f"{name!r} is a {type(module).__name__}, which PyTorch has no module for"
            )
    for module in bounded.values():
        old, table = module.weight, module.table
        values = torch.from_numpy(table.copy_values()).to(old.device, old.dtype)
        options = {
            name: getattr(module, name) for name in ("max_norm", "norm_type", "scale_grad_by_freq")
        }
        del module.table
        module.__class__ = _PLAIN[type(module)]
        module.__dict__.update(options, sparse=table.is_sparse)
        module._parameters["weight"] = torch.nn.Parameter(values, old.requires_grad)
    for each in _torchrec.find_collections(model):
        if not any(isinstance(table, TableModule) for table in each.modules()):
            _torchrec.give_lookups_back(each)
    if len(bounded) == len(tables) and not isinstance(sources.get(model), Reader):
        stop_watching_passes(model)
    return model
