"""The memory figures of the training log."""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import Any


def peak_megabytes() -> dict[str, int]:
    """The peaks of the framework's GPU memory, or without a GPU that of resident memory."""
    cuda = _cuda_in_use()
    if cuda is not None:
        return {
            "max_mem_reserved": cuda.max_memory_reserved() >> 20,
            "max_mem_allocated": cuda.max_memory_allocated() >> 20,
        }
    # getrusage would count the memory of whatever started this process.
    kilobytes = re.search(rb"^VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes(), re.MULTILINE)
    return {"max_mem_reserved": int(kilobytes[1]) >> 10} if kilobytes else {}


def _cuda_in_use() -> Any:
    """The `cuda` module of a framework that uses a GPU. Asking imports and starts nothing."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return torch.cuda
    device: Any = getattr(sys.modules.get("paddle"), "device", None)
    cuda = getattr(device, "cuda", None)
    # Paddle counts from 2.3 on.
    if hasattr(cuda, "max_memory_reserved") and device.get_device().startswith("gpu"):
        return cuda
    return None
