"""Where a model that has no job reads its tables: a mapped export, or read-only pservers."""

from __future__ import annotations

import contextlib
import enum
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import JobFailed
from .served import Rows

Variables = Mapping[str, tuple[str, list[int], bool]]
"""By name: a type, a shape and whether it is a hashed table, whose shape is that of a row."""


class Span(enum.IntEnum):
    """How much a pass covers."""

    LOOKUP = 0
    FORWARD = 1
    HOLD = 2


class Gate:
    """Lets in any number of passes, or one switch of step. A switch that waits goes first.

    A pass may hand its work to other threads, and wait for them. So while it is open, passes of a
    smaller span are let in past a switch that waits.
    """

    def __init__(self) -> None:
        self.reset()
        _gates.add(self)

    def reset(self) -> None:
        self._changed, self._passes, self._is_closed = threading.Condition(), [0] * len(Span), False
        self.one_switch = threading.RLock()
        """To be held from when a switch is prepared until it is over."""

    def enter(self, span: Span) -> bool:
        """Returns whether a wider pass is open, whose step this one must then read too."""
        with self._changed:
            while not (is_within := any(self._passes[span + 1 :])) and self._is_closed:
                self._changed.wait()
            self._passes[span] += 1
        return is_within

    def leave(self, span: Span) -> None:
        with self._changed:
            self._passes[span] = max(self._passes[span] - 1, 0)
            if self._is_closed:
                self._changed.notify_all()

    @contextlib.contextmanager
    def closed(self, seconds: float | None = None) -> Iterator[None]:
        with self._changed:
            self._is_closed = True
            try:
                if not self._changed.wait_for(lambda: not any(self._passes), seconds):
                    raise JobFailed(
                        f"another thread has held the model's step for over {seconds:g} s, so it "
                        "cannot go on to the next; give a long hold() a model of its own"
                    )
                yield
            finally:
                self._is_closed = False
                self._changed.notify_all()


_gates: weakref.WeakSet[Gate] = weakref.WeakSet()


def _open_gates() -> None:
    """The threads that were within them are the parent's."""
    for gate in _gates:
        gate.reset()


os.register_at_fork(after_in_child=_open_gates)


class _OfThread(threading.local):
    depth = 0
    span = Span.LOOKUP  # Of its outermost pass.
    is_in_forward = False


class Source(ABC):
    """Within a pass, a thread sees the dense weights and all the rows of one step. Passes nest."""

    variables: Variables
    step_id: str
    """Tells the step that the model has from any other."""

    def __init__(self) -> None:
        self._gate, self._thread = Gate(), _OfThread()

    def _begin_pass(self, span: Span) -> None:
        self._gate.enter(span)

    def _end_pass(self, span: Span) -> None:
        self._gate.leave(span)

    def enter(self, span: Span) -> None:
        if self._thread.depth == 0:
            self._begin_pass(span)
            self._thread.span = span
        self._thread.depth += 1

    def __enter__(self) -> None:
        self.enter(Span.LOOKUP)

    def __exit__(self, *_: object) -> None:
        self._thread.depth -= 1
        if self._thread.depth == 0:
            self._end_pass(self._thread.span)

    @contextlib.contextmanager
    def in_pass(self, span: Span) -> Iterator[None]:
        self.enter(span)
        try:
            yield
        finally:
            self.__exit__()

    def before_forward(self) -> None:
        self.after_forward()  # No hook runs after Ctrl-C.
        self.enter(Span.FORWARD)
        self._thread.is_in_forward = True

    def after_forward(self) -> None:
        if self._thread.is_in_forward:
            self._thread.is_in_forward = False
            self.__exit__()

    def check_may_be_left(self) -> None:
        """Before one of its tables takes other values, or joins a job."""
        return

    def _room_for(self, name: str, count: int) -> NDArray[Any]:
        dtype, shape, is_hashed = self.variables[name]
        return np.empty((count, *(shape if is_hashed else shape[1:])), dtype)

    @abstractmethod
    def look_up(
        self, wanted: Sequence[tuple[str, NDArray[Any]]], threads: int
    ) -> list[NDArray[Any]]:
        """The rows of each table's flat int64 ids, all of one step. It may use `threads`."""

    @abstractmethod
    def read(self, name: str) -> NDArray[Any] | Rows:
        """All of a table, without rounding. The result may be read-only."""
