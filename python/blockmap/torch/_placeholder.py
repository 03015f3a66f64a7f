"""What stands for a table and its gradient on a trainer.

They are on the meta device, where PyTorch drops a write and may answer a read with garbage. So they
allow only what has a meaning without values, and refuse the rest by name.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .._errors import BadInput
from .._job.table import Table
from ._tensors import to_array

_VALUE_PROPERTIES = ("T", "mT", "H", "mH", "real", "imag")
_WITHOUT_VALUES = frozenset(
    """__set__ __hash__ __len__ __repr__ __format__ __dir__ dim ndimension size numel nelement
    stride element_size data_ptr is_contiguous is_floating_point is_complex is_inference
    requires_grad_ detach_ empty_like zeros_like full_like ones_like storage_offset untyped_storage
    _is_view get_device is_conj is_neg""".split()  # noqa: SIM905
)


class _Placeholder(torch.Tensor):
    table: Table

    def act(self, name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        raise NotImplementedError

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, arguments: tuple[Any, ...] = (), options: Any = None
    ) -> Any:
        name, options = function.__name__, options or {}
        if name == "__get__" and function.__self__.__name__ in _VALUE_PROPERTIES:
            name = function.__self__.__name__
        elif name == "__get__" or name in _WITHOUT_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **options)
        given = torch.utils._pytree.tree_leaves([arguments, options])
        own = [each for each in given if isinstance(each, _Placeholder)]
        if name == "_foreach_zero_":
            for each in given:
                each.zero_()
            return None
        return own[0].act(name, arguments, options)

    @property
    def data(self) -> Any:
        return self

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if values is not self:
            self.copy_(values)

    def detach(self) -> Any:
        return self


class TableGradient(_Placeholder):
    def act(self, name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if name != "zero_":
            raise BadInput(
                f"{name} cannot reach the gradient of a table on pservers; scale the loss in place "
                "of a GradScaler, and clip with DistributedOptimizer's max_grad_norm"
            )
        self.table.clear_gradient(to_zero=True)
        return self


_DRAWS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "normal_": lambda tensor, mean=0, std=1, generator=None: ("normal", mean, std),
    "uniform_": lambda tensor, a=0, b=1, generator=None: ("uniform", a, b),
    "constant_": lambda tensor, val: ("constant", val),
    "fill_": lambda tensor, value: ("constant", value),
    "zero_": lambda tensor: ("constant", 0),
}


class TableWeight(_Placeholder, torch.nn.Parameter):
    def act(self, name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        table = self.table
        is_first = (arguments[0] if arguments else options.get("tensor")) is self
        if is_first and name in _DRAWS and table.replica is None:
            table.set_initializer(_DRAWS[name](*arguments, **options))
            return self
        if is_first and name == "copy_":
            table.assign(to_array(arguments[1]).copy())
            return self
        # The padding row starts as zeros, which is what scripts set it to.
        is_row = is_first and name == "__getitem__" and isinstance(arguments[1], int)
        if is_row and arguments[1] == table.padding_idx and table.replica is None:
            return torch.zeros(self.shape[1])
        raise BadInput(
            f"{name} needs the values of a table that only pservers hold; look rows up through its "
            "module, or read them all from state_dict()"
        )

    @property
    def grad(self) -> TableGradient | None:
        return _make(TableGradient, self.table, self.dtype) if self.table.has_gradient else None

    @grad.setter
    def grad(self, gradient: Any) -> None:
        if gradient is None:
            self.table.clear_gradient()
        elif not isinstance(gradient, TableGradient):
            _make(TableGradient, self.table, self.dtype).act("an assignment", (), {})

    def change_type(self, dtype: torch.dtype) -> None:
        torch.Tensor.data.__set__(self, torch.empty(self.shape, dtype=dtype, device="meta"))

    def __reduce_ex__(self, _: Any) -> Any:
        return make_weight, (self.table, self.dtype, self.requires_grad)

    __deepcopy__ = None


def _make(kind: Any, table: Table, dtype: torch.dtype, requires_grad: bool = False) -> Any:
    values = torch.empty(table.value.shape, dtype=dtype, device="meta")
    made = torch.Tensor._make_subclass(kind, values, requires_grad)
    made.table = table
    return made


def make_weight(table: Table, dtype: torch.dtype, requires_grad: bool = True) -> TableWeight:
    weight: TableWeight = _make(TableWeight, table, dtype, requires_grad)
    return weight
