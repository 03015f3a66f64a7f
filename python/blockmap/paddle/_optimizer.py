"""The wrapper that a script in dynamic mode sees."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import paddle
from paddle.optimizer import Optimizer

from .._errors import BadInput
from .._job.member import Member
from . import _state_dicts
from ._data_parallel import unwrapped
from ._replica import LayerReplica
from ._routing import Routing
from ._rules import parameters_of
from ._step import Step
from ._traps import gradient_of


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
            if (hand_back := vars(each).get("_blockmap_hand_back")) is not None:
                hand_back()
                del each._blockmap_hand_back
        self._replica = LayerReplica(
            self._inner, unwrapped(model), loss_reduction, broadcast_buffers=broadcast_buffers
        )
        self._routings = self._replica.routings
        for each in self._routings:
            self._take_over(each)

    def _take_over(self, routing: Routing) -> None:
        """A script may still hold the optimizer, and must not update this trainer alone."""
        replica, own = self._replica, [routing]
        load = functools.partial(_state_dicts.load, replica, own)
        vars(routing.optimizer).update(
            step=lambda closure=None, *, samples=None: Step(replica, own, samples).step(closure),
            minimize=functools.partial(self._minimize, own),
            state_dict=functools.partial(_state_dicts.read, replica, own),
            set_state_dict=load,
            load_state_dict=load,
            _add_param_group=functools.partial(self._add_group, routing),
            _blockmap_hand_back=functools.partial(routing.hand_back, replica.fetch_state),
        )

    def __getattr__(self, name: str) -> Any:
        """An optimizer's own methods and options."""
        inner = vars(self).get("_inner", ())
        if name.startswith("_") or len(inner) != 1:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(inner[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        """An option that is set here, such as `_grad_clip`, is meant for the optimizers."""
        is_option = not hasattr(type(self), name)
        owners = [each for each in vars(self).get("_inner", ()) if is_option and name in vars(each)]
        for each in owners:
            setattr(each, name, value)
        if not owners:
            super().__setattr__(name, value)

    # Paddle's GradScaler, Model and callbacks read these, and scripts add to them.
    @property
    def _parameter_list(self) -> Sequence[Any]:
        if len(self._inner) == 1:
            return self._inner[0]._parameter_list  # type: ignore[no-any-return]
        return tuple(tensor for each in self._inner for tensor in parameters_of(each))

    @property
    def _param_groups(self) -> Sequence[Any]:
        return self._inner[0]._param_groups if len(self._inner) == 1 else self._parameter_list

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

    def step(self, closure: Callable[[], Any] | None = None, *, samples: int | None = None) -> Any:
        """Returns once the parameters are updated.

        `samples` weighs this trainer's gradient in the mean. Give it on all trainers or on none.
        """
        return Step(self._replica, self._routings, samples).step(closure)

    def minimize(self, *arguments: Any, **keywords: Any) -> tuple[list[Any], list[Any]]:
        """A step, of all or of `parameters`. As in Paddle's dynamic mode, it follows `backward`."""
        return self._minimize(self._routings, *arguments, **keywords)

    def _minimize(
        self,
        routings: list[Routing],
        loss: Any,
        startup_program: Any = None,
        parameters: Sequence[Any] | None = None,
        no_grad_set: Any = None,
        *,
        samples: int | None = None,
    ) -> tuple[list[Any], list[Any]]:
        Step(self._replica, routings, samples).minimize(loss, parameters or None)
        stepped = parameters or [p for each in routings for p in parameters_of(each.optimizer)]
        return [], [(p, gradient_of(p)) for p in stepped if gradient_of(p) is not None]

    def _add_param_group(self, param_group: dict[str, Any]) -> None:
        if len(self._routings) > 1:
            raise BadInput("several optimizers are wrapped; add the group to the one that you mean")
        self._add_group(self._routings[0], param_group)

    def _add_group(self, routing: Routing, param_group: dict[str, Any]) -> None:
        routing.add_group(param_group)
        self._replica.follow_script([routing])

    def state_dict(self) -> dict[str, Any]:
        """Fetches the state from the pservers. The plain optimizer can load the result."""
        return _state_dicts.read(self._replica, self._routings)

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """All trainers must call it. Trainer 0's state goes to the pservers."""
        _state_dicts.load(self._replica, self._routings, state_dict)

    load_state_dict = set_state_dict

    def __getstate__(self) -> Any:
        raise BadInput("the pservers hold this optimizer's state; copy or save its state_dict()")
