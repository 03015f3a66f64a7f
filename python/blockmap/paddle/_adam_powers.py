"""Adam for the weight of a sparse Embedding, which gets a dense gradient from any other use.

Paddle's Adam advances its beta powers before it reads them if the gradient is sparse, and after if
it is dense. Pservers do the first for such a weight, since its uses are unknown when the plan is
made. So while its gradients are dense, their powers are kept one step behind Paddle's. An op that
chose in each step would change the program, and checkpoints of the same model would not resume.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from numpy.typing import NDArray

from .._job.description import Value
from ._parameter import Parameter


class AdamPowers:
    def __init__(self, parameter: Parameter, betas: Mapping[Value, float]) -> None:
        """`betas` go by their power."""
        self.parameter = parameter
        self.betas = {power: beta for power, beta in betas.items() if beta != 0}
        self.are_behind: bool | None = False
        """None if they are from an export, which does not say. The next gradient then does."""

    def to_paddles(self, value: Value, stored: NDArray[Any]) -> NDArray[Any]:
        """Any other state stays as it is."""
        return stored * self.betas[value] if self.are_behind and value in self.betas else stored

    def to_stored(self, value: Value, paddles: NDArray[Any]) -> NDArray[Any]:
        return paddles / self.betas[value] if self.are_behind and value in self.betas else paddles

    def shifted(self, read: Callable[[Value], NDArray[Any]]) -> dict[Value, NDArray[Any]]:
        """What the pservers must hold for the other kind of gradient."""
        return {
            power: read(power) * beta if self.are_behind else read(power) / beta
            for power, beta in self.betas.items()
        }
