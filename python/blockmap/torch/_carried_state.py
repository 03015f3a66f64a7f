"""What an optimizer on the trainers has saved, made fit for a model that has changed since."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import optim

from .._job.continuation import Continuation
from .._job.description import Value
from .._job.helper_state import carried_helpers
from .._job.reordering import CannotCarryError, Reordering
from .._job.state_carrier import is_equal, part_of, state_of_group
from ._attribute_state import attributes_of
from ._carried_attributes import AttributeCarrier
from ._fresh_state import FirstStates
from ._nested import layouts_of
from ._optimizer_state import OptimizerState
from ._own_form import TorchCarrier, load_own_state
from ._served import parameters_of
from ._tensors import map_tensors

# Each element's state starts as zero, but for Adagrad's sum. Another must show its own.
_MAY_GROW = (
    *(optim.SGD, optim.ASGD, optim.Adagrad, optim.Adadelta, optim.RMSprop),
    *(optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.SparseAdam),
)


def _grown(value: Value, kept_elements: int, first: float, state: torch.Tensor) -> torch.Tensor:
    if state.dim() == 0 or len(state) * math.prod(value.shape[1:]) != kept_elements:
        return state
    state = state.to_dense()
    return torch.cat(
        [state, state.new_full((value.shape[0] - len(state), *state.shape[1:]), first)]
    )


def _carried_history(history: Mapping[str, Any], order: Reordering) -> Any:
    """Of LBFGS, whose vectors join all parameters."""

    def spread(vector: torch.Tensor) -> torch.Tensor:
        if vector.dim() == 0:
            return vector
        result = vector.new_zeros(sum(map(math.prod, order.new_shapes)))
        for old, new in order.joined_parts():
            result[new] = vector[old]
        return result

    return map_tensors(spread, history)


def _entries_of(optimizer: optim.Optimizer) -> dict[Any, Any]:
    """By the positions of parameters, beside those with a name for a key."""
    state = optimizer.state
    entries = state.local_entries() if isinstance(state, OptimizerState) else state
    tensors = parameters_of(optimizer)
    by_position = {n: entries[each] for n, each in enumerate(tensors) if each in entries}
    return by_position | {key: each for key, each in entries.items() if isinstance(key, str)}


def _groups_of(optimizer: optim.Optimizer) -> dict[int, Any]:
    return {n: group | {"params": None} for n, group in enumerate(optimizer.param_groups)}


class CarriedState:
    def __init__(
        self,
        optimizer: optim.Optimizer,
        values: Mapping[torch.Tensor, Value],
        changed: Continuation,
        first_states: FirstStates,
        *,
        has_own_form: bool,
    ) -> None:
        """`values` are those of the parameters that it trains."""
        self._optimizer, self._changed, self._first_states = optimizer, changed, first_states
        self._values = {each.name: each for each in values.values()}
        self._layouts, self._has_own_form = layouts_of(optimizer, values), has_own_form

    def of(self, saved: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """`saved` is of all the earlier optimizers. One of another class means nothing to this."""
        kind = type(self._optimizer).__name__
        found = [(each, self._orders(each)) for each in saved if each.get("class") == kind]
        state: dict[str, Any] = {"parameters": {}}
        if not (earlier := [(each, orders) for each, orders in found if orders[""].moves]):
            return state
        for each, orders in earlier:
            state["parameters"] |= self._entries(each.get("parameters", {}), orders[""])
        one, orders = earlier[0]
        shared = ("state_dict", "history", "others", "attributes", "helpers")
        for other, its in earlier[1:]:
            if not all(is_equal(one.get(key), other.get(key)) for key in shared):
                name = its[""].new_names[next(iter(its[""].moves.values()))]
                raise CannotCarryError(f"{name!r} was in another {kind}, with a state of its own")
        if "state_dict" in one and self._has_own_form:
            state["state_dict"] = self._own_state(one["state_dict"], orders)
        if "history" in one:
            state["history"] = _carried_history(one["history"], orders[""])
        if attributes := one.get("attributes"):
            fresh, fit = attributes_of(self._optimizer), AttributeCarrier(orders[""], []).attributes
            state["attributes"] = self._first_states.fitted(
                attributes_of, functools.partial(fit, attributes, fresh)
            )
        state["helpers"] = carried_helpers(
            one.get("helpers", {}), orders[""], has_own_form=self._has_own_form
        )
        state |= {"class": kind, "unsaved": one.get("unsaved", [])}
        carrier = TorchCarrier(orders[""], [])
        state["others"] = self._first_states.fitted(
            _entries_of,
            lambda first: carrier.carried(one.get("others", {}), None, first, "its state"),
        )
        return state | {"groups": {place: self._groups(place, earlier) for place in orders}}

    def _orders(self, saved: Mapping[str, Any]) -> dict[str, Reordering]:
        if "layouts" not in saved:
            raise CannotCarryError("the checkpoint lacks the order of its parameters")
        return {
            place: Reordering(before, self._layouts[place], self._changed.new_names)
            for place, before in saved["layouts"].items()
            if place in self._layouts
        }

    def _entries(self, saved: Mapping[str, Any], order: Reordering) -> dict[str, Any]:
        carrier = TorchCarrier(order, [])
        kept = {
            old: (self._values[self._changed.new_names[name]], saved[name])
            for old, name in enumerate(order.old_names)
            if name is not None and name in saved and old in order.moves
        }
        if type(self._optimizer) in _MAY_GROW:
            return {value.name: self._stock_entry(value, entry) for value, entry in kept.values()}
        entries: dict[str, Any] = self._first_states.fitted(
            _entries_of,
            lambda first: {
                value.name: carrier.of_parameter(old, entry, first.get(order.moves[old]))
                for old, (value, entry) in kept.items()
            },
        )
        return entries

    def _stock_entry(self, value: Value, entry: Any) -> Any:
        if self._changed.is_kept_whole(value):
            return entry
        first = self._optimizer.defaults.get("initial_accumulator_value", 0)
        kept_elements = self._changed.kept_elements(value.name)
        return map_tensors(functools.partial(_grown, value, kept_elements, first), entry)

    def _own_state(self, saved: Mapping[str, Any], orders: Mapping[str, Reordering]) -> Any:
        optimizer, read = self._optimizer, type(self._optimizer).state_dict
        carrier, fresh = TorchCarrier(orders[""], list(orders.values())), read(optimizer)
        state = self._first_states.fitted(
            read, lambda first: carrier.carried(saved, fresh, first, "state_dict()")
        )
        try:
            load_own_state(optimizer, copy.deepcopy(state))
        except Exception as error:  # The script's own code may fail in any way.
            raise CannotCarryError(
                f"{orders[''].first_change()}, and its load_state_dict() raises {error!r}"
            ) from error
        return state

    def _groups(
        self, place: str, earlier: Sequence[tuple[Mapping[str, Any], Mapping[str, Reordering]]]
    ) -> list[Any]:
        """The earlier optimizers' groups count as those of one."""
        having = [each for each, orders in earlier if place in orders]
        before = [group for each in having for group in each["layouts"][place]]
        saved = [group for each in having for group in each["groups"].get(place, ())]
        order = Reordering(before, self._layouts[place], self._changed.new_names)
        if len(saved) != len(before):  # It made this nested optimizer after it was wrapped.
            return []
        states = [state_of_group(order, n, saved) or {} for n in range(len(order.now))]
        if not any(order.old_names) and len(saved) == len(states):
            states = saved  # Its parameters are tensors of its own.
        carrier = TorchCarrier(order, [])
        groups: list[Any] = self._first_states.fitted(
            _groups_of,
            lambda first: [
                carrier.carried(each, None, part_of(first, n), f"param_groups[{n}]")
                for n, each in enumerate(states)
            ],
        )
        return groups
