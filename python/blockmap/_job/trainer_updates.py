"""What any framework needs to run an optimizer on the trainers, where pservers cannot.

All trainers have the same combined gradient, and so keep the same state. The lowest rank sends the
new values in place of a gradient.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .._errors import BadInput
from .._native import BroadcastTime, Reduction
from . import saved_state
from .place import find_place, settings
from .replica import Replica
from .served import Served
from .table import Table


def check_trainers_may_update(served: Served, reason: str, lazy_optimizers: str) -> None:
    """`lazy_optimizers` names those of the framework that can train a hashed table."""
    if isinstance(served, Table) and served.is_hashed:
        raise BadInput(
            f"only pservers can update the hashed table {served.value.name!r}, but {reason}; give "
            f"the table an optimizer of its own, or wrap it with {lazy_optimizers}"
        )
    if settings().mode == "async" and find_place().trainers > 1:
        raise BadInput(
            f"{served.value.name!r} needs an optimizer on the trainers, since {reason}; async "
            "trainers cannot share one, so use sync mode"
        )


class BaseStep:
    """One `optimizer.step()`, of which the trainers may have to work out a part themselves."""

    def __init__(self, replica: Replica, samples: int | None) -> None:
        self._replica = replica
        self._given_samples = None if samples is None else operator.index(samples)
        self._is_first = False  # Whether this trainer's results count for all.

    @property
    def _samples(self) -> int | None:
        """A closure may set them."""
        return self._replica.samples if self._given_samples is None else self._given_samples

    @property
    def _is_empty(self) -> bool:
        """Whether no trainer has a gradient to update anything with."""
        return self._samples == 0 and self._replica.previews is None

    def _combine(self) -> None:
        """Afterwards the script's gradients are the combined ones."""
        replica = self._replica
        replica.before_update()
        if replica.previews is None:
            self._is_first = self._samples != 0
        else:
            self._is_first = replica.previews.combine_for_step(self._samples) == replica.place.rank

    def _combined_loss(self, own: float) -> float:
        """An optimizer's decisions may follow the loss, and all trainers must make the same."""
        replica = self._replica
        weight = 1 if self._samples is None or not replica.is_mean else self._samples
        sums = np.array([own * weight, weight])
        replica.all_reduce("the loss of a closure", "sum", sums)
        return float(sums[0] / sums[1] if replica.is_mean else sums[0])


def share_newest_state(
    replica: Replica,
    steps: int,
    save: Callable[[], dict[str, Any]],
    restore: Callable[[dict[str, Any]], None],
) -> int:
    """A trainer that has sat steps out gets the optimizers' state of one that has not.

    This trainer's state is from after the job's `steps`. Returns that count for the newest state.
    """
    trainers, client = replica.place.trainers, replica.client
    own = steps * trainers + trainers - 1 - replica.place.rank
    best = np.array([own, -steps], "float64")
    client.all_reduce("catching up", Reduction.max, best)
    if best[0] // trainers == -best[1]:
        return steps
    if best[0] == own and any((state := save())["optimizers"]):
        client.broadcast(saved_state.pack(state, replica), BroadcastTime.next_all_reduce)
    client.all_reduce("the end of catching up", Reduction.sum, np.empty(0))
    for received in client.take_broadcasts():
        restore(saved_state.unpack(received, replica, 0))
    return int(best[0] // trainers)
