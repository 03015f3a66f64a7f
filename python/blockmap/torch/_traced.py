"""The op `blockmap::look_up`, by which a program of torch.export reads a table that is served."""

from __future__ import annotations

import secrets
import traceback
import weakref
from typing import Any

import torch

from .._errors import BadInput
from .._job.lookup import flat_ids
from .._job.table import Table
from ._tensors import check_are_ids, to_array

_OP = "blockmap::look_up"

_served: weakref.WeakSet[Table] = weakref.WeakSet()
# A program may outlive its model, and nothing tells when the program is gone.
_traced: set[Table] = set()

# Releases before 2.7 lack it, and cannot export such a model.
is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)
_PROCESS = secrets.token_hex(8)


def note_served(table: Table) -> None:
    _served.add(table)


def _step_of(table: Table) -> str:
    return table.source.step_id if table.source else ""


@torch.compiler.assume_constant_result
def _key_of(table: Table) -> str:
    """A program has the dense weights of one step, so it names that step's table."""
    _traced.add(table)
    return f"{table.name_in_source}#{_step_of(table)}#{_PROCESS}-{id(table)}"


def _look_up(ids: torch.Tensor, key: str, width: int, dtype: torch.dtype) -> torch.Tensor:
    name, step, origin = key.rsplit("#", 2)
    # Where it was made, it shares its model's dense weights, so no other model's table will do.
    own = [each for each in _traced if origin == f"{_PROCESS}-{id(each)}"]
    for table in own or list(_served):
        if table.source is None or (table.name_in_source, _step_of(table)) != (name, step):
            continue
        with table.source:
            if _step_of(table) == step:
                rows = table.look_up(flat_ids(to_array(ids)))
                return torch.from_numpy(rows.reshape(*ids.shape, width)).to(ids.device, dtype)
    raise BadInput(
        f"the program needs {name!r} of the step that it was exported at, which its model does not "
        "have; load that step into the model and keep it, or export the program again"
    )


def is_saving_a_program() -> bool:
    """PyTorch has no hook for it."""
    frames = traceback.walk_stack(None)
    return any(each.f_globals.get("__name__") == "torch.export" for each, _ in frames)


def _describe(ids: torch.Tensor, key: str, width: int, dtype: torch.dtype) -> torch.Tensor:
    return ids.new_empty((*ids.shape, width), dtype=dtype)


torch.library.define(_OP, "(Tensor ids, str table, int width, ScalarType dtype) -> Tensor")
torch.library.impl(_OP, "default", _look_up)
# It has the second name in 2.3.
getattr(torch.library, "register_fake", torch.library.impl_abstract)(_OP, _describe)


def look_up(module: Any, ids: torch.Tensor) -> torch.Tensor:
    check_are_ids(ids)
    key = _key_of(module.table)
    rows: torch.Tensor = torch.ops.blockmap.look_up(
        ids, key, module.embedding_dim, module.weight.dtype
    )
    return rows
