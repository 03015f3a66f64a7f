"""Gives a layer trained values: those of an export, or those that read-only pservers serve."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import paddle

from .._errors import BadInput
from .._job.exported_state import KEYS, state_in
from .._job.mapped_export import Loading, sources
from .._job.reader import Reader
from .._job.replica import is_in_job, load_optimizer_state
from .._job.saved_state import Raw, view_of
from .._job.served import Rows
from .._job.source import Span
from .._job.table import Table
from ._embedding import TableWeight
from ._keyed_state import named_tensors
from ._tensors import HALF_TYPES, from_raw, narrowed, type_name


def _tensors_of(model: Any) -> tuple[dict[str, Any], dict[str, Table]]:
    tensors = {name: each for name, each in named_tensors(model).items() if 0 not in each.shape}
    weights = {name: each for name, each in tensors.items() if isinstance(each, TableWeight)}
    for each in weights.values():
        each.take_writes()
    return tensors, {name: each.table for name, each in weights.items()}


def _check_fits(name: str, tensor: Any, stored: Mapping[str, Raw], shown: str) -> None:
    """Paddle's own loading would skip it with a warning."""
    is_hashed = isinstance(tensor, TableWeight) and tensor.table.is_hashed
    if is_hashed != (name + KEYS in stored):
        raise BadInput(f"{name!r} is a hashed table in just one of the model and {shown}")
    dtype, shape = type_name(tensor.dtype), list(tensor.shape)
    if is_hashed:
        shape[:1] = stored[name + KEYS][1]
    types = (dtype, "float32") if dtype in HALF_TYPES else (dtype,)
    if name not in stored or stored[name][0] not in types or stored[name][1] != shape:
        raise BadInput(f"{shown} has no {name!r} that is {dtype} {shape}; it is of another model")


def _prepare(
    tensors: Mapping[str, Any], stored: Mapping[str, Raw], left_out: Container[str], shown: str
) -> Callable[[], None]:
    """Checks all the values. The result gives them to the tensors."""
    wanted = {name: each for name, each in tensors.items() if name not in left_out}
    for name, tensor in wanted.items():
        _check_fits(name, tensor, stored, shown)

    def write() -> None:
        for name, tensor in wanted.items():
            if name + KEYS in stored:
                tensor.table.assign(Rows(from_raw(stored[name + KEYS]), from_raw(stored[name])))
            elif stored[name][0] != type_name(tensor.dtype):
                tensor.set_value(narrowed(from_raw(stored[name]), type_name(tensor.dtype)))
            else:
                tensor.set_value(from_raw(stored[name]))

    return write


def _watch_passes(model: Any) -> None:
    """Not by hooks, since Paddle calls none after an exception."""
    forward = model.forward
    if getattr(forward, "_is_a_pass", False):
        return

    @functools.wraps(forward)
    def in_one_pass(*arguments: Any, **options: Any) -> Any:
        if (source := sources.get(model)) is None:
            return forward(*arguments, **options)
        with source.in_pass(Span.FORWARD):
            return forward(*arguments, **options)

    in_one_pass._is_a_pass = True  # type: ignore[attr-defined]
    model.forward = in_one_pass


def load_export(model: Any, path: str | os.PathLike[str], *, strict: bool = True) -> int | None:
    """Loads an export into a layer, which may be a plain one. Returns its step, if it says so.

    In a layer with no job, tables then read the file itself, and a later call may bring a delta.
    If it has such tables, other threads may call the layer meanwhile. If the export has optimizer
    state, that goes to the layer's wrapped optimizer, now or later. With `strict`, an export
    that has more than the model is refused.
    """
    tensors, tables = _tensors_of(model)
    loading = Loading(model, path, tables, is_in_job=is_in_job(tensors.values()))
    write = _prepare(tensors, loading.stored, loading.local, loading.shown)
    if strict:
        loading.check_all_is_used(named_tensors(model))
    loading.finish(write)
    if loading.local:
        _watch_passes(model)
    load_optimizer_state((t, state_in(loading.stored, k, view_of)) for k, t in tensors.items())
    return loading.step


def connect(
    model: Any,
    pservers: str | Sequence[str],
    *,
    credentials: str | os.PathLike[str] | None = None,
    insecure: bool = False,
    timeout: float = 20,
    strict: bool = True,
) -> Reader:
    """Has a layer with no job read from `blockmap serve`, and follow its steps.

    `pservers` is pserver 0's "HOST:PORT", or those of all. A call tries for `timeout` seconds to
    reach one that is away.
    """
    tensors, tables = _tensors_of(model)
    if is_in_job(tensors.values()):
        raise BadInput("this model is being trained; make another for reading")
    reader = Reader(pservers, credentials, insecure=insecure, timeout=timeout)

    def write(values: Mapping[str, Raw]) -> None:
        _prepare(tensors, values, tables, "what is served")()

    reader.attach(
        model, tables, [name for name in tensors if name not in tables], write, strict=strict
    )
    _watch_passes(model)
    reader.guard_methods(model, paddle.nn.Layer, lambda: False)
    return reader
