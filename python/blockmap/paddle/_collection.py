"""Many tables behind one layer, which asks each pserver once for all their rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import paddle

from .._errors import BadInput
from .._job.lookup import Pending, check_batch_sizes, parts_of_feature, tables_of_features
from .._job.prefetch import Prefetcher
from ._embedding import Embedding, EmbeddingBag
from ._lookup import Request, Started, bags_of, ids_of
from ._tensors import to_array

_Batch = TypeVar("_Batch")


class _Collection(paddle.nn.Layer):
    def __init__(
        self, kind: type, tables: Mapping[str, Any], features: Mapping[str, str] | None
    ) -> None:
        super().__init__()
        for name, table in tables.items():
            if not isinstance(table, kind):
                raise BadInput(f"the table {name!r} must be a blockmap.paddle.{kind.__name__}")
        self.features = tables_of_features(tables, features)
        self.tables = paddle.nn.LayerDict(dict(tables))

    def _begin(self, parts: list[tuple[Any, Any, Any, Any]]) -> Callable[[], Any]:
        """Each feature has its layer, ids, offsets and weights."""
        raise NotImplementedError

    def forward(self, features: Mapping[str, Any], *, waits: bool = True) -> Any:
        named = self.features.items()
        finish = self._begin([(self.tables[t], *parts_of_feature(features, f)) for f, t in named])
        return finish() if waits else Pending(finish)

    def start(self, features: Mapping[str, Any]) -> Pending:
        """Sends the request, and returns at once. The result's `wait()` gives what a call would."""
        pending: Pending = self(features, waits=False)
        return pending


class EmbeddingBagCollection(_Collection):
    """Looks up bags of ids in several `EmbeddingBag`s, of any widths.

    `features` gives each feature's table. A call takes a dict with each feature as [batch, n] ids,
    as (ids, offsets) or as (ids, offsets, weights). It returns [batch, all widths], in the order of
    `features`.
    """

    def __init__(
        self, tables: Mapping[str, EmbeddingBag], features: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(EmbeddingBag, tables, features)

    def _begin(self, parts: list[tuple[Any, Any, Any, Any]]) -> Callable[[], Any]:
        requests = []
        for layer, ids, offsets, weights in parts:
            if offsets is None and len(ids.shape) == 1:  # One id for each sample.
                each = ids.unsqueeze(1), None, None if weights is None else weights.unsqueeze(1)
                requests.append(bags_of(layer, *each))
            else:
                requests.append(bags_of(layer, ids, offsets, weights))
        check_batch_sizes(list(self.features), [each.bags for each in requests])
        return Started(requests).joined


class EmbeddingCollection(_Collection):
    """Looks up ids in several `Embedding`s, as for sequences.

    A call takes a dict with each feature's ids, in any shape, and returns a dict with their rows.
    """

    def __init__(
        self, tables: Mapping[str, Embedding], features: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(Embedding, tables, features)

    def _begin(self, parts: list[tuple[Any, Any, Any, Any]]) -> Callable[[], Any]:
        if any(offsets is not None or weights is not None for _, _, offsets, weights in parts):
            raise BadInput("an EmbeddingCollection pools nothing, so it takes only ids")
        started = Started([Request(layer, ids_of(ids, "ids")) for layer, ids, _, _ in parts])
        return lambda: dict(zip(self.features, started.results(), strict=True))


def _as_array(value: Any) -> Any:
    return to_array(value) if isinstance(value, paddle.Tensor) else None


def prefetch(
    loader: Iterable[_Batch], ids: Callable[[_Batch], Any] | None = None
) -> Prefetcher[_Batch]:
    """Gives the loader's batches, and has each step bring the rows that the next batch needs.

    It finds out by itself which parts of a batch are looked up. If the model computes its ids,
    `ids` is a function that returns them for a batch. No result changes.
    """
    return Prefetcher(loader, ids, _as_array)
