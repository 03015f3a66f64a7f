"""Keeps the place of a framework's DataLoader, and takes a restarted one back there."""

from __future__ import annotations

import collections
import copy
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .generators import Generator, Generators, States, as_generator
from .position import Marks, Position

_SAMPLERS = ("sampler", "batch_sampler", "batch_sampler.sampler")


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, ValueError):  # PyTorch's and Paddle's, for a dataset without a length.
        return None


def _parts(loader: Any) -> Iterator[tuple[str, Any]]:
    yield "", loader
    for path in _SAMPLERS:
        part = loader
        for name in path.split("."):
            part = getattr(part, name, None)
        yield f".{path}", part


def _epoch_of(sampler: Any) -> Generator:
    """A distributed sampler's order follows from this number, which Paddle's counts by itself."""
    return Generator(lambda: sampler.epoch, sampler.set_epoch, lambda _: None)


@dataclass
class _Epoch:
    """One iteration over the loader."""

    first_random: States
    iterator: Callable[[], object] = lambda: None
    taken: int = 0
    trained: int = 0  # Batches that had been taken at the last step.
    is_exhausted: bool = False
    first_marks: Marks | None = None  # The script's position at its first step.
    # As things were before the first batch that has not been trained on.
    next_random: States | None = None
    next_state: Any = None

    @property
    def is_over(self) -> bool:
        return self.is_exhausted or self.iterator() is None


class _Batches:
    def __init__(
        self, inner: Iterator[Any], epoch: _Epoch, before_next: Callable[[], None]
    ) -> None:
        self._inner, self._epoch, self._before_next = inner, epoch, before_next

    def __iter__(self) -> _Batches:
        return self

    def __next__(self) -> Any:
        self._before_next()
        try:
            batch = next(self._inner)
        except StopIteration:
            self._epoch.is_exhausted = True
            raise
        self._epoch.taken += 1
        return batch

    def __len__(self) -> int:
        return len(self._inner)  # type: ignore[arg-type]


class TrackedLoader:
    """The script goes on using its own object, whose class becomes a subclass meanwhile."""

    def __init__(self, name: str, loader: Any, generators: Generators, position: Position) -> None:
        self._loader, self._generators, self._position = loader, generators, position
        self._is_stateful = hasattr(loader, "state_dict")
        self._epoch: _Epoch | None = None
        self._earlier_marks: Marks | None = None
        self._has_run = False
        self._saved: dict[str, Any] | None = None  # Until a step is taken from there.
        self._resumed_marks: Marks = {}
        for path, part in _parts(loader):
            if (generator := as_generator(getattr(part, "generator", None))) is not None:
                generators.add(f"{name}{path}.generator", generator)
            if hasattr(part, "epoch") and hasattr(part, "set_epoch"):
                generators.add(f"{name}{path}.epoch", _epoch_of(part))
        self._class = type(loader)
        members = {"__iter__": lambda _: self._iterate(), "__module__": self._class.__module__}
        loader.__class__ = type(self._class.__name__, (self._class,), members)

    def release(self) -> None:
        self._loader.__class__ = self._class

    def _start(self) -> Iterator[Any]:
        batches: Iterator[Any] = self._class.__iter__(self._loader)
        return batches

    def restore(self, saved: dict[str, Any], *, has_own_share: bool) -> None:
        """Without its own share of the data, it can only go to the same fraction of the epoch."""
        self._has_run, self._resumed_marks = saved["has_run"], self._position.marks()
        if not has_own_share:
            length = _length(self._loader)
            scale = length / saved["length"] if length and saved["length"] else 1
            saved = {**saved, "batches": int(saved["batches"] * scale)}
            saved |= {"first_random": None, "next_random": None, "state": None}
        self._saved = saved

    def misfit(self, saved: dict[str, Any]) -> str | None:
        length = _length(self._loader)
        if saved["batches"] and saved["length"] != length:
            return f"has {length} batches, and had {saved['length']} when it was saved"
        return None

    def _go_back(self, saved: dict[str, Any]) -> tuple[Iterator[Any], _Epoch]:
        epoch = _Epoch(saved["first_random"] or self._generators.states())
        epoch.taken = epoch.trained = saved["batches"]
        epoch.first_marks = self._resumed_marks if epoch.taken else None
        if saved["state"] is not None:
            self._loader.load_state_dict(copy.deepcopy(saved["state"]))
        elif saved["has_run"] and getattr(self._loader, "persistent_workers", False):
            self._start()  # Starting the workers takes a draw, which only the first epoch made.
        self._generators.restore(epoch.first_random)
        batches = self._start()
        if saved["state"] is None:
            collections.deque(itertools.islice(batches, epoch.taken), maxlen=0)
        self._generators.restore(saved["next_random"] or {})
        return batches, epoch

    def _iterate(self) -> _Batches:
        if self._epoch is not None and self._epoch.first_marks is not None:
            self._earlier_marks = self._epoch.first_marks
            if self._epoch.is_exhausted:
                self._saved = None
            self._has_run |= self._saved is None
        if self._saved is not None:
            batches, epoch = self._go_back(self._saved)
        else:
            epoch = _Epoch(self._generators.states())
            batches = self._start()
        self._epoch = epoch
        result = _Batches(batches, epoch, lambda: self._note_next(epoch))
        epoch.iterator = weakref.ref(result)
        return result

    def _own_state(self) -> Any:
        return copy.deepcopy(self._loader.state_dict()) if self._is_stateful else None

    def _note_next(self, epoch: _Epoch) -> None:
        if epoch.next_random is None and epoch.trained:
            epoch.next_random, epoch.next_state = self._generators.states(), self._own_state()

    def note_step(self, marks: Marks) -> None:
        self._saved = None
        if (epoch := self._epoch) is None:
            return
        if epoch.is_over and epoch.taken == epoch.trained:
            self._epoch, self._has_run = None, True
            return
        if epoch.first_marks is None:
            epoch.first_marks = marks
        epoch.trained, epoch.next_random, epoch.next_state = epoch.taken, None, None

    def _unfinished(self) -> _Epoch | None:
        """The epoch that a restarted script would enter with its next iteration."""
        epoch = self._epoch
        if epoch is None or not epoch.is_over:
            return epoch
        # One without a step was an evaluation, or a look at a batch.
        if epoch.first_marks is None or self._position.has_counted_epoch(epoch.first_marks):
            return None
        return epoch

    def tells_position(self, *, is_in_pass: bool) -> bool:
        epoch = self._unfinished()
        if epoch is None:
            return self._epoch is not None and self._epoch.first_marks is not None
        marks = self._position.marks() if epoch.first_marks is None else epoch.first_marks
        # If the script does not count epochs, this one cannot be told from the one before.
        return marks != self._earlier_marks and (not is_in_pass or epoch.taken > epoch.trained)

    def to_save(self) -> dict[str, Any]:
        epoch = self._unfinished()
        was_trained_on = self._epoch is not None and self._epoch.first_marks is not None
        if self._saved is not None and (epoch is not None or not was_trained_on):
            return self._saved
        saved = {"length": _length(self._loader), "has_run": self._has_run, "batches": 0}
        saved |= {"first_random": None, "next_random": None, "state": None}
        if epoch is None:
            return saved | {"has_run": self._has_run or self._epoch is not None}
        if not epoch.trained:
            return saved | {"first_random": epoch.first_random}
        is_fetching = epoch.next_random is not None
        return saved | {
            "batches": epoch.trained,
            "first_random": epoch.first_random,
            "next_random": epoch.next_random if is_fetching else self._generators.states(),
            "state": epoch.next_state if is_fetching else self._own_state(),
        }
