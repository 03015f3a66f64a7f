"""Runs a trainer's program. docs/programs.md defines blockmap's ops in it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from .._errors import BadInput
from .._native import Client
from . import _program_desc as desc
from ._scope import Scope, ScopeTable
from ._stages import Stage, forward_pass, stages_of
from ._tensors import type_name

Feed = Mapping[str, Any]


class Runner:
    def __init__(
        self, program: Any, scope: Scope, client: Client, tables: Mapping[str, ScopeTable]
    ) -> None:
        self._program, self._scope, self._client, self._tables = program, scope, client, tables
        self._executor = paddle.base.Executor(scope.place)
        self._passing_scope = scope.inner.new_scope()
        self._step = stages_of(program)
        self._evaluations: dict[frozenset[str], list[Stage]] = {}
        self._declared = paddle.base.framework.Program.parse_from_string(
            desc.with_ops(program, []).SerializeToString()
        ).global_block()
        self._data = {each.name for each in program.blocks[0].vars if each.need_check_feed}
        self._ours = [op for stage in self._step for op in stage.then]
        self._scalars = self._arguments("blockmap_push_scalars", "inputs", "X")
        self._totals = set(self._arguments("blockmap_reduce", "outputs", "Out"))
        self._written = {name for stage in self._step for name in stage.writes} | self._totals
        # A remote table's gradient is that of the compact table here, which would mislead.
        compact = [op for op in self._ours if desc.slot(op.inputs, "RowIds")]
        self.computed = self._written - {desc.slot(op.inputs, "X")[0] for op in compact}
        """What a step can fetch."""
        self._stages_before_exchange = next(
            (
                n + 1
                for n, s in enumerate(self._step)
                if "blockmap_pull" in [o.type for o in s.then]
            ),
            len(self._step),
        )

    def _arguments(self, kind: str, side: str, slot: str) -> list[str]:
        ops = [op for op in self._ours if op.type == kind]
        return [name for op in ops for name in desc.slot(getattr(op, side), slot)]

    def _type_of(self, name: str) -> str:
        return type_name(self._declared.var(name).dtype)

    def _value(self, name: str, feed: Feed) -> Any:
        if name in self._written or self._declared.var(name).persistable:
            return self._scope.storage(name)
        if name not in feed:
            raise BadInput(f"the feed has no {name!r}")
        return feed[name]

    def _pull_rows(self, op: Any, feed: Feed) -> None:
        table = self._tables[desc.attribute(op, "variable").s]
        names = desc.slot(op.inputs, "Ids")
        given = [self._value(name, feed) for name in names]
        arrays = [np.asarray(each) for each in given]
        for name, array in zip(names, arrays, strict=True):
            if array.dtype.kind not in "iu":
                raise BadInput(f"{name!r} holds ids, so it cannot be {array.dtype}")
        pinned = np.array(desc.attribute(op, "pinned_rows").longs, "int64")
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
        self._scope.set(desc.slot(op.outputs, "Rows")[0], rows)
        start = len(pinned)
        for name, source, array in zip(
            desc.slot(op.outputs, "LocalIds"), given, arrays, strict=True
        ):
            piece = local[places[start : (start := start + array.size)]].reshape(array.shape)
            storage = self._scope.set(name, piece.astype(self._type_of(name)))
            storage.set_lod(source.lod() if hasattr(source, "lod") else [])

    def _reduce(self, op: Any, totals: dict[str, float]) -> None:
        (source,), (name,) = desc.slot(op.inputs, "X"), desc.slot(op.outputs, "Out")
        values: NDArray[Any] = self._scope.get(source).astype("float64")
        if source in self._scope.selected_rows:
            ids = self._scope.variable(source).get_selected_rows().rows()
            distinct, places = np.unique(np.array(ids, "int64"), return_inverse=True)
            rows, values = values, np.zeros((len(distinct), *values.shape[1:]))
            np.add.at(values, places, rows)
        part = np.square(values) if desc.attribute(op, "squared").b else values
        totals[name] = totals.get(name, 0.0) + float(part.sum())
        shape = self._declared.var(name).shape
        self._scope.set(name, np.full(shape, totals[name], self._type_of(name)))

    def _execute(self, stage: Stage, feed: Feed, names: Sequence[str]) -> Any:
        executor, scope = self._executor, self._scope.inner
        if any(op.type == "lod_rank_table" for op in stage.ops):
            # An executor keeps a DynamicRNN's arrays, and then fails on a batch of shorter ones.
            self._passing_scope.drop_kids()
            executor, scope = paddle.base.Executor(self._scope.place), self._passing_scope
        return executor.run(stage.program, feed, names, scope=scope, return_numpy=False)

    def _run(self, stages: Sequence[Stage], feed: Feed, names: Sequence[str]) -> dict[str, Any]:
        results: dict[str, Any] = {}
        totals: dict[str, float] = {}
        for stage in stages:
            if stage.program is not None:
                wanted = sorted(stage.writes.intersection(names))
                inputs = {name: feed[name] for name in feed if name in stage.inputs}
                results.update(zip(wanted, self._execute(stage, inputs, wanted), strict=True))
            for op in stage.then:
                if op.type == "blockmap_pull_rows":
                    self._pull_rows(op, feed)
                elif op.type == "blockmap_reduce":
                    self._reduce(op, totals)
        return results

    def _check_feed(self, stages: Sequence[Stage], feed: Feed) -> None:
        if (
            missing := {name for stage in stages for name in stage.inputs & self._data}
            - feed.keys()
        ):
            raise BadInput(f"the feed has no {min(missing)!r}")

    def run_startup(self, startup: Any) -> None:
        self._run(stages_of(startup), {}, ())

    def train(
        self, feed: Feed, names: Sequence[str], exchange: Callable[[Mapping[str, float]], None]
    ) -> dict[str, Any]:
        """`exchange` pushes the gradients and those scalars, and waits for the parameters."""
        self._check_feed(self._step, feed)
        results = self._run(self._step[: self._stages_before_exchange], feed, names)
        exchange({name: np.asarray(self._value(name, feed)).item() for name in self._scalars})
        return results | self._run(self._step[self._stages_before_exchange :], feed, names)

    def evaluate(self, feed: Feed, names: Sequence[str]) -> dict[str, Any]:
        key = frozenset(names)
        if key not in self._evaluations:
            lasting = {v.name for v in self._program.blocks[0].vars if v.persistable}
            temporaries = key - (lasting & {name for s in self._step for name in s.inputs})
            self._evaluations[key] = stages_of(forward_pass(self._program, temporaries))
        self._check_feed(self._evaluations[key], feed)
        return self._run(self._evaluations[key], feed, names)
