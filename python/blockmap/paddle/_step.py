"""One `step()` or `minimize()` of a Paddle script."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import paddle

from .._errors import BadInput
from .._job import saved_state
from .._job.deadlock import call_for_script
from .._job.served import Pushed, Served
from .._job.trainer_updates import BaseStep
from ._routing import Routing
from ._rules import has_own_method, parameters_of
from ._served import PaddleServed
from ._table import PaddleTable
from ._traps import gradient_of

if TYPE_CHECKING:
    from ._replica import LayerReplica


class Step(BaseStep):
    _replica: LayerReplica

    def __init__(
        self, replica: LayerReplica, routings: Sequence[Routing], samples: int | None
    ) -> None:
        replica.check_is_open("step()")
        super().__init__(replica, samples)
        self._routings = routings

    def step(self, closure: Callable[[], Any] | None) -> Any:
        routing = self._routings[0]
        # One that runs wholly on the trainers may call the closure as often as it likes.
        if closure is not None and len(self._routings) == 1 and routing.is_whole:
            evaluate = self._combining_after(closure)
            return self._take(lambda _, each: each.step(evaluate), is_combined_by_call=True)
        with paddle.enable_grad():
            loss = None if closure is None else call_for_script(closure)
        result = self._take(lambda _, each: each.step())
        return result if closure is None else loss

    def minimize(self, loss: Any, only: Sequence[Any] | None) -> None:
        """`only` limits the step to those parameters."""

        def call(routing: Routing, optimizer: Any) -> Any:
            # Paddle's own does not call `step`, and fails on groups.
            is_flat = not isinstance(optimizer._param_groups[0], dict)
            if routing.is_whole and (is_flat or has_own_method(optimizer, "minimize")):
                return optimizer.minimize(loss)
            return optimizer.step()

        self._take(call, only=only)

    def _find_tensors(self, only: Sequence[Any] | None) -> list[Any]:
        tensors = [tensor for each in self._routings for tensor in parameters_of(each.optimizer)]
        if only is not None and not set(map(id, only)) <= set(map(id, tensors)):
            raise BadInput("minimize() is given a parameter that the optimizer lacks")
        tensors = tensors if only is None else list(only)
        for tensor in tensors:
            # One without a gradient may be a statistic that was thawed with the rest.
            is_lost = self._replica.served_as(tensor) is None and gradient_of(tensor) is not None
            if is_lost and not tensor.stop_gradient and 0 not in tensor.shape:
                raise BadInput(
                    f"the pservers do not hold {tensor.name!r}; have it in the model and in the "
                    "optimizer when that is wrapped, and freeze it only afterwards"
                )
        return tensors

    def _has_overflowed(self, served: Sequence[Served]) -> bool:
        """A GradScaler leaves its verdict with the optimizer."""
        verdicts = [each.optimizer._get_auxiliary_var("found_inf") for each in self._routings]
        if all(each is None for each in verdicts):
            return False
        for each in served:
            if not isinstance(each, PaddleTable):
                continue
            if each.has_gradient and not each.script_gradient.is_unscaled:
                raise BadInput(
                    f"the scaler has not unscaled the gradient of the table {each.value.name!r}; "
                    "take every step through a plain paddle.amp.GradScaler"
                )
        return any(verdicts)

    def _check_samples_can_count(self) -> None:
        if not self._replica.gets_means or (samples := self._samples) is None:
            return
        extremes = np.array([samples, -samples], "float64")
        self._replica.all_reduce("a step under DataParallel", "max", extremes)
        if extremes[0] != -extremes[1]:
            raise BadInput(
                "the trainers have unequal samples, but DataParallel has averaged their gradients "
                "without weights; call the model itself, and wrap all its optimizers"
            )

    def _take(
        self,
        call: Callable[[Routing, Any], Any],
        *,
        only: Sequence[Any] | None = None,
        is_combined_by_call: bool = False,
    ) -> Any:
        """`call` runs an optimizer on the trainer."""
        replica = self._replica
        replica.follow_script(self._routings)
        for routing in self._routings:
            routing.check_has_restored_members()
        self._check_samples_can_count()
        tensors = self._find_tensors(only)
        members = replica.served_among(tensors)
        frozen = {replica.served_as(each) for each in tensors if each.stop_gradient}
        chosen: set[Served] = {each for each in members if each not in frozen}
        has_overflowed = self._has_overflowed(list(chosen))
        replica.settle_edits(is_for_step=True)
        stepped = set(map(id, tensors))
        local = [each for each in self._routings if not stepped.isdisjoint(each.local.served)]
        chosen -= {served for each in local for served in each.local.served.values()}
        local = [] if self._is_empty else local
        if local and not is_combined_by_call:
            self._combine()
        with self._calling_closure() if local and is_combined_by_call else contextlib.nullcontext():
            results = [self._run(each, call, stepped) for each in local]
        if has_overflowed:
            # An optimizer on the trainers has seen the verdict, and may yet count the step.
            chosen = set()
        self._push(chosen, members, local, 0 if has_overflowed and not local else self._samples)
        return results[0] if len(results) == 1 else None

    def _calling_closure(self) -> contextlib.AbstractContextManager[None]:
        """A script's own optimizer may begin before the pass, and no save must see that."""
        replica, routing = self._replica, self._routings[0]
        if routing.local.helpers is None:
            return contextlib.nullcontext()
        if replica.saving.awaits_forward:
            replica.before_pass()
        if not replica.points.awaits_pass:
            return routing.calling_closure(None)
        return routing.calling_closure(saved_state.copied(routing.state_to_save(), replica))

    def _run(self, routing: Routing, call: Callable[[Routing, Any], Any], stepped: set[int]) -> Any:
        hidden = {
            id(each)
            for each in parameters_of(routing.optimizer)
            if id(each) not in stepped
            or (id(each) not in routing.local.served and self._replica.served_as(each) is not None)
        }
        steps = self._replica.client.steps()
        return routing.local.run(lambda optimizer: call(routing, optimizer), hidden, steps)

    def _combining_after(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        local, replica = self._routings[0].local, self._replica
        helpers, call = local.helpers, functools.partial(call_for_script, closure)

        def evaluate() -> Any:
            local.take_tables_back()
            with paddle.enable_grad():
                loss = call() if helpers is None else helpers.unwatched(call)
            self._combine()
            local.lend_tables(replica.client.steps())
            if replica.previews is None or not isinstance(loss, paddle.Tensor):
                return loss
            return paddle.full_like(loss, self._combined_loss(loss.item()))

        return evaluate

    def _push(
        self,
        chosen: set[Served],
        members: Sequence[PaddleServed],
        local: Sequence[Routing],
        samples: int | None,
    ) -> None:
        replica = self._replica
        used: dict[str, Pushed] = {}
        if local and replica.saving.needs_gradients:
            served = [each for routing in local for each in routing.local.served.values()]
            used = {each.value.name: each.script_gradient.seen() for each in served}
        if replica.previews is not None:
            is_part = len(self._routings) < len(replica.routings)
            replica.previews.before_step(members, self._samples, is_part=is_part)
        new_values: dict[Served, Pushed] = {}
        for routing in local:
            new_values |= routing.local.new_values(replica.client.steps() + 1)
        replica.push_step(chosen, samples, new_values if self._is_first else {}, used)
        replica.spend_samples()
        for each in members:
            each.script_gradient.stop_watching()
            if isinstance(each, PaddleTable) and each.has_own_optimizer:
                each.clear_gradient()
