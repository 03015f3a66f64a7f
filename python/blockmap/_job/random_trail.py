"""Takes the generators through the states that they had on the way to a saved step.

A restarted script runs the top of its loop again, and may draw numbers there, as for a batch. It
may also draw where the saved run did not, as in a first validation. So the generators are noted at
each use of the script's state after a step, and set again at the uses that lead to the first one.

In the middle of an epoch it runs the top of that epoch too, as to shuffle or to draw negative
samples. The saved step drew nothing after those uses, so they get the states that they had when the
epoch began.
"""

from __future__ import annotations

import collections
import itertools

from .generators import Generators, States, drawn_from

_MAX_USES = 8


class RandomTrail:
    def __init__(self, generators: Generators) -> None:
        self._generators = generators
        self._uses_at_start = 0
        self._noted: collections.deque[States] | None = None
        self._to_follow: list[States] = []
        self._ends_at_pass = False
        self._at_resume: States = {}
        self._at_start: list[States] = []
        # These two have an entry for each use, with the generators that were drawn from after it.
        self._drawn_at_start: list[States] = []
        self._drawn_earlier: list[States] = []
        self._before_loop: States = {}

    def follow(self, saved: list[States], *, ends_at_pass: bool = False) -> None:
        """From `resume()` to the first pass. With none, it only counts the uses."""
        self._to_follow, self._uses_at_start, self._ends_at_pass = saved, 0, ends_at_pass
        self._at_resume, self._at_start, self._drawn_at_start = self._generators.states(), [], []

    def _note_draws_at_start(self) -> None:
        if len(self._drawn_at_start) < len(self._at_start):
            self._drawn_at_start.append(drawn_from(self._at_start[-1], self._generators.states()))

    def note_use_at_start(self) -> None:
        if not self._uses_at_start:
            self._before_loop = drawn_from(self._at_resume, self._generators.states())
        self._note_draws_at_start()
        if self._uses_at_start < len(self._to_follow) or self._ends_at_pass:
            index = min(self._uses_at_start, len(self._to_follow) - 1)
            self._generators.restore(self._to_follow[index])
        self._uses_at_start += 1
        if self._uses_at_start <= _MAX_USES:
            self._at_start.append(self._generators.states())

    def note_loader_at_start(self) -> list[States]:
        """Returns the states at the uses so far. What a loader draws belongs to the loop."""
        self._at_resume = {}
        return list(self._at_start)

    def note_first_pass(self) -> None:
        self._note_draws_at_start()
        self._drawn_earlier = [dict(each) for each in self._drawn_at_start]

    def last_uses(self, count: int) -> list[States]:
        return list(self._noted)[-count:] if self._noted and count else []

    def begin(self) -> None:
        """Right after a step."""
        if self._noted is None:
            length = min(max(self._uses_at_start, 1), _MAX_USES)
            self._noted = collections.deque([self._generators.states()] * length, length)

    def note_use(self) -> None:
        if self._noted is not None:
            self._noted.append(self._generators.states())

    def note_own_save(self) -> None:
        """A restarted script will not repeat what was drawn on the way here, as by a validation."""
        if self._noted:
            self._noted[-1] = self._generators.states()

    def _stretches(self, now: States) -> list[tuple[States, States]]:
        """The states at each use that is noted, and at the next one or now."""
        return list(itertools.pairwise([*(self._noted or ()), now]))

    def keep_draws(self, *, only_as_at_start: bool) -> None:
        """At a step that may be the first of an epoch."""
        if only_as_at_start and not any(self._drawn_at_start):
            return
        stretches = self._stretches(self._generators.states())
        kept = zip(self._drawn_earlier, self._drawn_at_start, stretches, strict=False)
        for earlier, at_start, (before, after) in kept:
            names = at_start if only_as_at_start else before
            earlier.update(drawn_from({name: before[name] for name in names}, after))

    def end(self) -> None:
        self._noted = None

    def before_loop(self, at_pass: States | None) -> States:
        """At `resume()`, those that the script drew from before it first used its state.

        That is a one-time draw such as a split, unless the loop draws its batches ahead. Then it
        draws after its last use, where its first turn did not.
        """
        if at_pass is None or not (self._before_loop and self._noted and self._drawn_at_start):
            return self._before_loop
        ahead = drawn_from(self._noted[-1], at_pass).keys() - self._drawn_at_start[-1].keys()
        return {name: state for name, state in self._before_loop.items() if name not in ahead}

    def to_save(self, now: States) -> list[States]:
        if not self._noted:
            return [now]
        trail = list(self._noted)
        if any(self._drawn_earlier):
            kept = zip(self._drawn_earlier, self._stretches(now), strict=False)
            for index, (earlier, (before, after)) in enumerate(kept):
                drawn = drawn_from({name: before[name] for name in earlier}, after)
                trail[index] = before | earlier | drawn
        return trail
