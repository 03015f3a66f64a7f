"""Which of a model's tensors the pservers hold, and which stay with the trainers."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import torch
from torch.optim import Optimizer

from .._errors import BadInput
from .._job.description import Travel
from .._job.exported_state import take_from
from .._job.place import find_place
from ._embedding import count_holders
from ._parameter import Parameter
from ._table import TorchTable
from ._tensors import HALF_TYPES, type_name
from ._weight_placeholder import TableWeight
from ._whole_table import check_has_no_arrays

TorchServed = Parameter | TorchTable

_UPDATED_TYPES = (torch.float32, torch.float64)


def parameters_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (tensor for group in optimizer.param_groups for tensor in group["params"])


def _sparse_weights(model: torch.nn.Module, optimizers: Sequence[Optimizer]) -> set[int]:
    holders = count_holders(model)
    sparse = {
        id(each.weight)
        for each in model.modules()
        if isinstance(each, torch.nn.Embedding | torch.nn.EmbeddingBag)
        and each.sparse
        and holders[id(each.weight)] == 1
    }
    for optimizer in optimizers:
        if isinstance(optimizer, torch.optim.SparseAdam):
            sparse.update(map(id, parameters_of(optimizer)))
    return sparse


def _check_is_unshared(model: torch.nn.Module) -> None:
    """For what would work in one process because of who shares memory with whom."""
    owners: dict[int, str] = {}
    for name, tensor in model.named_parameters():
        if isinstance(tensor, TableWeight):
            address = id(tensor.table)
        elif isinstance(tensor, torch.nn.UninitializedParameter) or tensor.is_meta:
            raise BadInput(f"{name!r} has no values yet; run or initialise its module first")
        else:
            address = tensor.data_ptr()
        if tensor.numel() and (first := owners.setdefault(address, name)) != name:
            raise BadInput(f"{name!r} shares its memory with {first!r}; use one Parameter for both")
    for name, module in model.named_modules():
        is_table = isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag)
        if is_table and module.max_norm is not None and find_place().trainers > 1:
            raise BadInput(
                f"the max_norm of {name!r} would change each trainer's rows in its own way"
            )


def check_are_in_model(model: torch.nn.Module, tensors: Iterator[torch.Tensor]) -> None:
    if not set(map(id, tensors)) <= set(map(id, model.parameters())):
        raise BadInput(
            "the optimizer has a parameter that the model lacks; make the optimizer last, and give "
            "a module that holds all, such as a ModuleDict"
        )


def find_served(model: torch.nn.Module, optimizers: Sequence[Optimizer]) -> dict[int, TorchServed]:
    """By the id of the parameter."""
    in_optimizers = [tensor for each in optimizers for tensor in parameters_of(each)]
    check_are_in_model(model, iter(in_optimizers))
    _check_is_unshared(model)
    sparse, optimized = _sparse_weights(model, optimizers), set(map(id, in_optimizers))
    # A frozen 16-bit backbone stays with the trainers, where it takes half the memory.
    trains_halves = any(each.dtype in HALF_TYPES and each.requires_grad for each in in_optimizers)
    served: dict[int, TorchServed] = {}
    for name, tensor in model.named_parameters():
        may_train = trains_halves and (tensor.requires_grad or id(tensor) in optimized)
        if isinstance(tensor, TableWeight):
            table = served[id(tensor)] = tensor.table
            if table.replica is not None:
                raise BadInput(
                    f"{name!r} is on the pservers of an earlier job; wrap again without close(), "
                    "which keeps its values, or else load a state_dict() into the model first"
                )
            if tensor.requires_grad:
                check_has_no_arrays(table, name)
            table.value, table.weight = dataclasses.replace(table.value, name=name), tensor
        elif tensor.numel() == 0:
            continue
        elif tensor.dtype in _UPDATED_TYPES or (tensor.dtype in HALF_TYPES and may_train):
            by_rows = id(tensor) in sparse and tensor.dim() > 0
            served[id(tensor)] = Parameter(name, tensor, Travel.ROWS if by_rows else Travel.DENSE)
        elif tensor.requires_grad and id(tensor) in optimized:
            raise BadInput(
                f"{name!r} is {type_name(tensor.dtype)}, and pservers hold only real numbers of "
                "16, 32 or 64 bits; keep it in such a type, and convert it in the forward pass"
            )
        if id(tensor) in served:
            served[id(tensor)].exported_state = take_from(tensor)
    return served
