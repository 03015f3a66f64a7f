"""A lookup of one or many features in one request, as Paddle's autograd sees it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray

from .._errors import BadInput
from .._job.lookup import Columns, Feature, Lookup
from .._job.table import Table, look_up_in_source, share_a_source
from .._native import Pooling
from ._hooks import as_hook
from ._tensors import to_array

_POOLINGS = {"sum": Pooling.sum, "mean": Pooling.mean_by_division}


def ids_of(tensor: Any, name: str) -> NDArray[Any]:
    if not paddle.in_dynamic_mode():
        raise BadInput(
            "a table on pservers is looked up in dynamic mode; to save a static graph, load its "
            "state_dict() into a model with paddle.nn.Embedding"
        )
    values = np.asarray(tensor)
    if values.dtype.name not in ("int32", "int64"):
        raise BadInput(f"{name} must be int32 or int64, not {values.dtype}")
    return values.astype("int64", order="C")


class Request(NamedTuple):
    layer: Any
    ids: NDArray[Any]
    bounds: NDArray[Any] | None = None
    """For bags: where each starts among the ids, and where the last one ends."""
    weights: Any = None

    @property
    def bags(self) -> int:
        return 0 if self.bounds is None else len(self.bounds) - 1

    @property
    def table(self) -> Any:
        return self.layer.weight.table


def bags_of(layer: Any, x: Any, offsets: Any, weights: Any) -> Request:
    ids = ids_of(x, "ids")
    if ids.ndim != (2 if offsets is None else 1):
        raise BadInput("give ids of two dimensions, or of one together with offsets")
    if offsets is None:
        bounds = np.arange(len(ids) + 1) * ids.shape[1]
    else:
        bounds = ids_of(offsets, "offsets")
        if bounds.ndim == 1 and not layer.include_last_offset:
            bounds = np.append(bounds, len(ids))
        is_framed = (
            bounds.ndim == 1 and len(bounds) > 0 and (bounds[0], bounds[-1]) == (0, len(ids))
        )
        if not is_framed or (np.diff(bounds) < 0).any():
            raise BadInput(f"offsets must rise from 0, and their bags must hold all {len(ids)} ids")
    if weights is not None and (layer.mode != "sum" or tuple(weights.shape) != ids.shape):
        raise BadInput("per_sample_weights need mode='sum', and the shape of the ids")
    return Request(layer, ids.reshape(-1), bounds, weights)


class _FromPservers(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, _anchor: Any, values: NDArray[Any], take: Callable[[Any], None]) -> Any:
        # Not the usual static method, since Paddle would run Python code on the way to that.
        ctx.backward = as_hook(take)
        return paddle.to_tensor(values)


def _tensor_of(values: NDArray[Any], take_gradient: Callable[[Any], None], is_trained: bool) -> Any:
    # Not a weight itself, or paddle.grad would add to the table's gradient.
    anchor = paddle.zeros([1])
    anchor.stop_gradient = not is_trained
    return _FromPservers.apply(anchor, values, take_gradient)


def _add_gradient(table: Table, ids: NDArray[Any], gradient: Any) -> None:
    table.add_gradient(ids, to_array(gradient).reshape(len(ids), table.value.shape[1]))


def _add_gradients_of_bags(lookup: Lookup, columns: dict[int, int], gradient: Any) -> None:
    matrix = np.ascontiguousarray(to_array(gradient))
    for table, rows in lookup.gradients({index: (matrix, at) for index, at in columns.items()}):
        table.add_gradient(*rows)


def _rows_of(layer: Any, ids: NDArray[Any], values: NDArray[Any]) -> Any:
    table, flat_ids = layer.weight.table, ids.reshape(-1)
    if table.padding_idx is not None:
        values[flat_ids == table.padding_idx] = 0
    rows = _tensor_of(
        values.reshape(*ids.shape, table.value.shape[1]),
        functools.partial(_add_gradient, table, flat_ids),
        not layer.weight.stop_gradient,
    )
    return rows if layer._half_type is None else rows.astype(layer._half_type)


def _first_maxima(values: NDArray[Any], bags: NDArray[Any]) -> NDArray[Any]:
    """Marks one element in each column of each bag. `bags` has each row's, in ascending order."""
    _, starts, owners = np.unique(bags, return_index=True, return_inverse=True)
    is_largest = (values == np.maximum.reduceat(values, starts)[owners]) | np.isnan(values)
    places = np.arange(len(values))[:, None]
    firsts = np.minimum.reduceat(np.where(is_largest, places, len(values)), starts)
    marks: NDArray[Any] = places == firsts[owners]
    return marks


