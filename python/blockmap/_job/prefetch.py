"""Has each step bring the rows that the next batch will look up."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from numpy.typing import NDArray

from .id_sources import AsArray, Batch, Source, find_source
from .lookahead import END, Lookahead, release_unused

if TYPE_CHECKING:
    from .table import Table

_Batch = TypeVar("_Batch")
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
        self.loader_reads_tables = False
        """As one that mines hard negatives does. It must then see each step's result."""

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

    def __init__(self, batches: Lookahead, guide: _Guide) -> None:
        self._batches, self._guide = batches, guide
        self._steps = 0  # On the current batch.
        self._is_taking = False

    def take(self) -> Any:
        self._is_taking = True
        batch = self._batches.take()
        self._is_taking, self._steps = False, 0
        if batch is not END:
            self._guide.begin(batch)
        return batch

    def note_lookup(self, table: Table, ids: NDArray[Any]) -> None:
        self._guide.loader_reads_tables |= self._is_taking
        self._guide.note_lookup(table, ids)

    def look_ahead(self) -> dict[Table, list[NDArray[Any]]]:
        """Only in a batch's last step, since any other would outdate the rows."""
        guide = self._guide
        self._steps += 1
        is_last = self._steps == guide.most_steps
        guide.most_steps = max(guide.most_steps, self._steps)
        if self._steps == guide.most_steps:
            guide.studied = None
        if not is_last or guide.loader_reads_tables or (batch := self._batches.peek()) is END:
            return {}
        try:
            return guide.ids_of(batch)
        except Exception:  # If the batch is at fault, the script finds that in its turn.
            return {}


_loops: list[_Loop] = []  # The innermost is last.


class Prefetcher(Generic[_Batch]):
    """It stands in for its loader."""

    def __init__(
        self, loader: Iterable[_Batch], ids: Callable[[_Batch], Any] | None, as_array: AsArray
    ) -> None:
        self._loader = loader
        self._guide = _Guide(ids or (lambda batch: batch), as_array)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[_Batch]:
        source = iter(self._loader)
        batches = Lookahead.of(source)
        loop = _Loop(batches, self._guide)
        _loops.append(loop)
        try:
            while (batch := loop.take()) is not END:
                yield batch
        finally:
            _loops.remove(loop)
            self._guide.studied = None
            if source is self._loader:
                batches.keep_for_next_loop()


def without_prefetcher(value: Any) -> Any:
    return value._loader if isinstance(value, Prefetcher) else value


def note_lookup(table: Table, ids: NDArray[Any]) -> None:
    for loop in _loops:
        loop.note_lookup(table, ids)


def next_ids() -> dict[Table, list[NDArray[Any]]]:
    """Call it once in each step. It may take the loaders' next batches."""
    release_unused()
    lists: dict[Table, list[NDArray[Any]]] = {}
    for loop in _loops:
        for table, found in loop.look_ahead().items():
            lists.setdefault(table, []).extend(found)
    return lists
