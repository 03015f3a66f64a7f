"""Keeps the place of a framework's DataLoader, and takes a restarted one back there."""

from __future__ import annotations

import collections
import copy
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from . import consumers, lookahead
from .generators import Generator, Generators, States, as_generator
from .position import Marks, Position

_NO_PLACE: dict[str, Any] = {
    "batches": 0,
    "indexes": [],
    **dict.fromkeys(("first_random", "fetch_random", "next_random", "state")),
}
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
    """When its iterator was made."""
    lead_up: list[States] = field(default_factory=list)
    """At the uses of the script's state that came just before that."""
    fetch_random: States | None = None
    """Before its first batch, when a sampler draws its order."""
    indexes: list[int] = field(default_factory=list)
    """Those that each `enumerate` around it gave its first batch."""
    can_resume: bool = True
    saved: dict[str, Any] | None = None
    """The place that its first batch is to come from."""
    iterator: Callable[[], object] = lambda: None
    taken: int = 0
    trained: int = 0  # Batches that had been taken at the last step.
    is_exhausted: bool = False
    is_ahead: bool = False  # Whether `prefetch` has fetched a batch that the script has yet to get.
    first_marks: Marks | None = None  # The script's position at its first step.
    # As things were before the first batch that has not been trained on.
    next_random: States | None = None
    next_state: Any = None

    @property
    def is_over(self) -> bool:
        lookahead.release_unused()
        return self.is_exhausted or self.iterator() is None


class _Batches:
    def __init__(
        self, inner: Iterator[Any], epoch: _Epoch, before_next: Callable[[_Batches], None]
    ) -> None:
        self.inner, self.epoch, self._before_next = inner, epoch, before_next

    def __iter__(self) -> _Batches:
        return self

    def __next__(self) -> Any:
        self._before_next(self)
        try:
            batch = next(self.inner)
        except StopIteration:
            self._when_handed_out(self._note_end)
            raise
        self._when_handed_out(self._note_batch)
        return batch

    def _when_handed_out(self, action: Callable[[], None]) -> None:
        self.epoch.is_ahead = True
        lookahead.when_handed_out(action)

    def _note_end(self) -> None:
        self.epoch.is_exhausted, self.epoch.is_ahead = True, False

    def _note_batch(self) -> None:
        self.epoch.taken, self.epoch.is_ahead = self.epoch.taken + 1, False

    def __len__(self) -> int:
        return len(self.inner)  # type: ignore[arg-type]


