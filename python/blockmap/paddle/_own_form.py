"""Fits the state that an optimizer keeps outside its accumulators to a changed model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import paddle

from .._job.reordering import CannotCarryError, Reordering
from .._job.state_carrier import StateCarrier, state_of_group
from ._local_state import parameter_in

_LOST = ""  # In place of the name of a parameter that the model no longer has.
_OF_GROUPS = ("group {}", "grad_clip of group {}")
_OF_PARAMETERS = ("options of {}", "regularizer of {}")
_HISTORY = ("d", "old_yk", "old_sk", "prev_flat_grad")


def _renamed(state: Any, new_names: Mapping[str, str]) -> Any:
    """What is kept under a lost parameter is dropped."""
    if (name := parameter_in(state)) is not None:
        return (*state[:2], new_names.get(name, _LOST))
    if isinstance(state, Mapping):
        pairs = ((_renamed(key, new_names), each) for key, each in state.items())
        return {k: _renamed(each, new_names) for k, each in pairs if parameter_in(k) != _LOST}
    if isinstance(state, list | tuple | set):
        return type(state)(_renamed(each, new_names) for each in state)
    return state


def _refers_to_lost(state: Any) -> bool:
    if parameter_in(state) is None and isinstance(state, Mapping | list | tuple | set):
        return any(map(_refers_to_lost, state.items() if isinstance(state, Mapping) else state))
    return parameter_in(state) == _LOST


class PaddleCarrier(StateCarrier):
    """A key stands for a parameter if it is that, its id, or starts with Paddle's name for it."""

    def __init__(
        self, saved: Mapping[str, Any], fresh: Mapping[str, Any], new_names: Mapping[str, str]
    ) -> None:
        """`saved` and `fresh` are what `LocalState` gives."""
        super().__init__(Reordering(saved["layout"], fresh["layout"], new_names))
        self._saved, self._fresh, self._new_names = saved, fresh, new_names
        self._positions = {self.order.new_names[new]: old for old, new in self.order.moves.items()}
        self._old_keys = [saved["tensor_names"].get(name) for name in self.order.old_names]

    def _owner(self, key: Any, state: Any, path: str) -> int | None:
        if not isinstance(key, str):
            return self._positions.get(parameter_in(key) or _LOST)
        starts = enumerate(self._old_keys)
        fitting = [(len(k), old) for old, k in starts if k and f"{key}_".startswith(f"{k}_")]
        return max(fitting)[1] if fitting else None

    def _new_key(self, key: Any, old: int, new: int) -> Any:
        if not isinstance(key, str):
            return key
        start = self._fresh["tensor_names"][self.order.new_names[new]]
        return start + key.removeprefix(self._old_keys[old])

    def _overlaid(self, saved: Any, first: Any) -> Any:
        if not isinstance(first, paddle.Tensor):
            return None
        merged = first.detach().astype(saved.dtype).clone()
        merged[tuple(slice(0, size) for size in saved.shape)] = saved
        return merged

    def carried(self, saved: Any, fresh: Any, first: Any, path: str) -> Any:
        if parameter_in(saved) is not None:
            return saved
        if isinstance(saved, list | tuple | set) and saved and None not in map(parameter_in, saved):
            return self._carried_choice(saved, fresh or ())
        return super().carried(saved, fresh, first, path)

    def _carried_choice(self, saved: Any, fresh: Any) -> Any:
        """Of parameters. If the optimizer has not changed it, it keeps the script's order."""
        choice = [each for each in saved if parameter_in(each) != _LOST]
        choice += [each for each in fresh if parameter_in(each) in self.order.gained]
        is_scripts = not self.order.keeps_positions and set(choice) == set(fresh)
        return type(saved)(fresh if is_scripts else choice)

    def attributes(self, first: Mapping[str, Any], *, is_lbfgs: bool) -> dict[str, Any]:
        """By their owners. `first` is the state with which the optimizer begins."""
        order, saved = self.order, _renamed(self._saved["attributes"], self._new_names)
        history = saved.get("optimizer", {}).pop("state", None) if is_lbfgs else None
        fresh, first = self._fresh["attributes"], first["attributes"]
        shared = {owner: saved.get(owner) for owner in ("optimizer", "grad_clip", "regularizer")}
        for owner in _OF_GROUPS:
            earlier = [saved.get(owner.format(n)) for n in range(len(order.before))]
            for n in range(len(order.now)):
                shared[owner.format(n)] = state_of_group(order, n, earlier)
        result = {
            owner: self.carried(each, fresh.get(owner), first.get(owner), f"vars({owner})")
            for owner, each in shared.items()
            if each
        }
        for owner in _OF_PARAMETERS:
            for old, new in order.moves.items():
                if each := saved.get(owner.format(order.old_names[old])):
                    key = owner.format(order.new_names[new])
                    result[key] = self.of_parameter(old, each, first.get(key))
        if history:
            result.setdefault("optimizer", {})["state"] = self._carried_history(history)
        if _refers_to_lost(result):
            raise CannotCarryError(f"it refers to a parameter, and {order.first_change()}")
        return result

    def _carried_history(self, history: Mapping[str, Any]) -> dict[str, Any]:
        """Of LBFGS, whose vectors join all parameters of its last group."""
        order = Reordering(self.order.before[-1:], self.order.now[-1:], self._new_names)

        def spread(vector: Any) -> Any:
            if not isinstance(vector, paddle.Tensor):
                return vector and list(map(spread, vector))
            result = paddle.zeros([sum(map(math.prod, order.new_shapes))], vector.dtype)
            for old, new in order.joined_parts():
                result[new] = vector[old]
            return result

        return {key: spread(each) if key in _HISTORY else each for key, each in history.items()}

    def state_dict(self, first: Mapping[str, Any]) -> Any:
        """Without the accumulators and master weights, which are carried over by themselves."""
        if (saved := self._saved["state_dict"]) is None:
            return None
        known = {*self._saved["accumulator_names"], "master_weights"}
        rest = {key: each for key, each in saved.items() if key not in known}
        return self.carried(rest, self._fresh["state_dict"], first["state_dict"], "state_dict()")

    def own_parameters(self) -> Any:
        """Nothing says how a nested optimizer's own tensors come from the model's parameters."""
        saved, fresh = self._saved.get("own_parameters", {}), self._fresh["own_parameters"]
        fits = [each.shape for each in saved.values()] == [each.shape for each in fresh.values()]
        if saved and not (self.order.is_same and fits):
            raise self._unknown_form("the state of its nested optimizer")
        return saved

    def loaded(self) -> Any:
        """What the script had loaded for accumulators that Paddle was yet to make.

        While there is any, Paddle wants it for every accumulator that it makes.
        """
        loaded = self._saved["loaded"]
        if self.order.is_same:
            return self.carried(loaded, None, None, "what it had loaded")
        if any(self._owner(key, loaded, "") in self.order.moves for key in loaded):
            raise self._unknown_form("what it had loaded and not yet used")
        return {}
