"""The schedulers of a job's optimizers, which a checkpoint keeps whether or not it is told to."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._job import saved_state
from ._instances import Instances


class Schedulers:
    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers, self._instances = optimizers, Instances(LRScheduler)

    def _find(self) -> dict[str, Any]:
        """An optimizer does not know its schedulers."""
        numbers = {id(g): n for n, each in enumerate(self._optimizers) for g in each.param_groups}
        found = [
            each
            for each in self._instances.find()
            if hasattr(each, "optimizer") and id(each.optimizer.param_groups[0]) in numbers
        ]
        parts = {id(part) for each in found for part in getattr(each, "_schedulers", ())}
        named = [
            (f"{type(each).__name__}.{numbers[id(each.optimizer.param_groups[0])]}", each)
            for each in found
            if id(each) not in parts
        ]
        # Two of one kind cannot be told apart in another process.
        counts = Counter(name for name, _ in named)
        return {name: each for name, each in named if counts[name] == 1}

    def states(self, framework: saved_state.Tensors) -> dict[str, Any]:
        """A resumed job whose scheduler is left out is refused if its rate is then another."""
        states = {name: scheduler.state_dict() for name, scheduler in self._find().items()}
        return {
            name: each for name, each in states.items() if saved_state.can_hold(each, framework)
        }

    def restore(self, states: dict[str, Any]) -> None:
        for name, scheduler in self._find().items() if states else ():
            if name in states:
                scheduler.load_state_dict(copy.deepcopy(states[name]))
