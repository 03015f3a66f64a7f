"""Finds objects that a script has made and never shown to blockmap."""

from __future__ import annotations

import gc
from typing import Any


def _with_subclasses(kind: type) -> list[type]:
    children: list[type] = kind.__subclasses__()
    return [kind, *(each for child in children for each in _with_subclasses(child))]


def find_instances(kind: type) -> list[Any]:
    """Each of them refers to its class."""
    found = gc.get_referrers(*_with_subclasses(kind))
    return [each for each in found if issubclass(type(each), kind)]
