"""A hashed table in NumPy, as docs/tables.md describes it."""

from collections import Counter

import numpy as np

KEYS = np.append(
    [0, -1, -(2**63), 2**63 - 1], np.random.default_rng(0).integers(-(2**63), 2**63, 36)
)


def by_key(tensors, name):
    """A copy with that table in the order of its keys."""
    order = np.argsort(tensors[f"{name}@keys"])
    return {**tensors, **{each: tensors[each][order] for each in (name, f"{name}@keys")}}


class KeyedTable:
    """`settings` are those of a table configuration, with a constant initializer."""

    def __init__(self, width, settings):
        self._settings = settings
        self._first = np.full(width, float(settings["initializer"][1]))
        self._admit_after = settings.get("admit_after", 1)
        self._sightings, self._steps, self._state = Counter(), 0, {}
        self.rows = {}

    def look_up(self, keys):
        absent = self._first * (self._admit_after == 1)
        return np.array([self.rows.get(key, absent) for key in keys.tolist()])

    def step(self, keys, gradients):
        self._steps += 1
        update = getattr(self, f"_{self._settings['optimizer']}")
        for key in set(keys.tolist()):
            self._sightings[key] += 1
            if self._sightings[key] >= self._admit_after:
                row, state = self.rows.get(key, self._first), self._state.setdefault(key, {})
                row = update(
                    row, gradients[keys == key].sum(0), self._settings["learning_rate"], state
                )
                self.rows[key] = np.clip(row, *self._settings.get("bounds", (-np.inf, np.inf)))

    def tensors(self, name):
        keys = sorted(self.rows)
        return {f"{name}@keys": np.array(keys), name: np.array([self.rows[k] for k in keys], "f")}

    def _sgd(self, row, gradient, rate, _):
        return row - rate * gradient

    def _adagrad(self, row, gradient, rate, state, pooled=lambda squares: squares):
        before = state.get("sum", self._settings.get("initial_accumulator", 0))
        state["sum"] = before + pooled(gradient**2)
        return row - rate * gradient / (np.sqrt(state["sum"]) + self._settings.get("epsilon", 1e-6))

    def _rowwise_adagrad(self, *arguments):
        return self._adagrad(*arguments, np.mean)

    def _adam(self, row, gradient, rate, state):
        first, second = self._settings.get("beta1", 0.9), self._settings.get("beta2", 0.999)
        state["mean"] = first * state.get("mean", 0) + (1 - first) * gradient
        state["square"] = second * state.get("square", 0) + (1 - second) * gradient**2
        mean = state["mean"] / (1 - first**self._steps)
        square = state["square"] / (1 - second**self._steps)
        return row - rate * mean / (np.sqrt(square) + self._settings.get("epsilon", 1e-8))

    def _ftrl(self, row, gradient, rate, state):
        l1, l2 = self._settings.get("l1", 0), self._settings.get("l2", 0)
        before = state.get("sum", self._settings.get("initial_accumulator", 0.1))
        after = state["sum"] = before + gradient**2
        pull = (np.sqrt(after) - np.sqrt(before)) / rate * row
        linear = state["linear"] = state.get("linear", 0) + gradient - pull
        shrunk = (l1 * np.sign(linear) - linear) / (np.sqrt(after) / rate + 2 * l2)
        return np.where(abs(linear) > l1, shrunk, 0)


def assert_same_model(got, want, name):
    """The same keys exactly, which a tolerance on numbers of 19 digits would not show."""
    got = by_key(got, name)
    assert got[f"{name}@keys"].tolist() == want[f"{name}@keys"].tolist()
    for each in want.keys() - {f"{name}@keys"}:
        np.testing.assert_allclose(got[each], want[each], 1e-4, 1e-5, err_msg=each)
