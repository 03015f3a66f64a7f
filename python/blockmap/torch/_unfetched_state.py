"""What `optimizer.state` has in place of a tensor that the trainer has no room for.

Lightning walks through that state after every `fit`, only to move it to the CPU.
"""

from __future__ import annotations

from typing import Any

import torch

from .._errors import BadInput
from .._job.description import Value
from ._placeholder import Placeholder


class UnfetchedState(Placeholder):
    value: Value

    @classmethod
    def of(cls, value: Value) -> UnfetchedState:
        dtype = getattr(torch, value.dtype)
        made: UnfetchedState = cls.make(value.shape, dtype, torch.device("cpu"))
        made.value = value
        return made

    def refusal(self, what: str) -> BadInput:
        return BadInput(
            f"{what} needs {self.value.name!r}, which is over a quarter of this machine's memory; "
            "save a checkpoint, which `blockmap export` writes out a piece at a time"
        )

    def act(self, function: Any, name: str, arguments: tuple[Any, ...], options: Any) -> Any:
        if name in ("to", "cpu", "cuda") and arguments[0] is self:
            probe = torch.empty(0, dtype=self.dtype, device="cpu")
            if function(probe, *arguments[1:], **options).dtype == self.dtype:
                return self
        raise self.refusal(name)

    def __deepcopy__(self, _: Any) -> UnfetchedState:
        return self

    def __reduce_ex__(self, _: Any) -> Any:
        raise self.refusal("pickling")
