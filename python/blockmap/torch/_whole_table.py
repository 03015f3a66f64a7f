"""A read of a table's whole weight, such as a penalty on its norm, as a lookup of all its rows."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._errors import BadInput
from .._job.memory import check_fits_in_memory
from .._job.served import Rows
from ._placeholder import Placeholder
from ._table import TorchTable
from ._tensors import list_tensors, map_tensors, to_array

_Read = Callable[[torch.Tensor], torch.Tensor]

# What a script has got from `numpy()` before a table's job.
_arrays: weakref.WeakKeyDictionary[TorchTable, list[Any]] = weakref.WeakKeyDictionary()


class _AllRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Any) -> torch.Tensor:
        ctx.table = weight.table
        with torch.inference_mode(False):  # It must count its versions.
            return torch.from_numpy(weight.table.copy_values()).to(weight.device, weight.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> None:
        # With the padding row, which only the lookups of a module leave out.
        values = np.array(to_array(gradient), ctx.table.value.dtype, order="C")
        ctx.table.add_rows_of_gradient(Rows(np.arange(len(values)), values), is_dense=True)


def refusal(table: TorchTable, name: str) -> BadInput:
    return BadInput(
        f"{name} needs the values of {table.shown_name}, which only pservers hold; look rows up "
        "through its module, or read them all from state_dict()"
    )


def _refuse_gradient(gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        raise BadInput(
            "an autograd.Function cannot give a gradient to a table on pservers; pass it rows that "
            "you have looked up, or weight.clone()"
        )


def _guard(tensor: torch.Tensor) -> None:
    """A Function's forward pass reads it unseen by autograd, and its gradient would be lost."""
    if tensor.requires_grad and not torch.is_grad_enabled() and "_guard" not in vars(tensor):
        with torch._C.DisableTorchFunctionSubclass():
            vars(tensor)["_guard"] = torch.Tensor.register_hook(tensor, _refuse_gradient)


def _shares_memory(tensor: torch.Tensor, values: torch.Tensor) -> bool:
    is_plain = not isinstance(tensor, Placeholder) and tensor.layout == torch.strided
    return is_plain and tensor.untyped_storage().data_ptr() == values.untyped_storage().data_ptr()


def read_at(shape: Any, strides: Any, offset_elements: int) -> _Read:
    return lambda rows: rows.as_strided(shape, strides, rows.storage_offset() + offset_elements)


def _as_view(weight: Any, view: torch.Tensor, values: torch.Tensor, make: _Read) -> TableView:
    source = weight if view.requires_grad else weight.detach()
    if view.dtype != values.dtype:
        return TableView.of(source, make, view)
    # Not by `make`, since the script may go on to change an index that is a tensor.
    return TableView.of(source, read_at(view.shape, view.stride(), view.storage_offset()), view)


def _caller(tensor: Any, function: Any, arguments: tuple[Any, ...], options: Any) -> Any:
    """Returns what makes the call, given all rows."""

    def call(values: torch.Tensor) -> Any:
        own = tensor.read(values) if isinstance(tensor, TableView) else values
        given, named = map_tensors(lambda t: own if t is tensor else t, (arguments, options))
        return function(*given, **named)

    return call


def call_on_first_values(
    tensor: Any, function: Any, arguments: tuple[Any, ...], options: Any
) -> Any:
    """Before the job and without a gradient. A write counts, and a view will follow the job."""
    weight = tensor.weight if isinstance(tensor, TableView) else tensor
    table, call = weight.table, _caller(tensor, function, arguments, options)
    # A table that is served goes on reading its source, unless this turns out to be a write.
    is_copy = table.source is not None
    first_values = table.copy_values() if is_copy else table.values_before_job()
    with torch.inference_mode(False):  # It must count its versions.
        on_host = torch.from_numpy(first_values)
        values = on_host.to(table.device_for_all_rows(weight.device))
    result = call(values)
    is_shared = isinstance(result, np.ndarray) and np.may_share_memory(result, first_values)
    if is_shared and is_copy:
        result.flags.writeable = False  # A write to it would be lost.
    elif is_shared:
        _arrays.setdefault(table, []).append(weakref.ref(result))
    if values is not on_host:
        on_host.copy_(values)
    if is_copy and values._version > 0:
        table.assign(first_values)

    def follow(each: torch.Tensor) -> torch.Tensor:
        is_view = _shares_memory(each, values) and each.numel() > 0
        return _as_view(weight, each, values, call) if is_view else each

    return map_tensors(follow, result)


def check_has_no_arrays(table: TorchTable, name: str) -> None:
    """Unlike a tensor, NumPy's array cannot be made to follow the job."""
    arrays = _arrays.get(table, [])
    if any(each() is not None for each in arrays):
        gc.collect()
    if any(each() is not None for each in arrays):
        raise BadInput(
            f"a NumPy array shares its memory with {name!r}, and could not follow it to the "
            "pservers; keep a copy() of that array, or delete it before the optimizer is wrapped"
        )


def call_on_all_rows(
    tensor: Any, function: Any, name: str, arguments: tuple[Any, ...], options: Any
) -> Any:
    """`tensor` is a table's weight or a `TableView`, and one of the arguments."""
    weight = tensor.weight if isinstance(tensor, TableView) else tensor
    table = weight.table
    is_write = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    is_first = (arguments[0] if arguments else options.get("tensor")) is tensor
    if table.is_hashed or name == "grad" or (is_write and is_first):
        raise refusal(table, name)
    check_fits_in_memory(
        table.value,
        f"{table.shown_name}, all of which {name} needs from the pservers,",
        "look rows up through its module",
    )
    _guard(tensor)
    values, call = _AllRows.apply(weight), _caller(tensor, function, arguments, options)
    version, result = values._version, call(values)
    # The values are a copy, so a write to them or to what shares their memory would be lost.
    if values._version != version or name in ("numpy", "__array__", "__dlpack__", "storage"):
        raise refusal(table, name)
    if isinstance(result, torch.Tensor) and _shares_memory(result, values):
        return _as_view(weight, result, values, call)
    if any(_shares_memory(each, values) for each in list_tensors(result)):
        raise refusal(table, name)
    return result


class TableView(Placeholder):
    """Such as `weight.T` or `weight[1:]`. Each use reads the table, so it follows the steps."""

    weight: Any
    read: _Read
    """Makes it from all rows."""

    @classmethod
    def of(cls, weight: Any, read: _Read, like: torch.Tensor) -> TableView:
        made: TableView = cls.make(like.shape, like.dtype, like.device, weight.requires_grad)
        made.weight, made.read = weight, read
        return made

    def act(self, function: Any, name: str, arguments: tuple[Any, ...], options: Any) -> Any:
        if self.weight.table.replica is None and not (
            self.requires_grad and torch.is_grad_enabled()
        ):
            return call_on_first_values(self, function, arguments, options)
        return call_on_all_rows(self, function, name, arguments, options)

    def detach(self) -> Any:
        return TableView.of(self.weight.detach(), self.read, self)

    def backward(self, *arguments: Any, **options: Any) -> None:
        self.clone().backward(*arguments, **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, _: Any) -> Any:
        return self.detach().clone()