def _pooled_by_paddle(request: Request, values: NDArray[Any]) -> Any:
    """`values` has a row for each id."""
    layer, table = request.layer, request.table
    places = np.flatnonzero(request.ids != table.padding_idx)
    if len(places) == 0:
        dtype = layer._half_type or table.value.dtype
        zeros = paddle.zeros([request.bags, table.value.shape[1]], dtype)
        zeros.stop_gradient = layer.weight.stop_gradient
        return zeros
    rows = _rows_of(layer, request.ids[places], values[places])
    if request.weights is not None:
        rows = rows * paddle.gather(request.weights.reshape([-1, 1]), paddle.to_tensor(places))
    assert request.bounds is not None
    bags = np.repeat(np.arange(request.bags), np.diff(request.bounds))[places]
    sources, targets = paddle.arange(len(places)), paddle.to_tensor(bags)
    mode = layer.mode
    if mode == "max":  # Paddle's own gives the whole gradient to each of several that are equal.
        marks = paddle.to_tensor(_first_maxima(values[places], bags))
        rows, mode = paddle.where(marks, rows, paddle.zeros_like(rows)), "sum"
    return paddle.geometric.send_u_recv(rows, sources, targets, mode, request.bags)


def _is_for_our_kernels(request: Request, first: Request) -> bool:
    """Bags with no id that counts give their table no gradient."""
    layer, padding = request.layer, request.table.padding_idx
    if request.bounds is None or request.weights is not None or layer._half_type is not None:
        return False
    has_ids = len(request.ids) > 0 and (padding is None or (request.ids != padding).any())
    is_alike = request.table.value.dtype == first.table.value.dtype
    return layer.mode in _POOLINGS and bool(has_ids) and is_alike


class Started:
    """The request is on its way. The features that we pool lie side by side in one matrix."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._requests = requests
        for each in requests:
            each.layer.weight.take_writes()
        self._columns: dict[int, int] = {}  # For each of those features, its first.
        self._width = 0
        self._lookup: Lookup | None = None
        if any(each.table.is_ahead_of_pservers or each.table.source for each in requests):
            return
        features = []
        for index, each in enumerate(requests):
            if _is_for_our_kernels(each, requests[0]):
                features.append(
                    Feature(each.table, each.ids, _POOLINGS[each.layer.mode], each.bounds)
                )
                self._columns[index] = self._width
                self._width += features[-1].width
            else:
                features.append(Feature(each.table, each.ids.reshape(-1)))
        self._lookup = Lookup(features)

    def _read(self) -> tuple[Any, dict[int, NDArray[Any]]]:
        requests, lookup = self._requests, self._lookup
        if lookup is None:
            wanted = [(each.table, each.ids.reshape(-1)) for each in requests]
            if share_a_source([each.table for each in requests]):
                return None, dict(enumerate(look_up_in_source(wanted)))
            return None, {index: table.look_up(ids) for index, (table, ids) in enumerate(wanted)}
        matrix = np.empty((requests[0].bags, self._width), requests[0].table.value.dtype)
        others = {
            index: np.empty((len(each.ids), each.width), each.table.value.dtype)
            for index, each in enumerate(lookup.features)
            if index not in self._columns
        }
        outputs: list[Columns] = [
            (others[index], 0) if index in others else (matrix, self._columns[index])
            for index in range(len(requests))
        ]
        lookup.read(outputs)
        if not self._columns:
            return None, others
        trained = {
            n: at for n, at in self._columns.items() if not requests[n].layer.weight.stop_gradient
        }
        take = functools.partial(_add_gradients_of_bags, lookup, trained)
        return _tensor_of(matrix, take, bool(trained)), others

    def _each(self, pooled: Any, others: dict[int, NDArray[Any]]) -> list[Any]:
        results = []
        for index, request in enumerate(self._requests):
            if index in self._columns:
                first = self._columns[index]
                results.append(pooled[:, first : first + request.table.value.shape[1]])
            elif request.bounds is None:
                results.append(_rows_of(request.layer, request.ids, others[index]))
            else:
                results.append(_pooled_by_paddle(request, others[index]))
        return results

    def results(self) -> list[Any]:
        """What each request's layer would return. This or `joined` waits for the rows, once."""
        return self._each(*self._read())

    def joined(self) -> Any:
        pooled, others = self._read()
        if not others:
            return pooled
        results = self._each(pooled, others)
        return results[0] if len(results) == 1 else paddle.concat(results, 1)
