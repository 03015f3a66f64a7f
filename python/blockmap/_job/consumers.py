"""What stands between a loader and the script's loop, and counts its batches.

A loader that goes on in the middle of an epoch gives fewer batches. An `enumerate` around it would
then start at 0, and a rate or an accumulation that follows its index would be another.
"""

from __future__ import annotations

import ctypes
import gc
import inspect
import itertools
import sys
import types
from typing import Any, NamedTuple

_COUNTING = (enumerate, zip, itertools.islice, itertools.cycle)


class Consumers(NamedTuple):
    enumerations: list[Any]
    can_resume: bool
    """False if another one counts, whose count cannot be set."""


def _generator_frames(frame: types.FrameType | None) -> list[types.FrameType]:
    """Those that pass batches on, as a progress bar does, and as `prefetch` does with helpers."""
    frames = []
    while frame is not None and (
        frame.f_code.co_flags & inspect.CO_GENERATOR
        or frame.f_globals.get("__package__") == __package__
    ):
        frames.append(frame)
        frame = frame.f_back
    return frames


def _sources(consumer: Any) -> tuple[Any, ...]:
    """The iterators that it takes from."""
    parts = gc.get_referents(consumer)
    return tuple(parts[0] if type(consumer) is zip else parts[:1])


def find(batches: Any, depth: int) -> Consumers:
    """Call it `depth` frames below the caller of `next(batches)`."""
    frames = _generator_frames(sys._getframe(depth + 1))

    def takes_batches(iterator: Any) -> bool:
        if type(iterator) in _COUNTING:
            return any(map(takes_batches, _sources(iterator)))
        is_generator = type(iterator) is types.GeneratorType
        return iterator is batches or (is_generator and iterator.gi_frame in frames)

    def is_harmless(consumer: Any) -> bool:
        if type(consumer) is zip:
            return all(type(each) is type(batches) for each in _sources(consumer))
        return type(consumer) is enumerate

    found = [each for each in gc.get_objects() if type(each) in _COUNTING and takes_batches(each)]
    return Consumers([e for e in found if type(e) is enumerate], all(map(is_harmless, found)))


def next_index(enumeration: Any) -> int:
    return int(enumeration.__reduce__()[1][1])


def set_next_index(enumeration: Any, index: int) -> None:
    """Python has no call for it. The index is the object's first field, which this checks."""
    field = ctypes.c_ssize_t.from_address(id(enumeration) + object.__basicsize__)
    if field.value != next_index(enumeration):
        raise RuntimeError("this Python lays `enumerate` out in a way that blockmap does not know")
    field.value = index
