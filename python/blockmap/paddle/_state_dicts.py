"""One `state_dict` for the wrapped optimizers, wherever each part of their state is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from paddle.optimizer.lr import LRScheduler

from .._errors import BadInput
from ._replica import LayerReplica
from ._routing import Routing

_SCHEDULER, _MASTER_WEIGHTS = "LR_Scheduler", "master_weights"


def _scheduler_key(number: int) -> str:
    """Paddle's own is for the first optimizer."""
    return f"{_SCHEDULER}.{number}" if number else _SCHEDULER


def read(replica: LayerReplica, routings: Sequence[Routing]) -> dict[str, Any]:
    replica.follow_script(routings)
    state = replica.read_state(routings)
    for number, routing in enumerate(routings):
        with routing.local.as_unwrapped() as optimizer:
            # Paddle 2.6 leaves out what it has loaded and has yet to use.
            own = {**optimizer._accumulators_holder, **optimizer.state_dict()}
        if _SCHEDULER in own:
            own[_scheduler_key(number)] = own.pop(_SCHEDULER)
        if _MASTER_WEIGHTS in own:
            own[_MASTER_WEIGHTS] = state.pop(_MASTER_WEIGHTS, {}) | own[_MASTER_WEIGHTS]
        if shared := own.keys() & state.keys():
            raise BadInput(
                f"two of the optimizers have {min(shared)!r} in their state; take each one's "
                "state_dict() by itself"
            )
        state |= own
    return state


def load(replica: LayerReplica, routings: Sequence[Routing], state: Mapping[str, Any]) -> None:
    replica.follow_script(routings)
    for number, routing in enumerate(routings):
        has_scheduler = isinstance(routing.optimizer._learning_rate, LRScheduler)
        if has_scheduler and not routing.is_whole and (key := _scheduler_key(number)) not in state:
            raise BadInput(f"the optimizer has a scheduler, and the state has no {key!r}")
    replica.write_state(routings, state)
    for number, routing in enumerate(routings):
        own = {k: v for k, v in routing.local_part(state).items() if not k.startswith(_SCHEDULER)}
        if _scheduler_key(number) in state:
            own[_SCHEDULER] = state[_scheduler_key(number)]
        if routing.reasons or routing.is_whole:
            with routing.local.as_unwrapped() as optimizer:
                optimizer.set_state_dict(own)
        elif isinstance(routing.optimizer._learning_rate, LRScheduler):
            routing.optimizer._learning_rate.set_state_dict(own[_SCHEDULER])
