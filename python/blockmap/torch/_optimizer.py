"""The wrapper that a script sees."""

from __future__ import annotations

import types
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch.optim import Optimizer

from .._errors import BadInput
from .._job.member import Member
from ._replica import TorchReplica


class _StateOnPservers(dict[Any, Any]):
    """An optimizer's `state`. It is empty but while a `state_dict` is made or loaded."""

    def __init__(self, replica: TorchReplica, optimizers: list[Optimizer]) -> None:
        self.replica, self._optimizers = replica, optimizers

    def __missing__(self, _: Any) -> Any:
        raise BadInput("the pservers hold this optimizer's state; use state_dict() to reach it")

    def clear(self) -> None:
        self.replica.write_state(self._optimizers)


class DistributedOptimizer(Member, Optimizer):
    """Moves the work and the state of one or more optimizers to the job's pservers.

    It joins the job of `blockmap launch`, or else starts a pserver. Trainer 0's parameters become
    everyone's. `max_grad_norm` clips the combined gradient as `clip_grad_norm_` would, and
    `loss_reduction` says whether trainers' gradients are averaged or added.
    """

    _replica: TorchReplica

    def __init__(
        self,
        optimizer: Optimizer | Sequence[Optimizer],
        model: torch.nn.Module,
        *,
        max_grad_norm: float | None = None,
        loss_reduction: Literal["mean", "sum"] = "mean",
    ) -> None:
        self._inner = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        if not (
            self._inner
            and all(isinstance(each, Optimizer) for each in self._inner)
            and isinstance(model, torch.nn.Module)
        ):
            raise BadInput("give an optimizer or a list of them, and then the model")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise BadInput(f"max_grad_norm must be above 0, not {max_grad_norm!r}")
        # As when a notebook's cell is run again.
        for each in self._inner:
            if isinstance(each.state, _StateOnPservers):
                each.state = defaultdict(dict, each.state.replica.read_state(each))
        self._replica = TorchReplica(self._inner, model, max_grad_norm, loss_reduction)
        # Not the base's constructor, which would make groups of its own.
        state = _StateOnPservers(self._replica, self._inner)
        self.__setstate__({"defaults": self._inner[0].defaults, "state": state})
        for each in self._inner:
            self._take_over(each)

    def _take_over(self, inner: Optimizer) -> None:
        """A script or a scheduler may still hold it, and must not update this trainer alone."""

        def step(_: Optimizer, closure: Any = None, *, samples: int | None = None) -> Any:
            return self._step([inner], closure, samples)

        step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
        vars(inner).update(
            state=_StateOnPservers(self._replica, [inner]),
            # A GradScaler would leave the unscaling to a fused optimizer's own step.
            _step_supports_amp_scaling=False,
            step=types.MethodType(step, inner),
            state_dict=lambda: self._state_dict(inner, [inner]),
            load_state_dict=lambda state: self._load_state_dict([inner], state),
        )

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for each in self._inner for group in each.param_groups]

    def step(self, closure: Callable[[], Any] | None = None, *, samples: int | None = None) -> Any:
        """Returns once the parameters are updated.

        `samples` weighs this trainer's gradient in the mean. Give it on all trainers or on none.
        """
        return self._step(self._inner, closure, samples)

    def _step(self, optimizers: list[Optimizer], closure: Any, samples: int | None) -> Any:
        for each in optimizers:
            for before in each._optimizer_step_pre_hooks.values():
                before(each, (each,), {})
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._replica.step_optimizers(optimizers, samples)
        for each in optimizers:
            for after in each._optimizer_step_post_hooks.values():
                after(each, (each,), {})
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for each in self._inner:
            each.zero_grad(set_to_none)
        self._replica.clear_self_updating_tables()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise BadInput(
            "a group cannot be added once the optimizer is wrapped; give it all parameters at "
            "first, and freeze some with requires_grad_(False)"
        )

    def state_dict(self) -> dict[str, Any]:
        """Fetches the state from the pservers. The plain optimizer can load the result."""
        return self._state_dict(self, self._inner)

    def _state_dict(self, holder: Optimizer, optimizers: list[Optimizer]) -> dict[str, Any]:
        try:
            for each in optimizers:
                holder.state.update(self._replica.read_state(each))
            state: dict[str, Any] = Optimizer.state_dict(holder)
            return state
        finally:
            dict.clear(holder.state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """All trainers must call it. Trainer 0's state goes to the pservers."""
        self._load_state_dict(self._inner, state_dict)

    def _load_state_dict(self, optimizers: list[Optimizer], state_dict: dict[str, Any]) -> None:
        # The base's would move each tensor to its parameter's device, which may be meta.
        groups = [(each, group) for each in optimizers for group in each.param_groups]
        saved_groups = state_dict["param_groups"]
        if [len(g["params"]) for _, g in groups] != [len(g["params"]) for g in saved_groups]:
            raise BadInput("the state has other parameter groups than the optimizer")
        try:
            for (each, group), saved in zip(groups, saved_groups, strict=True):
                for tensor, key in zip(group["params"], saved["params"], strict=True):
                    each.state[tensor] = state_dict["state"].get(key, {})
            self._replica.write_state(optimizers)
        finally:
            for each in optimizers:
                dict.clear(each.state)
        for (_, group), saved in zip(groups, saved_groups, strict=True):
            group.update({key: value for key, value in saved.items() if key != "params"})

    def __getstate__(self) -> Any:
        raise BadInput("the pservers hold this optimizer's state; copy or save its state_dict()")
