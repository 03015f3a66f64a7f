"""A few numbers that tell one step from another, to check that a resumed job takes the right one.

They come from its gradients, which depend on all that matters: the batch, the weights, the random
numbers, and whatever was accumulated.
"""

from __future__ import annotations

import contextlib
import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .served import Rows

Gradients = Mapping[str, NDArray[Any] | Rows | None]
Summary = dict[str, list[Any]]
"""For some parameters: a checksum of a sparse gradient's ids, and some of the gradient's values."""

_MAX_PARAMETERS = _MAX_VALUES = 32
_MAX_INPUTS, _VALUES_OF_INPUT = 4, 16
# A GPU adds in any order, and another machine may compute in another precision.
_TOLERANCE = 0.02


def _spread(count: int, wanted: int) -> NDArray[Any]:
    return np.linspace(0, count - 1, min(count, wanted)).astype("int64")


def summarize(gradients: Gradients) -> Summary:
    given = sorted((name, each) for name, each in gradients.items() if each is not None)
    summary = {}
    for name, gradient in (given[index] for index in _spread(len(given), _MAX_PARAMETERS)):
        ids, values = gradient if isinstance(gradient, Rows) else (np.empty(0), gradient)
        sample = values.reshape(-1)[_spread(values.size, _MAX_VALUES)]
        summary[name] = [zlib.crc32(ids.astype("int64").data), sample.tolist()]
    return summary


def sample_inputs(inputs: Any) -> list[Any]:
    """Some values of a forward pass's first tensors, for a step that has no gradients yet."""
    found: list[Any] = []

    def visit(value: Any) -> None:
        if isinstance(value, Mapping | list | tuple):
            for each in list(value.values() if isinstance(value, Mapping) else value)[:_MAX_INPUTS]:
                visit(each)
        elif hasattr(value, "reshape") and len(found) < _MAX_INPUTS:
            with contextlib.suppress(RuntimeError, TypeError, ValueError):  # As for a sparse one.
                stride = math.prod(value.shape) // _VALUES_OF_INPUT | 1
                found.append(value.reshape([-1])[::stride].tolist())

    visit(inputs)
    return found


def is_same_step(saved: Summary, now: Summary) -> bool:
    """A gradient that is all rounding may differ, so most of them decide."""
    if saved.keys() != now.keys():
        return False
    verdicts = []
    for name, (ids, values) in saved.items():
        if (ids, len(values)) != (now[name][0], len(now[name][1])):
            return False
        if any(values) or any(now[name][1]):
            gap = np.linalg.norm(np.subtract(values, now[name][1]))
            verdicts.append(not gap > _TOLERANCE * np.linalg.norm(values))
    return not verdicts or 2 * sum(verdicts) > len(verdicts)
