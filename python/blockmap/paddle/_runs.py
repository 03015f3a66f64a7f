"""Runs a trainer's program. docs/programs.md defines blockmap's ops in it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import BadInput
from .._native import Client
from ._mixed_precision import unscale, widen
from ._scope import Scope, ScopeTable
from ._stages import Stage, forward_stages, stages_of
from ._tensors import narrowed
from ._trainer_program import Feed, Op, TrainerProgram


class Runner:
    def __init__(
        self,
        program: TrainerProgram,
        scope: Scope,
        client: Client,
        tables: Mapping[str, ScopeTable],
    ) -> None:
        self._program, self._scope, self._client, self._tables = program, scope, client, tables
        self._variables = program.variables
        self._step = stages_of(program, scope)
        self._evaluations: dict[frozenset[str], list[Stage]] = {}
        self._data = {name for name, each in program.variables.items() if each.is_feed}
        ours = [op for op in program.ops if op.is_ours]
        self._scalars = [n for op in ours if op.type == "blockmap_push_scalars" for n in op.reads]
        self._written = {name for stage in self._step for name in stage.writes}
        for op in ours:
            if op.type in ("blockmap_reduce", "blockmap_unscale"):
                self._written |= op.writes
        # A remote table's gradient is that of the compact table here, which would mislead.
        compact = [op for op in ours if "RowIds" in op.inputs]
        self.computed = self._written - {op.inputs["X"][0] for op in compact}
        """What a step can fetch."""
        self._stages_before_exchange = next(
            (
                n + 1
                for n, s in enumerate(self._step)
                if "blockmap_pull" in [o.type for o in s.then]
            ),
            len(self._step),
        )

    def _value(self, name: str, feed: Feed) -> Any:
        if name in self._written or self._variables[name].is_persistable:
            return self._scope.storage(name)
        if name not in feed:
            raise BadInput(f"the feed has no {name!r}")
        return feed[name]

    def _pull_rows(self, op: Op, feed: Feed) -> None:
        table = self._tables[op.attrs["variable"]]
        names = op.inputs["Ids"]
        given = [self._value(name, feed) for name in names]
        arrays = [np.asarray(each) for each in given]
        for name, array in zip(names, arrays, strict=True):
            if array.dtype.kind not in "iu":
                raise BadInput(f"{name!r} holds ids, so it cannot be {array.dtype}")
        pinned = np.array(op.attrs["pinned_rows"], "int64")
        flat = np.concatenate([pinned, *(each.reshape(-1) for each in arrays)], dtype="int64")
        distinct, places = np.unique(flat, return_inverse=True)
        # The pinned rows come first.
        first = places[: len(pinned)]
        order = np.concatenate([first, np.delete(np.arange(len(distinct)), first)])
        local = np.empty_like(order)
        local[order] = np.arange(len(order))
        ids = distinct[order]
        rows = np.empty((len(ids), *table.value.shape[1:]), table.value.dtype)
        self._client.pull_rows(self._client.find(table.value.name), ids, rows)
        table.pulled_ids = ids
        self._scope.set(op.outputs["Rows"][0], rows)
        start = len(pinned)
        for name, source, array in zip(op.outputs["LocalIds"], given, arrays, strict=True):
            piece = local[places[start : (start := start + array.size)]].reshape(array.shape)
            storage = self._scope.set(name, piece.astype(self._variables[name].dtype))
            storage.set_lod(source.lod() if hasattr(source, "lod") else [])

    def _reduce(self, op: Op, totals: dict[str, float]) -> None:
        (source,), (name,) = op.inputs["X"], op.outputs["Out"]
        values: NDArray[Any] = self._scope.get(source).astype("float64")
        if source in self._scope.selected_rows:
            ids = self._scope.variable(source).get_selected_rows().rows()
            distinct, places = np.unique(np.array(ids, "int64"), return_inverse=True)
            rows, values = values, np.zeros((len(distinct), *values.shape[1:]))
            np.add.at(values, places, rows)
        part = np.square(values) if op.attrs["squared"] else values
        totals[name] = totals.get(name, 0.0) + float(part.sum())
        shape = self._variables[name].shape
        self._scope.set(name, np.full(shape, totals[name], self._variables[name].dtype))

    def _sum_over_trainers(self, op: Op, weight: int | None) -> None:
        own = [self._scope.get(name) for name in op.inputs["X"]]
        are_means = [bool(each) for each in op.attrs["is_mean"]]
        parts = [
            each.reshape(-1).astype("float64") * (weight or 1 if is_mean else 1)
            for each, is_mean in zip(own, are_means, strict=True)
        ]
        picked = [math.prod(self._scope.storage(n).shape()) for n in op.inputs.get("Picked", ())]
        values = np.concatenate([[float(weight or 1)], *parts, picked])
        if weight is not None:
            self._client.sum_over_step(values)
        _, *sums, all_picked = np.split(values, np.cumsum([1, *map(len, parts)]))
        for name, like, whole, is_mean in zip(op.outputs["Out"], own, sums, are_means, strict=True):
            total = whole / values[0] if is_mean else whole
            self._scope.set(name, total.astype(like.dtype).reshape(like.shape))
        factors = dict.fromkeys(op.outputs["InverseShare"], 1.0)
        shares = picked / np.maximum(all_picked, 1)
        factors.update(zip(op.outputs.get("PickedWeight", ()), shares, strict=True))
        for name, factor in factors.items():
            declared = self._variables[name]
            inverse = np.full(declared.shape, factor * values[0] / (weight or 1))
            self._scope.set(name, narrowed(inverse, declared.dtype))

    def _run(
        self, stages: Sequence[Stage], feed: Feed, names: Sequence[str], weight: int | None = None
    ) -> dict[str, Any]:
        results: dict[str, Any] = {}
        totals: dict[str, float] = {}
        for stage in stages:
            if stage.run is not None:
                wanted = sorted(stage.writes.intersection(names))
                inputs = {name: feed[name] for name in feed if name in stage.inputs}
                results.update(zip(wanted, stage.run(inputs, wanted), strict=True))
            for op in stage.then:
                if op.type == "blockmap_pull_rows":
                    self._pull_rows(op, feed)
                elif op.type == "blockmap_reduce":
                    self._reduce(op, totals)
                elif op.type == "blockmap_sum_over_trainers":
                    self._sum_over_trainers(op, weight)
                elif op.type == "blockmap_widen":
                    widen(op, self._scope)
                elif op.type == "blockmap_unscale":
                    is_shared = op.attrs["is_shared"] and weight is not None
                    unscale(op, self._scope, self._client if is_shared else None)
                    results.update({n: self._scope.get(n) for n in op.writes.intersection(names)})
        return results

    def _check_feed(self, stages: Sequence[Stage], feed: Feed) -> None:
        if (
            missing := {name for stage in stages for name in stage.inputs & self._data}
            - feed.keys()
        ):
            raise BadInput(f"the feed has no {min(missing)!r}")

    def run_startup(self, startup: TrainerProgram) -> None:
        self._run(stages_of(startup, self._scope), {}, ())

    def train(
        self,
        feed: Feed,
        names: Sequence[str],
        weight: int | None,
        exchange: Callable[[Mapping[str, float]], None],
    ) -> dict[str, Any]:
        """`exchange` pushes the gradients and those scalars, and waits for the parameters.

        `weight` is this trainer's in the mean of the gradients, or None if they will not be sent.
        """
        self._check_feed(self._step, feed)
        results = self._run(self._step[: self._stages_before_exchange], feed, names, weight)
        exchange({name: np.asarray(self._value(name, feed)).item() for name in self._scalars})
        return results | self._run(self._step[self._stages_before_exchange :], feed, names)

    def evaluate(self, feed: Feed, names: Sequence[str]) -> dict[str, Any]:
        key = frozenset(names)
        if key not in self._evaluations:
            lasting = {name for name, each in self._variables.items() if each.is_persistable}
            temporaries = key - (lasting & {name for s in self._step for name in s.inputs})
            self._evaluations[key] = forward_stages(self._program, temporaries, self._scope)
        self._check_feed(self._evaluations[key], feed)
        return self._run(self._evaluations[key], feed, names)
