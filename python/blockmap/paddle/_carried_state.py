"""What an optimizer on the trainers has saved, made fit for a model that has changed since."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import paddle
from paddle.incubate import LookAhead, ModelAverage

from .._job.continuation import Continuation, carried_or_refused
from .._job.first_state import fitted_to_first_state
from .._job.helper_state import carried_helpers
from .._job.reordering import CannotCarryError
from .._job.state_carrier import is_equal
from ._fresh_state import ValuesOf, fresh_accumulators, trial_states
from ._local_optimizer import LocalOptimizer
from ._local_state import LocalState, own_parameters
from ._own_form import PaddleCarrier
from ._rules import nested_in, parameters_of


def _first_accumulators(optimizer: Any, tensor: Any, values_of: ValuesOf, saved: Any) -> Any:
    """By their kinds, as the `saved` ones of this parameter are.

    LookAhead and ModelAverage start with zeros, which would pull the new rows to zero. So those
    count as having had their first values all along.
    """
    first = fresh_accumulators(optimizer, tensor)
    if isinstance(optimizer, LookAhead):
        first["slow"] = values_of(tensor)
    elif isinstance(optimizer, ModelAverage):
        values = values_of(tensor)
        first["sum_1"] = values * int(saved["num_accumulates"].item())
        first["sum_3"] = values * int(saved["old_num_accumulates"].item())
    return first


def _joined(kind: str, states: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Each has some of the parameters. They must agree on what belongs to none."""
    for each in states[1:]:
        shared = ("attributes", "state_dict", "helpers")
        if not all(is_equal(states[0][key], each[key]) for key in shared):
            raise CannotCarryError(f"{each['kept'][0]!r} was in another {kind}, with its own state")
    return {
        **states[0],
        "nested": {},
        "master_weights": {k: v for each in states for k, v in each["master_weights"].items()},
        "accumulators": [entry for each in states for entry in each["accumulators"]],
    }


class _CarriedState:
    def __init__(
        self,
        optimizer: Any,
        parameters: Mapping[str, Any],
        new_names: Mapping[str, str],
        values_of: ValuesOf,
    ) -> None:
        self._optimizer, self._parameters = optimizer, parameters
        self._new_names, self._values_of = new_names, values_of

    def of(self, saved: Sequence[Mapping[str, Any]]) -> dict[str, Any] | None:
        """`saved` are of earlier optimizers of its class. None if they had other parameters."""
        optimizer = self._optimizer
        if any("layout" not in each for each in saved):
            raise CannotCarryError("the checkpoint lacks the order of its parameters")
        fresh = LocalState(optimizer, self._parameters).to_save()
        own = own_parameters(optimizer, self._parameters)
        parameters, new_names = (
            {**self._parameters, **own},
            {**self._new_names, **{k: k for k in own}},
        )
        carriers = [(each, PaddleCarrier(each, fresh, new_names)) for each in saved]
        states = [self._of_one(each, fresh, it) for each, it in carriers if it.order.moves]
        if not states:
            return None
        state = _joined(type(optimizer).__name__, states)
        if isinstance(optimizer, LookAhead):
            state["accumulators"] += self._new_slow_weights(state["accumulators"])
        for place, inner in nested_in(optimizer).items():
            earlier = [each["nested"][place] for each in saved if place in each["nested"]]
            carried = _CarriedState(inner, parameters, new_names, self._values_of)
            if (nested := carried.of(earlier)) is not None:
                state["nested"][place] = nested
        return state

    def _new_slow_weights(self, accumulators: Sequence[Any]) -> list[Any]:
        """LookAhead takes them from the parameters only in its first step, which is past."""
        own, having = set(map(id, parameters_of(self._optimizer))), {x[1] for x in accumulators}
        return [
            ("slow", name, False, values)
            for name, tensor in self._parameters.items()
            if id(tensor) in own and name not in having and not tensor.stop_gradient
            if (values := self._values_of(tensor)) is not None
        ]

    def _of_one(
        self, saved: Mapping[str, Any], fresh: Mapping[str, Any], carrier: PaddleCarrier
    ) -> dict[str, Any]:
        optimizer, order = self._optimizer, carrier.order
        kept = {
            order.old_names[old]: (old, order.new_names[new]) for old, new in order.moves.items()
        }
        masters, accumulators = {}, [each for each in saved["accumulators"] if each[1] in kept]
        first: dict[int, Any] = {}
        for old in order.grown:
            tensor = self._parameters[order.new_names[order.moves[old]] or ""]
            if own := {x[0]: x[-1] for x in accumulators if x[1] == order.old_names[old]}:
                first[old] = _first_accumulators(optimizer, tensor, self._values_of, own)
        for old_name in saved["master_weights"].keys() & kept.keys():
            (old, name), values = kept[old_name], saved["master_weights"][old_name]
            masters[name] = carrier.of_parameter(old, values, self._parameters[name or ""])
        for n, (kind, old_name, is_of_master, values) in enumerate(accumulators):
            old, name = kept[old_name]
            has_grown = old in first and (values.shape != [1] or kind in first[old])
            carried = carrier.grown(old, values, first[old].get(kind)) if has_grown else values
            accumulators[n] = kind, name, is_of_master, carried
        is_lbfgs = isinstance(optimizer, paddle.optimizer.LBFGS)
        attributes, state_dict = fitted_to_first_state(
            lambda it: (carrier.attributes(it, is_lbfgs=is_lbfgs), carrier.state_dict(it)),
            fresh,
            [trial_states(optimizer, self._parameters, self._values_of)],
        )
        return {
            "kept": [name for _, name in kept.values()],
            "master_weights": masters,
            "own_parameters": carrier.own_parameters(),
            "accumulators": accumulators,
            "attributes": attributes,
            "state_dict": state_dict,
            "helpers": carried_helpers(
                saved.get("helpers", {}), order, has_own_form=saved["state_dict"] is not None
            ),
            "loaded": carrier.loaded(),
        }


def carried_over(
    local: LocalOptimizer,
    saved: Sequence[Mapping[str, Any]],
    changed: Continuation,
    parameters: Mapping[str, Any],
) -> dict[str, Any]:
    """`saved` is of all the earlier routings, and `parameters` are the model's now."""
    kind, own = type(local.optimizer).__name__, set(map(id, parameters_of(local.optimizer)))
    new_names = {old: new for old, new in changed.new_names.items() if new in parameters}
    earlier, names = [], []
    for each in (each for each in saved if each.get("class") == kind):
        kept = [new_names[old] for old in each["parameters"] if old in new_names]
        if kept := [name for name in kept if id(parameters[name]) in own]:
            earlier.append(each["state"])
            names += kept

    def carry() -> dict[str, Any]:
        with local.as_unwrapped() as optimizer:
            state = _CarriedState(optimizer, parameters, new_names, local.values_of).of(earlier)
        return {} if state is None else {"class": kind, "parameters": names, "state": state}

    return carried_or_refused(local.optimizer, carry) if earlier else {}
