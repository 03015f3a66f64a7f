"""A tensor that has a shape, a type and a device, but no memory.

Whatever needs its values goes to `act`. PyTorch's own kernels can never reach it, so nothing that
is done with it is dropped or answered with garbage.
"""

from __future__ import annotations

from typing import Any

import torch

from .._errors import BadInput
from ._tensors import list_tensors
from ._traps import name_of, only_describes

_WITHOUT_VALUES = frozenset(
    """__hash__ __len__ __dir__ dim ndimension size numel nelement stride element_size data_ptr
    is_contiguous is_floating_point is_complex is_inference requires_grad_ storage_offset
    untyped_storage _is_view get_device is_conj is_neg is_shared backward
    _has_compatible_shallow_copy_type""".split()  # noqa: SIM905
)


def _call_for_each(name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Does the work of a `torch._foreach_` function, one tensor at a time."""
    name = name.removeprefix("_foreach_")
    results = []
    for index, tensor in enumerate(arguments[0]):
        rest = [each[index] if isinstance(each, list | tuple) else each for each in arguments[1:]]
        if name == "norm":
            results.append(torch.linalg.vector_norm(tensor, *rest, **options))
        else:
            results.append(getattr(tensor, name)(*rest, **options))
    return None if name.endswith("_") else results


class Placeholder(torch.Tensor):
    @classmethod
    @torch.inference_mode(False)
    def make(
        cls, shape: Any, dtype: torch.dtype, device: torch.device, requires_grad: bool = False
    ) -> Any:
        return torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=device, requires_grad=requires_grad
        )

    @property
    def has_values(self) -> bool:
        return False

    def act(self, function: Any, name: str, arguments: tuple[Any, ...], options: Any) -> Any:
        raise NotImplementedError

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, arguments: tuple[Any, ...] = (), options: Any = None
    ) -> Any:
        name, options = name_of(function), options or {}
        if only_describes(function) or name in _WITHOUT_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **options)
        first = next(each for each in list_tensors((arguments, options)) if isinstance(each, cls))
        if name.startswith("_foreach_") and not first.has_values:
            return _call_for_each(name, arguments, options)
        return first.act(function, name, arguments, options)

    @classmethod
    def __torch_dispatch__(cls, function: Any, *_: Any, **__: Any) -> Any:
        raise BadInput(
            f"{function} needs the values of a table that only pservers hold; look rows up through "
            "its module, or read them all from state_dict()"
        )

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if values is not self:
            self.detach().copy_(values)

    def __repr__(self, **_: Any) -> str:
        return f"{type(self).__name__}(shape={list(self.shape)}, dtype={self.dtype})"

    def __format__(self, _: str) -> str:
        return repr(self)


def with_memory(tensor: torch.Tensor) -> torch.Tensor:
    """For what a script gives as a table's values, which may be another table's weight."""
    return tensor.detach().clone() if isinstance(tensor, Placeholder) else tensor
