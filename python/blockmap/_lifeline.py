"""The pipe by which the commands that a script starts learn of its end, however that comes.

base/lifeline.h is the other side, and says why this is a lock.
"""

from __future__ import annotations

import fcntl
import os
from typing import NamedTuple


class Lifeline(NamedTuple):
    reader: int
    """The standard input of a command that waits for the script's end."""
    writer: int
    """The standard input of one that writes to a temporary folder, which is removed after it."""


# Closing either end would release the lock, so both stay open for as long as the process lives.
_lifelines: list[Lifeline] = []


def lifeline() -> Lifeline:
    if not _lifelines:
        made = Lifeline(*os.pipe())
        fcntl.lockf(made.writer, fcntl.LOCK_EX)
        _lifelines.append(made)
    return _lifelines[0]


def _forget_in_child() -> None:
    """A forked child does not have the lock, so it needs a lifeline of its own."""
    while _lifelines:
        for end in _lifelines.pop():
            os.close(end)


os.register_at_fork(after_in_child=_forget_in_child)
