"""Gives a model trained values: those of an export, or those that read-only pservers serve."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch.nn.parameter import UninitializedTensorMixin

from .._errors import BadInput
from .._job.exported_state import KEYS, state_in
from .._job.mapped_export import Loading, plain_name, source_of
from .._job.reader import Reader
from .._job.replica import is_in_job, load_optimizer_state
from .._job.saved_state import Raw, view_of
from . import _traced
from ._tensors import from_raw, from_storable
from ._weight_placeholder import TableWeight


class _Tensors:
    """Those of a `state_dict`, without fetching a table."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = weakref.proxy(model)
        self.firsts: dict[str, torch.Tensor] = {}
        """A tied one is stored under its first name alone."""
        self._stored_names: dict[str, str] = {}
        names: dict[int, str] = {}
        for prefix, module in model.named_modules(remove_duplicate=False):
            for key, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None and key not in module._non_persistent_buffers_set:
                    name = f"{prefix}.{key}" if prefix else key
                    self._stored_names[name] = names.setdefault(id(tensor), plain_name(name))
                    self.firsts[names[id(tensor)]] = tensor
        self.tables = {k: v.table for k, v in self.firsts.items() if isinstance(v, TableWeight)}

    def _values_of(self, name: str, stored: Mapping[str, Raw], shown: str) -> dict[str, Any]:
        tensor, values = self.firsts[name], {}
        is_hashed = name in self.tables and self.tables[name].is_hashed
        is_lazy = isinstance(tensor, UninitializedTensorMixin)
        for end in ("", KEYS) if is_hashed else ("",):
            if name + end in stored:
                values[end] = from_storable(from_raw(stored[name + end]), tensor.dtype)
            elif is_lazy or tensor.numel() > 0:
                raise BadInput(f"{shown} has no {name + end!r}; it is of another model")
        # A module may give a buffer another size as it loads it.
        is_fixed = isinstance(tensor, torch.nn.Parameter) and not (is_hashed or is_lazy)
        if values and is_fixed and (values[""].shape != tensor.shape or name + KEYS in stored):
            kind = "a hashed table" if name + KEYS in stored else list(values[""].shape)
            raise BadInput(
                f"{name!r} is {list(tensor.shape)}, and in {shown} {kind}; it is of another model"
            )
        return values

    def prepare(
        self, stored: Mapping[str, Raw], left_out: Container[str], shown: str
    ) -> Callable[[], Any]:
        """Checks and converts all the values. The result gives them to the model."""
        found = {k: self._values_of(k, stored, shown) for k in self.firsts if k not in left_out}
        values = {
            name + end: each
            for name, first in self._stored_names.items()
            for end, each in found.get(first, {}).items()
        }
        held = {k: v for k, v in self.firsts.items() if k in found and k not in self.tables}
        held = {k: v for k, v in held.items() if not isinstance(v, UninitializedTensorMixin)}
        may_fail = any(found[k] and found[k][""].shape != v.shape for k, v in held.items())
        return lambda: self._write(values, held if may_fail else {}, shown)

    def _write(self, values: dict[str, Any], held: Mapping[str, Any], shown: str) -> None:
        """Only a module knows whether it takes a buffer of another size, so `held` is put back."""
        before = {name: each.detach().clone() for name, each in held.items()}
        try:
            self._model.load_state_dict(values, strict=False)
        except RuntimeError as error:
            for name, each in held.items():
                each.data = before[name]
            raise BadInput(f"{shown} is of another model: {error}") from None


def _before_forward(model: torch.nn.Module, _: Any) -> None:
    if not _traced.is_exporting():
        _tell_source(model, "before_forward")


def _after_forward(model: torch.nn.Module, *_: Any) -> None:
    if not _traced.is_exporting():
        _tell_source(model, "after_forward")


@torch.compiler.disable
def _tell_source(model: torch.nn.Module, event: str) -> None:
    if (source := source_of(model, lambda each: _Tensors(each).tables)) is not None:
        getattr(source, event)()


def _watch_passes(model: torch.nn.Module, tensors: _Tensors) -> None:
    for table in tensors.tables.values():
        _traced.note_served(table)
    if _before_forward not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_before_forward, prepend=True)
        model.register_forward_hook(_after_forward, always_call=True)


def stop_watching_passes(model: torch.nn.Module) -> None:
    for hooks in (model._forward_pre_hooks, model._forward_hooks):
        for key in [
            key for key, hook in hooks.items() if hook in (_before_forward, _after_forward)
        ]:
            del hooks[key]
            model._forward_hooks_always_called.pop(key, None)


def load_export(
    model: torch.nn.Module, path: str | os.PathLike[str], *, strict: bool = True
) -> int | None:
    """Loads an export into a model, which may be a plain one. Returns its step, if it says so.

    In a model with no job, tables then read the file itself, and a later call may bring a delta.
    If it has such tables, other threads may call the model meanwhile. If the export has optimizer
    state, that goes to the model's wrapped optimizer, now or later. With `strict`, an export
    that has more than the model is refused.
    """
    model = getattr(model, "_orig_mod", model)
    tensors = _Tensors(model)
    loading = Loading(model, path, tensors.tables, is_in_job=is_in_job(tensors.firsts.values()))
    write = tensors.prepare(loading.stored, loading.local, loading.shown)
    if strict:
        loading.check_all_is_used(tensors.firsts)
    loading.finish(write)
    if loading.local:
        _watch_passes(model, tensors)
    stored = loading.stored
    load_optimizer_state((t, state_in(stored, k, view_of)) for k, t in tensors.firsts.items())
    return loading.step


def connect(
    model: torch.nn.Module,
    pservers: str | Sequence[str],
    *,
    credentials: str | os.PathLike[str] | None = None,
    insecure: bool = False,
    timeout: float = 20,
    strict: bool = True,
) -> Reader:
    """Has a model with no job read from `blockmap serve`, and follow its steps.

    `pservers` is pserver 0's "HOST:PORT", or those of all. A call tries for `timeout` seconds to
    reach one that is away.
    """
    model = getattr(model, "_orig_mod", model)
    tensors = _Tensors(model)
    if is_in_job(tensors.firsts.values()):
        raise BadInput("this model is being trained; make another for reading")
    reader = Reader(pservers, credentials, insecure=insecure, timeout=timeout)
    held = {k: v for k, v in tensors.firsts.items() if k not in tensors.tables}
    dense = [k for k, v in held.items() if isinstance(v, UninitializedTensorMixin) or v.numel() > 0]

    def write(values: Mapping[str, Raw]) -> None:
        tensors.prepare(values, tensors.tables, "what is served")()

    reader.attach(model, tensors.tables, dense, write, strict=strict)
    reader.guard_methods(model, torch.nn.Module, torch.compiler.is_compiling)
    _watch_passes(model, tensors)
    return reader
