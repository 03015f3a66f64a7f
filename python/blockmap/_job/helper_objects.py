"""Finds the objects that an optimizer holds, such as a warm-up or an average of the model."""

from __future__ import annotations

import argparse
import sys
import types
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .saved_state import Raw

MOST_ITEMS = 4096
"""A longer list is a script's data, through which no step may look."""
_MAX_DEPTH = 4
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)


class Helper(NamedTuple):
    attributes: dict[str, Any]
    keeps_tensors: bool
    """Whether it is a layer or a part of one, can be called, or has a `state_dict()`.

    An optimizer's other objects may have tensors too. The frameworks' own code deals with those.
    """


def items_of(value: Any) -> Iterator[tuple[Any, Any]] | None:
    """None unless it is a container."""
    if isinstance(value, dict):
        return iter(value.items())
    return enumerate(value) if isinstance(value, list | tuple | deque) else None


def _may_be_helper(value: Any) -> bool:
    """What Python itself makes, such as a file or a logger, belongs to its process."""
    package = type(value).__module__.partition(".")[0]
    is_foreign = package != "blockmap" and package not in sys.stdlib_module_names
    has_attributes = isinstance(getattr(value, "__dict__", None), dict)
    return has_attributes and (is_foreign or isinstance(value, _NAMESPACES))


class Helpers(ABC):
    """A framework's subclass says what its layers and tensors are."""

    def __init__(self, layers: Sequence[Any], weights: Mapping[str, Any]) -> None:
        """`layers` and `weights` are the model's, which a checkpoint has anyway."""
        self._of_model, self.weights = {id(each): each for each in layers}, weights

    @abstractmethod
    def attributes(self) -> Mapping[str, Any]:
        """Of the optimizer and of those in it, but for the framework's own."""

    @abstractmethod
    def is_optimizer(self, value: Any) -> bool: ...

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
    def assigned(self, saved: Any, held: Any) -> Any:
        """A tensor with the `saved` values. It is `held`, if that is a tensor which they fit."""

    def find(self) -> dict[str, Helper]:
        """By their paths. A path with a bracket leads through a list or a dict."""
        seen = set(self._of_model)

        def walk(
            value: Any, path: str, depth: int, keeps_tensors: bool
        ) -> Iterator[tuple[str, Helper]]:
            if depth == 0 or id(value) in seen or self.is_tensor(value):
                return
            if (items := items_of(value)) is not None:
                for number, (key, each) in enumerate(items if len(value) <= MOST_ITEMS else ()):
                    place = f"{path}[{key if isinstance(key, str) else number!r}]"
                    yield from walk(each, place, depth - 1, keeps_tensors)
            elif _may_be_helper(value) and not self.is_optimizer(value):
                seen.add(id(value))
                keeps_tensors |= callable(value) or hasattr(type(value), "state_dict")
                yield path, Helper(vars(value), keeps_tensors)
                left = _MAX_DEPTH if self.is_layer(value) else depth
                for name, each in vars(value).items():
                    yield from walk(each, f"{path}.{name}", left - 1, keeps_tensors)

        roots = self.attributes().items()
        return dict(each for path, root in roots for each in walk(root, path, _MAX_DEPTH, False))
