"""One request for the rows of many features, whichever framework wants them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._errors import BadInput
from .._native import Pooling
from . import prefetch
from .served import Rows
from .table import Table

Columns = tuple[NDArray[Any], int]
"""A matrix with a row for each of a feature's bags, and the first of that feature's columns."""


class Feature(NamedTuple):
    table: Table
    ids: NDArray[Any]
    """Flat, contiguous and int64."""
    pooling: Pooling | None = None
    """Without, each id gives its row. Bags leave out the table's padding."""
    bounds: NDArray[Any] | None = None
    """Where each bag starts among the ids, and where the last one ends."""
    bag_size: int = 1
    """Of all bags, if there are no `bounds`."""

    @property
    def bags(self) -> int:
        return len(self.ids) // self.bag_size if self.bounds is None else len(self.bounds) - 1

    @property
    def width(self) -> int:
        return self.table.value.shape[1]


class Lookup:
    """Making it sends the request."""

    def __init__(self, features: Sequence[Feature]) -> None:
        self.features = features
        self._client = features[0].table.job("a lookup").client
        self._native = self._client.start_lookup(
            [(f[0].index, *f[1:], f[0].padding_idx) for f in features]
        )
        for feature in features:
            prefetch.note_lookup(feature.table, feature.ids)

    def read(self, outputs: Sequence[Columns]) -> None:
        """Waits for the rows, and writes each feature's result."""
        pairs = enumerate(zip(self.features, outputs, strict=True))
        self._client.read_lookup(self._native, [(n, *out, f.width) for n, (f, out) in pairs])

    def gradients(self, given: Mapping[int, Columns]) -> Iterator[tuple[Table, Rows]]:
        """From those of some pooled features, by their indexes.

        A table's terms are added in the order in which a module for each feature would give them,
        and only into its first gradient of a step. Either way leaves every bit as it would be.
        """
        by_table: dict[Table, list[tuple[int, NDArray[Any], int, int]]] = {}
        for index in sorted(given, reverse=True):
            feature = self.features[index]
            by_table.setdefault(feature.table, []).append((index, *given[index], feature.width))
        for table, parts in by_table.items():
            ids, values = self._native.gradient(parts, not table.has_gradient)
            rows = values.view(table.value.dtype).reshape(-1, table.value.shape[1])
            yield table, Rows(ids.view("int64"), rows)


class Pending:
    """A collection's lookup that is on its way."""

    def __init__(self, finish: Callable[[], Any]) -> None:
        self._finish = functools.cache(finish)

    def wait(self) -> Any:
        return self._finish()


def tables_of_features(
    kind: type, tables: Mapping[str, Any], features: Mapping[str, str] | None
) -> dict[str, str]:
    """Checks a collection's arguments. By default each table has one feature, of its own name."""
    for name, each in tables.items():
        if not isinstance(each, kind):
            package = kind.__module__.rpartition(".")[0]
            raise BadInput(f"the table {name!r} must be a {package}.{kind.__name__}")
    features = {name: name for name in tables} if features is None else dict(features)
    if not features:
        raise BadInput("a collection needs a table and a feature")
    for feature, table in features.items():
        if table not in tables:
            raise BadInput(f"the feature {feature!r} names the table {table!r}, which is not given")
    return features


def parts_of_feature(inputs: Any, name: str) -> tuple[Any, Any, Any]:
    """Its ids, offsets and weights, of which the last two may be None."""
    if not isinstance(inputs, Mapping):
        raise BadInput(f"give a collection a dict of its features, not {type(inputs).__name__}")
    if name not in inputs:
        raise BadInput(f"the feature {name!r} is missing")
    given = inputs[name]
    if not isinstance(given, tuple | list):
        return given, None, None
    if not 1 <= len(given) <= 3:
        raise BadInput(
            f"give the feature {name!r} as ids, (ids, offsets) or (ids, offsets, weights)"
        )
    ids, offsets, weights = (*given, None, None)[:3]
    return ids, offsets, weights


def as_bags(table: Any, ids: Any, offsets: Any, weights: Any) -> tuple[Any, Any, Any, Any]:
    """Flat ids without offsets are one for each sample."""
    if offsets is None and len(ids.shape) == 1:
        return table, ids.unsqueeze(1), None, None if weights is None else weights.unsqueeze(1)
    return table, ids, offsets, weights


def check_only_ids(parts: Sequence[tuple[Any, Any, Any, Any]]) -> None:
    if any(offsets is not None or weights is not None for _, _, offsets, weights in parts):
        raise BadInput("an EmbeddingCollection pools nothing, so it takes only ids")


def check_batch_sizes(names: Sequence[str], sizes: Sequence[int]) -> None:
    for name, size in zip(names, sizes, strict=True):
        if size != sizes[0]:
            raise BadInput(
                f"the feature {name!r} has {size} bags, and {names[0]!r} has {sizes[0]}; each "
                "needs one for each sample"
            )


def flat_ids(values: NDArray[Any]) -> NDArray[Any]:
    return np.ascontiguousarray(values, "int64").reshape(-1)
