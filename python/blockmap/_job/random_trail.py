"""Takes the generators through the states that they had on the way to a saved step.

A restarted script runs the top of its loop again, and may draw numbers there, as for a batch. It
may also draw where the saved run did not, as in a first validation. So the generators are noted at
each use of the script's state after a step, and set again at the uses that lead to the first one.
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

    def follow(self, saved: list[States], *, ends_at_pass: bool = False) -> None:
        """From `resume()` to the first pass. With none, it only counts the uses."""
        self._to_follow, self._uses_at_start, self._ends_at_pass = saved, 0, ends_at_pass

    def note_use_at_start(self) -> None:
        if self._uses_at_start < len(self._to_follow) or self._ends_at_pass:
            index = min(self._uses_at_start, len(self._to_follow) - 1)
            self._generators.restore(self._to_follow[index])
        self._uses_at_start += 1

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
