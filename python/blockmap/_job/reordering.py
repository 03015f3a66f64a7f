"""Where each parameter of an earlier optimizer stands in the optimizer of a changed model."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence

Layout = Sequence[Sequence[tuple[str | None, Sequence[int]]]]
"""An optimizer's groups, with each parameter's name and shape. One that it does not train may have
no name."""


class CannotCarryError(Exception):
    """Its text says why an optimizer's state does not fit the changed model."""


class Reordering:
    """A position counts an optimizer's parameters through all its groups."""

    def __init__(self, before: Layout, now: Layout, new_names: Mapping[str, str]) -> None:
        self.before, self.now = before, now
        self.old_names = [name for group in before for name, _ in group]
        self.new_names = [name for group in now for name, _ in group]
        self.old_shapes = [tuple(shape) for group in before for _, shape in group]
        self.new_shapes = [tuple(shape) for group in now for _, shape in group]
        positions = {name: n for n, name in enumerate(self.new_names) if name is not None}
        self.moves = {
            old: positions[new_names[name]]
            for old, name in enumerate(self.old_names)
            if name is not None and new_names.get(name) in positions
        }
        """The new positions of the parameters that are kept, by their old ones."""
        self.grown = [k for k, v in self.moves.items() if self.old_shapes[k] != self.new_shapes[v]]
        self.lost = [name for n, name in enumerate(self.old_names) if name and n not in self.moves]
        kept = set(self.moves.values())
        self.gained = [name for n, name in enumerate(self.new_names) if name and n not in kept]
        self._moved = [self.new_names[new] for old, new in self.moves.items() if old != new]
        self.keeps_positions = not (self.lost or self.gained or self._moved)
        self.is_same = self.keeps_positions and self.old_shapes == self.new_shapes

    def has_tensors_outside(self, outer: Reordering) -> bool:
        """Whether this nested optimizer had parameters of its own, such as master weights."""
        own, frozen = (
            Counter(tuple(shape) for group in each.before for name, shape in group if name is None)
            for each in (self, outer)
        )
        return bool(own - frozen)

    def first_change(self) -> str:
        changes = itertools.chain(
            (f"{name!r} is gone or left out" for name in self.lost),
            (f"{name!r} is new" for name in self.gained),
            (f"{self.new_names[self.moves[old]]!r} has grown" for old in self.grown),
            (f"{name!r} has another position" for name in self._moved),
        )
        return next(changes, "its frozen parameters have changed")

    @functools.cached_property
    def joined_sizes(self) -> set[int]:
        """Of a vector that joins several of the old parameters: all of them, or a group's."""
        groups = [*self.before, [each for group in self.before for each in group]]
        groups += [[each for each in group if each[0]] for group in groups]
        return {sum(math.prod(shape) for _, shape in each) for each in groups if len(each) > 1}

    def joined_parts(self) -> list[tuple[slice, slice]]:
        """Where each kept parameter was in a vector that joins them all, and where it is now.

        The rest of the new vector is to be zero, which is what LBFGS records for a parameter that
        has no gradient. Its curvature pairs would be wrong without a part that they had.
        """
        if self.lost:
            raise CannotCarryError(
                f"it has one history for all parameters, and {self.first_change()}"
            )
        old = list(itertools.accumulate(map(math.prod, self.old_shapes), initial=0))
        new = list(itertools.accumulate(map(math.prod, self.new_shapes), initial=0))
        return [
            (slice(old[k], old[k + 1]), slice(new[v], new[v] + old[k + 1] - old[k]))
            for k, v in self.moves.items()
        ]

    def earlier_groups(self, number: int) -> list[int]:
        """The old groups that had the parameters which this group keeps."""
        old = [n for n, group in enumerate(self.before) for _ in group]
        new = [n for n, group in enumerate(self.now) for _ in group]
        return sorted({old[k] for k, v in self.moves.items() if new[v] == number})
