"""Moves tensors between a GPU and the host, through pinned memory and on a stream of its own."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


def is_on_host(tensor: torch.Tensor) -> bool:
    """Tests replace this, to send a model on the CPU down the path of one on a GPU."""
    return bool(tensor.is_cpu)


def empty_on_host(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """For values that go to `device`, or come from there."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def upload(host: torch.Tensor, device: torch.device) -> torch.Tensor:
    """It does not wait. The model's later work on that GPU does."""
    if device.type != "cuda":
        return host.to(device)
    side, own = _side_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(side):
        moved = host.to(device, non_blocking=True)
    own.wait_stream(side)
    moved.record_stream(own)
    return moved


def download(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """It waits once for all of them. One that is on the host already is not copied."""
    results, sides = [], set()
    for given in tensors:
        tensor = given.detach()
        if tensor.device.type != "cuda":
            results.append(tensor.cpu())
            continue
        side = _side_stream(tensor.device)
        if side not in sides:
            side.wait_stream(torch.cuda.current_stream(tensor.device))
            sides.add(side)
        results.append(empty_on_host(tensor.shape, tensor.dtype, tensor.device))
        with torch.cuda.stream(side):
            results[-1].copy_(tensor, non_blocking=True)
    for side in sides:
        side.synchronize()
    return results
