"""Paddle's random generators."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle

from .._job.generators import Generator, digest


def _state() -> list[Any] | None:
    """None on Paddle 2.6's CPU, which tells only the generator's seed."""
    states = [state.__getstate__() for state in paddle.get_rng_state()]
    if paddle.get_device() == "cpu" and len(states[0]) < 4:
        return None
    return [(*state[:3], *(np.array(engine, "u1") for engine in state[3:])) for state in states]


def _set_state(saved: list[Any] | None) -> None:
    now = _state()
    # Another release or device may have saved it.
    if saved is None or now is None or list(map(len, saved)) != list(map(len, now)):
        return
    states = []
    for each in saved:
        states.append(paddle.base.core.GeneratorState.__new__(paddle.base.core.GeneratorState))
        states[-1].__setstate__((*each[:3], *(engine.tolist() for engine in each[3:])))
    paddle.set_rng_state(states)


def _seed(number: int) -> None:
    """With the script's own seed in it, which `_state` may be unable to tell."""
    paddle.seed(digest([number, paddle.get_rng_state()[0].current_seed()]))


GENERATOR = Generator(_state, _set_state, _seed)
