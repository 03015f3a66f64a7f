"""Objects in an optimizer's `state`, such as GaLore's projectors, as dicts that a checkpoint holds.

A checkpoint can name only plain classes of the optimizer's own package, and none of their code runs
while it is read.
"""

from __future__ import annotations

import enum
import functools
import sys
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from .._errors import BadInput
from .._job.helper_codec import class_name, class_named, leaves_in
from ._nested import with_nested
from ._served import parameters_of
from ._weight_copies import is_plain_tensor

_KIND, _CONTENT = "blockmap.kind", "content"
_MAX_DEPTH = 16
_SPECIAL = ("__new__", "__del__", "__slots__", "__getstate__", "__setstate__", "__reduce__")


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _tagged(kind: str, content: Any) -> dict[str, Any]:
    return {_KIND: kind, _CONTENT: content}


def _held_in_attributes(optimizer: Optimizer) -> Iterator[Any]:
    for name, value in vars(optimizer).items():
        if name not in ("state", "param_groups"):
            yield from leaves_in(value)


def _must_stay(value: Any, weights: Collection[int]) -> bool:
    """A copy of a weight's view would not train it, and a defaultdict would lose its factory."""
    if isinstance(value, torch.Tensor):
        is_view = is_plain_tensor(value) and value.untyped_storage().data_ptr() in weights
        return isinstance(value, torch.nn.Parameter) or (is_view and value.numel() > 0)
    is_container = isinstance(value, dict | list | tuple)
    return is_container and type(value) not in (dict, list, tuple, torch.Size)


class _MustStayError(Exception):
    """An object has a part that must not be copied."""


class StateObjects:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    @functools.cached_property
    def _packages(self) -> set[str]:
        """Most state has no object, and a restore asks for each parameter."""
        optimizers = with_nested(self._optimizer).values()
        kinds = (kind for each in optimizers for kind in type(each).__mro__)
        return set(map(_package_of, kinds)) - {"torch", *sys.stdlib_module_names}

    def _class_named(self, name: str) -> type | None:
        kind = class_named(name)
        if kind is None or _package_of(kind) not in self._packages:
            return None
        is_plain = all(
            _package_of(base) not in ("builtins", "torch")
            and vars(base).keys().isdisjoint(_SPECIAL)
            for base in kind.__mro__[:-1]
        )
        return kind if is_plain or issubclass(kind, enum.Enum) else None

    def flattened(self, state: Any) -> Any:
        """What it cannot make again stays as it is, and a save then refuses that by name."""
        if not self._packages:
            return state
        optimizers = with_nested(self._optimizer).values()
        tensors = (each for optimizer in optimizers for each in parameters_of(optimizer))
        weights = {each.untyped_storage().data_ptr() for each in filter(is_plain_tensor, tensors)}
        # Two copies of an object would go their own ways.
        seen = {id(x) for each in optimizers for x in _held_in_attributes(each)}

        def flatten(value: Any, depth: int, *, is_in_object: bool) -> Any:
            def parts(items: Any) -> list[Any]:
                return [flatten(each, depth - 1, is_in_object=is_in_object) for each in items]

            if is_in_object and _must_stay(value, weights):
                raise _MustStayError
            if depth == 0 or isinstance(value, torch.Tensor | None):
                return value
            if type(value) in (list, tuple):
                return type(value)(parts(value))
            if isinstance(value, dict) and not isinstance(value, Counter):
                return dict(zip(value, parts(value.values()), strict=True))
            if isinstance(value, deque):
                return _tagged("deque", [value.maxlen, parts(value)])
            if is_in_object and isinstance(value, torch.Size):
                return _tagged("size", list(value))
            if isinstance(value, torch.dtype):
                return _tagged("dtype", str(value).removeprefix("torch."))
            return flatten_object(value, depth)

        def flatten_object(value: Any, depth: int) -> Any:
            name = class_name(type(value))
            if self._class_named(name) is not type(value):
                return value
            if isinstance(value, enum.Enum):
                return _tagged(name, value.name) if value.name in type(value).__members__ else value
            if id(value) in seen:
                return value
            seen.add(id(value))
            try:
                return _tagged(name, flatten(vars(value), depth - 1, is_in_object=True))
            except _MustStayError:
                return value

        return flatten(state, _MAX_DEPTH, is_in_object=False)

    def rebuilt(self, state: Any) -> Any:
        if type(state) in (list, tuple):
            return type(state)(map(self.rebuilt, state))
        if type(state) is not dict:
            return state
        if _KIND not in state:
            return {key: self.rebuilt(each) for key, each in state.items()}
        name, content = state[_KIND], self.rebuilt(state[_CONTENT])
        if name == "deque":
            return deque(content[1], content[0])
        if name == "size":
            return torch.Size(content)
        if name == "dtype" and isinstance(dtype := vars(torch).get(content), torch.dtype):
            return dtype
        return self._object(name, content)

    def _object(self, name: str, content: Mapping[str, Any] | str) -> Any:
        if (kind := self._class_named(name)) is None:
            raise BadInput(
                f"the checkpoint's state for {type(self._optimizer).__name__} has an object of the "
                f"class {name}, which its package lacks; use the release of that package which "
                "wrote the checkpoint"
            )
        if issubclass(kind, enum.Enum):
            return kind[str(content)]
        made: Any = object.__new__(kind)
        vars(made).update(content)
        return made
