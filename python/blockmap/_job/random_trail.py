"""Takes the generators through the states that they had on the way to a saved step.

A restarted script runs the top of its loop again, and may draw numbers there, as for a batch. It
may also draw where the saved run did not, as in a first validation. So the generators are noted at
each use of the script's state after a step, and set again at the uses that lead to the first one.
In the middle of an epoch it runs the top of that epoch too, as to draw negative samples. Those uses
get the states that they had when the epoch began.
"""

from __future__ import annotations

import collections

from .generators import Generators, States

_MAX_USES = 8


class RandomTrail:
    def __init__(self, generators: Generators) -> None:
        self._generators = generators
        self._uses_at_start = 0
        self._noted: collections.deque[States] | None = None
        self._to_follow: list[States] = []
        self._ends_at_pass = False
        self._at_start: list[States] = []

    def follow(self, saved: list[States], *, ends_at_pass: bool = False) -> None:
        """From `resume()` to the first pass. With none, it only counts the uses."""
        self._to_follow, self._uses_at_start, self._ends_at_pass = saved, 0, ends_at_pass
        self._at_start = []

    def note_use_at_start(self) -> None:
        if self._uses_at_start < len(self._to_follow) or self._ends_at_pass:
            index = min(self._uses_at_start, len(self._to_follow) - 1)
            self._generators.restore(self._to_follow[index])
        self._uses_at_start += 1
        if self._uses_at_start <= _MAX_USES:
            self._at_start.append(self._generators.states())

    def so_far_at_start(self) -> list[States]:
        return list(self._at_start)

    def last_uses(self, count: int) -> list[States]:
        return list(self._noted)[-count:] if self._noted and count else []

    def begin(self) -> None:
        """Right after a step that a checkpoint may follow."""
        if self._noted is None:
            length = min(max(self._uses_at_start, 1), _MAX_USES)
            self._noted = collections.deque([self._generators.states()] * length, length)

    def note_use(self) -> None:
        if self._noted is not None:
            self._noted.append(self._generators.states())

    def end(self) -> None:
        self._noted = None

    def to_save(self) -> list[States]:
        return list(self._noted or [self._generators.states()])
