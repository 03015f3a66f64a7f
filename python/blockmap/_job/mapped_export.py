"""Loads an export or a delta, whichever framework the model is of."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._errors import BadInput
from .exported_state import KEYS
from .saved_state import Raw, raw_of, view_of
from .served import Rows
from .source import Source
from .table import Table, check_is_whole


class _Step:
    def __init__(self, file: _native.ExportFile, earlier: _Step | None) -> None:
        self.native: _native.ExportStep = file.step(earlier.native if earlier else None)
        self.variables = self.native.variables()
        self.stored = file.tensors()
        self._is_delta = file.is_delta()

    def is_stored_plainly(self, name: str) -> bool:
        dtype, _, is_hashed = self.variables[name]
        is_whole = name in self.stored and not (is_hashed and self._is_delta)
        return is_whole and self.stored[name][0] == dtype

    def read(self, name: str) -> NDArray[Any] | Rows:
        dtype, shape, is_hashed = self.variables[name]
        if self.is_stored_plainly(name):
            rows = view_of(self.stored[name])
            return Rows(view_of(self.stored[name + KEYS]), rows) if is_hashed else rows
        ids = np.frombuffer(self.native.keys(name), "int64") if is_hashed else np.arange(shape[0])
        rows = np.empty((len(ids), *shape) if is_hashed else shape, dtype)
        self.native.look_up(name, ids, rows, True, 1)
        return Rows(ids, rows) if is_hashed else rows


class MappedExport(Source):
    def __init__(self, step: _Step) -> None:
        super().__init__()
        self._take(step)

    def _take(self, step: _Step) -> None:
        self.step, self.step_id, self.variables = step, step.native.id(), step.variables

    def look_up(
        self, wanted: Sequence[tuple[str, NDArray[Any]]], threads: int
    ) -> list[NDArray[Any]]:
        with self:
            results = [self._room_for(name, len(ids)) for name, ids in wanted]
            for (name, ids), rows in zip(wanted, results, strict=True):
                self.step.native.look_up(name, ids, rows, False, threads)
        return results

    def read(self, name: str) -> NDArray[Any] | Rows:
        return self.step.read(name)

    def switch(self, step: _Step, write: Callable[[], object]) -> None:
        self.after_forward()
        if self._thread.depth > 0:
            raise BadInput("a model cannot load an export from within its own forward pass")
        with self._gate.one_switch, self._gate.closed():
            write()
            self._take(step)

    def __deepcopy__(self, _: Any) -> MappedExport:
        return MappedExport(self.step)


sources: weakref.WeakKeyDictionary[Any, Source] = weakref.WeakKeyDictionary()
"""By model. It is no attribute, so that a plain model can still be pickled."""


def source_of(model: Any, tables_of: Callable[[Any], Mapping[str, Table]]) -> Source | None:
    """A deep copy of a model has a source that only its tables know."""
    source = sources.get(model)
    if source is None:
        tables = tables_of(model).values()
        source = next((each.source for each in tables if each.source is not None), None)
        if isinstance(source, MappedExport):
            sources[model] = source
    return source


def plain_name(name: str) -> str:
    """Without what torch.compile puts in the names of a module's tensors."""
    return name.replace("_orig_mod.", "")


def check_table_fits(name: str, table: Table, described: Any, whose: str) -> None:
    shape = list(table.value.shape[1:] if table.is_hashed else table.value.shape)
    if described is None or described[1:] != (shape, table.is_hashed):
        kind = "a hashed table with rows of" if table.is_hashed else "a table of"
        raise BadInput(f"{whose} has no {name!r} that is {kind} {shape}; it is of another model")


def check_all_are_used(stored: Iterable[str], own: Container[str], whose: str) -> None:
    """A model that lacks a trained layer or table would predict something else."""
    for name in map(plain_name, stored):
        if name not in own and "@" not in name:
            raise BadInput(
                f"{whose} has {name!r}, which the model lacks, so it is of another model; to use "
                "only a part of it, pass strict=False"
            )


class Loading:
    """Nothing changes until `finish`, so a model that refuses the file keeps what it had."""

    def __init__(
        self,
        model: Any,
        path: str | os.PathLike[str],
        tables: Mapping[str, Table],
        *,
        is_in_job: bool,
    ) -> None:
        self.shown = repr(os.fsdecode(path))
        self.local: dict[str, tuple[Table, str]] = {}
        """The tables that will read the file, with their names there."""
        self._model = model
        source = source_of(model, lambda _: tables)
        if source is not None:
            source.check_may_be_left()
        self._source = source if isinstance(source, MappedExport) else None
        self._step: _Step | None = None
        if (file := _native.open_export(path)) is None:
            stored = _native.map_tensors(path)
            check_is_whole(stored, self.shown)
        elif is_in_job and file.is_delta():
            raise BadInput(f"{self.shown} has only what changed; for a job, export without --since")
        else:
            self._earlier = self._source.step if self._source else None
            self._step = _Step(file, self._earlier)
            self._find_local({} if is_in_job else tables)
            stored = self._tensors_to_write(is_delta=file.is_delta())
        self.stored: dict[str, Raw] = {plain_name(name): raw for name, raw in stored.items()}
        """Optimizers' state, and whole what the model has to be given."""
        self._is_in_job, self._is_delta = is_in_job, file is not None and file.is_delta()

    @property
    def step(self) -> int | None:
        return None if self._step is None else self._step.native.number()

    def check_all_is_used(self, own: Container[str]) -> None:
        """A file without notes need not be an export, and may have anything."""
        if self._step is not None:
            check_all_are_used(self._step.variables, own, self.shown)

    def _find_local(self, tables: Mapping[str, Table]) -> None:
        assert self._step is not None
        variables = self._step.variables
        names = {plain_name(name): name for name in variables}
        for name, table in tables.items():
            check_table_fits(name, table, variables.get(names.get(name, "")), self.shown)
            if not table.is_hashed or self._step.native.knows_unseen_keys(names[name]):
                self.local[name] = table, names[name]

    def _tensors_to_write(self, *, is_delta: bool) -> dict[str, Raw]:
        step, local = self._step, {name for _, name in self.local.values()}
        assert step is not None
        # A delta's state is that of a few keys, which is of no use to a later job.
        stored = {k: v for k, v in step.stored.items() if not (is_delta and "@" in k)}
        stored = {k: v for k, v in stored.items() if not k.endswith("@scales")}
        for name in step.variables.keys() - local:
            if step.is_stored_plainly(name):
                continue
            if isinstance(values := step.read(name), Rows):
                stored[name + KEYS], values = raw_of(values.ids), values.values
            stored[name] = raw_of(values)
        return stored

    def finish(self, write: Callable[[], object]) -> None:
        """`write` gives the model the tensors that are not `local`."""
        if self._step is None or self._is_in_job:
            write()
            sources.pop(self._model, None)
            return
        step, source = self._step, self._source or MappedExport(self._step)

        def switch() -> None:
            if self._is_delta and source.step is not self._earlier:
                raise BadInput(f"another thread has loaded a step while {self.shown} was read")
            write()
            for table, name in self.local.values():
                table.read_from(source, name)
            sources[self._model] = source

        source.switch(step, switch)
        self._earlier = None
        step.native.fold()
