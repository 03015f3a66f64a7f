"""Which entries of a script's state say where its loop is, and whether they have moved.

A restarted script goes to the first place where its state is the saved one. So a checkpoint can
be resumed only if the position differs from that of the step before. An entry counts as position
if the script reads it on its way to a step, since nothing else can steer it there.
"""

from __future__ import annotations

import collections
import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

# A position is looked at in every step, so only this much of a long entry is.
_MAX_ITEMS = 64
_MAX_DEPTH = 4

_STEPS = "optimizer.steps"  # Among the names, for a script that steers by it.

Marks = dict[str, Any]
"""For each entry, its whole numbers and text, in a form that can be compared."""


class State(dict[str, Any]):
    """The dict that `resume` returns. It reports which entries are read and written."""

    def __init__(self, on_read: Callable[[str], None], on_write: Callable[[str], None]) -> None:
        self._on_read, self._on_write = on_read, on_write

    def __getitem__(self, name: str) -> Any:
        self._on_read(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None, /) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        self._on_write(name)

    def update(self, *arguments: Any, **entries: Any) -> None:
        for name, value in dict(*arguments, **entries).items():
            self[name] = value

    def setdefault(self, name: str, default: Any = None, /) -> Any:
        if name not in self:
            self[name] = default
        return self[name]

    def __iter__(self) -> Iterator[str]:
        """With this, `dict(state)` and `**state` read each entry by `__getitem__`."""
        return super().__iter__()

    def items(self) -> Any:
        return dict(self).items()

    def values(self) -> Any:
        return dict(self).values()

    def __reduce__(self) -> Any:
        return dict, (dict(self.entries()),)

    def entries(self) -> Iterable[tuple[str, Any]]:
        """They do not count as read."""
        return super().items()


def _has_state_dict(value: Any) -> bool:
    """Some averages of a model have a plain dict of that name."""
    return callable(getattr(value, "state_dict", None))


def _can_be_position(value: Any) -> bool:
    """Schedulers, scalers, meters and models change at every step, wherever the loop is."""
    return not _has_state_dict(value) or not any(
        hasattr(value, name) for name in ("step", "update", "parameters")
    )


def _mark(value: Any, depth: int = 0) -> Any:
    """None for what cannot count batches, such as a loss or a list of them."""
    if isinstance(value, int | str | np.integer):
        return value if isinstance(value, str) else int(value)
    if depth == _MAX_DEPTH or not _can_be_position(value):
        return None
    if _has_state_dict(value):
        return _mark(value.state_dict(), depth + 1)
    if hasattr(value, "tolist"):
        is_small = math.prod(value.shape) <= _MAX_ITEMS
        return _mark(value.tolist(), depth + 1) if is_small else None
    if isinstance(value, Mapping):
        last = itertools.islice(reversed(list(value.values())), _MAX_ITEMS)
    elif isinstance(value, list | tuple):
        last = itertools.islice(reversed(value), _MAX_ITEMS)
    else:
        return len(value) if isinstance(value, set) else None
    marks = [mark for item in last if (mark := _mark(item, depth + 1)) is not None]
    return [len(value), *marks] if marks else None


def saved_form(value: Any) -> Any:
    return value.state_dict() if _has_state_dict(value) else value


def load_into(value: Any, saved: Any) -> bool:
    """Returns whether it is an object that is loaded in place."""
    if _has_state_dict(value):
        (getattr(value, "load_state_dict", None) or value.set_state_dict)(copy.deepcopy(saved))
    return _has_state_dict(value)


def fill(value: Any, saved: Any) -> bool:
    """Gives a dict or a list the saved items, since the script may hold it under its own name."""
    if type(value) not in (dict, list) or type(saved) is not type(value):
        return False
    items = saved.copy()
    value.clear()
    (value.update if isinstance(value, dict) else value.extend)(items)
    return True


def _differing(names: Iterable[str], first: Marks, second: Marks) -> set[str]:
    return {name for name in names if first.get(name) != second.get(name)}


