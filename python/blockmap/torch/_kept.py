"""A model's buffers, and whatever else of its `state_dict` no pserver holds."""

from __future__ import annotations

from collections.abc import Container, Mapping

import torch

from .._job.description import Value
from .._job.replica import Replica
from .._job.saved_state import Raw
from ._tensors import as_storable, from_raw, from_storable, to_raw, type_name


def _restore(tensor: torch.Tensor, stored: torch.Tensor) -> None:
    saved = from_storable(stored, tensor.dtype)
    if tensor.shape == saved.shape and tensor.is_contiguous():
        tensor.data.copy_(saved)
    else:
        tensor.data = saved.to(tensor.device)


class KeptTensors:
    def __init__(self, model: torch.nn.Module, served: Container[int]) -> None:
        """`served` has the ids of the other parameters."""
        self._model, self._served = model, served

    def _by_name(self, *, are_persistent: bool = True) -> dict[str, torch.Tensor]:
        kept: dict[int, tuple[str, torch.Tensor]] = {}
        for prefix, module in self._model.named_modules():
            for key, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is None or (key in module._non_persistent_buffers_set) == are_persistent:
                    continue
                if id(tensor) not in self._served and tensor.numel() > 0:
                    kept.setdefault(id(tensor), (f"{prefix}.{key}" if prefix else key, tensor))
        return dict(kept.values())

    def values(self) -> list[Value]:
        stored = {name: as_storable(tensor) for name, tensor in self._by_name().items()}
        return [Value(name, tuple(t.shape), type_name(t.dtype)) for name, t in stored.items()]

    def to_save(self) -> dict[str, Raw]:
        return {name: to_raw(as_storable(tensor)) for name, tensor in self._by_name().items()}

    def restore(self, saved: Mapping[str, Raw]) -> None:
        device = next((each.device for each in self._model.parameters()), "cpu")
        for prefix, module in self._model.named_modules():
            for key, tensor in module._buffers.items():
                # One that the first forward pass makes or fills.
                raw = saved.get(f"{prefix}.{key}" if prefix else key)
                if raw is not None and (tensor is None or tensor.numel() == 0):
                    module._buffers[key] = from_raw(raw).to(device)
        for name, tensor in self._by_name().items():
            if name in saved:
                _restore(tensor, from_raw(saved[name]))

    def take_first_trainers(self, replica: Replica, *, are_persistent: bool) -> bool:
        """Returns whether any differed."""
        has_differed = False
        for name, tensor in self._by_name(are_persistent=are_persistent).items():
            if tensor.layout == torch.strided and not tensor.is_meta:
                own = to_raw(as_storable(tensor))
                if replica.take_first_trainers(name, own[2]):
                    _restore(tensor, from_raw(own))
                    has_differed = True
        return has_differed
