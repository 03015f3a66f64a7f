"""One `optimizer.step()`, of which the trainers may have to work out a part themselves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .._errors import BadInput
from .._job.deadlock import call_for_script
from .._job.served import Pushed, Served
from .._job.trainer_updates import BaseStep
from ._local_optimizer import LocalOptimizer
from ._routing import Routing
from ._served import TorchServed
from ._table import TorchTable
from ._tensors import to_array

if TYPE_CHECKING:
    from ._replica import TorchReplica

NO_CLIPPING = 1e30
"""As the pservers' `max_grad_norm`, when the trainers have clipped."""


def _gradient_values(served: TorchServed) -> torch.Tensor | None:
    """With each row once, and such that a change in place counts."""
    if isinstance(served, TorchTable):
        rows = served.script_gradient.rows
        return None if rows is None else rows.compact()[1]
    if (gradient := served.tensor.grad) is None or not gradient.is_sparse:
        return gradient
    served.tensor.grad = gradient = gradient.coalesce()
    return gradient._values()


def _refuse_second_derivatives(local: LocalOptimizer) -> None:
    """The graph of a gradient is that of this trainer's batch, whatever its values are."""

    def refuse(_: Any) -> None:
        if local.is_stepping:
            raise BadInput(
                f"{type(local.optimizer).__name__} differentiates the gradients, and would get the "
                "curvature of one trainer's batch; use one trainer, or a first-order optimizer"
            )

    for tensor, served in local.served.items():
        gradient = None if isinstance(served, TorchTable) else tensor.grad
        if gradient is not None and gradient.grad_fn is not None:
            gradient.grad_fn.register_prehook(refuse)


class Step(BaseStep):
    _replica: TorchReplica

    def __init__(
        self, replica: TorchReplica, routings: Sequence[Routing], samples: int | None
    ) -> None:
        super().__init__(replica, samples)
        self._routings = routings
        self._is_clipped = False
        self._used: dict[str, Pushed] = {}

    def take(self, closure: Callable[[], Any] | None) -> Any:
        replica, routings = self._replica, self._routings
        # One that runs wholly on the trainers may call the closure as often as it likes.
        keeps_closure = len(routings) == 1 and routings[0].local.is_whole
        loss = None
        if closure is not None and not keeps_closure:
            with torch.enable_grad():
                loss, closure = call_for_script(closure), None
        if closure is not None and routings[0].local.is_custom:
            # It may move the weights before it calls the closure, and no save must see those.
            replica.note_start_of_pass()
            if replica.points.awaits_pass:
                routings[0].local.keep_state_before_step(replica)
        replica.follow_script(routings)
        replica.settle_edits(is_for_step=True)
        new_values: dict[Served, Pushed] = {}
        local = [each.local for each in routings if each.local.served]
        if local and not self._is_empty:
            if closure is None:
                self._combine()
            for each in local:
                result = each.step(closure and self._combining_after(closure))
                loss = result if keeps_closure else loss
                new_values |= each.new_values(replica.client.steps() + 1)
        for each in local if self._is_empty else ():
            each.end_step()
        members: set[TorchServed] = set().union(*(each.members for each in routings))
        members.update(replica.loose_tables)  # type: ignore[arg-type]
        chosen: set[Served] = set(members - {s for each in local for s in each.served.values()})
        if replica.previews is not None:
            is_part = len(routings) < len(replica.routings)
            replica.previews.before_step(members, self._samples, is_part=is_part)
        new_values = new_values if self._is_first else {}
        replica.push_step(
            chosen, self._samples, new_values, self._used, is_clipped=self._is_clipped
        )
        self._end(members)
        return loss

    def _combine(self) -> None:
        replica = self._replica
        super()._combine()
        if replica.max_grad_norm is not None:
            self._clip(replica.max_grad_norm)
        for routing in self._routings:
            routing.local.lend_tables(replica.client.steps())
            self._note_used_gradients(routing.local)
            if replica.previews is not None and routing.local.is_whole:
                _refuse_second_derivatives(routing.local)

    def _note_used_gradients(self, local: LocalOptimizer) -> None:
        """As a copy, since the optimizer may clear them."""
        if self._replica.saving.needs_gradients:
            found = {s.value.name: _gradient_values(s) for s in local.served.values()}
            self._used |= {k: to_array(v).copy() for k, v in found.items() if v is not None}

    @torch.no_grad()
    def _clip(self, max_norm: float) -> None:
        """The norm also covers what the pservers will update, so they must not clip again."""
        clipped = [s for r in self._routings for s in (*r.planned(), *r.local.served.values())]
        gradients = [each for each in map(_gradient_values, clipped) if each is not None]
        norms = [float(torch.linalg.vector_norm(each, dtype=torch.float64)) for each in gradients]
        self._replica.grad_norm = norm = float(np.linalg.norm(norms))
        self._is_clipped = True
        for each in gradients:
            each.mul_(min(max_norm / (norm + 1e-6), 1.0))

    def _combining_after(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        local, replica = self._routings[0].local, self._replica

        def evaluate() -> Any:
            local.take_tables_back()
            with torch.enable_grad():
                loss = call_for_script(closure)
            self._combine()
            if replica.previews is None or not local.changes_values_between_closures:
                return loss
            combined = self._combined_loss(float(loss.detach()))
            self._note_used_gradients(local)  # That collective may have asked for a checkpoint.
            return loss.new_tensor(combined)

        return evaluate

    def _end(self, members: set[TorchServed]) -> None:
        self._replica.spend_samples()
        for routing in self._routings:
            routing.optimizer._opt_called = True  # Schedulers look for it.
        for each in members:
            each.script_gradient.end_step()
