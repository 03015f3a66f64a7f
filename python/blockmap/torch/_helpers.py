"""The layers and other objects that a PyTorch optimizer holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._job.description import is_known_type
from .._job.helper_objects import Helpers
from .._job.saved_state import Raw
from ._nested import with_nested
from ._served import parameters_of
from ._tensors import to_raw, type_name
from ._weight_copies import is_expanded, is_plain_tensor, named_tensors


class TorchHelpers(Helpers):
    def __init__(self, optimizer: Optimizer, model: torch.nn.Module) -> None:
        super().__init__(list(model.modules()), named_tensors(model))
        self._optimizer = optimizer

    def optimizers(self) -> Mapping[str, Any]:
        return {f"self{place}": each for place, each in with_nested(self._optimizer).items()}

    def is_frameworks(self, name: str) -> bool:
        return name in ("state", "param_groups", "defaults") or name.endswith("_hooks")

    def is_saved_elsewhere(self, value: Any) -> bool:
        if not (isinstance(value, LRScheduler) and hasattr(value, "optimizer")):
            return False
        return value.optimizer.param_groups[0] is self._optimizer.param_groups[0]

    def is_layer(self, value: Any) -> bool:
        return isinstance(value, torch.nn.Module)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def memory_of(self, tensor: Any) -> int | None:
        is_own = is_plain_tensor(tensor) and tensor.numel() and not is_expanded(tensor)
        can_be_held = is_own and is_known_type(type_name(tensor.dtype))
        return int(tensor.untyped_storage().data_ptr()) if can_be_held else None

    def to_raw(self, tensor: Any) -> Raw:
        return to_raw(tensor)

    def mark_of(self, large: Any, samples: int) -> bytes:
        sample = to_raw(large.detach().reshape(-1)[:: large.numel() // samples | 1])[2]
        return str(large.is_inference() or large._version).encode() + sample.tobytes()

    def is_parameter(self, value: Any) -> bool:
        return isinstance(value, torch.nn.Parameter)

    def write(self, saved: Any, held: Any) -> None:
        with torch.inference_mode():
            held.copy_(saved)

    def copied(self, saved: Any, held: Any) -> Any:
        like = held if is_plain_tensor(held) else next(iter(parameters_of(self._optimizer)))
        return saved.to(like.device, copy=True)
