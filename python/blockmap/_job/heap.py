"""Spares a trainer the page faults of a heap that shrinks and grows again in every step."""

from __future__ import annotations

import numpy as np

# Just under the largest block by which glibc adjusts its thresholds.
_BLOCK_BYTES = 31 << 20


def keep_freed_memory() -> None:
    """glibc keeps twice as much free memory as the largest block that it has had to map.

    A step frees a few tensors of that size, such as a lookup's rows and their gradient, so chance
    decides whether their pages go back to the kernel each time. This block is never touched. Unlike
    `mallopt`, it leaves a user's own settings and other allocators as they are.
    """
    np.empty(_BLOCK_BYTES, "uint8")
