"""A model that reads from the pservers of `blockmap serve`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._errors import BadInput, JobFailed
from .client_log import ClientLog
from .mapped_export import check_all_are_used, check_table_fits, plain_name, sources
from .place import check_timeouts
from .saved_state import Raw, view_of
from .served import Rows
from .session import Session
from .source import Source, Span
from .table import Table

_NAMES_IN_NUMPY = {"bfloat16": "uint16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}


def _dial(pservers: str | Sequence[str], *options: Any) -> _native.ServingClient:
    addresses = pservers if isinstance(pservers, str) else ",".join(map(str, pservers))
    if ":" not in addresses:
        raise BadInput(
            f"give the pservers as HOST:PORT, such as '127.0.0.1:6270', not {pservers!r}"
        )
    log = ClientLog() if Session.current is None else None
    try:
        return _native.connect_to_serving(addresses, *options)
    finally:
        if log is not None:
            log.stop()


class Reader(Source):
    """What `connect` returns. Each call of the model reads the newest step that is served."""

    def __init__(
        self,
        pservers: str | Sequence[str],
        credentials: str | os.PathLike[str] | None,
        *,
        insecure: bool,
        timeout: float,
    ) -> None:
        check_timeouts(timeout)
        super().__init__()
        self._first: _native.ServingClient | None = _dial(
            pservers, credentials, insecure, float(timeout)
        )
        self.variables = self._first.variables()
        self._indexes = {name: index for index, name in enumerate(self.variables)}
        self._idle: list[_native.ServingClient] = []
        self._own = threading.local()  # Its `client`, during a pass.
        self._timeout = timeout
        self._guarded: list[tuple[weakref.ref[Any], str]] = []
        self.step_id, self._dense = "", dict[str, str]()
        self._write: Callable[[dict[str, Raw]], None] = lambda _: None
        self.step = 0
        """The step that the model has read last."""

    def attach(
        self,
        model: Any,
        tables: Mapping[str, Table],
        dense: Collection[str],
        write: Callable[[dict[str, Raw]], None],
        *,
        strict: bool,
    ) -> None:
        """`write` checks the `dense` tensors of a step, and gives them to the model."""
        names, whose = {plain_name(name): name for name in self.variables}, "what is served"
        for name, table in tables.items():
            check_table_fits(name, table, self.variables.get(names.get(name, "")), whose)
        for name in dense:
            if name not in names or self.variables[names[name]][2]:
                raise BadInput(f"{whose} has no tensor {name!r}; it is of another model")
        if strict:
            check_all_are_used(self.variables, {*tables, *dense}, whose)
        self._dense, self._write = {name: names[name] for name in dense}, write
        with self:
            for name, table in tables.items():
                table.read_from(self, names[name])
        if isinstance(earlier := sources.get(model), Reader):
            earlier.close()
        sources[model] = self

    def guard_methods(self, model: Any, base: type, is_traced: Callable[[], bool]) -> None:
        # A table is a pass by itself, and a layer without children reads only its own weights.
        for layer in (model, *(child for child in model.children() if list(child.children()))):
            self._guard_layer(layer, base, is_traced)

    def _guard_layer(self, layer: Any, base: type, is_traced: Callable[[], bool]) -> None:
        """Makes a pass of each public method that the layer's classes add to `base`.

        Scripts make calls such as `model.user_tower(x)`, which no hook of the model sees.
        """

        def guarded(method: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(method)
            def in_one_pass(*arguments: Any, **options: Any) -> Any:
                if is_traced():
                    return method(*arguments, **options)
                with self.in_pass(Span.FORWARD):
                    return method(*arguments, **options)

            return in_one_pass

        for name in set(dir(type(layer))) - set(dir(base)) | {"forward"}:
            is_plain = inspect.isfunction(inspect.getattr_static(layer, name))
            if is_plain and not name.startswith("_") and name not in vars(layer):
                vars(layer)[name] = guarded(getattr(layer, name))
                self._guarded.append((weakref.ref(layer), name))

    def _fetch(self, client: _native.ServingClient, name: str) -> Raw:
        dtype, shape, _ = self.variables[name]
        unit = np.dtype(_NAMES_IN_NUMPY.get(dtype, dtype)).itemsize
        values = np.empty(math.prod(shape) * unit, "uint8")
        client.read(self._indexes[name], values)
        return dtype, shape, values

    def _switch(self, client: _native.ServingClient, span: Span) -> None:
        with self._gate.one_switch:
            # Again, since another thread may have gone on to a later step meanwhile.
            step_id, step = client.hold("")
            if step_id != self.step_id:
                values = {name: self._fetch(client, own) for name, own in self._dense.items()}
                with self._gate.closed(self._timeout):
                    self.step_id = ""  # Until all of them are written.
                    self._write(values)
                    self.step_id, self.step = step_id, step
            self._gate.enter(span)

    def _holds_own_step(self, client: _native.ServingClient, *, is_within: bool) -> bool:
        """False if the model must first go on to the newest."""
        if is_within:
            with contextlib.suppress(JobFailed):  # The wider pass may just have ended.
                return client.hold(self.step_id)[0] == self.step_id
        return client.hold("")[0] == self.step_id

    def _begin_pass(self, span: Span) -> None:
        if self._first is None:
            raise BadInput("the model's reader is closed; connect it again, or load an export")
        try:
            client = self._idle.pop()
        except IndexError:
            client = self._first.clone()
        is_within, is_ready = self._gate.enter(span), False
        try:
            is_ready = self._holds_own_step(client, is_within=is_within)
        finally:
            if not is_ready:
                self._gate.leave(span)
        if not is_ready:
            self._switch(client, span)
        self._own.client = client

    def _end_pass(self, span: Span) -> None:
        self._gate.leave(span)
        client = vars(self._own).pop("client")
        client.release()
        if self._first is not None:
            self._idle.append(client)

    def check_may_be_left(self) -> None:
        if self._first is not None:
            self.step_id = ""  # The refused call may have written to the dense weights already.
            raise BadInput(
                "this model reads from pservers, and cannot be changed or trained; first close() "
                "what connect() has returned"
            )

    def look_up(
        self, wanted: Sequence[tuple[str, NDArray[Any]]], threads: int
    ) -> list[NDArray[Any]]:
        results = [self._room_for(name, len(ids)) for name, ids in wanted]
        pairs = zip(wanted, results, strict=True)
        with self:
            self._own.client.look_up([(self._indexes[n], ids, rows) for (n, ids), rows in pairs])
        return results

    def read(self, name: str) -> NDArray[Any] | Rows:
        if self.variables[name][2]:
            raise BadInput(
                f"read-only pservers do not list the keys of {name!r}; load an export in its place"
            )
        with self:
            return view_of(self._fetch(self._own.client, name))

    @contextlib.contextmanager
    def hold(self) -> Iterator[int]:
        """Within it every call of the model reads one step, whose number it gives."""
        self.after_forward()
        with self.in_pass(Span.HOLD):
            yield self.step

    def close(self) -> None:
        """Hangs up. The model can then look nothing up, until it is given other values."""
        self._first = None
        self._idle.clear()
        while self._guarded:
            layer, name = self._guarded.pop()
            getattr(layer(), "__dict__", {}).pop(name, None)
        for model in [model for model, source in sources.items() if source is self]:
            del sources[model]

    def __deepcopy__(self, _: Any) -> Reader:
        raise BadInput(
            "a model that reads from pservers cannot be copied; make and connect another"
        )
