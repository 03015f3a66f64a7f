"""The attributes of an optimizer's objects, to and from the form that a checkpoint holds."""

from __future__ import annotations

import copy
import enum
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from .helper_objects import Helpers, items_of, may_be_helper
from .state_carrier import part_of

_Scalar = int | float | str | np.floating | np.integer | np.bool_ | None
WEIGHT = "blockmap.weight:"
_CLASS = "blockmap.class"
_MAX_DEPTH = 8


class MisfitError(Exception):
    """A value cannot be saved, or a saved one does not fit its place."""


def leaves_in(value: Any, depth: int = _MAX_DEPTH) -> Iterator[Any]:
    if depth == 0 or (items := items_of(value)) is None:
        yield value
    else:
        for _, each in items:
            yield from leaves_in(each, depth - 1)


def is_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "bif" and value.itemsize <= 8


def class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def class_named(name: str) -> type | None:
    """It imports nothing."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for word in path.split("."):
        found = getattr(found, "__dict__", {}).get(word)
    return found if isinstance(found, type) else None


class HelperCodec:
    """For one save or one restore."""

    def __init__(self, helpers: Helpers) -> None:
        self._helpers = helpers
        self._of_weights = set(map(helpers.memory_of, helpers.weights.values()))

    def is_own(self, value: Any) -> bool:
        """Whether it is an array or a tensor, and no view of the model's weights."""
        if not self._helpers.is_tensor(value):
            return is_array(value)
        memory = self._helpers.memory_of(value)
        return memory is not None and memory not in self._of_weights

    def encoded(self, value: Any, depth: int = _MAX_DEPTH, *, has_objects: bool = False) -> Any:
        names = self._helpers.names
        if id(value) in names:
            return f"{WEIGHT}tensor:{names[id(value)]}"
        if type(value) is int and value in names:
            return f"{WEIGHT}id:{names[value]}"
        if isinstance(value, enum.Enum) and class_named(class_name(type(value))):
            return {_CLASS: class_name(type(value)), "member": value.name}
        if has_objects and depth and may_be_helper(value) and not self._helpers.is_tensor(value):
            attributes = self.encoded(vars(value), depth - 1, has_objects=True)
            return {_CLASS: class_name(type(value)), "attributes": attributes}
        if isinstance(value, _Scalar) or self.is_own(value):
            return value
        if depth == 0 or (items := items_of(value)) is None:
            raise MisfitError
        parts = [self.encoded(each, depth - 1, has_objects=has_objects) for _, each in items]
        if isinstance(value, dict):
            return {
                self.encoded_key(key): each for (key, _), each in zip(items, parts, strict=True)
            }
        return next((kind for kind in (tuple, set) if isinstance(value, kind)), list)(parts)

    def encoded_key(self, key: Any) -> Any:
        """Of tensors, only the model's can be found again in another process."""
        encoded = self.encoded(key, 1)
        parts = encoded if isinstance(encoded, tuple) else [encoded]
        if not all(isinstance(each, _Scalar) for each in parts):
            raise MisfitError
        return encoded

    def restored(self, saved: Any, held: Any, *, is_in_place: bool) -> Any:
        """`is_in_place` unless steps assign other tensors there. The first ones may be shared."""
        if isinstance(saved, str) and saved.startswith(WEIGHT):
            form, _, name = saved.removeprefix(WEIGHT).partition(":")
            if (tensor := self._helpers.weights.get(name)) is None:
                raise MisfitError
            return tensor if form == "tensor" else id(tensor)
        if is_array(saved) or self._helpers.is_tensor(saved):
            return self._tensor(saved, held, is_in_place=is_in_place)
        if isinstance(saved, dict) and _CLASS in saved:
            return self._object(saved, held)
        return saved if items_of(saved) is None else self._container(saved, held, is_in_place)

    def _object(self, saved: dict[str, Any], held: Any) -> Any:
        """The first object may be a constant of the script's, so a copy takes its place."""
        if "member" in saved:
            members = getattr(class_named(saved[_CLASS]), "__members__", {})
            if saved["member"] not in members:
                raise MisfitError
            return members[saved["member"]]
        if class_name(type(held)) != saved[_CLASS]:
            raise MisfitError
        made = copy.copy(held)
        vars(made).update(self.restored(saved["attributes"], vars(held), is_in_place=False))
        return made

    def _container(self, saved: Any, held: Any, is_in_place: bool) -> Any:
        items = items_of(saved) or []
        earlier = list(held) if isinstance(held, deque) else held
        keys = [self.restored(key, None, is_in_place=False) for key, _ in items]
        parts = [
            self.restored(each, part_of(earlier, key), is_in_place=is_in_place)
            for key, (_, each) in zip(keys, items, strict=True)
        ]
        if isinstance(saved, dict):
            return dict(zip(keys, parts, strict=True))
        if isinstance(held, deque):
            return deque(parts, held.maxlen)
        return getattr(held, "_make", type(saved))(parts)

    def _tensor(self, saved: Any, held: Any, *, is_in_place: bool) -> Any:
        helpers = self._helpers
        fits = self.is_own(held) and is_array(held) == is_array(saved) and held.shape == saved.shape
        if helpers.is_parameter(held):  # A layer and its optimizer refer to it.
            if not fits:
                raise MisfitError
        elif not (fits and is_in_place and held.dtype == saved.dtype):
            return saved.copy() if is_array(saved) else helpers.copied(saved, held)
        if is_array(saved):
            held[...] = saved
        else:
            helpers.write(saved, held)
        return held
