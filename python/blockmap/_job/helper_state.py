"""The state that an optimizer keeps in the objects which it holds."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from .._errors import BadInput
from .helper_objects import MOST_ITEMS, Helper, Helpers, items_of
from .place import settings
from .reordering import CannotCarryError, Reordering
from .state_carrier import part_of

_Scalar = int | float | str | np.floating | np.integer | np.bool_ | None
_AS_HELD = "blockmap.as_held"  # In place of what the script makes again, such as a function.
_WEIGHT = "blockmap.weight:"
_MAX_DEPTH = 8

Saved = dict[tuple[str, str], Any]
"""Attributes by their object's path and their name."""


class _MisfitError(Exception):
    pass


def _leaves(value: Any, depth: int = _MAX_DEPTH) -> Iterator[Any]:
    """With the keys of dicts."""
    if depth == 0 or (items := items_of(value)) is None:
        yield value
        return
    for key, each in items:
        if isinstance(value, dict):
            yield key
        yield from _leaves(each, depth - 1)


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "bif" and value.itemsize <= 8


def _shapes_in(parameters: Any) -> dict[str, Any]:
    return {name: getattr(each, "shape", None) for name, each in (parameters or {}).items()}


def carried_helpers(saved: Saved, order: Reordering) -> Saved:
    """Only a single number in a single object is sure to owe nothing to the model."""
    if not (order.is_same and order.old_names == order.new_names):
        for (path, name), value in saved.items():
            is_single = items_of(value) is None and not len(getattr(value, "shape", ()))
            if "[" in path or not is_single or str(value).startswith(_WEIGHT):
                change = "a name has changed" if order.is_same else order.first_change()
                raise CannotCarryError(
                    f"{path}.{name} is not kept by parameter in a known form, and {change}"
                )
    return saved