class Position:
    def __init__(self, on_use: Callable[[], None]) -> None:
        self.state = State(self._note_read, self._note_write)
        self._on_use = on_use
        self._helpers: set[str] = set()
        self._reads: collections.Counter[str] = collections.Counter()
        self._writes: collections.Counter[str] = collections.Counter()
        self._names: set[str] = set()
        self._only_counted: set[str] = set()  # At the start, read no more often than written.
        self._is_starting = True
        self._steps = 0
        self._last: Marks = {}  # At the last step, or before the first.
        self._just_changed: set[str] = set()  # Between the last two steps.
        # Scripts mostly count a step or an epoch after it. These are counted before its forward
        # pass. A restarted script counts them again, so they are saved as they were before that.
        self._early: set[str] = set()
        self._early_values: dict[str, Any] = {}  # At the last step.
        self._uncounted_values: dict[str, Any] = {}  # Before they became that.
        self._before_step: set[str] = set()  # Counted between the pass and the step.
        self.has_moved_slow_counter = False
        """For the last step: one that stood still for the step before, as an epoch's does."""

    def _note_read(self, name: str) -> None:
        self._reads[name] += 1
        self._on_use()

    def _note_write(self, name: str) -> None:
        self._writes[name] += 1
        self._on_use()

    def note_read_of_steps(self) -> None:
        self._note_read(_STEPS)

    def begin(self, entries: Mapping[str, Any], helpers: Iterable[str]) -> None:
        """`helpers` name the entries that are saved by other means, such as loaders."""
        dict.update(self.state, entries)
        self._helpers.update(helpers)
        if not self._steps:
            self._is_starting = True
            self._last = self._marks_of(self.state.keys())
            self._early_values = self._copies_of(k for k, v in self._last.items() if v is not None)

    def _values(self) -> dict[str, Any]:
        return {k: v for k, v in self.state.entries() if k not in self._helpers}

    def _marks_of(self, names: Iterable[str]) -> Marks:
        values = self._values()
        return {name: _mark(values[name]) for name in sorted(values.keys() & names, key=repr)}

    def _copies_of(self, names: Iterable[str]) -> dict[str, Any]:
        values = self._values()
        return {name: copy.deepcopy(saved_form(values[name])) for name in values.keys() & names}

    @property
    def names(self) -> set[str]:
        if not self._is_starting:
            return self._names
        # An object is read through the script's own name for it, which we cannot see.
        return (self._reads.keys() & {_STEPS}) | {
            name
            for name, value in self._values().items()
            if (name in self._reads or _has_state_dict(value))
            and _can_be_position(value)
            and not isinstance(value, float)
        }

    def marks(self) -> Marks:
        return self._marks_of(self.names)

    def note_first_pass(self) -> None:
        self._names, self._is_starting = self.names, False
        self._early = _differing(self._early_values, self._marks_of(self._last), self._last)
        self._only_counted = {n for n in self._early if 0 < self._reads[n] <= self._writes[n]}
        self._uncounted_values = {name: self._early_values[name] for name in self._early}
        self._early_values = self._copies_of(self._early)
        self._last = self._marks_of(self._names | self._early)
        del self._reads[_STEPS]

    def _without_totals(self) -> set[str]:
        """Beside a counter that steers the loop, some only keep a total. The second step tells."""
        totals = self._only_counted & (self._just_changed if self._steps > 1 else self._names)
        if _STEPS not in self._reads:
            totals.add(_STEPS)
        return self._names - totals or self._names

    def note_step(self) -> Marks:
        # The counter of a later phase of training is first read when that phase begins.
        for name in self._reads.keys() - self._writes.keys() - self._names:
            if isinstance(dict.get(self.state, name), int | str):
                self._names.add(name)
        now = self._marks_of(self._names | self._early)
        changed_before, self._just_changed = self._just_changed, _differing(now, now, self._last)
        # The first step had no chance to show which counter moves at every step.
        newly_moved = len(self._just_changed - changed_before) - (self._steps == 1)
        self.has_moved_slow_counter = self._steps > 0 and newly_moved > 0
        self._steps, self._last = self._steps + 1, now
        if self._steps == 1:
            self._before_step = set(self._just_changed)
        elif self._steps == 2:
            self._names = self._without_totals()
        changed = self._early & self._just_changed
        self._uncounted_values |= {k: v for k, v in self._early_values.items() if k in changed}
        self._early_values |= self._copies_of(changed)
        return self.marks()

    def has_moved(self, *, is_in_pass: bool) -> bool:
        names = self._without_totals() if self._steps == 1 else self.names
        counted = self._before_step if is_in_pass else self._before_step | self._early
        return (_STEPS in names and self._steps > 0) or bool(
            _differing(names, self.marks(), self._last) or names & counted & self._just_changed
        )

    @property
    def has_moved_all(self) -> bool:
        """Whether each of its counters moved for the last step."""
        return self._names - {_STEPS} <= self._just_changed

    @property
    def counts_early(self) -> bool:
        return bool(self._early & self._names)

    def has_counted_epoch(self, first: Marks) -> bool:
        """Whether an entry has moved that stood still from the marks `first` to the last step."""
        still = self.names - _differing(self.names, first, self._last)
        return bool(still & self._early or _differing(still, self.marks(), self._last))

    def to_save(self, *, is_in_pass: bool = False) -> dict[str, Any]:
        values = {name: saved_form(value) for name, value in self._values().items()}
        early = self._early & values.keys() if is_in_pass else set()
        moved = _differing(early, self._marks_of(early), self._last)
        return values | {
            name: (self._early_values if name in moved else self._uncounted_values)[name]
            for name in early
        }

    def reload_objects(self, saved: Mapping[str, Any]) -> None:
        for name, value in self._values().items():
            if name in saved and name not in self._names:
                load_into(value, saved[name])

    def release(self) -> None:
        """The script keeps its dict."""
        self.state = State(self._note_read, self._note_write)
