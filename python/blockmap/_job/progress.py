"""What a checkpoint holds of a script's loop, so that a resumed job equals an unbroken one.

docs/resuming.md has the rules as a user sees them.
"""

from __future__ import annotations

import collections
import enum
from typing import Any, Protocol

from .._errors import BadInput
from . import batch_summary
from .generators import Generator, Generators, States, as_generator, digest
from .loaders import TrackedLoader
from .place import Place, Settings
from .position import Position
from .saved_state import Tensors


class Framework(Tensors, Protocol):
    def generator(self) -> Generator: ...

    def is_loader(self, value: Any) -> bool: ...

    def loop_state(self) -> dict[str, Any]: ...

    def restore_loop_state(self, state: dict[str, Any]) -> None: ...

    def optimizer_settings(self) -> dict[str, float]: ...


class Moment(enum.Enum):
    PASS = enum.auto()
    """The forward pass of the next step is beginning, so its batch has been fetched."""
    BETWEEN_STEPS = enum.auto()
    END = enum.auto()
    INTERRUPTION = enum.auto()
    """An exception may have come in the middle of a step."""


class Progress:
    def __init__(
        self,
        framework: Framework,
        saved: dict[str, Any],
        steps: int,
        place: Place,
        settings: Settings,
    ) -> None:
        """`saved` is what `to_save` gave in an earlier run, which took `steps`, or is empty."""
        self._first_steps = steps
        self._framework, self._saved, self._place = framework, saved, place
        self._is_exact = settings.exact_resume
        self._point: dict[str, Any] = saved.get("point", {})
        self._generators = Generators(framework.generator())
        self._position = Position(self._note_access)
        self._loaders: dict[str, TrackedLoader] = {}
        self._first_settings = framework.optimizer_settings()
        self._objections: list[str] = []
        self._has_resumed = self._has_stepped = self._steers_by_steps = False
        self.is_starting = True
        """Until the forward pass of the first step."""
        # A script may draw numbers to make a batch, and a restarted one draws them again. So the
        # generators are saved as they were at the last use of the state before those draws.
        self._first_random = 0
        self._accesses_after_draws: int | None = None  # None if it makes no such draws.
        self._randoms: collections.deque[States] | None = None

    @property
    def _has_own_share(self) -> bool:
        return bool(self._point.get("trainers", self._place.trainers) == self._place.trainers)

    def resume(self, defaults: dict[str, Any], *, has_checkpoints: bool) -> dict[str, Any]:
        saved = self._saved.get("user", {})
        entries = {k: v for k, v in saved.items() if k not in self._position.state} | defaults
        helpers = set()
        for name, default in defaults.items():
            if name in saved and hasattr(default, "state_dict"):
                (getattr(default, "load_state_dict", None) or default.set_state_dict)(saved[name])
            elif name in saved:
                entries[name] = saved[name]
            if has_checkpoints and self._take_care_of(name, default):
                helpers.add(name)
        self._position.begin(entries, helpers)
        for name in helpers & self._loaders.keys():
            self._restore_loader(name)
        if not self._has_stepped and has_checkpoints:
            self._restore_loop()
            self.is_starting, self._accesses_after_draws = True, None
            self._first_random = digest(self._generators.states())
        self._has_resumed = True
        return self._position.state

    def _take_care_of(self, name: str, value: Any) -> bool:
        if self._framework.is_loader(value):
            if name in self._loaders:
                self._loaders[name].release()
            self._loaders[name] = TrackedLoader(name, value, self._generators, self._position)
            return True
        if (generator := as_generator(value)) is not None:
            self._generators.add(f"state.{name}", generator)
        return generator is not None

    def _restore_loader(self, name: str) -> None:
        if (saved := self._saved.get("loaders", {}).get(name)) is None:
            return
        misfit = self._loaders[name].misfit(saved)
        if saved["batches"] and not self._has_own_share:
            self.object(
                f"it was saved in the middle of an epoch of {self._point['trainers']} trainers, "
                "whose shares of the data were others. Finish that epoch on as many"
            )
        elif misfit:
            self.object(f"the loader {name!r} {misfit}. Keep the data and the batch size")
        self._loaders[name].restore(saved, has_own_share=self._has_own_share and not misfit)

    def _restore_loop(self) -> None:
        if not self._saved:
            return
        self._framework.restore_loop_state(self._saved["loop"])
        states = self._saved["random"]
        if self._has_own_share:
            self._generators.restore(states)
            # Else it would repeat the draws that the job began with.
            states = {name: state for name, state in states.items() if state is None}
        self._generators.branch(states, self._first_steps)

    def object(self, reason: str) -> None:
        """Keeps the job from training on, though the script may still use the model."""
        if self._first_steps > 0 and self._is_exact:
            self._objections.append(reason)

    def _raise_objection(self) -> None:
        if self._objections:
            raise BadInput(
                f"the job cannot resume from its checkpoint, since {self._objections[0]}. To train "
                "anew on its weights, use --continue-from, or configure(continue_from=...) when "
                "alone. To go on although batches may be repeated or left out, call "
                "configure(exact_resume=False)"
            )

    def _has_drawn(self) -> bool:
        return digest(self._generators.states()) != self._first_random

    def _note_access(self) -> None:
        if self._randoms is not None:
            self._randoms.append(self._generators.states())
        elif self.is_starting and self._first_random:
            if self._accesses_after_draws is not None:
                self._accesses_after_draws += 1
            elif self._has_drawn():
                self._accesses_after_draws = 1

    def note_read_of_steps(self) -> None:
        self._steers_by_steps |= self.is_starting and self._has_resumed

    def note_first_pass(self, inputs: Any) -> None:
        self.is_starting = False
        self._position.note_first_pass()
        if not self._has_resumed:
            return
        if self._accesses_after_draws is None and self._has_drawn():
            self._accesses_after_draws = 0
        if not self._point.get("is_exact", True):
            self.object(
                "the state that resume() keeps does not say where the loop was after step "
                f"{self._point['steps']}. Keep the loop's counters and its DataLoader there, and "
                "remove that checkpoint to go on from the one before"
            )
        # In a notebook, the optimizer may be the one that the saved job ended with.
        known = self._point.get("settings", [self._first_settings])
        if self._has_own_share and self._first_settings not in known:
            self.object(
                "it is of a job whose optimizer began with other settings. Give this job a folder "
                "of its own"
            )
        if "next" in self._point and self._has_own_share:
            self._check_pass(self._point["next"], inputs)
        self._raise_objection()

    def _check_pass(self, expected: dict[str, Any], inputs: Any) -> None:
        marks = self._position.marks()
        if any(marks.get(name, mark) != mark for name, mark in expected["marks"].items()):
            self.object("the script changed the state of resume() on its way to the first step")
        now = batch_summary.summarize(inputs, self._framework)
        if not batch_summary.is_same_batch(expected["batch"], now):
            self.object(
                f"its first batch is not the one that followed step {self._point['steps']}. Keep "
                "the data, and give resume() the DataLoader and any random generator of your own"
            )
        self._generators.restore(expected["random"])

    def note_step(self) -> None:
        if not self._has_resumed:
            self.object(
                "the script does not call resume(), so its loop would start again on weights that "
                "are trained already. Keep the loop's counters in the dict of optimizer.resume()"
            )
        self._raise_objection()
        self._has_stepped, self._randoms = True, None
        marks = self._position.note_step()
        for loader in self._loaders.values():
            loader.note_step(marks)

    def note_checkpoint_is_due(self) -> None:
        """Call it right after a step."""
        if self._accesses_after_draws is not None:
            length = self._accesses_after_draws + 1
            self._randoms = collections.deque([self._generators.states()], length)

    def _tells_position(self, moment: Moment) -> bool:
        """Whether a script that is restarted with the state of now comes back to this place."""
        if not self._has_stepped:
            return bool(self._point.get("is_exact", True))
        is_in_pass = moment is Moment.PASS
        return moment is not Moment.INTERRUPTION and (
            self._steers_by_steps
            or self._position.has_moved(is_in_pass=is_in_pass)
            or (moment is Moment.END and self._position.counts_early)
            or any(each.tells_position(is_in_pass=is_in_pass) for each in self._loaders.values())
        )

    @property
    def has_position(self) -> bool:
        """A script without a position gets its checkpoints on time, for their weights."""
        return self._is_exact and bool(self._position.names or self._loaders)

    def should_wait(self, moment: Moment) -> bool:
        return self.has_position and not self._tells_position(moment)

    def to_save(self, moment: Moment, steps: int, inputs: Any = None) -> dict[str, Any]:
        is_in_pass = moment is Moment.PASS
        user = self._saved.get("user", {}) | self._position.to_save(is_in_pass=is_in_pass)
        has_moved = self._has_stepped or (
            self._has_resumed and not is_in_pass and self._position.has_moved(is_in_pass=False)
        )
        if self._saved and not has_moved:  # A script that only evaluates leaves the loop as it is.
            return self._saved | {"user": user}
        random = self._generators.states()
        point = {
            "steps": steps,
            "trainers": self._place.trainers,
            "is_exact": self._tells_position(moment),
            "settings": [self._first_settings, self._framework.optimizer_settings()],
        }
        if is_in_pass and self._has_stepped:
            batch = batch_summary.summarize(inputs, self._framework)
            point["next"] = {"marks": self._position.marks(), "batch": batch, "random": random}
            random = self._randoms[0] if self._randoms else random
        return {
            "user": user,
            "loop": self._framework.loop_state(),
            "random": random,
            "loaders": {name: each.to_save() for name, each in self._loaders.items()},
            "point": point,
        }

    def release(self) -> None:
        self._randoms, self.is_starting = None, False
        for loader in self._loaders.values():
            loader.release()
