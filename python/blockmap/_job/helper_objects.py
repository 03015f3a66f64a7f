"""Finds the objects that an optimizer holds, such as a warm-up or an average of the model."""

from __future__ import annotations

import argparse
import enum
import sys
import types
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .saved_state import Raw

MOST_ITEMS = 4096
"""A longer list is a script's data, through which no step may look."""
_MOST_OBJECTS = 256
_MAX_DEPTH = 4
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)


class Role(enum.Enum):
    """Whose attributes a box has, or in whose attributes it is."""

    OPTIMIZER = enum.auto()
    """The frameworks' own code saves those."""
    OBJECT = enum.auto()
    SAVABLE = enum.auto()
    """An object that has a `state_dict()`, or can be called."""
    LAYER = enum.auto()


class Box(NamedTuple):
    """An object's attributes, or a dict, list, deque or set in them."""

    items: Any
    role: Role


def items_of(value: Any) -> list[tuple[Any, Any]] | None:
    """None unless it is a container. A copy, since another thread may change that."""
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(tuple(value))) if isinstance(value, list | tuple | deque | set) else None


def is_within(path: str, outer: str) -> bool:
    return f"{path}.".startswith((f"{outer}.", f"{outer}["))


def may_be_helper(value: Any) -> bool:
    """What Python itself makes, such as a file or a logger, belongs to its process."""
    package = type(value).__module__.partition(".")[0]
    if package == "blockmap" or package in sys.stdlib_module_names:
        return isinstance(value, _NAMESPACES)
    return isinstance(getattr(value, "__dict__", None), dict) and not isinstance(value, enum.Enum)


class Helpers(ABC):
    """A framework's subclass says what its layers and tensors are."""

    def __init__(self, layers: Sequence[Any], weights: Mapping[str, Any]) -> None:
        """`layers` and `weights` are the model's, which a checkpoint has anyway."""
        self._of_model, self.weights = {id(each): each for each in layers}, weights
        self.names = {id(each): name for name, each in weights.items()}
        self.most_objects = max(_MOST_OBJECTS, len(weights))
        """The items of a longer list or dict are a script's records."""

    @abstractmethod
    def optimizers(self) -> Mapping[str, Any]:
        """The optimizer and those in it, by their paths."""

    @abstractmethod
    def is_frameworks(self, name: str) -> bool:
        """Whether an optimizer's attribute is one that the framework has made."""

    @abstractmethod
    def is_saved_elsewhere(self, value: Any) -> bool:
        """As the optimizer's scheduler is."""

    @abstractmethod
    def is_layer(self, value: Any) -> bool: ...

    @abstractmethod
    def is_tensor(self, value: Any) -> bool: ...

    @abstractmethod
    def memory_of(self, tensor: Any) -> int | None:
        """None unless it has elements that a checkpoint can hold."""

    @abstractmethod
    def to_raw(self, tensor: Any) -> Raw: ...

    @abstractmethod
    def mark_of(self, large: Any, samples: int) -> bytes:
        """Of its version and of so many evenly spread elements."""

    @abstractmethod
    def is_parameter(self, value: Any) -> bool: ...

    @abstractmethod
    def write(self, saved: Any, held: Any) -> None:
        """Into a tensor of the same shape."""

    @abstractmethod
    def copied(self, saved: Any, held: Any) -> Any:
        """A new tensor, to take the place of `held`."""

    def path_of(self, path: str, key: Any) -> str:
        """Of an item. A bracket stands for a position or a parameter."""
        if isinstance(key, str):
            return f"{path}.{key}"
        number = key if type(key) is int else id(key)
        return f"{path}[{self.names.get(number, number)!r}]"

    def find(self) -> dict[str, Box]:
        """By their paths."""
        found = {path: Box(vars(each), Role.OPTIMIZER) for path, each in self.optimizers().items()}
        for path, box in list(found.items()):
            for name, value in box.items.items():
                if not self.is_frameworks(name):
                    found |= self.find_in(value, f"{path}.{name}", Role.OPTIMIZER, found)
        return found

    def find_in(self, root: Any, path: str, role: Role, known: Mapping[str, Box]) -> dict[str, Box]:
        """`role` is that of the box which has `root`."""
        seen = {*self._of_model, *(id(each.items) for each in known.values())}

        def walk(value: Any, path: str, depth: int, role: Role) -> Iterator[tuple[str, Box]]:
            if depth == 0 or id(value) in seen or self.is_tensor(value):
                return
            if isinstance(value, dict | list | tuple | deque | set):
                if len(value) > MOST_ITEMS:
                    return
                depth -= 1
                parts = items_of(value) if len(value) <= self.most_objects else None
            elif may_be_helper(value) and not self.is_saved_elsewhere(value):
                role, value = self._role_of(value), vars(value)
                depth = _MAX_DEPTH - 1 if role is Role.LAYER else depth - 1
                parts = [(k, v) for k, v in value.items() if "_hook" not in str(k)]
            else:
                return
            if id(value) in seen:
                return
            seen.add(id(value))
            if not isinstance(value, tuple):
                yield path, Box(value, role)
            for number, (key, each) in enumerate(parts or ()):
                is_named = isinstance(key, str | int) or id(key) in self.names
                yield from walk(each, self.path_of(path, key if is_named else number), depth, role)

        return dict(walk(root, path, _MAX_DEPTH + 1, role))

    def _role_of(self, value: Any) -> Role:
        if self.is_layer(value):
            return Role.LAYER
        is_savable = callable(value) or hasattr(type(value), "state_dict")
        return Role.SAVABLE if is_savable else Role.OBJECT
