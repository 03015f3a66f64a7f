"""One `optimizer.step()`, of which the trainers may have to work out a part themselves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .._job.deadlock import call_for_script
from .._job.served import Pushed, Served
from .._job.trainer_updates import BaseStep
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


class Step(BaseStep):
    _replica: TorchReplica

    def __init__(
        self, replica: TorchReplica, routings: Sequence[Routing], samples: int | None
    ) -> None:
        super().__init__(replica, samples)
        self._routings = routings
        self._is_clipped = False

    def take(self, closure: Callable[[], Any] | None) -> Any:
        replica, routings = self._replica, self._routings
        # One that runs wholly on the trainers may call the closure as often as it likes.
        keeps_closure = len(routings) == 1 and routings[0].local.is_whole
        loss = None
        if closure is not None and not keeps_closure:
            with torch.enable_grad():
                loss, closure = call_for_script(closure), None
        replica.follow_script(routings)
        replica.settle_edits(is_for_step=True)
        new_values: dict[Served, Pushed] = {}
        used: dict[str, Pushed] = {}
        local = [each.local for each in routings if each.local.served]
        if local and not self._is_empty:
            if closure is None:
                self._combine()
            for each in local:
                result = each.step(closure and self._combining_after(closure))
                loss = result if keeps_closure else loss
                if replica.saving.needs_gradients:
                    found = {s.value.name: _gradient_values(s) for s in each.served.values()}
                    used |= {k: to_array(v) for k, v in found.items() if v is not None}
                new_values |= each.new_values(replica.client.steps() + 1)
        members: set[TorchServed] = set().union(*(each.members for each in routings))
        members.update(replica.loose_tables)  # type: ignore[arg-type]
        chosen: set[Served] = set(members - {s for each in local for s in each.served.values()})
        if replica.previews is not None:
            is_part = len(routings) < len(replica.routings)
            replica.previews.before_step(members, self._samples, is_part=is_part)
        new_values = new_values if self._is_first else {}
        replica.push_step(chosen, self._samples, new_values, used, is_clipped=self._is_clipped)
        self._end(members)
        return loss

    def _combine(self) -> None:
        replica = self._replica
        super()._combine()
        if replica.max_grad_norm is not None:
            self._clip(replica.max_grad_norm)
        for routing in self._routings:
            routing.local.lend_tables(replica.client.steps())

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
            return loss.new_tensor(self._combined_loss(float(loss.detach())))

        return evaluate

    def _end(self, members: set[TorchServed]) -> None:
        self._replica.spend_samples()
        for routing in self._routings:
            routing.optimizer._opt_called = True  # Schedulers look for it.
        for each in members:
            each.script_gradient.end_step()