class TrackedLoader:
    """The script goes on using its own object, whose class becomes a subclass meanwhile."""

    def __init__(
        self,
        name: str,
        loader: Any,
        generators: Generators,
        position: Position,
        find_lead_up: Callable[[int], list[States]],
    ) -> None:
        self._loader, self._generators, self._position = loader, generators, position
        self._find_lead_up, self._uses_before_epoch = find_lead_up, 0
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
        del self._loader.__class__.__iter__  # Else the subclass would keep the loader alive.
        self._loader.__class__ = self._class

    def _start(self) -> Iterator[Any]:
        batches: Iterator[Any] = self._class.__iter__(self._loader)
        return batches

    @property
    def length(self) -> int | None:
        return _length(self._loader)

    @property
    def repeats_its_draws(self) -> bool:
        """Workers that go on from an earlier epoch or from a state draw other numbers. So does
        the thread in which Paddle's loader reads ahead."""
        loader = self._loader
        goes_on = self._is_stateful or getattr(loader, "persistent_workers", False)
        return not (hasattr(loader, "use_buffer_reader") or (goes_on and loader.num_workers))

    @property
    def can_resume(self) -> bool:
        epoch = self._unfinished()
        return epoch is None or epoch.can_resume or not epoch.trained

    def restore(self, saved: dict[str, Any], *, has_own_share: bool) -> None:
        """Without its own share of the data, it can only go to the same fraction of the epoch."""
        self._has_run, self._resumed_marks = saved["has_run"], self._position.marks()
        if not has_own_share:
            scale = self.length / saved["length"] if self.length and saved["length"] else 1
            saved = saved | _NO_PLACE | {"batches": int(saved["batches"] * scale)}
        self._saved = saved

    def _enter(self, saved: dict[str, Any]) -> _Epoch:
        epoch = _Epoch(saved["first_random"] or self._generators.states(), saved=saved)
        epoch.taken = epoch.trained = saved["batches"]
        epoch.first_marks = self._resumed_marks if epoch.taken else None
        if saved["state"] is not None:
            self._loader.load_state_dict(copy.deepcopy(saved["state"]))
        elif saved["has_run"] and getattr(self._loader, "persistent_workers", False):
            self._start()  # Starting the workers takes a draw, which only the first epoch made.
        self._generators.restore(epoch.first_random)
        return epoch

    def _iterate(self) -> _Batches:
        if self._epoch is not None and self._epoch.first_marks is not None:
            if self._epoch.is_exhausted:
                self._saved = None
            if self._saved is None:  # Otherwise the script has only looked at a batch.
                self._earlier_marks, self._has_run = self._epoch.first_marks, True
        epoch = (
            _Epoch(self._generators.states()) if self._saved is None else self._enter(self._saved)
        )
        epoch.lead_up = self._find_lead_up(self._uses_before_epoch)
        self._uses_before_epoch = max(self._uses_before_epoch, len(epoch.lead_up))
        self._epoch = epoch
        batches = _Batches(self._start(), epoch, self._note_next)
        epoch.iterator = weakref.ref(batches)
        return batches

    def _own_state(self) -> Any:
        return copy.deepcopy(self._loader.state_dict()) if self._is_stateful else None

    def _note_next(self, batches: _Batches) -> None:
        epoch = batches.epoch
        if epoch.fetch_random is None:
            enumerations, epoch.can_resume = consumers.find(batches, depth=2)
            epoch.indexes = [consumers.next_index(each) for each in enumerations]
            if epoch.saved is not None:
                self._skip(batches, epoch.saved, enumerations)
            else:
                epoch.fetch_random = self._generators.states()
        if epoch.next_random is None and epoch.trained:
            epoch.next_random, epoch.next_state = self._generators.states(), self._own_state()

    def _skip(self, batches: _Batches, saved: dict[str, Any], enumerations: list[Any]) -> None:
        epoch = batches.epoch
        self._generators.restore(saved["fetch_random"] or {})
        epoch.fetch_random = self._generators.states()
        if saved["state"] is None:
            collections.deque(itertools.islice(batches.inner, epoch.taken), maxlen=0)
        self._generators.restore(saved["next_random"] or {})
        if len(saved["indexes"]) == len(enumerations):
            epoch.indexes = saved["indexes"]
        for enumeration, first in zip(enumerations, epoch.indexes, strict=True):
            consumers.set_next_index(enumeration, first + epoch.taken)

    def note_step(self, marks: Marks) -> None:
        self._saved = None
        if (epoch := self._epoch) is None:
            return
        if epoch.is_over and epoch.taken == epoch.trained:
            self._epoch, self._has_run = None, True
            return
        if epoch.first_marks is None:
            epoch.first_marks = marks
        epoch.trained = epoch.taken
        if epoch.is_ahead:  # The loader's state is past that batch by now.
            epoch.next_random = self._generators.states()
        else:
            epoch.next_random, epoch.next_state = None, None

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
        if epoch.is_exhausted:  # The script has yet to count it.
            return False
        marks = self._position.marks() if epoch.first_marks is None else epoch.first_marks
        # If the script does not count epochs, this one cannot be told from the one before.
        return marks != self._earlier_marks and (not is_in_pass or epoch.taken > epoch.trained)

    @property
    def lead_up(self) -> list[States]:
        """Empty unless a restarted script would go on in the middle of an epoch."""
        epoch = self._unfinished()
        return epoch.lead_up if epoch is not None and epoch.trained else []

    def to_save(self) -> dict[str, Any]:
        epoch = self._unfinished()
        was_trained_on = self._epoch is not None and self._epoch.first_marks is not None
        if self._saved is not None and (epoch is not None or not was_trained_on):
            return self._saved
        saved = _NO_PLACE | {"length": self.length, "has_run": self._has_run}
        if epoch is None:
            return saved | {"has_run": self._has_run or self._epoch is not None}
        saved |= {"first_random": epoch.first_random, "fetch_random": epoch.fetch_random}
        if not epoch.trained:
            return saved
        is_fetching = epoch.next_random is not None
        return saved | {
            "batches": epoch.trained,
            "indexes": epoch.indexes,
            "next_random": epoch.next_random if is_fetching else self._generators.states(),
            "state": epoch.next_state if is_fetching else self._own_state(),
        }
