"""A script's membership of a job, from its plan to its exit."""

from __future__ import annotations

import atexit
import os
import signal
import sys
import warnings
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._errors import BadInput, Error, JobFailed
from .._plan import transpile
from .._temporary_folder import temporary_folder
from . import saved_state, signals
from .own_pservers import OwnPservers
from .place import find_place, settings
from .saved_state import Raw


class Session(ABC):
    """A subclass for each kind of model says how that takes part."""

    current: ClassVar[Session | None] = None

    def __init__(
        self,
        main: Any,
        startup: Any,
        loss_reduction: Literal["mean", "sum"] | None,
        table_config: Any = None,
    ) -> None:
        self.settings = settings()
        self.place = find_place()
        if Session.current is not None:
            if self.place.pservers:
                raise BadInput("a launched script trains one job; give it all optimizers at once")
            # As when a notebook's cell is run again, perhaps because that job has failed.
            try:
                Session.current.close()
            except JobFailed as failure:
                warnings.warn(f"the earlier job has ended: {failure}", stacklevel=1)
        self._process = os.getpid()
        self._own: OwnPservers | None = None
        # Nothing reads it once all are connected.
        with temporary_folder() as folder:
            if not self.place.pservers:
                self._own = OwnPservers(self.settings, folder)
            try:
                self.plan = transpile(
                    main,
                    startup,
                    pservers=self._own.endpoints if self._own else self.place.pservers,
                    trainers=self.place.trainers,
                    out=folder / "plan",
                    mode=self.settings.mode,
                    min_block_size=self.settings.min_block_size,
                    loss_reduction=loss_reduction,
                    table_config=table_config,
                    profile=self.settings.profile,
                    previous=self.settings.previous,
                )
                self.client = self._connect(folder / "plan")
            except BaseException:
                self._kill_own_pservers()
                raise
        Session.current = self
        atexit.register(self._at_exit)
        self.has_checkpoints = self.client.wants_state()
        self.restored_tensors = self.client.restored_state()
        self._user_state: dict[str, Any] = {}
        self._restored: dict[str, Any] | None = None
        self._state_of_last_batch: dict[str, Any] | None = None
        if self.has_checkpoints:
            signals.watch()
        if self.settings.checkpoints is not None and not self.has_checkpoints:
            self.abort("the script wants checkpoints")
            raise BadInput("the script wants checkpoints; give `blockmap launch` --checkpoints too")

    @abstractmethod
    def to_raw(self, value: Any) -> Raw | None:
        """A tensor of the framework, or None for anything else."""

    @abstractmethod
    def from_raw(self, raw: Raw) -> Any: ...

    @abstractmethod
    def kept_tensors(self) -> dict[str, Raw]:
        """The plan's persistables that trainers hold."""

    def loop_state(self) -> Any:
        """What else the next step depends on, such as random generators."""
        return None

    def restore_loop_state(self, state: Any) -> None:  # noqa: B027
        pass

    def settle_edits(self) -> None:  # noqa: B027
        """Gives the pservers what the script has written to parameters."""

    def note_new_values(self) -> None:  # noqa: B027
        """The client's parameters have changed."""

    def release(self) -> None:  # noqa: B027
        """The job is over, and the model must do without the client."""

    def _connect(self, plan: Path) -> _native.Client:
        own = self._own
        timeouts = self.settings.connect_timeout, self.settings.failure_timeout
        if own is None:
            return _native.Client(plan, self.place.rank, "", *timeouts, lambda: False)
        own.start(plan)
        try:
            return _native.Client(plan, 0, own.credentials, *timeouts, own.has_failed)
        except Error:
            own.raise_failure()
            raise

    @property
    def is_open(self) -> bool:
        return Session.current is self

    def check_is_open(self, what: str) -> None:
        if not self.is_open:
            raise BadInput(f"{what} needs the pservers, and the job is over; do it before close()")

    def _restored_state(self) -> dict[str, Any]:
        if self._restored is None:
            self._restored = saved_state.unpack(self.restored_tensors, self)
        return self._restored

    def resume(self, defaults: dict[str, Any]) -> dict[str, Any]:
        self.check_is_open("resume()")
        restored = self._restored_state()
        saved = restored.get("user", {})
        for name, default in defaults.items():
            self._user_state[name] = default
            if name in saved and hasattr(default, "state_dict"):
                load = getattr(default, "load_state_dict", None) or default.set_state_dict
                load(saved[name])
            elif name in saved:
                self._user_state[name] = saved[name]
        self._user_state.update({k: v for k, v in saved.items() if k not in self._user_state})
        if (loop := restored.pop("loop", None)) is not None:
            self.restore_loop_state(loop)
        if self.has_checkpoints:
            self._packed_state()  # What cannot be saved is better known now than in an hour.
        return self._user_state

    def _script_state(self, *, only_schedulers: bool = False) -> dict[str, Any]:
        user = dict(self._restored_state().get("user", {}))
        for name, value in self._user_state.items():
            is_asked = hasattr(value, "state_dict") and (
                hasattr(value, "step") or not only_schedulers
            )
            user[name] = value.state_dict() if is_asked else value
        return {"user": user, "loop": self.loop_state()}

    def _packed_state(self, state: dict[str, Any] | None = None) -> dict[str, Raw]:
        state = state or self._script_state()
        user = {
            k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in state["user"].items()
        }
        return saved_state.pack({**state, "user": user}, self)

    def give_state(self, state: dict[str, Any] | None = None, *, is_final: bool = True) -> None:
        if self.has_checkpoints:
            tensors = {**self.kept_tensors(), **self._packed_state(state)}
            self.client.give_state(self.client.steps(), tensors, is_final)

    def wants_state(self) -> bool:
        return self.has_checkpoints and self.client.wants_state()

    def prepare_for_step(self) -> None:
        """Call it as late as the script's state is still that of the last step."""
        self.settle_edits()
        if self.wants_state():
            self.give_state()
        if received := signals.take_received():
            self.client.ask_for_checkpoint(signal.SIGTERM in received)

    def note_own_batch(self) -> None:
        """A trainer that runs out of data counts its epoch while the others are still in it. A
        checkpoint of that time must take that back, or they would resume an epoch apart."""
        if self.has_checkpoints and self.place.trainers > 1:
            self._state_of_last_batch = self._script_state(only_schedulers=True)

    def _step_without_samples(self) -> None:
        if self.client.is_edited():
            self.settle_edits()
        if self.wants_state():
            self.give_state(self._state_of_last_batch)
        try:
            self.client.take_step(0, {}, [], [], [])
        finally:
            self.note_new_values()

    def all_reduce(self, purpose: str, reduction: str, values: NDArray[Any]) -> None:
        """Meanwhile it takes steps without samples, if others have more data."""
        self.check_is_open(purpose)
        is_async = self.settings.mode == "async"
        if is_async:
            self.settle_edits()
        # The script may have yet to count the last step, so no checkpoint is completed here.
        if self.wants_state():
            self.give_state(is_final=False)
        # Under any reduction, another trainer changes one of these.
        own_mark = [self.place.rank + 1, -self.place.rank - 1]
        combined, idle_steps = np.append(values, own_mark).astype("float64"), 0
        while not self.client.all_reduce(purpose, _native.Reduction[reduction], combined):
            self._step_without_samples()
            idle_steps += 1
        if idle_steps and combined[-2:].tolist() == own_mark:
            raise BadInput(
                f"no other trainer called {purpose}, so this one sat out their last {idle_steps} "
                "steps; all trainers must call it, whatever their rank"
            )
        values[:] = combined[:-2]
        if is_async:
            self.client.refresh()
            self.note_new_values()

    def save_checkpoint(self) -> None:
        self.check_is_open("save_checkpoint()")
        if not self.has_checkpoints:
            message = "save_checkpoint() saves nothing, since the job has no folder of checkpoints"
            warnings.warn(message, stacklevel=3)
            return
        # First without asking, since trainers with more data may have steps to take.
        self.all_reduce("save_checkpoint()", "sum", np.empty(0))
        self.prepare_for_step()
        if self.place.rank == 0:
            self.client.ask_for_checkpoint(False)
        self.all_reduce("save_checkpoint()", "sum", np.empty(0))
        self.give_state()

    def close(self, *, await_others: bool = True) -> None:
        if not self.is_open:
            return
        # From a `finally` it will end the job and from an `except` not, and here both look alike.
        if await_others and self.place.trainers > 1 and (raised := sys.exc_info()[1]) is not None:
            print(
                "blockmap: warning: close() waits for the other trainers, which train on without "
                f"this one, before {describe(raised)} can take effect",
                file=sys.stderr,
                flush=True,
            )
        refusal = None
        try:
            # What is wrong with these two is no reason to lose the training.
            for prepare in (self.settle_edits, self.give_state):
                try:
                    prepare()
                except BadInput as error:
                    refusal = error
            self.client.close(await_others)
            self.note_new_values()
            if self._own is not None:
                self._own.finish()
        except BaseException as error:
            self.abort(describe(error))
            raise
        self._end()
        if refusal is not None:
            raise refusal

    def abort(self, reason: str) -> None:
        if self.is_open:
            self.client.abort(reason)
            self._end()

    def _end(self) -> None:
        Session.current = None
        atexit.unregister(self._at_exit)
        signals.stop_watching()
        self._kill_own_pservers()
        self.release()

    def _kill_own_pservers(self) -> None:
        if self._own is not None:
            self._own.kill()

    def _at_exit(self) -> None:
        if os.getpid() != self._process:
            return
        # At a prompt it is only the last of the errors that the user has seen.
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        if error is not None:
            self.abort(describe(error))
            return
        try:
            # Its status is not known here, and if that is a failure the launcher must see it now.
            self.close(await_others=False)
        except Error as failure:
            # Python would report it and yet exit with 0.
            print(f"blockmap: {failure}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")[:1000]
