"""What a script gets as the `weight` of a table that only the pservers hold."""

from __future__ import annotations

import sys
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from .._errors import BadInput
from .._job.memory import check_fits_in_memory
from . import _traced
from ._placeholder import Placeholder, with_memory
from ._table import TorchTable
from ._tensors import check_are_ids, map_tensors, to_array
from ._whole_table import call_on_all_rows, call_on_first_values

_DRAWS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "normal_": lambda tensor, mean=0, std=1, generator=None: ("normal", mean, std),
    "uniform_": lambda tensor, a=0, b=1, generator=None: ("uniform", a, b),
    "constant_": lambda tensor, val: ("constant", val),
    "fill_": lambda tensor, value: ("constant", value),
    "zero_": lambda tensor: ("constant", 0),
}
_FILLS = ("zeros_like", "ones_like", "full_like")


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weight: TableWeight, ids: torch.Tensor, is_sparse: bool, rows: Any
    ) -> Any:
        """`rows` are those of the ids, if they have been fetched already."""
        ctx.is_dense = not is_sparse
        ctx.table, ctx.ids = weight.table, np.array(to_array(ids), "int64").reshape(-1)
        rows = weight.table.look_up(ctx.ids) if rows is None else rows
        rows = rows.reshape(*ids.shape, weight.table.value.shape[1])
        return torch.from_numpy(rows).to(ids.device, weight.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, ...]:
        # A copy, since autograd may go on to add to the tensor.
        rows = np.array(to_array(gradient.reshape(-1, gradient.shape[-1])), order="C")
        table = ctx.table
        table.add_rows_of_gradient(table.without_padding(ctx.ids, rows), is_dense=ctx.is_dense)
        return None, None, None, None


def _ids_asked_for(name: str, arguments: tuple[Any, ...], options: Any) -> torch.Tensor | None:
    """If the call is a plain lookup by other means than the module."""
    is_plain = not any(map(options.get, ("max_norm", "scale_grad_by_freq")))
    if name == "embedding" and is_plain and isinstance(arguments[1], TableWeight):
        is_padded_alike = options.get("padding_idx") == arguments[1].table.padding_idx
        return arguments[0] if is_padded_alike else None
    if name == "__getitem__" and isinstance(arguments[0], TableWeight):
        table, ids = arguments[0].table, arguments[1]
        is_ids = isinstance(ids, torch.Tensor) and ids.dtype in (torch.int32, torch.int64)
        # Indexing gives the padding row a gradient, and a lookup does not.
        if is_ids and ids.dim() > 0 and table.padding_idx is None:
            return ids if table.is_hashed else torch.where(ids < 0, ids + len(arguments[0]), ids)
    return None


