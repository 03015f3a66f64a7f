"""Finds and updates the copies of weights in a PyTorch optimizer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch.optim import Optimizer

from .._job.served import Served
from .._job.weight_copies import WeightCopies
from ._tensors import to_array


def is_plain_tensor(value: Any) -> bool:
    """Not a placeholder, and with all its elements."""
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and value.layout == torch.strided and not (value.is_meta or value.is_quantized)


def is_expanded(tensor: torch.Tensor) -> bool:
    """As `zeros_like` of a table is. It takes no memory, and cannot be written to."""
    return any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def named_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict([*module.named_parameters(), *module.named_buffers()])


class TorchWeightCopies(WeightCopies):
    def __init__(
        self, optimizer: Optimizer, model: torch.nn.Module, served: Mapping[int, Served]
    ) -> None:
        groups = [group["params"] for group in optimizer.param_groups]
        super().__init__(optimizer, groups, named_tensors(model), served)

    def _is_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def _read(self, tensor: Any) -> NDArray[Any] | None:
        is_own = is_plain_tensor(tensor) and not is_expanded(tensor)
        if not (is_own and tensor.is_floating_point() and tensor.element_size() > 1):
            return None
        # A copy, since a tensor that NumPy has seen can no longer be resized.
        return to_array(tensor.detach().to("cpu", copy=True))

    def _write(self, tensor: Any, values: NDArray[Any]) -> None:
        with torch.inference_mode():
            tensor.copy_(torch.from_numpy(values))

    def _rounded(self, values: NDArray[Any], like: Any) -> NDArray[Any]:
        return to_array(torch.from_numpy(values).to(like.dtype))

    def _tensors_of(self, value: Any) -> Mapping[str, Any] | None:
        return named_tensors(value) if isinstance(value, torch.nn.Module) else None