class HelperState:
    """Tensors are state once they have changed, and numbers once a step has changed them.

    Other numbers are the script's, which sets them again. An optimizer may well hold its arguments.
    """

    def __init__(self, kind: str, helpers: Helpers, copies: Collection[Any]) -> None:
        """`kind` is the optimizer's class. `copies` of weights are state from the start."""
        self._kind, self._helpers = kind, helpers
        self._names = {id(each): name for name, each in helpers.weights.items()}
        found, copied = helpers.find(), set(map(id, copies))
        self._first_paths = set(found)
        self._first = {
            key: self._fingerprint(tensors)
            for key, tensors in self._with_tensors(found, ())
            if copied.isdisjoint(map(id, tensors))
        }
        self._stepped: set[tuple[str, str]] = set()

    def _memory_in(self, value: Any) -> set[int | None]:
        return set(map(self._helpers.memory_of, filter(self._helpers.is_tensor, _leaves(value))))

    def _is_own(self, value: Any, others: Collection[int | None]) -> bool:
        if not self._helpers.is_tensor(value):
            return _is_array(value)
        return (memory := self._helpers.memory_of(value)) is not None and memory not in others

    def _with_tensors(
        self, found: Mapping[str, Helper], known: Any
    ) -> Iterator[tuple[tuple[str, str], list[Any]]]:
        """The attributes that have tensors besides the weights and those in `known`."""
        keeping = {path: each.attributes for path, each in found.items() if each.keeps_tensors}
        others = self._memory_in([self._helpers.weights, known]) if keeping else set()
        for path, attributes in keeping.items():
            for name, value in attributes.items():
                if tensors := [each for each in _leaves(value) if self._is_own(each, others)]:
                    yield (path, name), tensors

    def _fingerprint(self, tensors: list[Any]) -> bytes:
        digest = hashlib.sha1(usedforsecurity=False)
        for each in tensors:
            digest.update(each.tobytes() if _is_array(each) else self._helpers.to_raw(each)[2].data)
        return digest.digest()

    def _mark(self, value: Any) -> list[Any] | None:
        """It differs once the value has changed. None unless that is made of a few numbers."""
        marks: list[Any] = []
        for each in itertools.islice(_leaves(value), MOST_ITEMS + 1):
            if isinstance(each, _Scalar):
                marks.append(repr(each))
            elif _is_array(each) and each.size <= MOST_ITEMS:
                marks.append(each.tobytes())
            elif id(each) not in self._names:
                return None
        return marks if len(marks) <= MOST_ITEMS else None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around a step."""
        before = {
            path: (each.attributes, {k: self._mark(v) for k, v in each.attributes.items()})
            for path, each in self._helpers.find().items()
        }
        yield
        for path, (attributes, _) in self._helpers.find().items() if before else ():
            earlier, marks = before.get(path, (None, {}))
            # An object that each step makes anew is a result, unless the optimizer began with one.
            if attributes is earlier or path in self._first_paths:
                for name, value in attributes.items():
                    if (mark := self._mark(value)) is not None and mark != marks.get(name):
                        self._stepped.add((path, name))

    def to_save(self, state_dict: Any) -> Saved:
        """Without the tensors that the optimizer's own `state_dict` has."""
        found = self._helpers.find()
        values = {(p, k): v for p, each in found.items() for k, v in each.attributes.items()}
        keys = self._stepped & values.keys()
        for key, tensors in self._with_tensors(found, state_dict):
            if key not in self._first or self._first[key] != self._fingerprint(tensors):
                self._first.pop(key, None)
                keys.add(key)
        weights = self._memory_in(self._helpers.weights) if keys else set()
        return {key: self._encoded(values[key], weights) for key in sorted(keys)}

    def _encoded(self, value: Any, weights: set[int | None], depth: int = _MAX_DEPTH) -> Any:
        if id(value) in self._names:
            return f"{_WEIGHT}tensor:{self._names[id(value)]}"
        if type(value) is int and value in self._names:
            return f"{_WEIGHT}id:{self._names[value]}"
        if isinstance(value, _Scalar) or self._is_own(value, weights):
            return value
        if depth == 0 or (items := items_of(value)) is None:
            return _AS_HELD
        pairs = [(key, self._encoded(each, weights, depth - 1)) for key, each in items]
        if isinstance(value, dict):
            return {self._encoded(key, weights, depth - 1): each for key, each in pairs}
        return (tuple if isinstance(value, tuple) else list)(each for _, each in pairs)

    def restore(self, saved: Saved) -> None:
        found = self._helpers.find() if saved else {}
        for (path, name), value in saved.items():
            try:
                self._restore_one(found.get(path), name, value)
            except _MisfitError:
                if self._kind not in settings().fresh_optimizers:
                    raise self._refusal(path) from None
            else:
                self._first.pop((path, name), None)
                self._stepped.add((path, name))

    def _refusal(self, path: str) -> BadInput:
        return BadInput(
            f"the checkpoint has state for {path} of {self._kind}, which is missing or has another "
            "form; make that object before wrapping the optimizer, or to go on without its state, "
            f"call blockmap.configure(fresh_optimizers=[{self._kind!r}])"
        )

    def _restore_one(self, helper: Helper | None, name: str, saved: Any) -> None:
        if helper is None:
            raise _MisfitError
        held = helper.attributes.get(name)
        if name == "_parameters":  # A layer's, in both frameworks. They cannot be replaced.
            shapes, wanted = _shapes_in(held), _shapes_in(saved)
            if shapes.keys() != wanted.keys() or any(
                shape not in (None, shapes[key]) for key, shape in wanted.items()
            ):
                raise _MisfitError
        helper.attributes[name] = self._restored(saved, held)

    def _restored(self, saved: Any, held: Any) -> Any:
        """It writes in place where it can, since the script may refer to what is `held`."""
        if isinstance(saved, str):
            return self._of_text(saved, held)
        if self._helpers.is_tensor(saved):
            return self._helpers.assigned(saved, held)
        if isinstance(saved, dict):
            held = held if isinstance(held, dict) else {}
            pairs = [(self._restored(key, None), each) for key, each in saved.items()]
            entries = {key: self._restored(each, held.get(key)) for key, each in pairs}
            held.clear()
            for key, each in entries.items():  # A Counter's `update` would add.
                held[key] = each
            return held
        if not isinstance(saved, list | tuple):
            return saved.copy() if _is_array(saved) else saved
        earlier = list(held) if isinstance(held, deque) else held
        items = [self._restored(each, part_of(earlier, n)) for n, each in enumerate(saved)]
        if not isinstance(held, list | deque):
            return getattr(held, "_make", type(saved))(items)
        held.clear()
        held.extend(items)
        return held

    def _of_text(self, saved: str, held: Any) -> Any:
        if saved.startswith(_WEIGHT):
            form, _, name = saved.removeprefix(_WEIGHT).partition(":")
            if (tensor := self._helpers.weights.get(name)) is None:
                raise _MisfitError
            return tensor if form == "tensor" else id(tensor)
        if saved == _AS_HELD and held is None:
            raise _MisfitError
        return held if saved == _AS_HELD else saved
