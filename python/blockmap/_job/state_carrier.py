"""Fits an optimizer's state, in whatever lists and dicts it is kept, to a changed model."""

from __future__ import annotations

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .first_state import LacksFirstStateError
from .reordering import CannotCarryError, Reordering


def part_of(state: Any, key: Any) -> Any:
    """None if `state` has no such part."""
    if isinstance(state, Mapping):
        return state.get(key)
    is_in_list = isinstance(state, list | tuple) and isinstance(key, int) and key < len(state)
    return state[key] if is_in_list else None


def leaves_of(state: Any) -> Iterator[Any]:
    if isinstance(state, Mapping | list | tuple):
        for each in state.values() if isinstance(state, Mapping) else state:
            yield from leaves_of(each)
    else:
        yield state


def is_equal(one: Any, other: Any) -> bool:
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(is_equal(v, other[k]) for k, v in one.items())
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(is_equal, one, other))
    if tuple(getattr(one, "shape", ())) != tuple(getattr(other, "shape", ())):
        return False
    plain = [each.tolist() if hasattr(each, "tolist") else each for each in (one, other)]
    return bool(plain[0] == plain[1])


def _shapes_in(state: Any) -> list[tuple[int, ...]]:
    """Of its tensors and arrays, but for scalars."""
    shapes = (tuple(getattr(each, "shape", ())) for each in leaves_of(state))
    return [each for each in shapes if each]


def _is_shape_of(state: Any, elements: int) -> bool:
    """Some optimizers note the shape in which they view a parameter."""
    are_sizes = isinstance(state, list | tuple) and all(type(each) is int for each in state)
    return are_sizes and len(state) > 0 and math.prod(state) == elements


