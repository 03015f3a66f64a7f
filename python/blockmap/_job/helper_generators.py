"""The random generators that an optimizer draws from, as for the probes of a Hessian."""

from __future__ import annotations

from collections.abc import Mapping

from .generators import Generator, States, as_generator, drawn_from
from .helper_objects import Box, Helpers, Role, items_of


class HelperGenerators:
    """One in an object is the script's, as a loader's is, unless the first step draws from it."""

    def __init__(self, boxes: Mapping[str, Box], helpers: Helpers) -> None:
        self._all: dict[str, Generator] = {}
        self._own: set[str] = set()
        for path, box in boxes.items():
            for key, each in items_of(box.items) or ():
                if (generator := as_generator(each)) is not None:
                    self._all[name := helpers.path_of(path, key)] = generator
                    if box.role is Role.OPTIMIZER:
                        self._own.add(name)

    def states(self) -> States:
        return {path: each.get_state() for path, each in self._all.items()}

    def note_draws_since(self, before: States) -> None:
        self._own.update(drawn_from(before, self.states()))

    def to_save(self) -> States:
        return {path: self._all[path].get_state() for path in sorted(self._own)}

    def restore(self, saved: States) -> None:
        for path in saved.keys() & self._all.keys():
            self._all[path].set_state(saved[path])
            self._own.add(path)
