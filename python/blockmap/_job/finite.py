"""Which values that are not finite a script may write to what the pservers hold."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import BadInput, JobFailed
from .description import Value
from .served import Pushed, Rows

_PIECE_ELEMENTS = 1 << 20


def check_update(value: Value, given: Pushed, step: int) -> None:
    """For what an optimizer on the trainers has computed. A mask's -inf may stay."""
    values = given.values if isinstance(given, Rows) else given
    if values is not None and values.size and not values.max() < np.inf:
        raise JobFailed(
            f"the update made {value.name!r} NaN or infinite in step {step}; lower the learning "
            "rate, or clip the gradients"
        )


def check_write(
    value: Value, given: NDArray[Any], steps: int, held_now: Callable[[], NDArray[Any]]
) -> None:
    """Refuses what would take the place of good weights in the next checkpoint.

    That is a NaN, or after the first step an overflow: a new +inf, or -inf in every element. Other
    infinities are the model's own, since -inf is how one forbids a transition or masks a score.
    `held_now` gives the values that `given` is to replace.
    """
    # A piece at a time, since `given` may be a file that is larger than memory.
    rows = np.atleast_1d(given)
    count = max(_PIECE_ELEMENTS * len(rows) // max(rows.size, 1), 1)
    has_number = has_plus_infinity = False
    for start in range(0, len(rows), count):
        with np.errstate(over="ignore"):
            piece = rows[start : start + count].astype(value.dtype, copy=False)
        is_finite = np.isfinite(piece)
        has_number |= bool(is_finite.any())
        if not is_finite.all():
            if np.isnan(piece).any():
                raise BadInput(
                    f"the script wrote a NaN to {value.name!r} after step {steps}; give each of "
                    "its elements a number"
                )
            has_plus_infinity |= bool(np.isposinf(piece).any())
    if steps == 0 or rows.size == 0 or (has_number and not has_plus_infinity):
        return
    with np.errstate(over="ignore"):
        new = given.astype(value.dtype, copy=False)
    is_suspect = np.isposinf(new) if has_number else np.isinf(new)
    if (is_suspect & (new != held_now())).any():
        raise BadInput(
            f"the script made {value.name!r} infinite after step {steps}; if that is no overflow, "
            "write the infinity before the first step"
        )
