"""A lookup of many features in one request, as autograd sees it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from .._errors import BadInput
from .._job.lookup import Columns, Feature, Lookup, flat_ids
from .._job.table import look_up_in_source, share_a_source
from .._native import Pooling
from . import _traced
from ._staging import download, empty_on_host, upload
from ._tensors import HALF_TYPES, check_are_ids, to_array
from ._weight_placeholder import TableWeight

_POOLINGS = {"sum": Pooling.sum, "mean": Pooling.mean}
_ID_TYPES = (torch.int32, torch.int64)


class Request(NamedTuple):
    """The arguments of one module's `forward`."""

    module: Any
    ids: torch.Tensor
    offsets: torch.Tensor | None = None
    weights: torch.Tensor | None = None

    @property
    def is_pooled(self) -> bool:
        return isinstance(self.module, torch.nn.EmbeddingBag)

    def pool(self, rows: torch.Tensor) -> torch.Tensor:
        """With PyTorch's own kernels, over a table that has a row for each id given."""
        module, ids = self.module, self.ids.reshape(-1)
        places = torch.arange(ids.shape[0], dtype=ids.dtype, device=ids.device)
        rows, padding = rows.reshape(ids.shape[0], module.embedding_dim), None
        if module.padding_idx is not None:
            # A row in front stands for the padding. So nothing here depends on the ids' values,
            # which torch.export could not follow.
            places, padding = torch.where(ids == module.padding_idx, 0, places + 1), 0
            rows = functional.pad(rows, (0, 0, 1, 0))
        return functional.embedding_bag(
            places.reshape(self.ids.shape),
            rows,
            self.offsets,
            mode=module.mode,
            per_sample_weights=self.weights,
            include_last_offset=module.include_last_offset,
            padding_idx=padding,
        )


def _feature_of(request: Request, ids: torch.Tensor, offsets: torch.Tensor | None) -> Feature:
    """It is pooled if our kernels give PyTorch's bits, and PyTorch would not refuse it."""
    module, flat = request.module, flat_ids(ids.numpy())
    if request.is_pooled and request.weights is None and module.mode in _POOLINGS:
        pooling = _POOLINGS[module.mode]
        if offsets is None and ids.dim() == 2 and ids.shape[1] > 0:
            return Feature(module.table, flat, pooling, None, ids.shape[1])
        if offsets is not None and ids.dim() == offsets.dim() == 1 and offsets.dtype in _ID_TYPES:
            bounds = flat_ids(offsets.numpy())
            bounds = bounds if module.include_last_offset else np.append(bounds, len(flat))
            if len(bounds) > 1 and bounds[-1] == len(flat):
                return Feature(module.table, flat, pooling, bounds)
    return Feature(module.table, flat)


class Started:
    """The request is on its way. The features that we pool lie side by side in one matrix."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests, self.device = requests, requests[0].ids.device
        for each in requests:
            check_are_ids(each.ids)
            each.module.table.take_lent_values_back()
        self.weights = [each.module._parameters["weight"] for each in requests]
        with torch._C.DisableTorchFunctionSubclass():
            self.dtypes = [each.dtype for each in self.weights]
        given = [tensor for each in requests for tensor in each[1:3] if tensor is not None]
        on_host = iter(given if all(each.is_cpu for each in given) else download(given))
        features: list[Feature] = []
        self.columns: dict[int, int] = {}
        """For each of those features, its first."""
        self.width = 0
        for index, request in enumerate(requests):
            feature = _feature_of(
                request,
                next(on_host),
                request.offsets if request.offsets is None else next(on_host),
            )
            first = next(iter(self.columns), index)
            features.append(feature)
            is_like_first = (
                self.dtypes[index] == self.dtypes[first] and feature.bags == features[first].bags
            )
            if (
                feature.pooling is not None
                and is_like_first
                and self.dtypes[index] not in HALF_TYPES
            ):
                self.columns[index] = self.width
                self.width += feature.width
            else:
                # A copy, since the script may use its tensor again before the backward pass.
                features[index] = Feature(feature.table, feature.ids.copy())
        self.lookup = Lookup(features)

    def _results(self) -> tuple[torch.Tensor | None, dict[int, torch.Tensor]]:
        results = list(_Rows.apply(self, *self.weights))
        pooled = results.pop(0) if self.columns else None
        others = [index for index in range(len(self.requests)) if index not in self.columns]
        return pooled, dict(zip(others, results, strict=True))

    def _each(self, pooled: Any, others: dict[int, torch.Tensor]) -> list[torch.Tensor]:
        results = []
        for index, request in enumerate(self.requests):
            width = request.module.embedding_dim
            if index in self.columns:
                results.append(pooled.narrow(1, self.columns[index], width))
            else:
                results.append(request.pool(others[index]) if request.is_pooled else others[index])
        return results

    @torch.compiler.disable
    def results(self) -> list[torch.Tensor]:
        """What each request's module would return. This or `joined` waits for the rows, once."""
        return self._each(*self._results())

    @torch.compiler.disable
    def joined(self) -> torch.Tensor:
        pooled, others = self._results()
        if pooled is not None and not others:
            return pooled
        results = self._each(pooled, others)
        return results[0] if len(results) == 1 else torch.cat(results, 1)


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, started: Started, *_weights: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.lookup, ctx.columns, features = started.lookup, started.columns, started.lookup.features
        results, dtypes, trained, matrix = [], [], [], np.empty(0)
        if started.columns:
            first = next(iter(started.columns))
            shape: tuple[int, ...] = features[first].bags, started.width
            results.append(empty_on_host(shape, started.dtypes[first], started.device))
            dtypes.append(started.dtypes[first])
            trained.append(any(ctx.needs_input_grad[1 + index] for index in started.columns))
            matrix = results[0].numpy()
        outputs: list[Columns] = []
        for index, feature in enumerate(features):
            if index in started.columns:
                outputs.append((matrix, started.columns[index]))
                continue
            shape = *started.requests[index].ids.shape, feature.width
            served = getattr(torch, feature.table.value.dtype)
            results.append(empty_on_host(shape, served, started.device))
            dtypes.append(started.dtypes[index])
            trained.append(ctx.needs_input_grad[1 + index])
            outputs.append((results[-1].numpy().reshape(-1, feature.width), 0))
        ctx.lookup.read(outputs)
        for feature, (rows, _) in zip(features, outputs, strict=True):
            if feature.pooling is None:
                feature.table.blank_padding(feature.ids, rows)
        moved = [upload(r, started.device).to(d) for r, d in zip(results, dtypes, strict=True)]
        ctx.mark_non_differentiable(*(r for r, t in zip(moved, trained, strict=True) if not t))
        return tuple(moved)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *given: torch.Tensor | None) -> tuple[None, ...]:
        features, is_trained = ctx.lookup.features, ctx.needs_input_grad[1:]
        on_host = iter(download([each for each in given if each is not None]))
        gradients = [None if each is None else to_array(next(on_host)) for each in given]
        for index in reversed(range(len(features))):
            if index in ctx.columns or (rows := gradients.pop()) is None or not is_trained[index]:
                continue
            table, ids = features[index][:2]
            # A copy, since autograd may go on to add to the tensor.
            rows = np.array(rows.reshape(len(ids), table.value.shape[1]), order="C")
            table.add_rows_of_gradient(
                table.without_padding(ids, rows), is_dense=not table.is_sparse
            )
        if gradients and (matrix := gradients[0]) is not None:
            if matrix.strides[1] != matrix.itemsize:
                matrix = np.ascontiguousarray(matrix)
            parts = {index: (matrix, at) for index, at in ctx.columns.items() if is_trained[index]}
            for table, summed in ctx.lookup.gradients(parts):
                table.add_rows_of_gradient(summed, is_dense=not table.is_sparse)
        return (None,) * (1 + len(features))


