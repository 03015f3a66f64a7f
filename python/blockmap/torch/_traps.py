"""Notices a script's first look at a parameter's gradient.

PyTorch calls `__torch_function__` for whatever is done with a tensor of a subclass, and a tensor's
class can be changed in place. A parameter that has no gradient gets a class with a property.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from ._previews import is_in_backward_pass
from ._tensors import map_tensors

VALUE_PROPERTIES = frozenset(("data", "T", "mT", "H", "mH", "real", "imag"))
"""The attributes of a tensor that have its values. All others only describe it."""

_WITHOUT_LOOK = frozenset(
    """__hash__ __len__ __dir__ dim ndimension size numel nelement stride element_size is_contiguous
    is_floating_point is_complex get_device requires_grad_ detach_ zero_ _foreach_zero_
    """.split()  # noqa: SIM905
)

gradient_of: Callable[[torch.Tensor], torch.Tensor | None] = torch.Tensor.grad.__get__
"""It is no look."""


def name_of(function: Any) -> str:
    """That of the attribute, if `function` reads or sets one."""
    name: str = function.__name__
    return function.__self__.__name__ if name in ("__get__", "__set__") else name


def only_describes(function: Any) -> bool:
    is_attribute = function.__name__ in ("__get__", "__set__")
    return is_attribute and name_of(function) not in VALUE_PROPERTIES


class OwnGradient(torch.Tensor):
    """A trainer's own gradient, which gives way to the combined one when it is used."""

    find_combined: Callable[[OwnGradient], torch.Tensor]
    combined: torch.Tensor | None = None

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, arguments: tuple[Any, ...] = (), options: Any = None
    ) -> Any:
        is_look = not (
            only_describes(function) or function.__name__ in _WITHOUT_LOOK or is_in_backward_pass()
        )

        def replace(tensor: torch.Tensor) -> torch.Tensor:
            if not isinstance(tensor, OwnGradient):
                return tensor
            if tensor.combined is not None:
                return tensor.combined
            return tensor.find_combined(tensor) if is_look else tensor

        arguments, options = map_tensors(replace, (arguments, options or {}))
        if is_look:  # Other subclasses among the arguments get their turn.
            return function(*arguments, **options)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*arguments, **options)


def trap_gradient(gradient: Any, find_combined: Callable[[OwnGradient], torch.Tensor]) -> None:
    gradient.__class__ = OwnGradient
    gradient.find_combined, gradient.combined = find_combined, None


def free_gradient(gradient: Any) -> None:
    if type(gradient) is OwnGradient:
        gradient.__class__ = torch.Tensor
        del gradient.find_combined, gradient.combined


# By the id of a parameter. Its own attributes would be copied and pickled with it.
_looks: dict[int, Callable[[], None]] = {}


def _look_at_missing_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    if id(parameter) in _looks and not is_in_backward_pass():
        # Modules and optimizers ask each parameter, which is no reason for a preview.
        if sys._getframe(1).f_code.co_name == "zero_grad":
            free_parameter(parameter)
        else:
            _looks[id(parameter)]()
    return gradient_of(parameter)


@functools.cache
def _trapping(kind: type) -> type:
    grad = property(_look_at_missing_gradient, torch.Tensor.grad.__set__)
    return type(kind.__name__, (kind,), {"grad": grad})


def trap_parameter(parameter: torch.Tensor, look: Callable[[], None]) -> None:
    if id(parameter) not in _looks:
        kind: Any = type(parameter)
        parameter.__class__ = _trapping(kind)
    _looks[id(parameter)] = look


def free_parameter(parameter: torch.Tensor) -> None:
    if _looks.pop(id(parameter), None) is not None:
        parameter.__class__ = type(parameter).__bases__[0]
