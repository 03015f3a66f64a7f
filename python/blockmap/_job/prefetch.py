"""Has each step bring the rows that the next batch will look up."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from numpy.typing import NDArray

from .id_sources import AsArray, Batch, Source, find_source

if TYPE_CHECKING:
    from .table import Table

_Batch = TypeVar("_Batch")
_END: Any = object()
_MAX_LOOKUPS = 4096  # Of one batch, that are studied.


class _Guide:
    """What the batches so far have shown of the loop."""

    def __init__(self, find_ids: Callable[[Any], Any], as_array: AsArray) -> None:
        self._find_ids, self._as_array = find_ids, as_array
        self._batches = 0
        self._sources: list[tuple[Table, Source]] = []
        self.studied: Batch | None = None
        """The batch whose lookups are being matched with its tensors."""
        self.most_steps = 0
        """That the loop has taken on one batch."""

    def begin(self, batch: Any) -> None:
        # Ever more rarely, since a guess from few samples may be wrong, and a model may change.
        self._batches += 1
        if self._batches.bit_count() == 1:
            self.studied, self._sources = Batch(self._find_ids(batch), self._as_array), []
        else:
            self.studied = None

    def note_lookup(self, table: Table, ids: NDArray[Any]) -> None:
        if self.studied is None or len(ids) == 0 or len(self._sources) >= _MAX_LOOKUPS:
            return
        if (source := find_source(ids, self.studied)) is not None:
            self._sources.append((table, source))

    def ids_of(self, batch: Any) -> dict[Table, list[NDArray[Any]]]:
        tensors = Batch(self._find_ids(batch), self._as_array)
        lists: dict[Table, list[NDArray[Any]]] = {}
        for table, source in self._sources:
            if (ids := source.ids_in(tensors)) is not None:
                lists.setdefault(table, []).append(ids)
        return lists


class _Loop:
    """One iteration over the loader."""

    def __init__(self, batches: Iterator[Any], guide: _Guide) -> None:
        self.batches, self.guide = batches, guide
        self.steps = 0
        """On the current batch."""
        self.taken: list[Any] = []
        """The next batch, if it has been taken from the loader."""
        self.error: Exception | None = None

    def look_ahead(self) -> dict[Table, list[NDArray[Any]]]:
        """Only in a batch's last step, so that the loader is where a checkpoint expects it."""
        self.steps += 1
        is_last = self.steps == self.guide.most_steps
        self.guide.most_steps = max(self.guide.most_steps, self.steps)
        if self.steps == self.guide.most_steps:
            self.guide.studied = None
        if not is_last or self.taken:
            return {}
        try:
            self.taken.append(next(self.batches, _END))
            return {} if self.taken[0] is _END else self.guide.ids_of(self.taken[0])
        except Exception as error:  # The loop gets it in place of that batch.
            self.error = error
            return {}


_loops: list[_Loop] = []  # The innermost is last.


class Prefetcher(Generic[_Batch]):
    def __init__(
        self, loader: Iterable[_Batch], ids: Callable[[_Batch], Any] | None, as_array: AsArray
    ) -> None:
        self._loader = loader
        self._guide = _Guide(ids or (lambda batch: batch), as_array)

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[_Batch]:
        loop = _Loop(iter(self._loader), self._guide)
        _loops.append(loop)
        try:
            while loop.error is None:
                batch = loop.taken.pop() if loop.taken else next(loop.batches, _END)
                if batch is _END:
                    return
                loop.steps = 0
                self._guide.begin(batch)
                yield batch
            raise loop.error
        finally:
            _loops.remove(loop)
            self._guide.studied = None


def note_lookup(table: Table, ids: NDArray[Any]) -> None:
    for loop in _loops:
        loop.guide.note_lookup(table, ids)


def next_ids() -> dict[Table, list[NDArray[Any]]]:
    """Call it once in each step. It may take the loaders' next batches."""
    lists: dict[Table, list[NDArray[Any]]] = {}
    for loop in _loops:
        for table, found in loop.look_ahead().items():
            lists.setdefault(table, []).extend(found)
    return lists
