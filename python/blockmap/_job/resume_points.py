"""Leaves with the pservers, in every step, what another process needs to take this trainer's place.

The base is a checkpoint's state, from the step's first forward pass. The next such state exists
only when the script has done its bookkeeping, long after the step is applied. So until then the
point is the same base and a record, by which the new process repeats that step without sending it.
predecessor.py has that side, and docs/resuming.md the rules as a user sees them.
"""

from __future__ import annotations

import time
from typing import Any, Protocol

from numpy.typing import NDArray

from .._errors import BadInput
from .._events import Event
from .._log import log
from .._native import Client
from . import point_format
from .generators import States, is_same_state
from .predecessor import Astray, Predecessor, ResumePoint
from .progress import Moment, Progress
from .saved_state import Raw, Tensors
from .step_summary import sample_inputs

_NO_RECORDER = "only a PyTorch script can repeat a step"


class Recorder(Protocol):
    """A repeated step meets weights that are updated already. This hides that from the script."""

    gap: str
    """Why the last step has no record, if the script is the cause."""

    def begin(self, repeated: Any) -> None:
        """At a step's first pass, with what `end` gave the lost process, or else None."""

    def end(self) -> Any:
        """At the step: what the model has given the script, or None if that is not enough."""

    def model_state(self) -> Any:
        """All that a forward pass may change in the model."""

    def restore_model_state(self, state: Any) -> None: ...

    def stop(self) -> None: ...


class Model(Tensors, Protocol):
    def kept_tensors(self) -> dict[str, Raw]: ...

    def find_tie(self) -> str:
        """Why the process cannot be lost alone, whatever its state. Empty if it can."""


def _random_at_pass(saved: dict[str, Any]) -> States:
    states: States = saved["point"].get("next", {}).get("random", {})
    return states


