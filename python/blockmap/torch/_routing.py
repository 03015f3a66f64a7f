"""Where each of an optimizer's parameters is updated: on the pservers, or on the trainers.

The plan is made once, so whatever the script changes later and the plan cannot follow moves to the
trainers with its state. That is a group that it adds, or an option such as `eps`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from .._errors import BadInput
from .._job.continuation import Continuation
from .._job.description import Description, Value
from .._job.replica import Replica, Writes
from .._job.trainer_updates import check_trainers_may_update
from ._local_optimizer import LocalOptimizer
from ._optimizer_state import OptimizerState
from ._rules import Group, why_pservers_cannot_run
from ._served import TorchServed, parameters_of
from ._served_state import ServedState
from ._table import TorchTable
from ._tensors import HALF_TYPES, type_name
from ._traps import gradient_of

_LAZY_OPTIMIZERS = "SparseAdam, Adagrad or plain SGD"


def _has_own_optimizer(served: TorchServed | None) -> bool:
    return isinstance(served, TorchTable) and served.has_own_optimizer


class Routing:
    def __init__(
        self, optimizer: Optimizer, served: Mapping[int, TorchServed], first_number: int
    ) -> None:
        """`served` goes by the ids of parameters. Groups are numbered throughout the job."""
        self.optimizer, self._served = optimizer, served
        why_local = why_pservers_cannot_run(optimizer)
        self.local = LocalOptimizer(optimizer, is_whole=bool(why_local))
        self.groups = [
            Group(optimizer, position, first_number + position)
            for position in range(len(optimizer.param_groups))
        ]
        """Those that it had when it was wrapped."""
        self.on_pservers: dict[torch.Tensor, Group] = {}
        self.reasons: dict[TorchServed, str] = {}
        """Why the plan leaves each of these to the trainers."""
        for group in self.groups:
            for tensor in group.options["params"]:
                if (each := served.get(id(tensor))) is None or _has_own_optimizer(each):
                    continue
                reason = why_local
                if tensor.dtype in HALF_TYPES and not isinstance(each, TorchTable):
                    reason = reason or f"pservers do not compute in {type_name(tensor.dtype)}"
                if reason:
                    self.reasons[each] = reason
                    check_trainers_may_update(each, reason, _LAZY_OPTIMIZERS)
                    self.local.add(tensor, each)
                else:
                    self.on_pservers[tensor] = group
        self._values: dict[torch.Tensor, dict[str, Value]] = {}
        self._state: OptimizerState | None = None
        self._layout: list[list[int]] = []
        self._restored_groups: list[list[int]] = []
        self.members: set[TorchServed] = set()
        """All that its step moves, with the tables that have optimizers of their own."""
        self._note_members()

    def _note_members(self) -> None:
        tensors = list(parameters_of(self.optimizer))
        self._layout = [list(map(id, group["params"])) for group in self.optimizer.param_groups]
        self.members = {self._served[id(each)] for each in tensors if id(each) in self._served}
        self._unserved = [each for each in tensors if id(each) not in self._served and each.numel()]

    def planned(self) -> list[TorchServed]:
        return [self._served[id(tensor)] for tensor in self.on_pservers]

    def describe(self, program: Description, gradients: Mapping[Value, Value]) -> None:
        for tensor, group in self.on_pservers.items():
            each = self._served[id(tensor)]
            if isinstance(each, TorchTable) and each.is_hashed:
                group.check_is_lazy(each.value)
            self._values[tensor] = group.describe(program, each.value, gradients[each.value])

    def _served_states(self, replica: Replica) -> dict[torch.Tensor, ServedState]:
        return {
            tensor: ServedState(replica, self._served[id(tensor)], values, self.optimizer)
            for tensor, values in self._values.items()
        }

    def first_state(self, replica: Replica) -> Writes:
        """From the steps that the optimizer has taken alone, or from what it has loaded."""
        return {
            value: values
            for tensor, state in self._served_states(replica).items()
            for value, values in state.writes(
                self.optimizer.state.get(tensor, {}), is_complete=False
            ).items()
        }

    def take_state_over(self, replica: Replica) -> None:
        if self.local.is_whole:
            return
        served = self._served_states(replica)
        others = {key: each for key, each in self.optimizer.state.items() if key not in served}
        self.optimizer.state = self._state = OptimizerState(served, others)

    def state(self) -> OptimizerState | None:
        """The script may have put another dict in its place."""
        if self._state is None or self._state.is_retired:
            return None
        if self.optimizer.state is not self._state:
            self._state.replace(self.optimizer.state)
            self.optimizer.state = self._state
        return self._state

    def _move_to_trainers(self, tensor: torch.Tensor, reason: str) -> None:
        served = self._served[id(tensor)]
        check_trainers_may_update(served, reason, _LAZY_OPTIMIZERS)
        if tensor in self.on_pservers and (state := self.state()) is not None:
            state.make_local(tensor)
            del self.on_pservers[tensor]
        self.local.add(tensor, served)

    def follow_script(self) -> bool:
        """Call it before each step. Returns whether any parameter has another route now."""
        groups, count = self.optimizer.param_groups, len(self.on_pservers)
        has_new_groups = self._layout != [list(map(id, group["params"])) for group in groups]
        if has_new_groups:
            self._follow_new_groups()
        for group in self.groups if self.on_pservers else ():
            if reason := group.why_outgrown():
                for tensor in [t for t, its in self.on_pservers.items() if its is group]:
                    self._move_to_trainers(tensor, reason)
        for tensor in self._unserved:
            if tensor.requires_grad and gradient_of(tensor) is not None:
                raise BadInput(
                    f"the optimizer has a {type_name(tensor.dtype)} parameter that the pservers do "
                    "not hold; have it in the model, and not frozen, when the optimizer is wrapped"
                )
        return has_new_groups or count != len(self.on_pservers)

    def _follow_new_groups(self) -> None:
        if len(self.optimizer.param_groups) < len(self.groups):
            raise BadInput("a wrapped optimizer cannot lose a group; freeze its parameters instead")
        for position, group in enumerate(self.optimizer.param_groups):
            for tensor in group["params"]:
                each, planned = self._served.get(id(tensor)), self.on_pservers.get(tensor)
                if each is None or _has_own_optimizer(each) or tensor in self.local.served:
                    continue
                if planned is None or planned.position != position:
                    self._move_to_trainers(tensor, "it joined its group after the plan was made")
        self._note_members()

    def settings(self) -> dict[str, float]:
        numbers = {name: n for group in self.groups for name, n in group.settings().items()}
        for position, group in enumerate(self.optimizer.param_groups[len(self.groups) :]):
            if isinstance(rate := group.get("lr"), int | float | torch.Tensor):
                numbers[f"lr.{self.groups[0].number}+{position}"] = float(rate)
        return numbers

    def added_groups(self) -> list[dict[str, Any]]:
        """With the names of their parameters in place of those."""
        return [
            group | {"params": [self._served[id(p)].value.name for p in group["params"]]}
            for group in self.optimizer.param_groups[len(self.groups) :]
            if all(id(p) in self._served for p in group["params"])
        ]

    def carried_over(
        self, saved: Sequence[Mapping[str, Any]], changed: Continuation
    ) -> dict[str, Any]:
        on_pservers = {tensor: self._served[id(tensor)] for tensor in self.on_pservers}
        return self.local.carried_over(saved, changed, on_pservers)

    def restore_local_state(self, saved: Mapping[str, Any]) -> None:
        self.local.restore(saved)
        for tensor in [t for t in self.on_pservers if self.local.has_saved(self._served[id(t)])]:
            self._move_to_trainers(tensor, "the checkpoint has its state from the trainers")

    def restore_added_group(self, number: int, group: dict[str, Any]) -> None:
        """A resumed script may be past the place where it added the group."""
        groups = self.optimizer.param_groups
        if len(self.groups) + number < len(groups):
            groups[len(self.groups) + number].update(group)
        else:
            groups.append(group)
            self._restored_groups.append(list(map(id, group["params"])))

    def take_restored_group(self, tensors: list[torch.Tensor]) -> bool:
        """Whether these parameters' group has come back from the checkpoint already."""
        is_restored = (ids := list(map(id, tensors))) in self._restored_groups
        if is_restored:
            self._restored_groups.remove(ids)
        return is_restored
