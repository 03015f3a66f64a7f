"""The optimizers that an optimizer steps in turn, as Lookahead does."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch.optim import Optimizer

from .._job.description import Value
from .._job.reordering import Layout


def with_nested(optimizer: Optimizer) -> dict[str, Optimizer]:
    """By their places among its attributes. Its own place is the empty one."""
    found = {"": optimizer}
    pending = list(found.items())
    for place, outer in pending:
        for name, value in vars(outer).items():
            if name in ("state", "param_groups"):
                continue
            held = list(value.values()) if isinstance(value, dict) else value
            for number, each in enumerate(held if isinstance(held, list | tuple) else [held]):
                if isinstance(each, Optimizer) and not any(each is it for it in found.values()):
                    pending.append((f"{place}.{name}.{number}", each))
                    found[pending[-1][0]] = each
    return found


def layouts_of(optimizer: Optimizer, values: Mapping[torch.Tensor, Value]) -> dict[str, Layout]:
    """`values` are those of the parameters that are to have names."""
    return {
        place: [
            [
                (values[p].name, list(values[p].shape)) if p in values else (None, list(p.shape))
                for p in group["params"]
            ]
            for group in each.param_groups
        ]
        for place, each in with_nested(optimizer).items()
    }