class ResumePoints:
    """Unless `is_on`, its calls do nothing."""

    def __init__(
        self,
        client: Client,
        model: Model,
        progress: Progress,
        predecessor: Predecessor | None,
        *,
        rank: int,
        is_on: bool,
    ) -> None:
        self._name = f"trainer {rank}"
        self._client, self._model, self._progress = client, model, progress
        self._predecessor, self.is_on = predecessor, is_on
        self.recorder: Recorder | None = None
        """Without one, there is no point from a step to the next pass."""
        self.awaits_pass = is_on
        self._is_first_step = True  # Of this process.
        self._point: ResumePoint | None = None  # While it leads to where this trainer is.
        self._collectives: list[tuple[str, NDArray[Any]]] = []
        self._random_at_pass: States = {}
        self._is_withheld = self._has_told_of_gap = False
        if predecessor is not None:
            self._point, self._collectives = predecessor.point, predecessor.collectives
            self._give()

    @property
    def is_behind(self) -> bool:
        """Whether this process has yet to get to where the lost one was."""
        return self._predecessor is not None and self._predecessor.is_ahead

    def give_up(self, reason: str) -> None:
        """From now on, the loss of this trainer takes the job back to its last checkpoint."""
        if self.is_on:
            self._client.note_irreplaceable(reason)
            self.stop()

    def stop(self) -> None:
        self.is_on, self.awaits_pass, self._point = False, False, None
        if self.recorder is not None:
            self.recorder.stop()

    def _give(self) -> None:
        if self._point is not None and not self._is_withheld:
            self._client.give_resume_point(self._point.tensors())

    def _dump(self, value: Any) -> bytes:
        """Empty if it is too large."""
        try:
            return point_format.dump(value, self._model)
        except point_format.TooLarge:
            return b""

    def is_due(self, moment: Moment) -> bool:
        return self.awaits_pass and (self._is_first_step or self._progress.tells_position(moment))

    def take_state(self, moment: Moment, inputs: Any, *, is_withheld: bool) -> None:
        """Call it if `is_due`. `is_withheld` if a new process could not do all of this step."""
        self.awaits_pass, self._is_withheld = False, is_withheld
        predecessor = self._predecessor
        if self._is_first_step and predecessor is not None:
            predecessor.come_to_pass(inputs, can_repeat=self._progress.repeats_its_draws)
        elif self.is_behind:
            raise Astray("it leaves out a collective that the lost process had called")
        elif tie := self._model.find_tie():
            self.give_up(tie)
        elif not self._is_first_step:  # Until a step is over, it is not known what counts steps.
            self._begin_point(moment, inputs)
        if self.recorder is not None and self._point is not None and moment is Moment.PASS:
            step = None if predecessor is None else predecessor.step
            self.recorder.begin(None if step is None else step["seen"])

    def _begin_point(self, moment: Moment, inputs: Any) -> None:
        saved = self._progress.to_save(moment, self._client.steps())
        self._random_at_pass = _random_at_pass(saved)
        state = {
            "saved": saved,
            "kept": self._model.kept_tensors(),
            "inputs": sample_inputs(inputs),
        }
        try:
            at_pass = self._dump(state)
        except BadInput as error:
            self.give_up(str(error))
            return
        if not at_pass:
            self.give_up(
                "its state, with the model's buffers and any optimizer that runs on the trainers, "
                f"has more than {point_format.MAX_BYTES >> 20} MiB"
            )
            return
        self._point, self._collectives = ResumePoint(at_pass), []
        self._give()

    def note_lack_of_position(self) -> None:
        """A step is beginning, and `is_due` has never been true for it."""
        self.give_up(
            "the state of resume() does not tell each step from the one before; give resume() the "
            "DataLoader or a counter of steps, and take one step for each batch"
            if self._progress.has_resumed
            else "the script does not call resume(), so a new process would start its loop again"
        )

    def repeats_collective(self, purpose: str, values: NDArray[Any]) -> bool:
        """For one of the script's. If so, `values` now has its result."""
        if self._predecessor is not None and self._predecessor.is_ahead:
            self._predecessor.repeat_collective(purpose, values)
            return True
        if values.size:
            self._check_is_in_loop(purpose)
        return False

    def _check_is_in_loop(self, purpose: str) -> None:
        if self._is_first_step and self.awaits_pass:
            self.give_up(
                self._model.find_tie()
                or f"the script or a library comes to {purpose} before the first step, and a new "
                "process would be alone in it"
            )

    def after_collective(self, purpose: str, result: NDArray[Any]) -> None:
        if self._point is not None:
            self._collectives.append((purpose, result.copy()))
            collectives = self._dump(self._collectives)
            self._point = self._point._replace(collectives=collectives) if collectives else None
            self._give()

    def before_unrepeatable(self, purpose: str) -> None:
        """For what the trainers do together and cannot be recorded, such as a save or a write."""
        if self.is_behind:
            raise Astray(f"it comes to {purpose}, which the other trainers are not in")
        self._check_is_in_loop(purpose)
        self._point = None

    def forget(self) -> None:
        """Until the next pass, since the trainers go through steps that some sit out."""
        self._point = None

    def repeat_step(self) -> None:
        """At a step that begins while `is_behind`. The lost process has sent it."""
        assert self._predecessor is not None
        step = self._predecessor.repeat_step(self._progress.user_state())
        assert self.recorder is not None
        self.recorder.end()
        self.recorder.restore_model_state(self._predecessor.model)
        self._progress.generators.restore(_random_at_pass(self._predecessor.saved) | step["random"])

    def before_step(self, *, is_model_final: bool) -> dict[str, Raw]:
        """Returns the point for after the step, if there is one and `is_model_final`.

        Otherwise the step brings trainer 0's buffers, and the point is given with those.
        """
        if not self.is_on:
            return {}
        point, self._point = self._point, None
        seen = None if self.recorder is None else self.recorder.end()
        if point is None:
            return {}
        if seen is None:
            self._tell_of_gap(_NO_RECORDER if self.recorder is None else self.recorder.gap)
            return {}
        # The point has those that have not moved since the pass, and each takes long to write.
        states, earlier = self._progress.generators.states(), self._random_at_pass
        random = {k: v for k, v in states.items() if not is_same_state(v, earlier.get(k))}
        step = {"seen": seen, "user": self._progress.user_state(), "random": random}
        try:
            self._point = point._replace(step=self._dump(step))
        except BadInput as error:
            self.give_up(str(error))
        if is_model_final:
            self._add_model()
        return self._point.tensors() if self._point is not None and is_model_final else {}

    def _tell_of_gap(self, cause: str) -> None:
        if cause and not self._has_told_of_gap:
            self._has_told_of_gap = True
            text = (
                "if this trainer is lost between an update and its next forward pass, the job goes "
                f"back to its last checkpoint, since {cause}"
            )
            log(Event("notice", self._name, text, time.time_ns() // 1000))

    def _add_model(self) -> None:
        if self._point is not None and self.recorder is not None:
            model = self._point.step and self._dump(self.recorder.model_state())
            self._point = self._point._replace(model=model) if model else None

    def after_step(self) -> None:
        self._is_first_step, self._is_withheld, self.awaits_pass = False, False, self.is_on
        if self._point is not None and not self._point.model:
            self._add_model()
            self._give()
