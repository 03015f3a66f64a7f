"""The op `blockmap::look_up`, by which a program of torch.export reads a table that is served."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import torch

from .._errors import BadInput
from .._job.lookup import flat_ids
from .._job.table import Table
from ._tensors import check_are_ids, to_array

_OP = "blockmap::look_up"

# A key is a table's name and a number, so a saved program finds it again in another process.
_tables: weakref.WeakValueDictionary[str, Table] = weakref.WeakValueDictionary()
# A program may outlive its model, and nothing tells when the program is gone.
_traced: set[Table] = set()

# Releases before 2.7 do not tell an export from torch.compile.
is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)


@torch.compiler.assume_constant_result
def key_of(table: Table) -> str:
    keys = (f"{table.name_in_source}#{number}" for number in itertools.count())
    known = (key for key, each in _tables.items() if each is table)
    return next(known, "") or next(k for k in keys if _tables.setdefault(k, table) is table)


def _look_up(ids: torch.Tensor, key: str, width: int, dtype: torch.dtype) -> torch.Tensor:
    table = _tables.get(key)
    if table is None or table.value.shape[1] != width:
        raise BadInput(
            f"the program looks rows up in {key.rpartition('#')[0]!r}, and this process serves no "
            "such table; first call load_export() or connect() on its model, and keep that model"
        )
    rows = table.look_up(flat_ids(to_array(ids)))
    return torch.from_numpy(rows.reshape(*ids.shape, width)).to(ids.device, dtype)


def _describe(ids: torch.Tensor, key: str, width: int, dtype: torch.dtype) -> torch.Tensor:
    if key in _tables:
        _traced.add(_tables[key])
    return ids.new_empty((*ids.shape, width), dtype=dtype)


torch.library.define(_OP, "(Tensor ids, str table, int width, ScalarType dtype) -> Tensor")
torch.library.impl(_OP, "default", _look_up)
# It has the second name in 2.3.
getattr(torch.library, "register_fake", torch.library.impl_abstract)(_OP, _describe)


def look_up(module: Any, ids: torch.Tensor) -> torch.Tensor:
    check_are_ids(ids)
    rows: torch.Tensor = torch.ops.blockmap.look_up(
        ids, key_of(module.table), module.embedding_dim, module.weight.dtype
    )
    return rows
