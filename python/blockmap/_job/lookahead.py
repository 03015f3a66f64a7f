"""Takes a batch before its turn, in such a way that nothing else counts it or loses it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

END: Any = object()

_peeking: list[Lookahead] = []
_left: list[Lookahead] = []  # Those whose loop was left while they held a batch.


class Lookahead:
    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches
        self._taken: list[Any] = []
        self._error: Exception | None = None
        self._actions: list[Callable[[], None]] = []

    @classmethod
    def of(cls, batches: Iterator[Any]) -> Lookahead:
        """It begins with the batch that an earlier loop over the same iterator has left."""
        for each in _left:
            if each._batches is batches:
                _left.remove(each)
                return each
        return cls(batches)

    def peek(self) -> Any:
        """END if there is no batch. If the loader fails, `take` raises that in the batch's turn."""
        if not self._taken:
            _peeking.append(self)
            try:
                self._taken.append(next(self._batches, END))
            except Exception as error:
                self._taken, self._error = [END], error
            finally:
                _peeking.pop()
        return self._taken[0]

    def take(self) -> Any:
        self._run_actions()
        error, self._error = self._error, None
        batch = self._taken.pop() if self._taken else next(self._batches, END)
        if error is not None:
            raise error
        return batch

    def _run_actions(self) -> None:
        while self._actions:
            self._actions.pop(0)()

    def keep_for_next_loop(self) -> None:
        """For an iterator that is the script's own, and may be asked for more."""
        if self._taken and self._taken[0] is not END:
            self._run_actions()
            _left.append(self)


def when_handed_out(action: Callable[[], None]) -> None:
    """Runs it once the script gets the batch that is now being taken."""
    if _peeking:
        _peeking[-1]._actions.append(action)
    else:
        action()


def release_unused() -> None:
    """Lets go of iterators that the script has dropped. Most allow no weak reference."""
    _left[:] = [each for each in _left if sys.getrefcount(each._batches) > 2]
