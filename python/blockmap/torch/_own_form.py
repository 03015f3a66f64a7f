"""Fits what an optimizer's own `state_dict()` gave to a changed model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from .._job.reordering import Layout, Reordering
from .._job.state_carrier import StateCarrier, part_of
from ._state_objects import StateObjects
from ._tensors import list_tensors


def load_own_state(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    """Its groups stay as they are, although `state` may have them as a nested optimizer's."""
    kind, options = type(optimizer), list(map(dict, optimizer.param_groups))
    rebuilt = StateObjects(optimizer).rebuilt(dict(state))
    kind.load_state_dict(optimizer, kind.state_dict(optimizer) | rebuilt)
    for group, own in zip(optimizer.param_groups, options, strict=False):
        group.update(own)


def _pairs_in(layout: Layout) -> list[tuple[int, int]]:
    return [(number, n) for number, group in enumerate(layout) for n in range(len(group))]


def _has_sizes(groups: Any, layout: Layout) -> bool:
    sizes = [len(part_of(each, "params") or ()) for each in groups or ()]
    return sizes == list(map(len, layout))


class TorchCarrier(StateCarrier):
    """A key stands for a parameter by its position, by its group and place there, or by name."""

    def __init__(self, order: Reordering, nested: list[Reordering]) -> None:
        """`nested` are of the optimizers whose `state_dict()` may be a part of this one's.

        The first is of the outermost.
        """
        super().__init__(order)
        self._nested, self._new_pairs = nested, _pairs_in(order.now)
        self._positions: dict[Any, int] = {
            key: old
            for old, keys in enumerate(zip(order.old_names, _pairs_in(order.before), strict=True))
            for key in keys
            if key is not None
        }

    def _owner(self, key: Any, state: Any, path: str) -> int | None:
        if type(key) is not int:
            return self._positions.get(key)
        # Elsewhere a number may as well be that of a group.
        is_of_parameters = path.endswith("state']") or any(
            x.dim() for x in list_tensors(state[key])
        )
        return key if is_of_parameters and 0 <= key < len(self.order.old_names) else None

    def _new_key(self, key: Any, old: int, new: int) -> Any:
        if isinstance(key, str):
            return self.order.new_names[new]
        return new if isinstance(key, int) else self._new_pairs[new]

    def _overlaid(self, saved: Any, first: Any) -> Any:
        if not isinstance(first, torch.Tensor):
            return None
        merged = first.detach().to_dense().to(saved.device, saved.dtype, copy=True)
        merged[tuple(map(slice, saved.shape))] = 0
        if merged.isnan().any():
            return None
        merged[tuple(map(slice, saved.shape))] = saved.to_dense()
        return merged

    def _carried_dict(self, saved: Mapping[Any, Any], fresh: Any, first: Any, path: str) -> Any:
        """One with groups is the state of a nested optimizer, which numbers its own parameters."""
        if "param_groups" not in saved:
            return super()._carried_dict(saved, fresh, first, path)
        groups = part_of(fresh, "param_groups")
        fitting = [
            each
            for each in self._nested
            if _has_sizes(saved["param_groups"], each.before) and _has_sizes(groups, each.now)
        ]
        rest = {key: each for key, each in saved.items() if key != "param_groups"}
        if saved.get("state") and any(x.has_tensors_outside(self._nested[0]) for x in fitting):
            # Nothing says how its tensors come from the model's parameters.
            if not (self._nested[0].is_same and all(each.is_same for each in fitting)):
                raise TorchCarrier(self._nested[0], [])._unknown_form(path)
            return rest | {"param_groups": groups}
        if len({(tuple(each.moves.items()), tuple(each.grown)) for each in fitting}) == 1:
            return TorchCarrier(fitting[0], self._nested).carried(rest, fresh, first, path)
        # One that has no state may only be there to drive a schedule.
        is_idle = not (fitting or saved.get("state")) and len(saved["param_groups"]) == len(
            groups or ()
        )
        if not (self.order.is_same or is_idle):
            raise self._unknown_form(path)
        return saved
