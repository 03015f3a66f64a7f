"""A parameter server for Paddle and PyTorch. docs/python.md is the manual.

`blockmap.torch` and `blockmap.paddle` import their frameworks. This module imports neither.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ._block_map import Block, BlockMap, Variable
from ._errors import BadInput, Error, JobFailed
from ._fluid.config import DistributeTranspilerConfig
from ._fluid.transpiler import DistributeTranspiler
from ._plan import Plan, transpile
from ._training_log import Averager, TrainingLog

if TYPE_CHECKING:
    from . import paddle as paddle
    from . import torch as torch
    from ._job.collectives import all_reduce, barrier
    from ._job.place import configure, rank, trainers

# These need the extension and NumPy, which a launcher on Python 3.7 does without.
_LATE = {
    "all_reduce": "._job.collectives",
    "barrier": "._job.collectives",
    "configure": "._job.place",
    "rank": "._job.place",
    "trainers": "._job.place",
}

__all__ = [
    "Averager",
    "BadInput",
    "Block",
    "BlockMap",
    "DistributeTranspiler",
    "DistributeTranspilerConfig",
    "Error",
    "JobFailed",
    "Plan",
    "TrainingLog",
    "Variable",
    "all_reduce",
    "barrier",
    "configure",
    "rank",
    "trainers",
    "transpile",
]


def _import_late(name: str) -> Any:
    if name in ("paddle", "torch"):
        return importlib.import_module(f".{name}", __name__)
    if name in _LATE:
        return getattr(importlib.import_module(_LATE[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


# A type checker that saw this would accept any name.
if not TYPE_CHECKING:
    __getattr__ = _import_late
