"""Guesses from which part of a batch the ids of a lookup have come.

A wrong guess costs only time, since prefetched rows serve a lookup only if its ids are the same.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Path = tuple[Any, ...]
AsArray = Callable[[Any], NDArray[Any] | None]
"""For a tensor of the framework's, and None for anything else."""

_MAX_DEPTH = 6
_MAX_PARTS = 4096  # Of one list or dict. A longer one holds samples, and no features.
_SAMPLES_TO_TRY = 4


def _parts_of(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value[:_MAX_PARTS]))
    # TorchRec's KeyedJaggedTensor, whose JaggedTensors are plain objects.
    if callable(getattr(value, "to_dict", None)) and hasattr(value, "lengths"):
        return value.to_dict()  # type: ignore[no-any-return]
    return {} if callable(value) else getattr(value, "__dict__", {})


class Batch:
    """Its tensors, by the keys that lead to them."""

    def __init__(self, batch: Any, as_array: AsArray) -> None:
        self._batch, self._as_array = batch, as_array
        self._parts: dict[Path, Mapping[Any, Any]] = {}
        self._arrays: dict[Path, NDArray[Any] | None] = {}

    def _at(self, path: Path) -> Any:
        return self._parts_at(path[:-1]).get(path[-1]) if path else self._batch

    def _parts_at(self, path: Path) -> Mapping[Any, Any]:
        if path not in self._parts:
            self._parts[path] = _parts_of(self._at(path))
        return self._parts[path]

    def array_at(self, path: Path) -> NDArray[Any] | None:
        if path not in self._arrays:
            value = self._at(path)
            self._arrays[path] = value if isinstance(value, np.ndarray) else self._as_array(value)
        return self._arrays[path]

    def _walk(self, path: Path) -> Iterator[tuple[Path, NDArray[Any]]]:
        if (array := self.array_at(path)) is not None:
            if array.dtype.kind in "iuf" and array.ndim > 0 and array.size > 0:
                yield path, array
        elif len(path) < _MAX_DEPTH and len(parts := self._parts_at(path)) <= _MAX_PARTS:
            for key in parts:
                yield from self._walk((*path, key))

    @functools.cached_property
    def arrays(self) -> list[tuple[Path, NDArray[Any]]]:
        return list(self._walk(()))


def _whole_numbers(values: NDArray[Any]) -> NDArray[Any]:
    if values.dtype == np.int64:
        return values
    with np.errstate(invalid="ignore"):
        return values.astype("int64")


@dataclass(frozen=True)
class Source:
    path: Path
    index: tuple[Any, ...] = ()
    shift: NDArray[Any] | None = None
    """What is added to each sample's ids, as when many fields share a table."""

    def ids_in(self, batch: Batch) -> NDArray[Any] | None:
        """None if this batch is laid out otherwise."""
        try:
            ids = _whole_numbers(batch.array_at(self.path)[self.index])  # type: ignore[index]
            ids = ids if self.shift is None else ids.reshape(len(ids), -1) + self.shift
        except (TypeError, IndexError, ValueError):
            return None
        return np.ascontiguousarray(ids).reshape(-1)


def _indexes(array: NDArray[Any], count: int) -> Iterator[tuple[Any, ...]]:
    """Those that pick so many elements: all, a row, or some neighbouring columns."""
    if array.size == count:
        yield ()
    elif array.ndim > 1:
        if array.size == count * len(array):
            yield from ((row,) for row in range(min(len(array), _MAX_PARTS)))
        columns, rest = divmod(count * array.shape[1], array.size)
        if columns > 0 and rest == 0:
            starts = range(min(array.shape[1] - columns + 1, _MAX_PARTS))
            yield from ((slice(None), slice(start, start + columns)) for start in starts)


def find_source(ids: NDArray[Any], batch: Batch) -> Source | None:
    shifted = None
    for path, array in batch.arrays:
        for index in _indexes(array, len(ids)):
            part = array[index]
            wanted = ids.reshape(part.shape)
            shifts = wanted[:_SAMPLES_TO_TRY] - _whole_numbers(part[:_SAMPLES_TO_TRY])
            if (
                not (shifts == shifts[0]).all()
                or not (wanted - _whole_numbers(part) == shifts[0]).all()
            ):
                continue
            if not shifts.any():
                return Source(path, index)
            shifted = shifted or Source(path, index, shifts[0].reshape(-1))
    return shifted
