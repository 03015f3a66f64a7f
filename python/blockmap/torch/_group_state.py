"""The state that an optimizer keeps among the options of its groups, such as a count of steps."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from ._nested import with_nested
from ._tensors import map_tensors


def _is_data(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_data, value.items() if isinstance(value, dict) else value))
    return isinstance(value, int | float | str | torch.Tensor | None)


def _mark(value: Any) -> Any:
    """It differs once the value has changed, and needs no look at a tensor on a GPU."""
    if isinstance(value, torch.Tensor):
        return id(value), 0 if value.is_inference() else value._version
    return value if isinstance(value, int | float | str | None) else id(value)


class GroupState:
    """What a step changes is state. The rest are options, which a continued job's script sets."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizers = with_nested(optimizer)
        # No step changes this one. It says which of a schedule-free optimizer's two sequences the
        # weights hold.
        self._keys = {"train_mode"}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        groups = [group for each in self._optimizers.values() for group in each.param_groups]
        before = [{key: _mark(value) for key, value in group.items()} for group in groups]
        yield
        for group, marks in zip(groups, before, strict=True):
            self._keys.update(k for k, v in group.items() if marks.get(k, ...) != _mark(v))
        self._keys.discard("params")

    def to_save(self) -> dict[str, list[dict[str, Any]]]:
        return {
            place: [
                {
                    key: value
                    for key, value in group.items()
                    if key in self._keys and _is_data(value)
                }
                for group in each.param_groups
            ]
            for place, each in self._optimizers.items()
        }

    def restore(self, saved: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
        for place, each in self._optimizers.items():
            for group, state in zip(each.param_groups, saved.get(place, ()), strict=False):
                device = group["params"][0].device if group["params"] else "cpu"
                group.update(map_tensors(operator.methodcaller("to", device), dict(state)))
                self._keys.update(state)
