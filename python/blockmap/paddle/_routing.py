"""Where each of an optimizer's parameters is updated: on the pservers, or on the trainers.

The plan is made once, so whatever the script changes later and the plan cannot follow moves to the
trainers with its state. That is a group that it adds, or an option such as `beta1`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from .._errors import BadInput
from .._job.continuation import Continuation
from .._job.description import Description
from .._job.held import set_in_mid_step
from .._job.trainer_updates import check_trainers_may_update
from ._carried_state import carried_over
from ._local_optimizer import LocalOptimizer
from ._local_state import LocalState, set_accumulator
from ._optimizer_state import ServedState
from ._rules import Group, Update, groups_of, parameters_of, why_pservers_cannot_run
from ._served import PaddleServed
from ._table import PaddleTable

Fetch = Callable[[ServedState], Mapping[str, NDArray[Any]]]
"""Gets the accumulators from the pservers."""


class Routing:
    def __init__(
        self,
        optimizer: Any,
        served: Mapping[int, PaddleServed],
        parameters: Mapping[str, Any],
        first_number: int,
    ) -> None:
        """`served` goes by the ids of the model's `parameters`. Groups are numbered job-wide."""
        self.optimizer, self._served, self._parameters = optimizer, served, parameters
        self._updatable = {
            key
            for key, each in served.items()
            if not (isinstance(each, PaddleTable) and each.has_own_optimizer)
        }
        self._why_local = why_pservers_cannot_run(optimizer)
        self.is_whole = bool(self._why_local)
        """Whether all of it runs on the trainers."""
        self.local = LocalOptimizer(optimizer)
        self._local_state = LocalState(optimizer, parameters)
        self._state_before_step: dict[str, Any] | None = None
        self.groups = [
            Group(optimizer, position, first_number + position)
            for position in range(len(groups_of(optimizer)))
        ]
        """Those that it had when it was wrapped."""
        self.updates: dict[int, Update] = {}
        """Of the parameters that pservers update, by their ids."""
        self.members = list(map(id, parameters_of(optimizer)))
        self._awaited: set[str] = set()  # A checkpoint has them in the optimizer.
        self._restored_groups: list[list[int]] = []
        self.reasons: dict[int, str] = {}
        """Why trainers update each of the others."""
        for tensor, reason in self._find_new_reasons():
            self._move_to_trainers(tensor, reason, None)

    def _find_new_reasons(self) -> list[tuple[Any, str]]:
        found = []
        for position, group in enumerate(groups_of(self.optimizer)):
            tensors = [each for each in group["params"] if id(each) in self._updatable]
            if self._why_local or position >= len(self.groups):
                reason = self._why_local or "its group was added after the plan was made"
                reasons = dict.fromkeys(map(id, tensors), reason)
            else:
                reasons = self.groups[position].reasons_for_trainers(tensors, self.reasons)
            if new := reasons.keys() - self.reasons.keys():
                found += [(each, reasons[id(each)]) for each in tensors if id(each) in new]
        return found

    def _move_to_trainers(self, tensor: Any, reason: str, fetch: Fetch | None) -> None:
        """With `fetch`, its state comes along."""
        served = self._served[id(tensor)]
        check_trainers_may_update(served, reason, "SGD, Adagrad or Adam(lazy_mode=True)")
        if id(tensor) in self.updates and fetch is not None:
            self._bring_back(ServedState.of_update(self.updates[id(tensor)], served), fetch)
        self.updates.pop(id(tensor), None)
        self.reasons[id(tensor)] = reason
        self.local.add(tensor, served)

    def _bring_back(self, state: ServedState, fetch: Fetch) -> None:
        for kind, values in fetch(state).items():
            set_accumulator(self.optimizer, kind, state.tensor, values)

    def served_states(self) -> list[ServedState]:
        return [ServedState.of_update(v, self._served[k]) for k, v in self.updates.items()]

    def planned(self) -> dict[int, Group]:
        """By the ids of the parameters that the plan is to update."""
        return {
            id(tensor): group
            for group in self.groups
            for tensor in group.tensors
            if id(tensor) in self._updatable and id(tensor) not in self.reasons
        }

    def describe(self, program: Description) -> None:
        values = {key: self._served[key].value for key in self.planned()}
        for group in () if self.is_whole else self.groups:
            self.updates |= group.describe(program, values)

    def take_state_over(self) -> None:
        """The optimizer keeps only that of the parameters which it goes on updating itself."""
        optimizer = self.optimizer
        optimizer._accumulators_holder = self.local_part(optimizer._accumulators_holder)
        for held in optimizer._accumulators.values():
            for update in self.updates.values():
                held.pop(update.tensor.name, None)

    def hand_back(self, fetch: Fetch) -> None:
        """Leaves the optimizer as if it had never been wrapped."""
        for state in self.served_states():
            self._bring_back(state, fetch)
        self.local.undo_redirection()

    def local_part(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Of a `state_dict`, without what belongs to parameters that are updated elsewhere."""
        own = tuple(f"{each.name}_" for each in self.local.tensors.values())
        known = tuple(f"{each.name}_" for each in self._parameters.values())
        return {k: v for k, v in state.items() if k.startswith(own) or not k.startswith(known)}

    def follow_script(self, fetch: Fetch) -> bool:
        """Call it before each step. Returns whether any parameter has another route now."""
        members = list(map(id, parameters_of(self.optimizer)))
        has_new_members, self.members = members != self.members, members
        found = self._find_new_reasons()
        for tensor, reason in found:
            self._move_to_trainers(tensor, reason, fetch)
        return has_new_members or bool(found)

    def check_has_restored_members(self) -> None:
        for name in self._awaited:
            if id(self._parameters[name]) not in self.members:
                raise BadInput(
                    f"the optimizer had gained {name!r} when the checkpoint was saved; add it "
                    "again before the first step"
                )
        self._awaited = set()

    def _names_of(self, tensors: list[Any]) -> list[str]:
        return [self._served[id(each)].value.name for each in tensors if id(each) in self._served]

    @contextlib.contextmanager
    def calling_closure(self, state_before: dict[str, Any] | None) -> Iterator[None]:
        """A resume point is taken at the closure's pass, and must not have half of a step."""
        self._state_before_step = state_before
        set_in_mid_step(self.local.served.values(), is_so=True)
        try:
            yield
        finally:
            set_in_mid_step(self.local.served.values(), is_so=False)
            self._state_before_step = None

    def state_to_save(self) -> dict[str, Any]:
        if self._state_before_step is not None:
            return self._state_before_step
        if not self.reasons:
            return {}
        with self.local.as_unwrapped():
            state = self._local_state.to_save()
        if self.local.helpers is not None:
            state["helpers"] = self.local.helpers.to_save(state["state_dict"])
        names = self._names_of(list(self.local.tensors.values()))
        return {"class": type(self.optimizer).__name__, "parameters": names, "state": state}

    def carried_over(
        self, saved: Sequence[Mapping[str, Any]], changed: Continuation
    ) -> dict[str, Any]:
        return carried_over(self.local, saved, changed, self._parameters)

    def restore_state(self, saved: Mapping[str, Any]) -> None:
        """Another optimizer's state means nothing to this one, which then starts afresh."""
        if saved.get("class") != type(self.optimizer).__name__:
            return
        for name in saved["parameters"]:
            if id(tensor := self._parameters[name]) in self.updates:
                self._move_to_trainers(tensor, "the checkpoint has its state from trainers", None)
        with self.local.as_unwrapped():
            self._local_state.restore(saved["state"])
        if self.local.helpers is not None:
            self.local.helpers.restore(saved["state"].get("helpers", {}))

    def groups_to_save(self) -> dict[str, Any]:
        """What the script has added. A group with an object of its own cannot be made again."""
        first = {id(tensor) for group in self.groups for tensor in group.tensors}
        gained = [each for each in parameters_of(self.optimizer) if id(each) not in first]
        groups, defaults = [], self.optimizer._default_dict
        for group in groups_of(self.optimizer)[len(self.groups) :]:
            options = {k: v for k, v in group.items() if v is not defaults.get(k, ...)}
            del options["params"]
            if all(isinstance(each, int | float | str | None) for each in options.values()):
                groups.append(options | {"params": self._names_of(group["params"])})
        return {"gained": self._names_of(gained), "groups": groups}

    def restore_groups(self, saved: Mapping[str, Any]) -> None:
        """A resumed script may be past the place where it added them."""
        self._awaited = set(saved["gained"])
        present = set(map(id, parameters_of(self.optimizer)))
        for group in saved["groups"]:
            tensors = [self._parameters[name] for name in group["params"]]
            if present.isdisjoint(map(id, tensors)):
                self.add_group(group | {"params": tensors})
                self._restored_groups.append(list(map(id, tensors)))

    def add_group(self, group: dict[str, Any]) -> None:
        """Unless it has come back from the checkpoint already."""
        given = group["params"]
        group["params"] = [given] if id(given) in self._served else list(given)
        ids = [id(each) for each in group["params"] if id(each) in self._served]
        if ids in self._restored_groups:
            self._restored_groups.remove(ids)
        else:
            type(self.optimizer)._add_param_group(self.optimizer, group)
