"""SIGTERM and SIGUSR1 in a job with checkpoints, where they ask for one rather than kill."""

from __future__ import annotations

import os
import signal
import threading
from typing import Any

_received: set[int] = set()


def _note(number: int, _: Any) -> None:
    _received.add(number)


def _replace(old: Any, new: Any) -> None:
    if threading.current_thread() is not threading.main_thread():
        return
    for number in (signal.SIGTERM, signal.SIGUSR1):
        if signal.getsignal(number) == old:
            signal.signal(number, new)


def watch() -> None:
    """A handler of the script's own stays."""
    _received.clear()
    _replace(signal.SIG_DFL, _note)


def stop_watching() -> None:
    _replace(_note, signal.SIG_DFL)


def take_received() -> set[int]:
    return {_received.pop() for _ in range(len(_received))}


# A worker must die when its parent terminates it.
os.register_at_fork(after_in_child=stop_watching)
