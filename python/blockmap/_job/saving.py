"""A trainer's answers to the pservers' checkpoints: what it gives them, and when."""

from __future__ import annotations

import signal
import sys
import warnings
from typing import Any, Protocol

from .._native import Client
from . import saved_state, signals
from .place import Place, Settings
from .progress import Framework, Moment, Progress
from .saved_state import Raw


class Model(Framework, Protocol):
    def kept_tensors(self) -> dict[str, Raw]: ...


class Saving:
    """In a job without checkpoints, its calls do nothing."""

    def __init__(
        self, client: Client, model: Model, place: Place, settings: Settings, *, only_reads: bool
    ) -> None:
        """With `only_reads`, the job has loaded another's checkpoint and is not going to train."""
        self._client, self._model, self._rank = client, model, place.rank
        self._has_explained_wait = False
        self.is_on = client.wants_state()
        self.restored_tensors = client.restored_state()
        steps = client.steps()
        saved = saved_state.unpack(self.restored_tensors, model, steps)
        self.restored_loop: dict[str, Any] = saved.get("loop", {})
        # A job that continues from another's checkpoint counts from 0, and has a loop of its own.
        if steps == 0 and saved and saved["point"]["steps"] != 0 and not only_reads:
            saved = {}
        behind = 0 if only_reads or not steps else steps - saved.get("point", {}).get("steps", 0)
        self.steps_to_replay = max(behind, 0) if settings.mode == "async" else 0
        """An async trainer that replaces a lost one has an older state than the pservers have
        steps. It goes through those batches again, and sends nothing for them."""
        self.progress = Progress(model, saved, self.steps, place, settings)
        if behind != self.steps_to_replay:
            self.progress.object(f"it lacks the state that the script had after step {steps}")
        if self.is_on:
            signals.watch()

    @property
    def steps(self) -> int:
        return self._client.steps() - self.steps_to_replay

    @property
    def _is_due(self) -> bool:
        return self.is_on and self._client.wants_state()

    @property
    def _may_postpone(self) -> bool:
        return not self._client.is_checkpoint_urgent()

    @property
    def awaits_forward(self) -> bool:
        """Whether `before_pass` is to be called at the next training pass."""
        return self.is_on and (self.progress.is_starting or self._is_due)

    def resume(self, defaults: dict[str, Any]) -> dict[str, Any]:
        state = self.progress.resume(defaults, has_checkpoints=self.is_on)
        if self.is_on:  # What cannot be saved is better known now than in an hour.
            saved_state.pack(self.progress.to_save(Moment.BETWEEN_STEPS, self.steps), self._model)
        return state

    def give_state(self, moment: Moment, inputs: Any = None) -> None:
        """At the end it completes no checkpoint, since the script may yet turn out to fail."""
        if self.is_on:
            state = saved_state.pack(self.progress.to_save(moment, self.steps, inputs), self._model)
            is_final = moment in (Moment.PASS, Moment.BETWEEN_STEPS)
            self._client.give_state(self.steps, self._model.kept_tensors() | state, is_final)

    def pass_on_signals(self) -> None:
        if received := signals.take_received():
            self._client.ask_for_checkpoint(signal.SIGTERM in received)

    def before_pass(self, inputs: Any) -> None:
        if self.is_on and self.progress.is_starting:
            self.progress.note_first_pass(inputs)

    def answer_in_pass(self, inputs: Any) -> None:
        if self._is_due and not (self.progress.should_wait(Moment.PASS) and self._may_postpone):
            self.give_state(Moment.PASS, inputs)
        elif self._is_due:
            self._client.postpone_checkpoint()
            if self._rank == 0 and not self._has_explained_wait:
                self._has_explained_wait = True
                print(
                    "blockmap: a checkpoint waits until the state of resume() changes, since the "
                    "job could not resume from here; to save within an epoch, give resume() the "
                    "DataLoader",
                    file=sys.stderr,
                    flush=True,
                )
        self.pass_on_signals()

    def before_step(self) -> None:
        if self.is_on:
            self.progress.note_step()

    def after_step(self) -> None:
        """Or after a collective, where a checkpoint may also be announced."""
        if self._is_due:
            self.progress.note_checkpoint_is_due()

    def before_idle_step(self) -> None:
        # This trainer may have counted the epoch that the others are still in.
        if self._is_due and self.progress.has_position and self._may_postpone:
            self._client.postpone_checkpoint()
        elif self._is_due:
            self.give_state(Moment.BETWEEN_STEPS)

    def before_async_collective(self) -> None:
        # The script may have yet to count the last step, and others must not wait for its answer.
        if self._is_due and not self.progress.is_starting and self._may_postpone:
            self._client.postpone_checkpoint()

    def complete_own_save(self) -> None:
        if self.progress.should_wait(Moment.BETWEEN_STEPS):
            warnings.warn(
                "the job will refuse to resume from this checkpoint, since the state of resume() "
                "is as it was at the last step; count the epoch before save_checkpoint(), or give "
                "resume() the DataLoader",
                stacklevel=4,
            )
        self.give_state(Moment.BETWEEN_STEPS)
        # The script may fail or exit on its next line, which would break the save off.
        self._client.await_checkpoint()

    def stop(self) -> None:
        signals.stop_watching()
        self.progress.release()
