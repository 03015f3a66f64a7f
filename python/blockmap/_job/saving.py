"""A trainer's answers to the pservers' checkpoints: what it gives them, and when."""

from __future__ import annotations

import signal
import sys
import warnings
from typing import Any, Protocol

from .._native import Client
from . import objections, saved_state, signals
from .continuation import Continuation
from .place import Place, Settings
from .predecessor import Predecessor, ResumePoint
from .progress import Framework, Moment, Progress
from .saved_state import Raw
from .step_summary import Gradients

# Fewer are usual in a loop that takes several steps for each batch.
_POSTPONEMENTS_TO_EXPLAIN = 8


class Model(Framework, Protocol):
    def kept_tensors(self) -> dict[str, Raw]: ...

    def watch_forward(self) -> None: ...


class Saving:
    """In a job without checkpoints, it at most follows the loop for the resume points."""

    def __init__(
        self,
        client: Client,
        model: Model,
        place: Place,
        settings: Settings,
        *,
        only_reads: bool,
        has_resume_points: bool,
    ) -> None:
        """With `only_reads`, the job has loaded another's checkpoint and is not going to train."""
        self._client, self._model, self._rank = client, model, place.rank
        self._is_sync = settings.mode == "sync"
        self._postponements = 0  # In a row, until the script has been told of them.
        # A checkpoint takes the state at the next forward pass, when the script has done its
        # bookkeeping. That is held until the step, whose gradients a resumed job is checked by.
        self._held: tuple[dict[str, Any], dict[str, Raw]] | None = None
        self._is_watching = False
        self._has_missed_pass = self._sees_passes = self._may_have_moved = False
        self._owes_amendment = False
        self.is_on = client.wants_state()
        self.follows_loop = self.is_on or has_resume_points
        self.restored_tensors = client.restored_state()
        self.continuation = Continuation.of(self.restored_tensors)
        steps = client.steps()
        point = ResumePoint.among(self.restored_tensors)
        self.predecessor = None if point is None else Predecessor(point, model)
        """Set if this process takes the place of a lost sync trainer."""
        if self.predecessor is None:
            saved = saved_state.unpack(self.restored_tensors, model, steps)
        else:
            saved, self.restored_tensors = self.predecessor.saved, self.predecessor.kept
        self.restored_loop: dict[str, Any] = saved.get("loop", {})
        # A job that continues from another's checkpoint counts from 0, and has a loop of its own.
        loads_at_start = bool(saved.get("point", {}).get("loads_at_start"))
        self.is_continued = steps == 0 and bool(saved) and saved["point"]["steps"] != 0
        if self.is_continued and not only_reads:
            saved = {}
        behind = 0 if only_reads or not steps else steps - saved.get("point", {}).get("steps", 0)
        may_replay = settings.mode == "async" or self.predecessor is not None
        self.steps_to_replay = max(behind, 0) if may_replay else 0
        """A trainer that replaces a lost one may have an older state than the pservers have steps.
        It goes through those batches again, and sends nothing for them."""
        self.progress = Progress(model, saved, self.steps, place, settings)
        if behind != self.steps_to_replay:
            self.progress.object(objections.NO_STATE)
        self.progress.loads_at_start, self.progress.on_use = loads_at_start, self._note_use
        if self.is_on:
            signals.watch()

    @property
    def steps(self) -> int:
        return self._client.steps() - self.steps_to_replay

    @property
    def _is_due(self) -> bool:
        # A sync checkpoint is of the step that the other trainers are at.
        is_behind = self._is_sync and self.steps_to_replay > 0
        return self.is_on and not is_behind and self._client.wants_state()

    @property
    def owes_amendment(self) -> bool:
        return self._owes_amendment

    @property
    def _may_postpone(self) -> bool:
        return not self._client.is_checkpoint_urgent()

    @property
    def awaits_forward(self) -> bool:
        """Whether `before_pass` is to be called at the next training pass."""
        is_wanted = self._is_watching and self._may_have_moved and self._held is None
        return self.follows_loop and (self.progress.is_starting or is_wanted)

    def _note_use(self) -> None:
        if self._is_watching and not self._may_have_moved:
            self._may_have_moved = True
            self._model.watch_forward()

    def resume(self, defaults: dict[str, Any]) -> dict[str, Any]:
        state = self.progress.resume(defaults, has_checkpoints=self.follows_loop)
        if self.is_on:  # What cannot be saved is better known now than in an hour.
            saved_state.pack(self.progress.to_save(Moment.BETWEEN_STEPS, self.steps), self._model)
        return state

    def _give(self, state: dict[str, Any], kept: dict[str, Raw], *, is_final: bool) -> None:
        self._client.give_state(self.steps, kept | saved_state.pack(state, self._model), is_final)

    def give_state(self, moment: Moment) -> None:
        """At the end it completes no checkpoint, since the script may yet turn out to fail."""
        if self.is_on:
            state, kept = self.progress.to_save(moment, self.steps), self._model.kept_tensors()
            self._give(state, kept, is_final=moment is Moment.BETWEEN_STEPS)

    def pass_on_signals(self) -> None:
        if received := signals.take_received():
            self._client.ask_for_checkpoint(signal.SIGTERM in received)

    def _hold_state(self, moment: Moment) -> None:
        """As a copy, since the pass changes buffers and the script may add to its lists."""
        packed = saved_state.pack(self.progress.to_save(moment, self.steps), self._model)
        kept = {k: (*raw[:2], raw[2].copy()) for k, raw in self._model.kept_tensors().items()}
        self._held = saved_state.unpack(packed, self._model, self.steps), kept

    def before_pass(self) -> None:
        if not self.awaits_forward:
            return
        if self.progress.is_starting:
            self._held, self._sees_passes, self._is_watching = None, True, self._is_due
            self.progress.note_first_pass(Moment.PASS)
        self._may_have_moved = False
        if self._is_watching and not self.progress.should_wait(Moment.PASS):
            self._hold_state(Moment.PASS)
        self._has_missed_pass = self._held is None

    def _postpone(self) -> None:
        self._client.postpone_checkpoint()
        self._postponements += 1
        if self._rank == 0 and self._postponements == _POSTPONEMENTS_TO_EXPLAIN:
            print(
                "blockmap: a checkpoint waits until the state of resume() changes, since the job "
                "could not resume from here; to save within an epoch, give resume() the DataLoader",
                file=sys.stderr,
                flush=True,
            )

    def _answer(self, gradients: Gradients) -> None:
        if self._held is not None:
            self.progress.add_step(self._held[0], gradients)
            self._give(*self._held, is_final=True)
            if self._postponements < _POSTPONEMENTS_TO_EXPLAIN:
                self._postponements = 0
            return
        waits = self.progress.has_position and self._may_postpone
        if self._owes_amendment or not waits:
            state = self.progress.to_save(Moment.INTERRUPTION, self.steps)
            self._give(state, self._model.kept_tensors(), is_final=not waits)
        if self._owes_amendment and self.progress.has_position:
            warnings.warn(
                "the job will refuse to resume from the checkpoint of save_checkpoint(), since the "
                "state of resume() does not say where the loop is; give resume() the DataLoader",
                stacklevel=1,
            )
        if waits and self._is_due:
            self._postpone()

    @property
    def needs_gradients(self) -> bool:
        """Whether `before_step` is going to read them."""
        return self.is_on and (self._is_due or self._owes_amendment or self.progress.checks_step)

    def before_update(self) -> None:
        if not self.follows_loop:
            return
        if self.progress.is_starting:
            self.progress.note_first_pass(Moment.STEP)
        has_had_pass = self._held is not None or self._has_missed_pass
        if (self._is_due or self._owes_amendment) and not has_had_pass:
            if not self.progress.should_wait(Moment.STEP):
                self._hold_state(Moment.STEP)
            self._has_missed_pass = self._held is None

    def before_step(self, gradients: Gradients) -> None:
        if not self.follows_loop:
            return
        self.before_update()
        self.progress.check_step(gradients)
        if self._is_due or self._owes_amendment:
            self._answer(gradients)
        self.pass_on_signals()
        self._held = None
        self._is_watching = self._has_missed_pass = self._owes_amendment = False
        self.progress.note_step()

    def _watch(self) -> None:
        self._is_watching = self._may_have_moved = True
        self._model.watch_forward()

    def after_step(self) -> None:
        if self.follows_loop:
            self.progress.note_end_of_step()
        if self._is_due:
            self._watch()

    def after_collective(self) -> None:
        if self._is_due and not self._is_watching and not self.progress.is_starting:
            self._has_missed_pass = self._sees_passes  # It may stand between a pass and its step.
            self._watch()

    def before_idle_step(self) -> None:
        self._held, self._owes_amendment = None, False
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
        self.progress.note_own_save()
        self.give_state(Moment.BETWEEN_STEPS)
        # What the script does until its next step is added to the checkpoint then.
        self._held, self._has_missed_pass, self._owes_amendment = None, False, self._is_sync
        self._watch()
        # The script may fail or exit on its next line, which would break the save off.
        self._client.await_checkpoint()

    def stop(self) -> None:
        signals.stop_watching()
        self.progress.release()
