"""Sees which attributes of an optimizer's objects its steps change."""

from __future__ import annotations

import enum
import operator
from typing import Any

from .helper_codec import leaves_in
from .helper_objects import MOST_ITEMS, Box, Helpers, Role, is_within, may_be_helper

Place = tuple[str, Any]
"""A box's path, and a key in it. For a box that is no dict, that is `WHOLE`."""
WHOLE = ...


def _contents(box: Box) -> tuple[list[Any], list[Any]]:
    """Its keys and values. Of an optimizer's own, ids will do, and keep no tensor alive."""
    items = box.items
    keys, values = (list(items), items.values()) if isinstance(items, dict) else ([], items)
    return keys, list(map(id, values) if box.role is Role.OPTIMIZER else values)


class HelperWatch:
    """It compares references only, since it runs in every step."""

    def __init__(self, helpers: Helpers) -> None:
        self._helpers = helpers
        self.boxes = helpers.find()
        """Those from before wrapping and those that steps have made. The rest are the script's."""
        self._first_roles = {path: box.role for path, box in self.boxes.items()}
        self.made: set[str] = set()
        """The paths of the boxes that a step has made, but for a layer in a layer's place."""
        self.assigned: set[Place] = set()
        self.swapped: set[Place] = set()
        """Those of `assigned` that got an enum, or an object in the place of an object."""
        self._before: list[tuple[str, Box, tuple[list[Any], list[Any]]]] = []

    def start(self) -> None:
        self._before = [
            (path, box, _contents(box))
            for path, box in self.boxes.items()
            if len(box.items) <= MOST_ITEMS
        ]

    def stop(self) -> None:
        """Notes what has changed since `start`."""
        before, self._before = self._before, []
        for path, box, earlier in before:
            now = _contents(box)
            differs = operator.ne if box.role is Role.OPTIMIZER else operator.is_not
            is_same = len(now[1]) == len(earlier[1]) and not any(map(differs, now[1], earlier[1]))
            if is_same or self.boxes.get(path) is not box:
                continue
            if isinstance(box.items, dict) or len(now[1]) <= self._helpers.most_objects:
                old, new = (
                    dict(zip(k or range(len(v)), v, strict=False)) for k, v in (earlier, now)
                )
                keys = [k for k in old | new if differs(old.get(k, WHOLE), new.get(k, WHOLE))]
                self._note(path, box, keys)
            elif box.role is not Role.OPTIMIZER:
                self.assigned.add((path, WHOLE))

    def note_restored(self, path: str, key: Any) -> None:
        """As if a step had assigned it."""
        box = self.boxes[path]
        self._note(path, box, list(range(len(box.items))) if key is WHOLE else [key])
        self.assigned.add((path, key))

    def _note(self, path: str, box: Box, keys: list[Any]) -> None:
        is_dict = isinstance(box.items, dict)
        values = box.items if is_dict else dict(enumerate(tuple(box.items)))
        for key in keys:
            place, value = (path, key if is_dict else WHOLE), values.get(key)
            if box.role is not Role.OPTIMIZER:
                self.assigned.add(place)
            elif isinstance(key, str) and self._helpers.is_frameworks(key):
                continue
            inner = self._helpers.path_of(path, key)
            self._forget(inner)
            if not any(map(self._is_object, leaves_in(value))):
                continue  # What has none is saved whole, and needs no watching.
            replaces_object = self._first_roles.get(inner) in (Role.OBJECT, Role.SAVABLE)
            if isinstance(value, enum.Enum) or (replaces_object and may_be_helper(value)):
                self.assigned.add(place)
                self.swapped.add(place)
            found = self._helpers.find_in(value, inner, box.role, self.boxes)
            self.boxes |= found
            self.made.update(
                each for each in found if self._first_roles.get(each) is not Role.LAYER
            )

    def _is_object(self, value: Any) -> bool:
        is_foreign = may_be_helper(value) and not self._helpers.is_tensor(value)
        return is_foreign or isinstance(value, enum.Enum)

    def _forget(self, path: str) -> None:
        """What was in that place before."""
        if path in self.boxes:
            gone = {each for each in self.boxes if is_within(each, path)}
            self.boxes = {each: box for each, box in self.boxes.items() if each not in gone}
            self.made -= gone
            self.assigned = {place for place in self.assigned if place[0] not in gone}