class TableWeight(Placeholder, torch.nn.Parameter):
    table: TorchTable
    _is_detached = False

    @classmethod
    def of(
        cls, table: TorchTable, dtype: torch.dtype, device: Any, requires_grad: bool
    ) -> TableWeight:
        made: TableWeight = cls.make(table.value.shape, dtype, device, requires_grad)
        made.table = table
        return made

    @torch.compiler.disable
    def look_up(self, ids: torch.Tensor, *, is_sparse: bool, found: Any = None) -> torch.Tensor:
        """`is_sparse` says what kind of gradient it would give in plain PyTorch."""
        check_are_ids(ids)
        rows: torch.Tensor = _Lookup.apply(self, ids, is_sparse, found)
        return rows

    @property
    def has_values(self) -> bool:
        return self.table.copy is not None and self.table.copy.is_in_use

    def act(self, function: Any, name: str, arguments: tuple[Any, ...], options: Any) -> Any:
        table = self.table
        if table.copy is not None and table.copy.is_in_use:
            return self._call_on(table.copy.values, function, arguments, options)
        if name in _FILLS:
            # Optimizers make their state so. It takes no memory, and PyTorch refuses a write to it.
            number = torch.empty((), dtype=self.dtype, device=self.device)
            return self._call_on(number, function, arguments, options).expand(self.shape)
        is_first = (arguments[0] if arguments else options.get("tensor")) is self
        if (
            is_first
            and name in ("to", "cpu", "cuda")
            and self._is_as_asked(function, arguments, options)
        ):
            return self
        if is_first and name == "copy_":
            table.assign(to_array(with_memory(arguments[1]).expand(self.shape)).copy())
            return self
        if (ids := _ids_asked_for(name, arguments, options)) is not None:
            return self.look_up(ids, is_sparse=bool(options.get("sparse")))
        if table.replica is None:
            return self._act_before_job(function, name, arguments, options, is_first=is_first)
        return call_on_all_rows(self, function, name, arguments, options)

    def _is_as_asked(self, function: Any, arguments: tuple[Any, ...], options: Any) -> bool:
        probe = torch.empty(0, dtype=self.dtype, device=self.device)
        return self._call_on(probe, function, arguments, options) is probe

    def _act_before_job(
        self, function: Any, name: str, arguments: tuple[Any, ...], options: Any, *, is_first: bool
    ) -> Any:
        """A model's own initialisation. Simple draws are left to the pservers."""
        table = self.table
        if is_first and name in _DRAWS and not table.has_own_values:
            table.set_initializer(_DRAWS[name](*arguments, **options))
            return self
        is_row = is_first and name in ("__getitem__", "__setitem__")
        is_padding = is_row and type(arguments[1]) is int and arguments[1] == table.padding_idx
        if is_padding and not table.has_own_values:
            row = torch.from_numpy(table.padding_row)
            return function(row, 0, *arguments[2:])
        if table.is_hashed or (self.requires_grad and torch.is_grad_enabled()):
            return call_on_all_rows(self, function, name, arguments, options)
        return call_on_first_values(self, function, arguments, options)

    def _call_on(
        self, values: torch.Tensor, function: Any, arguments: tuple[Any, ...], options: Any
    ) -> Any:
        arguments, options = map_tensors(
            lambda each: values if getattr(each, "table", None) is self.table else each,
            (arguments, options),
        )
        return function(*arguments, **options)

    def detach(self) -> Any:
        copy = self.table.copy
        if copy is not None and copy.is_in_use:
            return copy.values
        detached = TableWeight.of(self.table, self.dtype, self.device, requires_grad=False)
        detached._is_detached = True
        return detached

    @property
    def grad(self) -> torch.Tensor | None:
        copy, gradient = self.table.copy, self.table.script_gradient
        if copy is not None and copy.is_in_use:
            return copy.gradient_for(sys._getframe(1))
        if gradient.rows is None and sys._getframe(1).f_code.co_name == "zero_grad":
            gradient.stop_watching()
        return gradient.get()

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        if (copy := self.table.copy) is not None and copy.is_in_use:
            copy.gradient = gradient
        self.table.script_gradient.set(gradient)

    def register_hook(self, hook: Any) -> RemovableHandle:
        handle = RemovableHandle(hooks := self.table.script_gradient.hooks)
        hooks[handle.id] = hook
        return handle

    def register_post_accumulate_grad_hook(self, hook: Any) -> RemovableHandle:
        handle = RemovableHandle(hooks := self.table.script_gradient.hooks_after)
        hooks[handle.id] = hook
        return handle

    def move(self, dtype: torch.dtype, device: torch.device) -> None:
        """Only what it says of itself changes."""
        with torch._C.DisableTorchFunctionSubclass():
            if (dtype, device) != (self.dtype, self.device):  # Which inference mode would refuse.
                torch.Tensor.data.__set__(self, self.make(self.shape, dtype, device))

    @torch.inference_mode(False)
    def _as_plain_parameter(self) -> torch.nn.Parameter:
        table, remedy = self.table, "save a checkpoint, or copy the model's other modules alone"
        if table.is_hashed:
            raise BadInput(
                f"the pservers hold the hashed table {table.shown_name}, and no plain module can; "
                "copy or save the model's state_dict()"
            )
        assert table.replica is not None
        table.replica.check_is_open(f"a copy of {table.shown_name}")
        check_fits_in_memory(table.value, f"a copy of {table.shown_name}", remedy)
        values = torch.from_numpy(table.copy_values()).to(self.device, self.dtype)
        return torch.nn.Parameter(values, self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._is_detached:
            return with_memory(self).__reduce_ex__(protocol)
        if self.table.source is not None and _traced.is_saving_a_program():
            # The program reads the table through its op, so its file needs none of the values.
            return torch.nn.Parameter, (torch.zeros((), dtype=self.dtype).expand(self.shape), False)
        return TableWeight.of, (self.table, self.dtype, self.device, self.requires_grad)

    def __deepcopy__(self, memo: Any) -> Any:
        if self._is_detached:
            return with_memory(self)
        if self.table.replica is not None:
            return self._as_plain_parameter()
        table = deepcopy(self.table, memo)
        return TableWeight.of(table, self.dtype, self.device, self.requires_grad)
