"""The random generators that a script draws from, saved and restored together."""

from __future__ import annotations

import ctypes
import hashlib
import random
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

_MT19937_WORDS = 625  # With its position among them.
_MT19937_BYTES = 4 * _MT19937_WORDS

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


class _GlobalStates:
    """Resume points ask several times in each step, and most scripts do not draw in between. A
    state that is unchanged is the same object, and so is pickled once."""

    def __init__(self) -> None:
        self._python: Any = None
        self._python_bytes = b""
        self._numpy: Any = None
        self._numpy_bytes = b""

    def of_python(self) -> Any:
        """Its own call makes 625 numbers, so the generator's memory tells whether that is due."""
        own = vars(random)["_inst"]
        now = ctypes.string_at(id(own) + object.__basicsize__, _MT19937_BYTES)
        if now != self._python_bytes or own.gauss_next != self._python[2]:
            self._python, self._python_bytes = own.getstate(), now
        return self._python

    def of_numpy(self) -> Any:
        """NumPy's own call is slow. A spare normal number is drawn without a change of the bits."""
        if not _has_numpy_random():
            return None
        bits: Any = np.random.mtrand._rand._bit_generator
        is_plain = type(bits) is np.random.MT19937
        now = ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES) if is_plain else b""
        if not now or now != self._numpy_bytes or self._numpy[3]:
            self._numpy, self._numpy_bytes = np.random.get_state(), now
        return self._numpy

    def set_numpy(self, state: Any) -> None:
        np.random.set_state(state)
        self._numpy_bytes = b""


def _seed_numpy(number: int) -> None:
    if _has_numpy_random():
        np.random.seed(number % 2**32)


def _of_bits(bits: np.random.BitGenerator) -> Generator:
    def set_state(state: Any) -> None:
        bits.state = state

    return Generator(lambda: bits.state, set_state, lambda n: set_state(type(bits)(n).state))


def as_generator(value: Any) -> Generator | None:
    """Knows those of Python, NumPy and PyTorch."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Generator(value.getstate, value.setstate, value.seed)
    if _has_numpy_random() and isinstance(value, np.random.Generator):
        return _of_bits(value.bit_generator)
    if _has_numpy_random() and isinstance(value, np.random.RandomState):
        return Generator(value.get_state, value.set_state, lambda n: value.seed(n % 2**32))
    if all(hasattr(type(value), name) for name in ("get_state", "set_state", "manual_seed")):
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


def is_same_state(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        pairs = ((first[key], second[key]) for key in first)
        return first.keys() == second.keys() and all(is_same_state(*each) for each in pairs)
    # A longer one has only the words of Python's generator.
    if isinstance(first, list | tuple) and len(first) == len(second) < _MT19937_WORDS:
        return all(map(is_same_state, first, second))
    return bool(np.array_equal(first, second) if hasattr(first, "shape") else first == second)


def drawn_from(before: States, after: States) -> States:
    """Those of `before` whose generators have moved since."""
    known = ((name, state) for name, state in before.items() if state is not None)
    return {name: state for name, state in known if not is_same_state(state, after[name])}


class Generators:
    def __init__(self, framework: Generator) -> None:
        states = _GlobalStates()
        self._named = {
            "framework": framework,
            "python": Generator(states.of_python, random.setstate, random.seed),
            "numpy": Generator(states.of_numpy, states.set_numpy, _seed_numpy),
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
