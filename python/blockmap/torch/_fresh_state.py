"""The state with which any optimizer begins a parameter, for the new rows of one that has grown."""

from __future__ import annotations

import collections
import copy
from typing import Any

import torch
from torch.optim import Optimizer

from ._tensors import list_tensors


def _trial_of(optimizer: Optimizer, tensor: torch.Tensor, stand_in: torch.Tensor) -> Optimizer:
    """A copy that has only `stand_in`, and none of the hooks or of the patched methods."""
    kind, groups = type(optimizer), optimizer.param_groups
    group = next(each for each in groups if any(tensor is p for p in each["params"]))
    memo: dict[int, Any] = {id(p): p for each in groups for p in each["params"]}
    trial = object.__new__(kind)
    memo |= {id(tensor): stand_in, id(optimizer): trial}
    for name, value in vars(optimizer).items():
        if name.endswith("_hooks"):
            vars(trial)[name] = collections.OrderedDict()
        elif name not in ("state", "param_groups") and not callable(getattr(kind, name, None)):
            vars(trial)[name] = copy.deepcopy(value, memo)
    options = {key: each for key, each in group.items() if key not in ("params", "param_names")}
    trial.param_groups = [copy.deepcopy(options, memo) | {"params": [stand_in]}]
    trial.state = collections.defaultdict(dict)
    return trial


def fresh_state(optimizer: Optimizer, tensor: torch.Tensor, values: torch.Tensor) -> Any:
    """Optimizers make it in their first step, so a copy takes one with a gradient of zero.

    `values` are those of `tensor`. None if the optimizer cannot do that.
    """
    for is_sparse in (False, True):
        stand_in = values.clone().requires_grad_()
        zeros = torch.zeros_like(values)
        stand_in.grad = zeros.to_sparse(1) if is_sparse else zeros
        try:
            trial = _trial_of(optimizer, tensor, stand_in)
            with torch.random.fork_rng(devices=[]):
                type(trial).step(trial)
        except Exception:  # The script's own code may fail in any way.
            continue
        state = trial.state[stand_in]
        return None if any(each.isnan().any() for each in list_tensors(state)) else state
    return None
