"""Which of a layer's parameters the pservers hold."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import paddle

from .._errors import BadInput
from .._job.description import Travel
from .._job.exported_state import take_from
from ._buffers import is_statistic
from ._embedding import TableWeight, count_holders
from ._keyed_state import named_tensors
from ._parameter import Parameter
from ._rules import parameters_of
from ._table import PaddleTable
from ._tensors import HALF_TYPES, type_name

PaddleServed = Parameter | PaddleTable


def find_served(model: Any, optimizers: Sequence[Any]) -> dict[int, PaddleServed]:
    """By the id of the parameter. Statistics and frozen ones of other types stay with trainers."""
    holders = count_holders(model)
    sparse = {
        id(layer.weight)
        for layer in model.sublayers(include_self=True)
        if isinstance(layer, paddle.nn.Embedding) and layer._sparse
    }
    optimized = {id(tensor) for each in optimizers for tensor in parameters_of(each)}
    if not optimized <= holders.keys():
        raise BadInput(
            "the optimizer has a parameter that the model lacks; make the optimizer last, and give "
            "a layer that holds all, such as a LayerDict"
        )
    served: dict[int, PaddleServed] = {}
    for name, tensor in named_tensors(model).items():
        if id(tensor) not in holders or 0 in tensor.shape or is_statistic(name, tensor):
            continue
        dtype = type_name(tensor.dtype)
        is_trained = not tensor.stop_gradient and id(tensor) in optimized
        if not tensor._is_initialized():
            raise BadInput(f"{name!r} has no values yet; call its initialize() first")
        if isinstance(tensor, TableWeight):
            if tensor.table.replica is not None:
                raise BadInput(
                    f"{name!r} was on the pservers of an earlier job; take the model's "
                    "state_dict(), close() that job, and load the state before you wrap again"
                )
            tensor.take_writes()
            tensor.table.value = dataclasses.replace(tensor.table.value, name=name)
            served[id(tensor)] = tensor.table
        elif dtype in ("float32", "float64") or (dtype in HALF_TYPES and is_trained):
            by_rows = id(tensor) in sparse and holders[id(tensor)] == 1
            served[id(tensor)] = Parameter(name, tensor, Travel.ROWS if by_rows else Travel.DENSE)
        elif is_trained:
            raise BadInput(f"{name!r} is {dtype}, and a job trains real numbers; make it float32")
        if id(tensor) in served:
            served[id(tensor)].exported_state = take_from(tensor)
    return served
