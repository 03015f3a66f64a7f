"""The wrapper that a script in dynamic mode sees."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import paddle
from paddle.optimizer import Optimizer
from paddle.optimizer.lr import LRScheduler

from .._errors import BadInput
from .._job.member import Member
from ._replica import LayerReplica
from ._rules import groups_of
from ._traps import gradient_of


def _schedulers(optimizers: Sequence[Any]) -> dict[str, Any]:
    """By their keys in a state. Paddle's own is for the first optimizer."""
    return {
        f"LR_Scheduler.{n}" if n else "LR_Scheduler": each._learning_rate
        for n, each in enumerate(optimizers)
        if isinstance(each._learning_rate, LRScheduler)
    }


class DistributedOptimizer(Member, Optimizer):
    """Moves the work and the state of one or more optimizers to the job's pservers.

    It joins the job of `blockmap launch`, or else starts a pserver. Trainer 0's parameters become
    everyone's. `loss_reduction` says whether trainers' gradients are averaged or added. With
    `broadcast_buffers`, statistics and persistable buffers follow trainer 0's.
    """

    _replica: LayerReplica

    def __init__(
        self,
        optimizer: Any,
        model: Any,
        *,
        loss_reduction: Literal["mean", "sum"] = "mean",
        broadcast_buffers: bool = True,
    ) -> None:
        if not paddle.in_dynamic_mode():
            raise BadInput("DistributedOptimizer is for dynamic mode; use DistributedExecutor")
        self._inner = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        if not (
            self._inner
            and all(isinstance(each, Optimizer) for each in self._inner)
            and isinstance(model, paddle.nn.Layer)
        ):
            raise BadInput("give an optimizer or a list of them, and then the model")
        if any(isinstance(each, Member) for each in self._inner):
            raise BadInput("the optimizer is wrapped already")
        for each in self._inner:  # As when a notebook's cell is run again.
            if "state_dict" in vars(each):
                each._accumulators_holder = each.state_dict()
        self._replica = LayerReplica(
            self._inner, model, loss_reduction, broadcast_buffers=broadcast_buffers
        )
        for each in self._inner:
            self._take_over(each)

    def _take_over(self, inner: Any) -> None:
        """A script may still hold it, and must not update this trainer alone."""
        inner._accumulators.clear()
        inner._accumulators_holder = {}
        vars(inner).update(
            step=lambda *, samples=None: self._replica.step_optimizers([inner], samples),
            minimize=functools.partial(self._minimize, [inner]),
            state_dict=functools.partial(self._state_dict, [inner]),
            set_state_dict=functools.partial(self._set_state_dict, [inner]),
            load_state_dict=functools.partial(self._set_state_dict, [inner]),
        )

    # Paddle's GradScaler, Model and callbacks read these.
    @property
    def _parameter_list(self) -> list[Any]:
        return [p for each in self._inner for group in groups_of(each) for p in group["params"]]

    _param_groups = _parameter_list

    @property
    def _learning_rate(self) -> Any:
        return self._inner[0]._learning_rate

    @_learning_rate.setter
    def _learning_rate(self, _: Any) -> None:
        raise BadInput("a callback cannot replace the rate of pservers; use lr.ReduceOnPlateau")

    @property
    def _name(self) -> Any:
        return self._inner[0]._name

    def _set_auxiliary_var(self, key: str, val: Any) -> None:
        for each in self._inner:
            each._set_auxiliary_var(key, val)

    def _get_auxiliary_var(self, key: str) -> Any:
        return self._inner[0]._get_auxiliary_var(key)

    def get_lr(self) -> float:
        """The first optimizer's."""
        return float(self._inner[0].get_lr())

    def set_lr(self, value: float) -> None:
        for each in self._inner:
            each.set_lr(value)

    def set_lr_scheduler(self, scheduler: Any) -> None:
        for each in self._inner:
            each.set_lr_scheduler(scheduler)

    def clear_grad(self, set_to_zero: bool = True) -> None:
        for each in self._inner:
            each.clear_grad(set_to_zero)
        self._replica.clear_loose_tables()

    clear_gradients = clear_grad

    def set_samples(self, samples: int) -> None:
        """Says what `step(samples=...)` would, in time for a look at the combined gradient."""
        self._replica.set_samples(samples)

    def step(self, *, samples: int | None = None) -> None:
        """Returns once the parameters are updated.

        `samples` weighs this trainer's gradient in the mean. Give it on all trainers or on none.
        """
        self._replica.step_optimizers(self._inner, samples)

    def minimize(self, *arguments: Any, **keywords: Any) -> tuple[list[Any], list[Any]]:
        """A step, of all or of `parameters`. As in Paddle's dynamic mode, it follows `backward`."""
        return self._minimize(self._inner, *arguments, **keywords)

    def _minimize(
        self,
        optimizers: list[Any],
        loss: Any,
        startup_program: Any = None,
        parameters: Sequence[Any] | None = None,
        no_grad_set: Any = None,
        *,
        samples: int | None = None,
    ) -> tuple[list[Any], list[Any]]:
        self._replica.step_optimizers(optimizers, samples, parameters or None)
        stepped = parameters or [p for o in optimizers for g in groups_of(o) for p in g["params"]]
        return [], [(p, gradient_of(p)) for p in stepped if gradient_of(p) is not None]

    def _add_param_group(self, param_group: Any) -> None:
        raise BadInput(
            "a group cannot be added once the optimizer is wrapped; give it all parameters at "
            "first, and freeze some with stop_gradient"
        )

    def state_dict(self) -> dict[str, Any]:
        """Fetches the state from the pservers. The plain optimizer can load the result."""
        return self._state_dict(self._inner)

    def _state_dict(self, optimizers: list[Any]) -> dict[str, Any]:
        self._replica.check_is_open("state_dict()")
        schedules = {key: each.state_dict() for key, each in _schedulers(optimizers).items()}
        return self._replica.read_state(optimizers) | schedules

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """All trainers must call it. Trainer 0's state goes to the pservers."""
        self._set_state_dict(self._inner, state_dict)

    load_state_dict = set_state_dict

    def _set_state_dict(self, optimizers: list[Any], state_dict: Mapping[str, Any]) -> None:
        schedulers = _schedulers(optimizers)
        if missing := schedulers.keys() - state_dict.keys():
            raise BadInput(f"the optimizer has a scheduler, and the state has no {min(missing)!r}")
        self._replica.write_state(optimizers, state_dict)
        for key, scheduler in schedulers.items():
            scheduler.set_state_dict(state_dict[key])

    def __getstate__(self) -> Any:
        raise BadInput("the pservers hold this optimizer's state; copy or save its state_dict()")