def _has_own_weight(module: Any) -> bool:
    """`torch.func.functional_call` puts another in its place."""
    weight = module._parameters["weight"]
    return type(weight) is TableWeight and weight.table is module.table


def _rows_of(module: Any, ids: torch.Tensor) -> torch.Tensor:
    if _has_own_weight(module):
        return module.weight.look_up(ids, is_sparse=module.table.is_sparse)
    if module.table.is_hashed:
        raise BadInput("another tensor cannot stand in for the weight of a hashed table")
    return functional.embedding(ids, module.weight, module.padding_idx)


def _rows_in_source(requests: Sequence[Request]) -> list[torch.Tensor]:
    if torch.jit.is_tracing():
        raise BadInput(
            "torch.jit.trace would keep these rows for every input; use torch.export, or first "
            "call blockmap.torch.restore_embeddings(model)"
        )
    for each in requests:
        check_are_ids(each.ids)
    wanted = [(each.module.table, flat_ids(to_array(each.ids))) for each in requests]
    found = look_up_in_source(wanted, torch.get_num_threads())
    results = []
    for (module, ids, *_), rows in zip(requests, found, strict=True):
        weight = module._parameters["weight"]
        with torch._C.DisableTorchFunctionSubclass():
            dtype, is_trained = weight.dtype, weight.requires_grad and torch.is_grad_enabled()
        if is_trained:  # Its backward pass says that there is no job.
            results.append(weight.look_up(ids, is_sparse=module.table.is_sparse, found=rows))
        else:
            shaped = rows.reshape(*ids.shape, module.embedding_dim)
            results.append(torch.from_numpy(shaped).to(ids.device, dtype))
    return results


class _WithoutJob:
    """The rows are there already: before the job, from what is served, or of a stand-in weight."""

    def __init__(self, requests: Sequence[Request], rows: Sequence[torch.Tensor]) -> None:
        pairs = zip(requests, rows, strict=True)
        self._results = [each.pool(own) if each.is_pooled else own for each, own in pairs]

    def results(self) -> list[torch.Tensor]:
        return self._results

    def joined(self) -> torch.Tensor:
        return self._results[0] if len(self._results) == 1 else torch.cat(self._results, 1)


def needs_no_call(module: Any) -> bool:
    """Whether a request does all that calling the module would."""
    hooks = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    # A deep copy of a wrapped model has PyTorch's own modules, and a subclass may do more.
    is_ours = getattr(module.forward, "__module__", "") == f"{__package__}._embedding"
    return is_ours and not any(vars(module)[each] for each in hooks)


@torch.compiler.disable
def _start(requests: Sequence[Request]) -> Started | _WithoutJob:
    modules = [each.module for each in requests]
    are_own = all(map(_has_own_weight, modules))
    if are_own and all(each.table.replica is not None for each in modules):
        return Started(requests)
    for each in modules:
        each.table.take_lent_values_back()
    if are_own and share_a_source([each.table for each in modules]):
        return _WithoutJob(requests, _rows_in_source(requests))
    return _WithoutJob(requests, [_rows_of(each.module, each.ids) for each in requests])


def start(requests: Sequence[Request]) -> Started | _WithoutJob:
    if _traced.is_exporting() and all(each.module.table.source is not None for each in requests):
        return _WithoutJob(requests, [_traced.look_up(each.module, each.ids) for each in requests])
    started: Started | _WithoutJob = _start(requests)
    return started
