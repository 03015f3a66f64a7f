"""What a checkpoint keeps of a model and its optimizers, beside tensors that the plan names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._job import saved_state
from .._job.continuation import Continuation
from ._routing import Routing
from ._schedulers import Schedulers


class LoopState:
    def __init__(
        self, model: torch.nn.Module, routings: Sequence[Routing], framework: saved_state.Tensors
    ) -> None:
        self._model, self._routings, self._framework = model, routings, framework
        self._schedulers = Schedulers([each.optimizer for each in routings])
        self._with_extra_state = {
            name: module
            for name, module in model.named_modules()
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state
        }

    def _options_of(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """One that a checkpoint cannot hold, such as a function, is taken to be a constant."""
        return {
            key: value
            for key, value in group.items()
            if key not in ("params", "param_names") and saved_state.can_hold(value, self._framework)
        }

    def extra_states(self) -> dict[str, Any]:
        return {name: each.get_extra_state() for name, each in self._with_extra_state.items()}

    def local_state(self) -> list[dict[str, Any]]:
        return [each.local.to_save() for each in self._routings]

    def restore_local_state(self, saved: Sequence[Mapping[str, Any]]) -> None:
        for routing, state in zip(self._routings, saved, strict=False):
            routing.restore_local_state(state)

    def _local_groups(self) -> list[dict[str, Any]]:
        whole = (each.optimizer for each in self._routings if each.local.is_whole)
        return [group for optimizer in whole for group in optimizer.param_groups]

    def local_options(self) -> list[dict[str, Any]]:
        """Some optimizers keep a part of their state there, such as a count of steps."""
        return list(map(self._options_of, self._local_groups()))

    def restore_local_options(self, saved: Sequence[Mapping[str, Any]]) -> None:
        for group, options in zip(self._local_groups(), saved, strict=False):
            group.update(options)

    def to_save(self) -> dict[str, Any]:
        routings = self._routings
        return {
            "groups": [self._options_of(g.options) for each in routings for g in each.groups],
            "added_groups": [
                [self._options_of(g) | {"params": g["params"]} for g in each.added_groups()]
                for each in routings
            ],
            "optimizers": self.local_state(),
            "extra": self.extra_states(),
            "schedulers": self._schedulers.states(self._framework),
        }

    def restore_model(self, saved: Mapping[str, Any], changed: Continuation | None) -> None:
        """What belongs with the weights, and so also goes to a job that continues from them."""
        extras = saved.get("extra", {})
        for name, extra in (changed.by_new_names(extras) if changed else extras).items():
            if name in self._with_extra_state:
                self._with_extra_state[name].set_extra_state(extra)
        states = saved.get("optimizers", ())
        if changed is not None:
            states = [each.carried_over(states, changed) for each in self._routings]
        self.restore_local_state(states)

    def restore_loop(self, saved: Mapping[str, Any]) -> None:
        groups = [group for each in self._routings for group in each.groups]
        for group, options in zip(groups, saved["groups"], strict=True):
            group.options.update(options)
        parameters = dict(self._model.named_parameters())
        for routing, added in zip(self._routings, saved.get("added_groups", ()), strict=False):
            for number, group in enumerate(added):
                tensors = [parameters[name] for name in group["params"]]
                routing.restore_added_group(number, group | {"params": tensors})
        self._schedulers.restore(saved.get("schedulers", {}))
