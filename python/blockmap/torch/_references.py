"""Keeps what a script holds of a weight in step with it, when `convert_embeddings` takes it."""

from __future__ import annotations

import gc
from collections.abc import Mapping
from typing import Any

import torch

from .._errors import BadInput
from ._tensors import count_aliases
from ._weight_placeholder import TableWeight
from ._whole_table import TableView, read_at


def _addresses(tensor: torch.Tensor) -> range:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def _plain_tensors() -> list[torch.Tensor]:
    found = (each for each in gc.get_objects() if type(each) is torch.Tensor)
    return [each for each in found if each.layout == torch.strided and not each.is_nested]


def find_views(weights: Mapping[str, torch.Tensor]) -> dict[str, list[torch.Tensor]]:
    """By the names of the weights."""
    views: dict[str, list[torch.Tensor]] = {name: [] for name in weights}
    shared = {
        name: each for name, each in weights.items() if not each.is_meta and count_aliases(each)
    }
    for tensor in _plain_tensors() if shared else ():
        for name, weight in shared.items():
            if not (tensor.numel() and torch._C._is_alias_of(tensor, weight)):
                continue
            part, whole = _addresses(tensor), _addresses(weight)
            if part.stop <= whole.start or whole.stop <= part.start:
                continue
            is_inside = whole.start <= part.start and part.stop <= whole.stop
            can_follow = is_inside and weight.is_contiguous() and tensor.dtype == weight.dtype
            # What `from_pretrained` was given stays an ordinary tensor, since nothing will move it.
            if not weight.requires_grad and (tensor.is_set_to(weight) or not can_follow):
                continue
            if not can_follow:
                raise BadInput(
                    f"a tensor of shape {list(tensor.shape)} shares memory with {name}, and could "
                    "not follow it to the pservers; clone one of them before convert_embeddings()"
                )
            views[name].append(tensor)
    return views


def _follow(view: Any, weight: TableWeight, offset_elements: int) -> None:
    source = weight if view.requires_grad else weight.detach()
    view.weight, view.read = source, read_at(view.shape, view.stride(), offset_elements)
    view.__class__ = TableView


def take_over(old: Any, new: TableWeight, views: list[torch.Tensor]) -> TableWeight:
    """Makes `old` and its `views` stand for the table. Returns the module's weight."""
    offsets = [each.storage_offset() - old.storage_offset() for each in views]
    kind, attributes = type(old), vars(old) | vars(new)
    try:
        torch._C._swap_tensor_impl(old, new)
    except RuntimeError:
        # Older releases refuse it while a graph holds the parameter, which then keeps its memory.
        old._backward_hooks = None
        new.__dict__.update(attributes)
        weight = new
    else:
        new.__class__, weight = kind, old
    old.__class__ = TableWeight
    vars(old).update(attributes)
    for view, offset in zip(views, offsets, strict=True):
        _follow(view, weight, offset)
    return weight
