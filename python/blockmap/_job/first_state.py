"""Learns from trial steps with what state an optimizer begins, as far as that is needed."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from .reordering import CannotCarryError

# Some state comes late: Lookahead makes its slow weights when it first uses them.
_MAX_TRIAL_STEPS = 16


class LacksFirstStateError(CannotCarryError):
    """The state may yet fit, once the optimizer has shown more of that with which it begins."""


def _filled(known: Any, later: Any) -> Any:
    """Each part is as it was when it first appeared."""
    if isinstance(known, Mapping) and isinstance(later, Mapping):
        return {**known, **{key: _filled(known.get(key), each) for key, each in later.items()}}
    if isinstance(known, list | tuple) and isinstance(later, list | tuple):
        pairs = itertools.zip_longest(known, later)
        return (list if isinstance(known, list) else tuple)(itertools.starmap(_filled, pairs))
    return copy.deepcopy(later) if known is None else known


def _first_states(known: Any, trials: Iterable[Iterable[Any]]) -> Iterator[Any]:
    yield known
    for trial in trials:
        with contextlib.suppress(Exception):  # The script's own code may fail in any way.
            for later in itertools.islice(trial, _MAX_TRIAL_STEPS):
                yield (known := _filled(known, later))
            return


def fitted_to_first_state(
    fit: Callable[[Any], Any], fresh: Any, trials: Iterable[Iterable[Any]]
) -> Any:
    """`fit` gets the `fresh` state, and for as long as it lacks a part, what trial steps add.

    A trial gives the state of a copy of the optimizer after each step. If one fails, the next is
    used.
    """
    reason = ""
    for first in _first_states(fresh, trials):
        try:
            return fit(first)
        except LacksFirstStateError as error:
            reason = str(error)
    raise CannotCarryError(reason)
