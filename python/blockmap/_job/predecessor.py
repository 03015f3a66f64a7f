"""What a lost trainer has left, and the way by which the process in its place gets to where it was.

The script starts again, and comes to the forward pass of the resume point as it would after a
checkpoint. The others may be further by some collectives and by one step. This process goes through
those too, with their recorded results, and sends nothing for them.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import point_format
from .generators import digest
from .saved_state import Raw, Tensors
from .step_summary import sample_inputs

_PREFIX = "blockmap.point."


class Astray(Exception):
    """This process cannot do as the lost one did. The text says why."""


class ResumePoint(NamedTuple):
    """Each part is in the form of point_format.py, and all but the first may be empty."""

    at_pass: bytes
    """The state when a step's first forward pass began, and a sample of that pass's inputs."""
    collectives: bytes = b""
    """The purposes and results of the script's collectives since then."""
    step: bytes = b""
    """Once that step is taken: what the script has seen of the model on its way."""
    model: bytes = b""
    """With `step`: what the trainer keeps of the model, as it is afterwards."""

    def tensors(self) -> dict[str, Raw]:
        return {
            _PREFIX + name: ("uint8", [len(part)], np.frombuffer(part, "u1"))
            for name, part in zip(self._fields, self, strict=True)
            if part
        }

    @classmethod
    def among(cls, tensors: Mapping[str, Raw]) -> ResumePoint | None:
        names = (name for name in cls._fields if _PREFIX + name in tensors)
        parts = {name: tensors[_PREFIX + name][2].tobytes() for name in names}
        return cls(**parts) if parts else None


class Predecessor:
    def __init__(self, point: ResumePoint, framework: Tensors) -> None:
        self.point, self._framework = point, framework
        parts: list[Any] = [point_format.load(each, framework) if each else () for each in point]
        at_pass, collectives, step, model = parts
        self.saved: dict[str, Any] = at_pass["saved"]
        self.kept: dict[str, Raw] = at_pass["kept"]
        self._inputs = at_pass["inputs"]
        self.collectives: list[tuple[str, NDArray[Any]]] = list(collectives)
        self._to_repeat = collections.deque(self.collectives)
        self.step: dict[str, Any] | None = step or None
        """Until it has been repeated."""
        self.model: Any = model
        self.has_come_to_pass = False

    @property
    def is_ahead(self) -> bool:
        """Whether the other trainers have done with it what this process has yet to come to."""
        return not self.has_come_to_pass or bool(self._to_repeat) or self.step is not None

    def come_to_pass(self, inputs: Any, *, can_repeat: bool) -> None:
        if can_repeat and repr(sample_inputs(inputs)) != repr(self._inputs):
            raise Astray(
                "its first batch is not the one that the lost process had. Seed the data's split, "
                "and give resume() the DataLoader and all that the loop carries from step to step"
            )
        self.has_come_to_pass = True

    def repeat_collective(self, purpose: str, values: NDArray[Any]) -> None:
        if not self.has_come_to_pass:
            if values.size:
                raise Astray(f"it calls {purpose} on its way to the first step")
            return  # The others have passed every barrier that comes before the pass.
        was, result = self._to_repeat.popleft() if self._to_repeat else ("", values)
        if (was, result.shape) != (purpose, values.shape):
            raise Astray(f"it calls {purpose} where the lost process did not")
        values[:] = result

    def repeat_step(self, user: Mapping[str, Any]) -> dict[str, Any]:
        """`user` is the script's state now. Returns the step's record."""
        step, self.step = self.step, None
        if step is None:
            raise Astray("it leaves out a collective that the lost process had called")
        now = point_format.load(point_format.dump(user, self._framework), self._framework)
        if digest(now) != digest(step["user"]):
            raise Astray("the state of resume() has other values when it repeats the last step")
        return step
