"""Makes the death of a script's training thread the job's failure."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable


def is_success(error: BaseException | None) -> bool:
    return isinstance(error, SystemExit) and error.code in (None, 0)


class ThreadWatch:
    """Python only prints what ends a thread, and the process goes on to exit with 0."""

    def __init__(self, fail: Callable[[BaseException], None]) -> None:
        self._fail: Callable[[BaseException], None] | None = fail
        self._process = os.getpid()
        self._trainer: threading.Thread | None = None
        self._before_first_step: BaseException | None = None
        self._earlier_hook, threading.excepthook = threading.excepthook, self._on_death

    def _on_death(self, death: threading.ExceptHookArgs) -> None:
        self._earlier_hook(death)
        error = death.exc_value
        if error is None or is_success(error) or os.getpid() != self._process:
            return
        if self._trainer is None:
            self._before_first_step = error
        elif self._trainer is threading.current_thread() and self._fail is not None:
            self._fail(error)

    def note_step(self) -> None:
        self._trainer, self._before_first_step = threading.current_thread(), None

    def may_be_training(self, thread: threading.Thread) -> bool:
        return self._trainer in (None, thread)

    def report_idle_failure(self) -> None:
        """If no step has followed a thread's death, that thread was the one to take them."""
        if self._before_first_step is not None and self._fail is not None:
            self._fail(self._before_first_step)

    def stop(self) -> None:
        self._fail = self._before_first_step = None
        if threading.excepthook == self._on_death:
            threading.excepthook = self._earlier_hook
