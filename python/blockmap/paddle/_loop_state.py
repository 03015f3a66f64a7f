"""What a checkpoint keeps of the optimizers for the loop: their rates, and added groups."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from paddle.optimizer.lr import LRScheduler

from ._routing import Routing
from ._rules import with_nested


def _optimizers_of(routings: Sequence[Routing]) -> list[Any]:
    return [each for routing in routings for each in with_nested(routing.optimizer)]


def to_save(routings: Sequence[Routing]) -> dict[str, Any]:
    rates = [optimizer._learning_rate for optimizer in _optimizers_of(routings)]
    return {
        "rates": [each.state_dict() if isinstance(each, LRScheduler) else each for each in rates],
        "added": [each.groups_to_save() for each in routings],
    }


def restore(routings: Sequence[Routing], saved: Mapping[str, Any]) -> None:
    for optimizer, rate in zip(_optimizers_of(routings), saved["rates"], strict=True):
        # A script that has since gained or lost its scheduler keeps its own rate.
        has_scheduler = isinstance(optimizer._learning_rate, LRScheduler)
        if has_scheduler and isinstance(rate, dict):
            optimizer._learning_rate.set_state_dict(rate)
        elif not has_scheduler and not isinstance(rate, dict):
            optimizer.set_lr(rate)
    for routing, added in zip(routings, saved.get("added", ()), strict=False):
        routing.restore_groups(added)
