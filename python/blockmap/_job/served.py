"""A model's parameter as the job sees it, whichever framework has it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .description import Initializer, Travel, Value


class Rows(NamedTuple):
    """A sparse gradient, or some of a hashed table. Both are contiguous, and ids may repeat."""

    ids: NDArray[Any]
    values: NDArray[Any]


class AllRows(Rows):
    """The keys and rows of a hashed table that has no other keys."""


Pushed = NDArray[Any] | Rows | None
"""What a trainer sends for a variable. A dense one must be in the client's buffer."""


def dense_of(rows: Rows, shape: tuple[int, ...]) -> NDArray[Any]:
    values = np.zeros(shape, rows.values.dtype)
    np.add.at(values, rows.ids, rows.values)
    return values


def changed_rows(now: NDArray[Any], before: NDArray[Any]) -> Rows:
    has_changed = (now != before).reshape(len(now), -1).any(1)
    return Rows(np.flatnonzero(has_changed), now[has_changed])


class Served(ABC):
    def __init__(self, value: Value, travel: Travel) -> None:
        self.value = value
        self.travel = travel
        self.initializer = Initializer()
        self.exported_state: dict[str, NDArray[Any] | Rows] = {}
        """What an export gave it before the job began, as in exported_state.py."""
        self.index = -1
        """In the client, once the job has begun."""

    @property
    def state_width(self) -> int | None:
        """For a hashed table: how many numbers a tensor of optimizer state has for each key."""
        return None

    @abstractmethod
    def gradient(self) -> Pushed:
        """For the step that is beginning."""


def sort_pushes(
    pushed: Mapping[Served, Pushed],
) -> tuple[list[int], list[tuple[int, NDArray[Any], NDArray[Any]]], list[int]]:
    """As the client takes them: the dense ones, those that go by rows, and the absent ones."""
    dense: list[int] = []
    absent: list[int] = []
    by_rows = []
    for each, gradient in pushed.items():
        if isinstance(gradient, Rows):
            by_rows.append((each.index, gradient.ids, gradient.values))
        else:
            (absent if gradient is None else dense).append(each.index)
    return dense, by_rows, absent
