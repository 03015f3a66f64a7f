"""Where a model that has no job reads its tables: a mapped export, or read-only pservers."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .served import Rows

Variables = Mapping[str, tuple[str, list[int], bool]]
"""By name: a type, a shape and whether it is a hashed table, whose shape is that of a row."""


class Gate:
    """Lets in any number of passes, or one switch of step. A switch that waits goes first."""

    def __init__(self) -> None:
        self.reset()
        _gates.add(self)

    def reset(self) -> None:
        self._changed, self._passes, self._is_closed = threading.Condition(), 0, False
        self.one_switch = threading.RLock()
        """To be held from when a switch is prepared until it is over."""

    def enter(self) -> None:
        with self._changed:
            while self._is_closed:
                self._changed.wait()
            self._passes += 1

    def leave(self) -> None:
        with self._changed:
            self._passes = max(self._passes - 1, 0)
            if self._is_closed:
                self._changed.notify_all()

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        with self._changed:
            self._is_closed = True
            try:
                self._changed.wait_for(lambda: self._passes == 0)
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
    is_in_forward = False


class Source(ABC):
    """Within a pass, a thread sees the dense weights and all the rows of one step. Passes nest."""

    variables: Variables

    def __init__(self) -> None:
        self._gate, self._thread = Gate(), _OfThread()

    def _begin_pass(self) -> None:
        self._gate.enter()

    def _end_pass(self) -> None:
        self._gate.leave()

    def __enter__(self) -> None:
        if self._thread.depth == 0:
            self._begin_pass()
        self._thread.depth += 1

    def __exit__(self, *_: object) -> None:
        self._thread.depth -= 1
        if self._thread.depth == 0:
            self._end_pass()

    def before_forward(self) -> None:
        self.after_forward()  # No hook runs after Ctrl-C.
        self.__enter__()
        self._thread.is_in_forward = True

    def after_forward(self) -> None:
        if self._thread.is_in_forward:
            self._thread.is_in_forward = False
            self.__exit__()

    def _room_for(self, name: str, count: int) -> NDArray[Any]:
        dtype, shape, is_hashed = self.variables[name]
        return np.empty((count, *(shape if is_hashed else shape[1:])), dtype)

    @abstractmethod
    def look_up(self, wanted: Sequence[tuple[str, NDArray[Any]]]) -> list[NDArray[Any]]:
        """The rows of each table's flat int64 ids, all of one step."""

    @abstractmethod
    def read(self, name: str) -> NDArray[Any] | Rows:
        """All of a table, without rounding. The result may be read-only."""
