"""Many tables behind one module, which asks each pserver once for all their rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch

from .._errors import BadInput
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
from ._lookup import Request, needs_no_call, start
from ._tensors import to_array

_Batch = TypeVar("_Batch")
# Those from which a model may cast its ids.
_TYPES_OF_IDS = (
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float32, torch.float64),
)


class _Collection(torch.nn.Module):
    def __init__(
        self, kind: type, tables: Mapping[str, Any], features: Mapping[str, str] | None
    ) -> None:
        super().__init__()
        self.features = tables_of_features(kind, tables, features)
        for name in tables:
            if hasattr(torch.nn.ModuleDict, name) or "." in name:
                raise BadInput(f"PyTorch lets no module have the name {name!r}; rename the table")
        self.tables = torch.nn.ModuleDict(tables)

    def _requests(self, inputs: Mapping[str, Any]) -> list[Request]:
        tables = self.tables._modules
        return [Request(tables[t], *parts_of_feature(inputs, f)) for f, t in self.features.items()]

    def _begin(self, requests: list[Request]) -> Callable[[], Any]:
        raise NotImplementedError

    def forward(self, features: Mapping[str, Any], *, waits: bool = True) -> Any:
        requests = self._requests(features)
        is_joint = all(map(needs_no_call, self.tables.values()))
        finish = self._begin(requests) if is_joint else self._one_by_one(requests)
        return finish() if waits else Pending(finish)

    def _one_by_one(self, requests: list[Request]) -> Callable[[], Any]:
        raise NotImplementedError

    def start(self, features: Mapping[str, Any]) -> Pending:
        """Sends the request, and returns at once. The result's `wait()` gives what a call would."""
        pending: Pending = self(features, waits=False)
        return pending


def _count_bags(request: Request) -> int:
    if request.offsets is None:
        return len(request.ids)
    return len(request.offsets) - int(request.module.include_last_offset)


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

    def _requests(self, inputs: Mapping[str, Any]) -> list[Request]:
        requests = [Request(*as_bags(*each)) for each in super()._requests(inputs)]
        check_batch_sizes(list(self.features), list(map(_count_bags, requests)))
        return requests

    def _begin(self, requests: list[Request]) -> Callable[[], Any]:
        joined: Callable[[], Any] = start(requests).joined
        return joined

    def _one_by_one(self, requests: list[Request]) -> Callable[[], Any]:
        return lambda: torch.cat([each.module(*each[1:]) for each in requests], 1)


class EmbeddingCollection(_Collection):
    """Looks up ids in several `Embedding`s, as for sequences.

    A call takes a dict with each feature's ids, in any shape, and returns a dict with their rows.
    """

    def __init__(
        self, tables: Mapping[str, Embedding], features: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(Embedding, tables, features)

    def _requests(self, inputs: Mapping[str, Any]) -> list[Request]:
        requests = super()._requests(inputs)
        check_only_ids(requests)
        return requests

    def _begin(self, requests: list[Request]) -> Callable[[], Any]:
        started = start(requests)
        return lambda: dict(zip(self.features, started.results(), strict=True))

    def _one_by_one(self, requests: list[Request]) -> Callable[[], Any]:
        return lambda: {f: r.module(r.ids) for f, r in zip(self.features, requests, strict=True)}


def _as_array(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or value.dtype not in _TYPES_OF_IDS:
        return None
    is_plain = value.layout == torch.strided and not value.is_nested and not value.is_meta
    return to_array(value) if is_plain else None


def prefetch(
    loader: Iterable[_Batch], ids: Callable[[_Batch], Any] | None = None
) -> Prefetcher[_Batch]:
    """Gives the loader's batches, and has each step bring the rows that the next batch needs.

    It finds out by itself which parts of a batch are looked up. If the model computes its ids,
    `ids` is a function that returns them for a batch. The rows are the same as without it, but
    the next batch is taken during `step()`, so the loader must not depend on what follows that.
    """
    return Prefetcher(loader, ids, _as_array)
