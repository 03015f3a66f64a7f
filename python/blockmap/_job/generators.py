"""The random generators that a script draws from, saved and restored together."""

from __future__ import annotations

import hashlib
import random
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

States = dict[str, Any]
"""The state of each generator, by its name."""


class Generator(NamedTuple):
    get_state: Callable[[], Any]
    """Gives None if the generator cannot tell its state."""
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]


def _has_numpy_random() -> bool:
    """NumPy loads it when first used. We must not be the first, since loading it after Paddle 2.6
    can crash on Paddle's own copy of zlib."""
    return "numpy.random" in sys.modules


def _numpy_state() -> Any:
    return np.random.get_state() if _has_numpy_random() else None


def _set_numpy_state(state: Any) -> None:
    np.random.set_state(state)


def _seed_numpy(number: int) -> None:
    if _has_numpy_random():
        np.random.seed(number % 2**32)


def _of_bits(bits: np.random.BitGenerator) -> Generator:
    def set_state(state: Any) -> None:
        bits.state = state

    return Generator(lambda: bits.state, set_state, lambda n: set_state(type(bits)(n).state))


def as_generator(value: Any) -> Generator | None:
    """Knows those of Python, NumPy and PyTorch."""
    if isinstance(value, random.Random):
        return Generator(value.getstate, value.setstate, value.seed)
    if _has_numpy_random() and isinstance(value, np.random.Generator):
        return _of_bits(value.bit_generator)
    if _has_numpy_random() and isinstance(value, np.random.RandomState):
        return Generator(value.get_state, value.set_state, lambda n: value.seed(n % 2**32))
    if all(hasattr(value, name) for name in ("get_state", "set_state", "manual_seed")):
        return Generator(value.get_state, value.set_state, value.manual_seed)
    return None


def _plain(state: Any) -> Any:
    if isinstance(state, Mapping):
        return [(key, _plain(item)) for key, item in state.items()]
    if isinstance(state, list | tuple):
        return [_plain(item) for item in state]
    return state.tolist() if hasattr(state, "tolist") else state


def digest(states: Any) -> int:
    """63 bits that are equal for equal states, in any process."""
    text = repr(_plain(states)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little") >> 1


class Generators:
    def __init__(self, framework: Generator) -> None:
        self._named = {
            "framework": framework,
            "python": Generator(random.getstate, random.setstate, random.seed),
            "numpy": Generator(_numpy_state, _set_numpy_state, _seed_numpy),
        }

    def add(self, name: str, generator: Generator) -> None:
        self._named[name] = generator

    def states(self) -> States:
        return {name: each.get_state() for name, each in self._named.items()}

    def restore(self, states: States) -> None:
        for name, each in self._named.items():
            if states.get(name) is not None:
                each.set_state(states[name])

    def branch(self, states: States, steps: int) -> None:
        """Starts new streams, for a trainer that has no saved ones of its own.

        The script's own seeding goes into them. So trainers that seed by rank stay apart, and
        those that seed alike, to share one order of the data, stay together.
        """
        for name, each in self._named.items():
            if name in states:
                each.seed(digest([states[name], each.get_state(), steps]))
