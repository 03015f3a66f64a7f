"""Keeps a trainer from taking a whole table that its machine has no room for."""

from __future__ import annotations

import math
import os

import numpy as np

from .._errors import BadInput
from .description import Value


def bytes_of(value: Value) -> int:
    return math.prod(value.shape) * np.dtype(value.dtype).itemsize


def fits_in_memory(value: Value) -> bool:
    return bytes_of(value) <= os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 4


def check_fits_in_memory(value: Value, what: str, remedy: str) -> None:
    if not fits_in_memory(value):
        size = bytes_of(value) / 2**30
        raise BadInput(
            f"{what} has {size:.1f} GiB, over a quarter of this machine's memory; {remedy}"
        )
