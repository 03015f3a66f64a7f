"""Ends the deadlock between one trainer's look at a gradient and another's collective.

A look waits for every trainer's gradients. If only rank 0 looks, as it may for a log, the others
can meanwhile enter a collective of their framework, which waits for rank 0. A thread then makes the
look for the script. It does so only if this trainer has begun a collective that the asker has not,
so it never gives gradients to which the script would have added before the asker went on.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._native import call_with_main_thread_held
from .session import Session, describe

if TYPE_CHECKING:
    from .previews import Previews

# Each wake takes the GIL from the script, so they are rare until a script has needed one.
_FIRST_PERIOD_SECONDS = 0.25
_LATER_PERIOD_SECONDS = 0.001


def call_for_script(call: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Our code calls the script's own through this, such as a step's closure or a collective."""
    return call(*arguments, **options)


class DeadlockBreaker:
    def __init__(self, previews: Previews, session: Session) -> None:
        self._previews, self._session, self._client = previews, session, session.client
        self._period = _FIRST_PERIOD_SECONDS
        self._is_stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="blockmap", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._is_stopped.set()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _watch(self) -> None:
        while not self._is_stopped.wait(self._period):
            try:
                if self._is_awaited():
                    call_with_main_thread_held(self._look_for_script)
            except BaseException as error:  # Without this thread, the job could hang.
                self._client.abort(describe(error))
                return

    def _is_awaited(self) -> bool:
        theirs = self._client.awaited_after_collectives()
        return (
            theirs is not None
            and self._previews.may_be_awaited
            and (self._previews.count_collectives() or 0) > theirs
        )

    def _may_be_using_gradients(self) -> bool:
        """Whether the main thread is in our code or a backward pass, perhaps without the GIL."""
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        while frame is not None and frame.f_code is not call_for_script.__code__:
            module = frame.f_globals.get("__name__", "")
            if module.startswith("blockmap.") or self._previews.is_backward_pass(frame):
                return True
            frame = frame.f_back
        return False

    def _look_for_script(self) -> None:
        is_held = self._session.trains_on_main_thread and not self._may_be_using_gradients()
        if is_held and self._is_awaited():
            self._period = _LATER_PERIOD_SECONDS
            self._previews.look()
