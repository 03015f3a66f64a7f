"""The methods by which a loop takes an optimizer's step in parts, as SAM's kinds name them."""

from __future__ import annotations

import inspect

from torch.optim import Optimizer

from ._nested import with_nested


def _first_that_it_has(optimizer: Optimizer, *names: str) -> str | None:
    return next((each for each in names if callable(getattr(type(optimizer), each, None))), None)


def first_part_of(optimizer: Optimizer) -> str | None:
    """It moves the weights for another pass."""
    return _first_that_it_has(optimizer, "first_step", "ascent_step")


def last_part_of(optimizer: Optimizer) -> str | None:
    """None also if it only moves the weights back, and leaves the update to `step()`."""
    name = _first_that_it_has(optimizer, "third_step", "second_step", "descent_step")
    if name is None or len(with_nested(optimizer)) == 1:
        return name
    code = getattr(inspect.unwrap(getattr(type(optimizer), name)), "__code__", None)
    return name if code is not None and {"step", name} & set(code.co_names) else None
