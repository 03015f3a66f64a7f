"""Many tables behind one layer, which asks each pserver once for all their rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import paddle

from .._job.lookup import (
    Pending,
    as_bags,
    check_batch_sizes,
    check_only_ids,
    parts_of_feature,
    tables_of_features,
)
from .._job.prefetch import Prefetcher
from ._embedding import Embedding, EmbeddingBag
from ._lookup import Request, Started, bags_of, ids_of
from ._tensors import to_array

_Batch = TypeVar("_Batch")
_Part = tuple[Any, Any, Any, Any]
"""A feature's layer, ids, offsets and weights."""


def _needs_no_call(layer: Any) -> bool:
    """Whether a request does all that calling the layer would."""
    is_ours = getattr(layer.forward, "__func__", None) in (Embedding.forward, EmbeddingBag.forward)
    return is_ours and not layer._forward_pre_hooks and not layer._forward_post_hooks


class _Collection(paddle.nn.Layer):
    def __init__(
        self, kind: type, tables: Mapping[str, Any], features: Mapping[str, str] | None
    ) -> None:
        super().__init__()
        self.features = tables_of_features(kind, tables, features)
        self.tables = paddle.nn.LayerDict(dict(tables))

    def _begin(self, parts: list[_Part], *, is_joint: bool) -> Callable[[], Any]:
        raise NotImplementedError

    def forward(self, features: Mapping[str, Any], *, waits: bool = True) -> Any:
        parts = [(self.tables[t], *parts_of_feature(features, f)) for f, t in self.features.items()]
        finish = self._begin(parts, is_joint=all(map(_needs_no_call, self.tables.values())))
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

    def _begin(self, parts: list[_Part], *, is_joint: bool) -> Callable[[], Any]:
        parts = [as_bags(*each) for each in parts]
        requests = [bags_of(*each) for each in parts]
        check_batch_sizes(list(self.features), [each.bags for each in requests])
        if not is_joint:
            return lambda: paddle.concat([layer(*others) for layer, *others in parts], 1)
        return Started(requests).joined


class EmbeddingCollection(_Collection):
    """Looks up ids in several `Embedding`s, as for sequences.

    A call takes a dict with each feature's ids, in any shape, and returns a dict with their rows.
    """

    def __init__(
        self, tables: Mapping[str, Embedding], features: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(Embedding, tables, features)

    def _begin(self, parts: list[_Part], *, is_joint: bool) -> Callable[[], Any]:
        check_only_ids(parts)
        if not is_joint:
            named = list(zip(self.features, parts, strict=True))
            return lambda: {name: layer(ids) for name, (layer, ids, _, _) in named}
        started = Started([Request(layer, ids_of(ids, "ids")) for layer, ids, _, _ in parts])
        return lambda: dict(zip(self.features, started.results(), strict=True))


def _as_array(value: Any) -> Any:
    return to_array(value) if isinstance(value, paddle.Tensor) else None


def prefetch(
    loader: Iterable[_Batch], ids: Callable[[_Batch], Any] | None = None
) -> Prefetcher[_Batch]:
    """Gives the loader's batches, and has each step bring the rows that the next batch needs.

    It finds out by itself which parts of a batch are looked up. If the model computes its ids,
    `ids` is a function that returns them for a batch. The rows are the same as without it, but
    the next batch is taken during `step()`, so the loader must not depend on what follows that.
    """
    return Prefetcher(loader, ids, _as_array)
