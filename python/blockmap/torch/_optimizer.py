"""The wrapper that a script sees."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch.optim import Optimizer

from .._errors import BadInput
from .._job.member import Member
from .._job.session import Session
from . import _state_dicts
from ._earlier_job import check_goes_on_from_model, end_earlier_job
from ._optimizer_state import JoinedState, OptimizerState
from ._replica import TorchReplica
from ._served import check_are_in_model
from ._step_parts import first_part_of, last_part_of
from ._torchrec_optimizers import without_wrappers, wrappers_in


def _retire(state: OptimizerState) -> dict[Any, Any]:
    try:
        return state.retire()
    except BadInput:
        if Session.current is not None:
            raise
        raise BadInput(
            "this optimizer cannot be wrapped again, since its state was on the pservers of a job "
            "that is over; wrap it again without close(), which keeps that state, or make a new one"
        ) from None


class DistributedOptimizer(Member, Optimizer):
    """Moves the work and the state of one or more optimizers to the job's pservers.

    It joins the job that a launcher has started, or else starts a pserver. Trainer 0's parameters
    become everyone's. `max_grad_norm` clips the combined gradient as `clip_grad_norm_` would, and
    `loss_reduction` says whether trainers' gradients are averaged or added. Without
    `broadcast_buffers`, each trainer keeps buffers of its own.
    """

    _replica: TorchReplica

    def __init__(
        self,
        optimizer: Optimizer | Sequence[Optimizer],
        model: torch.nn.Module,
        *,
        max_grad_norm: float | None = None,
        loss_reduction: Literal["mean", "sum"] = "mean",
        broadcast_buffers: bool = True,
    ) -> None:
        given = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        self._inner = [inner for each in given for inner in without_wrappers(each)]
        if not (self._inner and isinstance(model, torch.nn.Module)):
            raise BadInput("give an optimizer or a list of them, and then the model")
        if others := [each for each in self._inner if not isinstance(each, Optimizer)]:
            raise BadInput(
                f"{type(others[0]).__name__} is not a torch.optim.Optimizer; if it wraps one, give "
                "it the DistributedOptimizer of that one"
            )
        if any(isinstance(each, Member) for each in self._inner):
            raise BadInput("the optimizer is wrapped already")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise BadInput(f"max_grad_norm must be above 0, not {max_grad_norm!r}")
        is_trained = end_earlier_job(self._inner, model)
        for each in self._inner:
            if isinstance(each.state, OptimizerState):
                each.state = _retire(each.state)
        self._replica = TorchReplica(
            self._inner,
            model,
            max_grad_norm=max_grad_norm,
            loss_reduction=loss_reduction,
            broadcast_buffers=broadcast_buffers,
        )
        if is_trained:
            check_goes_on_from_model(self._replica)
        # Not the base's constructor, which would make groups of its own.
        self.__setstate__({"defaults": getattr(self._inner[0], "defaults", {})})
        for each in self._inner:
            self._take_over(each)
        for wrapper in (wrapper for each in given for wrapper in wrappers_in(each)):
            self._take_over_state_dict(wrapper, without_wrappers(wrapper))

    def _take_over(self, inner: Optimizer) -> None:
        """A script or a scheduler may still hold it, and must not update this trainer alone."""

        def step(_: Optimizer, closure: Any = None, *, samples: int | None = None) -> Any:
            if self._replica.routings[id(inner)].local.is_stepping:  # The last part has called it.
                return type(inner).step(inner, *([] if closure is None else [closure]))
            return self._step([inner], closure, samples)

        step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
        vars(inner).update(
            # A GradScaler would leave the unscaling to a fused optimizer's own step.
            _step_supports_amp_scaling=False,
            step=types.MethodType(step, inner),
            add_param_group=lambda param_group: self._add_param_group(inner, param_group),
        )
        self._take_over_state_dict(inner, [inner])
        if self._replica.routings[id(inner)].local.is_whole:
            if name := first_part_of(inner):
                vars(inner)[name] = functools.partial(self._begin_step_with, inner, name)
            if name := last_part_of(inner):
                vars(inner)[name] = functools.partial(self._end_step_with, inner, name)

    def _begin_step_with(self, inner: Optimizer, name: str, *arguments: Any, **options: Any) -> Any:
        self._replica.routings[id(inner)].local.begin_step()
        return getattr(type(inner), name)(inner, *arguments, **options)

    def _end_step_with(self, inner: Optimizer, name: str, *arguments: Any, **options: Any) -> Any:
        last_part = functools.partial(getattr(type(inner), name), inner, *arguments, **options)
        local = self._replica.routings[id(inner)].local
        if local.is_stepping:
            return last_part()
        with local.stepping_by(last_part):
            return self._step([inner], None, None)

    def _take_over_state_dict(self, holder: Optimizer, inner: list[Optimizer]) -> None:
        replica = self._replica
        vars(holder).update(
            state_dict=lambda: _state_dicts.read(replica, inner),
            load_state_dict=lambda state_dict: _state_dicts.load(replica, inner, state_dict),
        )

    def __getattr__(self, name: str) -> Any:
        """An optimizer's own methods, such as the `train` and `eval` of a schedule-free one."""
        inner = vars(self).get("_inner", ())
        if name.startswith("_") or len(inner) != 1:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(inner[0], name)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        if len(self._inner) == 1:
            return self._inner[0].param_groups  # type: ignore[no-any-return]
        return [group for each in self._inner for group in each.param_groups]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._only_inner("param_groups").param_groups = groups

    @property
    def state(self) -> Any:
        for each in self._inner:
            self._replica.routings[id(each)].state()
        return self._inner[0].state if len(self._inner) == 1 else JoinedState(self._inner)

    @state.setter
    def state(self, entries: Any) -> None:
        if entries is not self.state:
            entries = dict(entries)
            self.state.clear()
            for key, entry in entries.items():
                self.state[key] = entry

    def _only_inner(self, what: str) -> Optimizer:
        if len(self._inner) > 1:
            raise BadInput(f"several optimizers are wrapped; use {what} of the one that you mean")
        return self._inner[0]

    @property
    def grad_norm(self) -> float | None:
        """With `max_grad_norm`: the norm of the last step's gradient, before it was clipped."""
        return self._replica.grad_norm

    def set_samples(self, samples: int) -> None:
        """Says what `step(samples=...)` would, in time for a look at the combined gradient."""
        self._replica.set_samples(samples)

    def step(self, closure: Callable[[], Any] | None = None, *, samples: int | None = None) -> Any:
        """Returns once the parameters are updated.

        `samples` weighs this trainer's gradient in the mean. Give it on all trainers or on none.
        """
        return self._step(self._inner, closure, samples)

    def _step(self, optimizers: list[Optimizer], closure: Any, samples: int | None) -> Any:
        for each in optimizers:
            for before in getattr(each, "_optimizer_step_pre_hooks", {}).values():
                before(each, (each,), {})
        loss = self._replica.step_optimizers(optimizers, closure, samples)
        for each in optimizers:
            for after in getattr(each, "_optimizer_step_post_hooks", {}).values():
                after(each, (each,), {})
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for each in self._inner:
            # An optimizer's own method need not have the argument.
            each.zero_grad() if set_to_none else each.zero_grad(set_to_none)
        self._replica.clear_loose_tables()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._add_param_group(self._only_inner("add_param_group()"), param_group)

    def _add_param_group(self, inner: Optimizer, group: dict[str, Any]) -> None:
        given = group["params"]
        group["params"] = given = [given] if isinstance(given, torch.Tensor) else list(given)
        tensors = [each[1] if isinstance(each, tuple) else each for each in given]
        check_are_in_model(self._replica.model, iter(tensors))
        routing = self._replica.routings[id(inner)]
        if not routing.take_restored_group(tensors):
            type(inner).add_param_group(inner, group)
        self._replica.follow_script([routing])

    def state_dict(self) -> dict[str, Any]:
        """Fetches the state from the pservers. The plain optimizer can load the result."""
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        state = _state_dicts.read(self._replica, self._inner)
        for after in self._optimizer_state_dict_post_hooks.values():
            state = after(self, state) or state
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """All trainers must call it. Trainer 0's state goes to the pservers."""
        state_dict = dict(state_dict)
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = before(self, state_dict) or state_dict
        _state_dicts.load(self._replica, self._inner, state_dict)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __getstate__(self) -> Any:
        raise BadInput("the pservers hold this optimizer's state; copy or save its state_dict()")