class StateCarrier(ABC):
    """What belongs to a parameter follows it, and what belongs to none stays as it is.

    Each method gets the same part of three states. `saved` is the checkpoint's, and `fresh` is what
    the optimizer has now. `first` is `fresh` with what the optimizer makes only when it steps.
    """

    def __init__(self, order: Reordering) -> None:
        self.order = order

    @abstractmethod
    def _owner(self, key: Any, state: Any, path: str) -> int | None:
        """The old position of the parameter that a key of the dict at `path` stands for."""

    @abstractmethod
    def _new_key(self, key: Any, old: int, new: int) -> Any:
        """What stands for that parameter now, given its positions."""

    @abstractmethod
    def _overlaid(self, saved: Any, first: Any) -> Any:
        """A copy of the tensor `first` that starts with `saved`. None if it is of no use."""

    def carried(self, saved: Any, fresh: Any, first: Any, path: str) -> Any:
        if isinstance(saved, Mapping):
            return self._carried_dict(saved, fresh, first, path)
        if isinstance(saved, list | tuple):
            return type(saved)(self._carried_list(saved, fresh, first, path))
        if (shapes := _shapes_in(saved)) and not (self.order.is_same or is_equal(saved, fresh)):
            self._check_is_shared(shapes[0], first, path)
        return saved

    def of_parameter(self, old: int, saved: Any, first: Any) -> Any:
        """`saved` belongs to the kept parameter that had this position."""
        order = self.order
        self._check_is_not_joined(
            old, saved, f"its state for {order.new_names[order.moves[old]]!r}"
        )
        return self.grown(old, saved, first) if old in order.grown else saved

    def _check_is_not_joined(self, old: int, saved: Any, path: str) -> None:
        """What is kept under one parameter may be a vector for several."""
        shape = self.order.old_shapes[old]
        joined = set() if self.order.is_same else self.order.joined_sizes
        if any((size,) in _shapes_in(saved) for size in joined - {math.prod(shape), *shape}):
            raise self._unknown_form(path)

    def grown(self, old: int, saved: Any, first: Any) -> Any:
        """Each saved tensor becomes the first part of the one that the optimizer begins with."""
        if isinstance(saved, Mapping):
            return {k: self.grown(old, each, part_of(first, k)) for k, each in saved.items()}
        if _is_shape_of(saved, math.prod(self.order.old_shapes[old])):
            result = first
        elif not _shapes_in(saved):
            return saved
        elif not isinstance(saved, list | tuple):
            result = self._grown_tensor(saved, first)
        elif isinstance(first, list | tuple) and len(first) == len(saved):
            result = type(saved)(self.grown(old, *pair) for pair in zip(saved, first, strict=True))
        else:
            result = None
        if result is None:
            name = self.order.new_names[self.order.moves[old]]
            raise LacksFirstStateError(f"its state for {name!r} cannot grow with that parameter")
        return result

    def _grown_tensor(self, saved: Any, first: Any) -> Any:
        before, now = tuple(saved.shape), tuple(getattr(first, "shape", ()))
        if before == now:
            return saved
        if len(before) != len(now) or any(map(operator.gt, before, now)):
            return None
        if not isinstance(saved, np.ndarray):
            return self._overlaid(saved, first)
        merged = np.array(first, saved.dtype)
        merged[tuple(map(slice, before))] = saved
        return merged

    def _unknown_form(self, path: str) -> CannotCarryError:
        return LacksFirstStateError(
            f"{path} is not kept by parameter in a known form, and {self.order.first_change()}"
        )

    def _check_is_shared(self, shape: tuple[int, ...], first: Any, path: str) -> None:
        """A tensor that no parameter owns must have a shape that owes nothing to the model."""
        order = self.order
        sizes = {*order.joined_sizes, len(order.old_shapes)}
        is_of_model = shape in order.old_shapes or not sizes.isdisjoint(shape)
        if math.prod(shape) > 1 and (is_of_model or [shape] != _shapes_in(first)):
            raise self._unknown_form(path)

    def _carried_dict(self, saved: Mapping[Any, Any], fresh: Any, first: Any, path: str) -> Any:
        result = dict(fresh) if isinstance(fresh, Mapping) else {}
        for key, each in saved.items():
            if (old := self._owner(key, saved, path)) is None:
                parts = each, part_of(fresh, key), part_of(first, key)
                # A number may stand for a parameter in a way that the subclass cannot tell.
                is_doubtful = not isinstance(key, str) and not self.order.keeps_positions
                if is_doubtful and not is_equal(*parts[:2]):
                    raise self._unknown_form(path)
                result[key] = self.carried(*parts, f"{path}[{key!r}]")
            elif old in self.order.moves:
                new_key = self._new_key(key, old, self.order.moves[old])
                result[new_key] = self.of_parameter(old, each, part_of(first, new_key))
            elif self.order.is_same:  # The parameter has no name.
                result[key] = each
            else:
                self._check_is_not_joined(old, each, path)
        return result

    def _is_by_position(self, saved: Sequence[Any], first: Any) -> bool:
        """Whether a list that is as long as the old parameters' has an item for each."""
        order = self.order
        if not isinstance(first, list | tuple) or len(first) != len(order.new_shapes):
            return False
        pairs = zip(saved, order.old_shapes, strict=True)
        has_their_shapes = all(shape in _shapes_in(each) for each, shape in pairs)
        return has_their_shapes or len(first) != len(saved)

    def _carried_list(self, saved: Sequence[Any], fresh: Any, first: Any, path: str) -> list[Any]:
        order = self.order
        if len(saved) == len(order.old_shapes) and not order.is_same:
            if self._is_by_position(saved, first):
                result = list(first)
                for old, new in order.moves.items():
                    result[new] = self.of_parameter(old, saved[old], first[new])
                return result
            are_alike = len({type(each) for each in saved if each is not None}) == 1
            if are_alike and not (order.keeps_positions or is_equal(saved, fresh)):
                raise self._unknown_form(path)
        # Its length may be that of the groups, or of a choice among the parameters.
        is_resized = isinstance(fresh, list | tuple) and len(fresh) not in (0, len(saved))
        if is_resized and not order.keeps_positions:
            raise self._unknown_form(path)
        return [
            self.carried(each, part_of(fresh, n), part_of(first, n), f"{path}[{n}]")
            for n, each in enumerate(saved)
        ]


def state_of_group(order: Reordering, number: int, saved: Sequence[Any]) -> Any:
    """From the states of the old groups. None for a group whose parameters are all new."""
    states = [saved[old] for old in order.earlier_groups(number)]
    if not all(is_equal(each, states[0]) for each in states[1:]):
        name = next(name for name, _ in order.now[number] if name)
        raise CannotCarryError(f"the group of {name!r} joins groups that had different states")
    return states[0] if states else None
