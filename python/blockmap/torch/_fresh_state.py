"""The state with which any optimizer begins, for the new rows of a parameter that has grown."""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from .._job.first_state import fitted_to_first_state
from ._nested import with_nested
from ._optimizer_state import OptimizerState
from ._served import parameters_of

Read = Callable[[Optimizer], Any]
"""Gives an optimizer's state in lists and dicts."""


def _trial_of(optimizer: Optimizer, stand_ins: Mapping[torch.Tensor, torch.Tensor]) -> Optimizer:
    """A copy with other parameters, and with none of the hooks or of the patched methods."""
    originals = with_nested(optimizer).values()
    memo: dict[int, Any] = {id(tensor): each for tensor, each in stand_ins.items()}
    # A plain copy of an optimizer would lack its own attributes.
    memo |= {id(each): object.__new__(type(each)) for each in originals}
    for each in originals:
        attributes = vars(memo[id(each)])
        for name, value in vars(each).items():
            if name.endswith("_hooks"):
                attributes[name] = collections.OrderedDict()
            elif isinstance(value, OptimizerState):
                attributes[name] = collections.defaultdict(dict)
            elif not callable(getattr(type(each), name, None)):
                attributes[name] = copy.deepcopy(value, memo)
    trial: Optimizer = memo[id(optimizer)]
    return trial


class FirstStates:
    """Optimizers make state in their steps, so a copy takes some with gradients of zero."""

    def __init__(
        self,
        optimizer: Optimizer,
        trained: Collection[torch.Tensor],
        values_of: Callable[[torch.Tensor], torch.Tensor],
    ) -> None:
        self._optimizer, self._trained, self._values_of = optimizer, trained, values_of

    def fitted(self, read: Read, fit: Callable[[Any], Any]) -> Any:
        """What `fit` makes of the first state, as `read` gives it."""
        trials = (map(read, self._trial_steps(is_sparse=each)) for each in (False, True))
        return fitted_to_first_state(fit, read(self._optimizer), trials)

    def _trial_steps(self, *, is_sparse: bool) -> Iterator[Optimizer]:
        values = {tensor: self._values_of(tensor) for tensor in self._trained}
        stand_ins = {tensor: each.clone().requires_grad_() for tensor, each in values.items()}
        for tensor in parameters_of(self._optimizer):
            if tensor not in stand_ins:
                # The weight of a table with an optimizer of its own has no values here.
                is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
                stand_ins[tensor] = tensor.detach().clone() if is_plain else torch.empty(0)
        trial = _trial_of(self._optimizer, stand_ins)
        if callable(train := getattr(trial, "train", None)):
            train()  # A schedule-free optimizer does not step without it.
        while True:
            for tensor, each in values.items():
                zeros = torch.zeros_like(each)
                stand_ins[tensor].detach().copy_(each)
                stand_ins[tensor].grad = zeros.to_sparse(1) if is_sparse else zeros
            with torch.random.fork_rng(devices=[]):
                type(trial).step(trial)
            yield trial
