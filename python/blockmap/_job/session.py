"""A script's membership of a job, from its plan to its exit."""

from __future__ import annotations

import atexit
import os
import shutil
import sys
import tempfile
import warnings
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._errors import BadInput, Error
from .._plan import transpile
from . import saved_state
from .own_pservers import OwnPservers
from .place import find_place, settings
from .saved_state import Raw


class Session(ABC):
    """A subclass for each kind of model says how that takes part."""

    current: ClassVar[Session | None] = None

    def __init__(
        self, main: Any, startup: Any, loss_reduction: Literal["mean", "sum"] | None
    ) -> None:
        self.settings = settings()
        self.place = find_place()
        if Session.current is not None:
            if self.place.pservers:
                raise BadInput("a launched script trains one job; give it all optimizers at once")
            Session.current.close()  # As when a notebook's cell is run again.
        self._process = os.getpid()
        self._folder = Path(tempfile.mkdtemp(prefix="blockmap-"))
        self._own = None if self.place.pservers else OwnPservers(self.settings, self._folder)
        try:
            self.plan = transpile(
                main,
                startup,
                pservers=self._own.endpoints if self._own else self.place.pservers,
                trainers=self.place.trainers,
                out=self._folder / "plan",
                mode=self.settings.mode,
                min_block_size=self.settings.min_block_size,
                loss_reduction=loss_reduction,
            )
            self.client = self._connect()
        except BaseException:
            self._clean_up()
            raise
        Session.current = self
        atexit.register(self._at_exit)
        self.has_checkpoints = self.client.wants_state()
        self.restored_tensors = self.client.restored_state()
        self._user_state: dict[str, Any] = {}
        self._restored: dict[str, Any] | None = None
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

    def _connect(self) -> _native.Client:
        plan, own = self._folder / "plan", self._own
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

    def _packed_state(self) -> dict[str, Raw]:
        user = dict(self._restored_state().get("user", {}))
        for name, value in self._user_state.items():
            user[name] = value.state_dict() if hasattr(value, "state_dict") else value
        return saved_state.pack({"user": user, "loop": self.loop_state()}, self)

    def give_state(self) -> None:
        if self.has_checkpoints:
            tensors = {**self.kept_tensors(), **self._packed_state()}
            self.client.give_state(self.client.steps(), tensors)

    def prepare_for_step(self) -> None:
        """Call it as late as the script's state is still that of the last step."""
        self.settle_edits()
        if self.has_checkpoints and self.client.wants_state():
            self.give_state()

    def all_reduce(self, purpose: str, reduction: str, values: NDArray[Any]) -> None:
        """Meanwhile it takes steps without samples, if others have more data."""
        self.check_is_open(purpose)
        self.prepare_for_step()
        while not self.client.all_reduce(purpose, _native.Reduction[reduction], values):
            self.client.begin_step(0)
            self.client.end_step()
            self.note_new_values()
            self.prepare_for_step()
        if self.settings.mode == "async":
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
        if self.place.rank == 0:
            self.client.ask_for_checkpoint(False)
        self.all_reduce("save_checkpoint()", "sum", np.empty(0))
        self.give_state()

    def close(self) -> None:
        if not self.is_open:
            return
        try:
            self.settle_edits()
            self.give_state()
            self.client.close()
            self.note_new_values()
            if self._own is not None:
                self._own.finish()
        except BaseException as error:
            self.abort(describe(error))
            raise
        self._end()

    def abort(self, reason: str) -> None:
        if self.is_open:
            self.client.abort(reason)
            self._end()

    def _end(self) -> None:
        Session.current = None
        atexit.unregister(self._at_exit)
        self._clean_up()
        self.release()

    def _clean_up(self) -> None:
        if self._own is not None:
            self._own.kill()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _at_exit(self) -> None:
        if os.getpid() != self._process:
            return
        # At a prompt it is only the last of the errors that the user has seen.
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        if error is not None:
            self.abort(describe(error))
            return
        try:
            self.close()
        except Error as failure:
            # Python would report it and yet exit with 0.
            print(f"blockmap: {failure}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")[:1000]
