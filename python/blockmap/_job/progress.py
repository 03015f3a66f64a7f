"""What a checkpoint holds of a script's loop, so that a resumed job equals an unbroken one.

docs/resuming.md has the rules as a user sees them.
"""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable
from typing import Any, Protocol

from . import objections, step_summary
from .generators import Generator, Generators, States, as_generator
from .loaders import TrackedLoader
from .place import Place, Settings
from .position import Position, fill, load_into
from .prefetch import without_prefetcher
from .random_trail import RandomTrail
from .saved_state import Tensors
from .step_summary import Gradients


class Framework(Tensors, Protocol):
    def generator(self) -> Generator: ...

    def is_loader(self, value: Any) -> bool: ...

    def loop_state(self) -> dict[str, Any]: ...

    def restore_loop_state(self, state: dict[str, Any]) -> None: ...

    def optimizer_settings(self) -> dict[str, float]: ...

    def has_new_gradients(self) -> bool: ...


class Moment(enum.Enum):
    PASS = enum.auto()
    """The forward pass of the next step is beginning, so its batch has been fetched."""
    STEP = enum.auto()
    """The next step is beginning, and no module has told us of its forward pass."""
    BETWEEN_STEPS = enum.auto()
    END = enum.auto()
    INTERRUPTION = enum.auto()
    """Part of a step may have been done."""

    @property
    def leads_to_step(self) -> bool:
        return self in (Moment.PASS, Moment.STEP)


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
        self._framework, self._saved, self._place = framework, saved, place
        self._first_steps, self._is_exact = steps, settings.exact_resume
        self._is_sync = settings.mode == "sync"
        self._point: dict[str, Any] = saved.get("point", {})
        self._has_own_share = self._point.get("trainers", place.trainers) == place.trainers
        self._next: dict[str, Any] = self._point.get("next", {}) if self._has_own_share else {}
        self.generators = Generators(framework.generator())
        self._trail = RandomTrail(self.generators)
        self._position = Position(self._note_use)
        self._loaders: dict[str, TrackedLoader] = {}
        self._first_settings = self._last_settings = framework.optimizer_settings()
        self._steps_with_new_rates = 0  # In a row.
        self._restored_settings: dict[str, float] | None = None  # Until the state is first used.
        self._has_own_rates = False
        self._objections: list[str] = []
        self.has_resumed = False
        self._steps = 0
        self._steps_with_writes: set[int] = set()
        self.loads_at_start = bool(self._point.get("loads_at_start"))
        """Whether the job's first run gave the model its weights after wrapping."""
        self.is_starting = True
        """Until the forward pass of the first step."""
        self.on_use: Callable[[], None] = lambda: None

    def resume(self, defaults: dict[str, Any], *, has_checkpoints: bool) -> dict[str, Any]:
        # As when a notebook's cell is run again, the state must stay with the weights.
        saved = self._position.to_save() if self._steps else self._saved.get("user", {})
        entries = {k: v for k, v in saved.items() if k not in self._position.state} | defaults
        helpers = set()
        for name, default in defaults.items():
            if name in saved and not (
                load_into(default, saved[name]) or fill(default, saved[name])
            ):
                entries[name] = saved[name]
            if has_checkpoints and self._take_care_of(name, without_prefetcher(default)):
                helpers.add(name)
        self._position.begin(entries, helpers)
        if has_checkpoints and not self._steps:
            for name in helpers & self._loaders.keys():
                self._restore_loader(name)
            self._restore_loop()
            self.is_starting = True
        self.has_resumed = True
        return self._position.state

    def _take_care_of(self, name: str, value: Any) -> bool:
        if self._framework.is_loader(value):
            if name in self._loaders:
                self._loaders[name].release()
            self._loaders[name] = TrackedLoader(
                name, value, self.generators, self._position, self._find_lead_up
            )
            return True
        if (generator := as_generator(value)) is not None:
            self.generators.add(f"state.{name}", generator)
        return generator is not None

    def _find_lead_up(self, uses: int) -> list[States]:
        trail = self._trail
        return trail.note_loader_at_start() if self.is_starting else trail.last_uses(uses)

    def _restore_loader(self, name: str) -> None:
        if (saved := self._saved.get("loaders", {}).get(name)) is None:
            return
        loader = self._loaders[name]
        is_alike = self._has_own_share and loader.length == saved["length"]
        if saved["batches"] and not self._has_own_share:
            self.object(objections.OTHER_SHARES, trainers=self._point["trainers"])
        elif saved["batches"] and not is_alike:
            self.object(
                objections.OTHER_LENGTH, name=name, now=loader.length, saved=saved["length"]
            )
        loader.restore(saved, has_own_share=is_alike)

    def _restore_loop(self) -> None:
        if not self._saved:
            self._trail.follow([])
            return
        self._framework.restore_loop_state(self._saved["loop"])
        self._restored_settings = self._framework.optimizer_settings()
        states = self._saved["random"][0]
        if self._has_own_share:
            self.generators.restore(states | self._saved.get("random_before_loop", {}))
            # One that cannot be restored would repeat the draws that the job began with.
            states = {name: state for name, state in states.items() if state is None}
        self.generators.branch(states, self._first_steps)
        trail = self._saved["random"] if self._has_own_share else []
        self._trail.follow(trail, ends_at_pass=bool(self._next))

    def object(self, reason: str, **facts: Any) -> None:
        if self._first_steps > 0:
            self._objections.append(reason.format(steps=self._first_steps, **facts))

    def _raise_objection(self) -> None:
        if self._objections and self._is_exact:
            raise objections.refusal(self._objections[0])

    def _note_own_rates(self) -> None:
        """What a script changes before it looks at its state, it has changed on purpose."""
        if self._restored_settings is not None:
            self._has_own_rates = self._restored_settings != self._framework.optimizer_settings()
            self._restored_settings = None

    def _note_use(self) -> None:
        if self.is_starting:
            self._note_own_rates()
            self._trail.note_use_at_start()
        else:
            self._trail.note_use()
            self.on_use()

    def note_read_of_steps(self) -> None:
        if self.has_resumed:
            self._position.note_read_of_steps()

    def note_write_to_weights(self) -> None:
        if self._steps < 2:
            self._steps_with_writes.add(self._steps)
        if self._steps == 0 and (self._next or not self.has_resumed):
            self.object(objections.OVERWRITTEN)
        if self._steps == 0 and self.loads_at_start:
            self._objections.append(objections.OVERWRITTEN)

    def note_first_pass(self, moment: Moment) -> None:
        self._note_own_rates()
        self.is_starting = False
        self._position.note_first_pass()
        self._trail.note_first_pass()
        if not self.has_resumed:
            return
        if not self._point.get("is_exact", True):
            self.object(objections.NO_PLACE)
        # In a notebook, the optimizer may be the one that the saved job ended with.
        known = self._point.get("settings", [self._first_settings])
        if self._has_own_share and self._first_settings not in known:
            self.object(objections.OTHER_SETTINGS)
        if self._next.get("moment") == moment.name:
            self._return_to_pass()
        self._raise_objection()

    def _return_to_pass(self) -> None:
        """The top of the loop has run a second time, and may have decayed a rate again."""
        marks = self._position.marks()
        if any(marks.get(name, mark) != mark for name, mark in self._next["marks"].items()):
            self.object(objections.OTHER_PLACE)
        self.generators.restore(self._next["random"])
        if self._has_own_rates:
            return
        before = self._framework.optimizer_settings()
        self._framework.restore_loop_state(self._saved["loop"])
        self._position.reload_objects(self._saved["user"])
        if before == self._framework.optimizer_settings():
            return
        if self._next["computes_rates"]:
            self.object(objections.OTHER_RATE)
        elif self._place.rank == 0:
            print(
                "blockmap: the loop has changed a rate again, and it is set back to that of the "
                "checkpoint; to go on at another rate, set it right after resume()",
                file=sys.stderr,
                flush=True,
            )

    @property
    def repeats_its_draws(self) -> bool:
        """Whether the first step can have the random numbers of the one that it stands for."""
        return self._next["random"]["framework"] is not None and all(
            loader.repeats_its_draws for loader in self._loaders.values()
        )

    @property
    def checks_step(self) -> bool:
        return not self._steps

    def check_step(self, gradients: Gradients) -> None:
        if not self.checks_step:
            return
        if not self.has_resumed:
            if self._first_steps:  # A library's load of its own checkpoint is not the fault.
                self._objections.clear()
            self.object(objections.NO_RESUME)
        elif "step" in self._next:  # A resume point is from before the step's gradients.
            settings = self._framework.optimizer_settings()
            if not self._has_own_rates and settings != self._next["step_settings"]:
                self.object(objections.OTHER_RATE)
            # An async step's gradient also depends on when the other trainers' steps arrive.
            can_repeat = self._is_sync and self.repeats_its_draws
            summary = step_summary.summarize(gradients)
            if can_repeat and not step_summary.is_same_step(self._next["step"], summary):
                self.object(objections.OTHER_STEP)
        self._raise_objection()

    def note_step(self) -> None:
        self._steps += 1
        # A write before every step, such as a clipping, is part of the loop.
        if not self._first_steps and self._steps <= 2:
            self.loads_at_start = self._steps_with_writes == {0}
        settings = self._framework.optimizer_settings()
        is_new = settings != self._last_settings
        self._steps_with_new_rates = self._steps_with_new_rates + 1 if is_new else 0
        self._last_settings = settings
        marks = self._position.note_step()
        for loader in self._loaders.values():
            loader.note_step(marks)
        # A loader tells where an epoch begins. Without one, the counters do or the draws must.
        has_new_epoch = self._position.has_moved_slow_counter
        if has_new_epoch or (self._position.has_moved_all and not self._loaders):
            self._trail.keep_draws(only_as_at_start=not has_new_epoch)
        self._trail.end()
        if self._loaders:
            self._trail.begin()

    def note_end_of_step(self) -> None:
        if self.has_resumed:
            self._trail.begin()

    def note_own_save(self) -> None:
        self._trail.note_own_save()

    def tells_position(self, moment: Moment) -> bool:
        """Whether a script that is restarted with the state of now comes back to this place."""
        if not self._steps:
            return bool(self._point.get("is_exact", True))
        if moment is Moment.INTERRUPTION:
            return False
        if moment is Moment.PASS and self._framework.has_new_gradients():
            return False
        loaders, is_in_pass = self._loaders.values(), moment.leads_to_step
        return all(each.can_resume for each in loaders) and (
            self._position.has_moved(is_in_pass=is_in_pass)
            or (moment is Moment.END and self._position.counts_early)
            or any(each.tells_position(is_in_pass=is_in_pass) for each in loaders)
        )

    @property
    def has_position(self) -> bool:
        """A script without one gets its checkpoints on time, for their weights."""
        return self._is_exact and bool(self._position.names or self._loaders)

    def should_wait(self, moment: Moment) -> bool:
        return self.has_position and not self.tells_position(moment)

    def to_save(self, moment: Moment, steps: int) -> dict[str, Any]:
        """If the moment leads to a step, `add_step` must follow."""
        inherited = self._saved.get("user", {})
        user = {k: v for k, v in inherited.items() if k not in self._position.state}
        user |= self._position.to_save(is_in_pass=moment.leads_to_step)
        has_moved = self._steps or (
            self.has_resumed
            and not moment.leads_to_step
            and self._position.has_moved(is_in_pass=False)
        )
        if self._saved and not has_moved:  # A script that only evaluates leaves the loop as it is.
            return self._saved | {"user": inherited | user}
        loop, now = self._framework.loop_state(), self.generators.states()
        random = [now]
        point = {
            "steps": steps,
            "trainers": self._place.trainers,
            "is_exact": self.tells_position(moment),
            "settings": [self._first_settings, self._framework.optimizer_settings()],
            "loads_at_start": self.loads_at_start,
        }
        if moment.leads_to_step and self._steps:
            has_scheduler = any(loop.get(name) for name in ("schedulers", "schedule", "rates"))
            point["next"] = {
                "moment": moment.name,
                "marks": self._position.marks(),
                "random": now,
                "computes_rates": self._steps_with_new_rates > 1 and not has_scheduler,
            }
            random = self._trail.to_save(now)
            lead_up = max((each.lead_up for each in self._loaders.values()), key=len, default=[])
            random[: len(lead_up)] = lead_up
        loaders = {name: each.to_save() for name, each in self._loaders.items()}
        return {
            "user": user,
            "loop": loop,
            "random": random,
            "random_before_loop": self._trail.before_loop(now if moment.leads_to_step else None),
            "loaders": loaders,
            "point": point,
        }

    def user_state(self) -> dict[str, Any]:
        return self._position.to_save()

    def add_step(self, state: dict[str, Any], gradients: Gradients) -> None:
        if self._steps:
            state["point"]["next"] |= {
                "step": step_summary.summarize(gradients),
                "step_settings": self._framework.optimizer_settings(),
            }

    def release(self) -> None:
        self._trail.end()
        self.is_starting, self.on_use = False, lambda: None
        # A loader that only the garbage collector frees takes seconds to stop its workers.
        self._position.release()
        while self._loaders:
            self._loaders.popitem()[1].release()
