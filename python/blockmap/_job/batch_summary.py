"""A few numbers that tell one batch from another, to check that a resumed job has the right one."""

from __future__ import annotations

import dataclasses
import itertools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .saved_state import Raw, Tensors, raw_of

_MAX_TENSORS = 64
_MAX_DEPTH = 4
# Another machine may round a batch's preparation differently.
_TOLERANCE = 1e-6


def _tensors_in(value: Any, framework: Tensors, depth: int = 0) -> Iterator[Raw]:
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "biuf":
            yield raw_of(value)
        return
    try:
        raw = framework.to_raw(value)
    except (RuntimeError, ValueError):  # A sparse or nested tensor has no plain bytes.
        return
    if raw is not None:
        yield raw
        return
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    elif isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=repr)]
    if isinstance(value, list | tuple) and depth < _MAX_DEPTH:
        for item in value[:_MAX_TENSORS]:
            yield from _tensors_in(item, framework, depth + 1)


def _summary_of(raw: Raw) -> list[Any]:
    """The shape, a number, and how far that number may be off."""
    dtype, shape, data = raw
    if dtype not in ("float32", "float64"):
        return [shape, zlib.crc32(data.data), 0]
    values = data.view(dtype).astype("float64")
    values[~np.isfinite(values)] = 0
    weights = np.cos(np.arange(len(values)))  # So that the order counts.
    return [shape, float((values * weights).sum()), _TOLERANCE * float(np.abs(values).sum())]


def summarize(inputs: Any, framework: Tensors) -> list[list[Any]]:
    tensors = itertools.islice(_tensors_in(inputs, framework), _MAX_TENSORS)
    return [_summary_of(raw) for raw in tensors]


def is_same_batch(saved: list[list[Any]], now: list[list[Any]]) -> bool:
    return len(saved) == len(now) and all(
        a[0] == b[0] and not abs(a[1] - b[1]) > a[2] for a, b in zip(saved, now, strict=True)
    )
