"""Finds objects that a script has made and never shown to blockmap."""

from __future__ import annotations

import gc
import sys
import weakref
from typing import Any


def _with_subclasses(kind: type) -> list[type]:
    children: list[type] = kind.__subclasses__()
    return [kind, *(each for child in children for each in _with_subclasses(child))]


def find_instances(kind: type) -> list[Any]:
    """Each of them refers to its class."""
    found = gc.get_referrers(*_with_subclasses(kind))
    return [each for each in found if issubclass(type(each), kind)]


class Instances:
    """For asking in every step. A search visits every object of the process, so it is made again
    only when the references to the classes have changed in number, or an instance has gone."""

    def __init__(self, kind: type) -> None:
        self._kind = kind
        self._counts: list[int] = []
        self._found: list[weakref.ref[Any]] = []

    def find(self) -> list[Any]:
        counts = list(map(sys.getrefcount, _with_subclasses(self._kind)))
        found = [each() for each in self._found]
        if counts != self._counts or any(each is None for each in found):
            found = find_instances(self._kind)
            self._counts, self._found = counts, list(map(weakref.ref, found))
        return found
