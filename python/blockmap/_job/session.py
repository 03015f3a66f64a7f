"""A script's membership of a job, from its plan to its exit."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import json
import os
import sys
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._block_map import parse_block_map
from .._errors import BadInput, Error, JobFailed
from .._plan import Plan, transpile
from .._temporary_folder import temporary_folder
from . import launched_pservers
from .client_log import ClientLog
from .generators import Generator
from .heap import keep_freed_memory
from .own_pservers import OwnPservers
from .place import find_place, settings
from .predecessor import Astray
from .progress import Moment
from .resume_points import ResumePoints
from .saved_state import Raw
from .saving import Saving
from .step_summary import Gradients
from .thread_watch import ThreadWatch, is_success


class Session(ABC):
    """A subclass for each kind of model says how that takes part."""

    current: ClassVar[Session | None] = None

    def __init__(
        self,
        main: Any,
        startup: Any,
        loss_reduction: Literal["mean", "sum"] | None,
        table_config: Any = None,
        seed: int | None = None,
    ) -> None:
        """Trainer 0's `seed`, which is its framework's, counts if the job has no other."""
        seed = None if seed is None else seed % 2**63
        self.settings = settings()
        self.place = find_place()
        if Session.current is not None:
            if self.place.pservers or self.place.trainers > 1:
                raise BadInput(
                    "a launched script trains one job at a time; give it all optimizers at once, "
                    "or close() the earlier one first"
                )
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
                self._own = OwnPservers(self.settings, self.place, folder, seed)
            self._only_reads = self._own is not None and self._own.only_reads
            self._log, own = ClientLog(), self._own
            try:
                self.plan = transpile(
                    main,
                    startup,
                    pservers=own.endpoints if own else launched_pservers.endpoints(self.place),
                    replicas=1 if own else launched_pservers.replicas(self.settings),
                    trainers=self.place.trainers,
                    out=folder / "plan",
                    mode=self.settings.mode,
                    min_block_size=self.settings.min_block_size,
                    loss_reduction=loss_reduction,
                    table_config=table_config,
                    profile=self.settings.profile,
                    previous=self.settings.previous,
                    transit_dtype=self.settings.transit_dtype,
                )
                self.client = self._connect(folder / "plan", seed)
                self._log.flush()
                self._prepare_for_losses()
            except BaseException:
                self._kill_own_pservers()
                self._log.stop()
                raise
        Session.current = self
        keep_freed_memory()
        atexit.register(self._at_exit)
        self._threads = ThreadWatch(lambda error: self.client.abort(describe(error)))
        if self._own is None:
            with self._ending_the_job_on_refusal():
                self._check_launched_as_configured()

    def _prepare_for_losses(self) -> None:
        client, place = self.client, self.place
        is_replaced = client.flags()[3] and self.settings.mode == "sync"
        self.saving = saving = Saving(
            client,
            self,
            place,
            self.settings,
            only_reads=self._only_reads,
            has_resume_points=is_replaced,
        )
        self.points = ResumePoints(
            client, self, saving.progress, saving.predecessor, rank=place.rank, is_on=is_replaced
        )
        if not launched_pservers.is_first_job(place):
            self.points.give_up("a new process would start with the script's first job")

    def _check_launched_as_configured(self) -> None:
        seed, saves_by_default, is_continued, _ = self.client.flags()
        wanted = self.settings
        for flag, is_missing in {
            "--checkpoints": wanted.checkpoints and (saves_by_default or not self.saving.is_on),
            "--continue-from": wanted.continue_from and not is_continued,
            "--rename or --leave-out": (wanted.rename or wanted.leave_out)
            and self.client.steps() == 0
            and self.saving.continuation is None,
            f"--seed {wanted.seed}": wanted.seed not in (None, seed),
        }.items():
            if is_missing:
                raise BadInput(
                    f"the script wants {flag.removeprefix('--')}; give `blockmap launch` {flag} too"
                )
        if self.saving.continuation is not None:
            self.saving.continuation.check_follows(wanted)
            if self.place.rank == 0:
                self.saving.continuation.log_changes()

    @abstractmethod
    def to_raw(self, value: Any) -> Raw | None:
        """A tensor of the framework, or None for anything else."""

    @abstractmethod
    def from_raw(self, raw: Raw) -> Any: ...

    @abstractmethod
    def kept_tensors(self) -> dict[str, Raw]:
        """The plan's persistables that trainers hold."""

    @abstractmethod
    def generator(self) -> Generator:
        """The framework's own random generators, as one."""

    @abstractmethod
    def is_loader(self, value: Any) -> bool: ...

    @abstractmethod
    def loop_state(self) -> dict[str, Any]:
        """What else the next step depends on, such as rates."""

    @abstractmethod
    def restore_loop_state(self, state: dict[str, Any]) -> None: ...

    @abstractmethod
    def optimizer_settings(self) -> dict[str, float]: ...

    def has_new_gradients(self) -> bool:
        """Whether a backward pass has left some since the last step."""
        return False

    def find_tie(self) -> str:
        """Why this process cannot be lost alone, whatever its state. Empty if it can."""
        return ""

    def settle_edits(self) -> None:  # noqa: B027
        """Gives the pservers what the script has written to parameters."""

    def note_new_values(self) -> None:  # noqa: B027
        """The client's parameters have changed."""

    def join_preview(self) -> bool:
        """Another trainer may only be waiting to see this one's gradients. Returns whether it had
        any to show."""
        return False

    def catch_up(self) -> None:  # noqa: B027
        """All trainers call it together, once some have sat steps out."""

    def before_leaving(self) -> None:  # noqa: B027
        """This trainer takes no more steps."""

    def release(self) -> None:  # noqa: B027
        """The job is over, and the model must do without the client."""

    def _connect(self, plan: Path, seed: int | None) -> _native.Client:
        own = self._own
        timeouts = self.settings.connect_timeout, self.settings.failure_timeout
        if own is None:
            seed = seed if self.settings.seed is None else self.settings.seed
            return launched_pservers.connect(plan, self.place, self.settings, seed)
        own.start(plan)
        try:
            return _native.Client(plan, self.place.rank, own.credentials, *timeouts, own.has_failed)
        except Error:
            own.await_exit()
            own.raise_failure()
            raise

    @property
    def is_open(self) -> bool:
        return Session.current is self

    @property
    def is_replacement(self) -> bool:
        """Whether the other trainers have started long ago, with another process of this rank."""
        return self.saving.predecessor is not None

    def plan_in_force(self) -> Plan:
        if self.is_open and (texts := self.client.map_unless(self.plan.block_map.fingerprint)):
            block_map = parse_block_map(json.loads(texts[0]), texts[1])
            self.plan = dataclasses.replace(self.plan, block_map=block_map)
        return self.plan

    def check_is_open(self, what: str) -> None:
        if not self.is_open:
            raise BadInput(f"{what} needs the pservers, and the job is over; do it before close()")

    def resume(self, defaults: dict[str, Any]) -> dict[str, Any]:
        self.check_is_open("resume()")
        if self.saving.follows_loop and self.saving.progress.is_starting and self.saving.steps:
            self.settle_edits()  # So that a load is known to have come before this.
        state = self.saving.resume(defaults)
        self.watch_forward()
        return state

    @property
    def is_on_training_thread(self) -> bool:
        return os.getpid() == self._process and self._threads.may_be_training(
            threading.current_thread()
        )

    @property
    def trains_on_main_thread(self) -> bool:
        return self._threads.may_be_training(threading.main_thread())

    def watch_forward(self) -> None:  # noqa: B027
        """`saving.awaits_forward` may have become true."""

    @contextlib.contextmanager
    def _ending_the_job_on_refusal(self) -> Iterator[None]:
        try:
            with self.following_predecessor():
                yield
        except BadInput as error:
            self.abort(describe(error))
            raise

    @contextlib.contextmanager
    def following_predecessor(self) -> Iterator[None]:
        """If that fails the job ends, and is started again from its checkpoint."""
        try:
            yield
        except (Astray, BadInput) as error:
            if isinstance(error, BadInput) and not self.points.is_behind:
                raise
            reason = f"the new trainer {self.place.rank} cannot replace the lost one: {error}"
            self.client.abort_for_restart(reason)
            self.abort(reason)
            raise JobFailed(reason) from None

    def before_pass(self) -> None:
        """Call it when a training pass begins, at least while `saving.awaits_forward`."""
        self.settle_edits()
        with self._ending_the_job_on_refusal():
            self.saving.before_pass()

    def give_resume_point(self, inputs: Any) -> None:
        """Call it when a training pass begins, at least while `points.awaits_pass`."""
        if self.points.is_due(Moment.PASS):
            self.before_pass()
            self._take_resume_point(Moment.PASS, inputs)

    def _take_resume_point(self, moment: Moment, inputs: Any) -> None:
        if self.points.is_on:
            with self.following_predecessor():
                self.points.take_state(moment, inputs, is_withheld=self.saving.owes_amendment)

    def before_unrepeatable(self, purpose: str) -> None:
        """Call it before any collective that is not the script's own, once the job has started."""
        with self.following_predecessor():
            self.points.before_unrepeatable(purpose)

    def _check_may_train(self) -> None:
        if self._only_reads:
            raise BadInput(
                f"checkpoints={str(self.settings.checkpoints)!r} is one checkpoint, so what is "
                "trained could not be saved; give its parent folder to resume, or continue_from"
            )

    def before_update(self) -> None:
        """Call it before an optimizer on the trainer changes its state, and then `begin_step`."""
        self._check_may_train()
        with self._ending_the_job_on_refusal():
            self.saving.before_update()
        if self.points.is_due(Moment.STEP):
            self._take_resume_point(Moment.STEP, None)
        elif self.points.awaits_pass:
            self.points.note_lack_of_position()

    def begin_step(self, gradients: Gradients) -> None:
        self._check_may_train()
        self._threads.note_step()
        if self.points.awaits_pass:
            self.before_update()
        with self._ending_the_job_on_refusal():
            if self.points.is_behind:
                self.points.repeat_step()
            self.saving.before_step(gradients)

    def end_step(self) -> None:
        self.note_new_values()
        self.saving.after_step()
        self.points.after_step()

    def _step_without_samples(self) -> None:
        self.saving.before_idle_step()
        self.points.forget()
        try:
            self.client.take_step(0, {}, [], [], [], [])
        finally:
            self.note_new_values()

    def meet(self, purpose: str, reduction: str, values: NDArray[Any]) -> None:
        """A collective that the script calls, and that a process in its place can repeat."""
        self.check_is_open(purpose)
        with self.following_predecessor():
            if self.points.repeats_collective(purpose, values):
                return
        self._reduce(purpose, reduction, values)
        self.points.after_collective(purpose, values)

    def all_reduce(self, purpose: str, reduction: str, values: NDArray[Any]) -> None:
        self.check_is_open(purpose)
        self.before_unrepeatable(purpose)
        self._reduce(purpose, reduction, values)

    def _reduce(self, purpose: str, reduction: str, values: NDArray[Any]) -> None:
        """Meanwhile it takes steps without samples, if others have more data."""
        is_async = self.settings.mode == "async"
        if is_async:
            self.settle_edits()
            self.saving.before_async_collective()
        # Under any reduction, another trainer changes one of these.
        own_mark = [self.place.rank + 1, -self.place.rank - 1]
        # The two numbers before them tell likewise whether any trainer has sat steps out.
        combined, idle_steps = np.append(values, [0, 0, *own_mark]).astype("float64"), 0
        while not self.client.all_reduce(purpose, _native.Reduction[reduction], combined):
            if self.join_preview():
                continue
            self._step_without_samples()
            idle_steps, combined[-4:-2] = idle_steps + 1, (1, -1)
        if idle_steps and combined[-2:].tolist() == own_mark:
            raise BadInput(
                f"no other trainer called {purpose}, so this one sat out their last {idle_steps} "
                "steps; all trainers must call it, whatever their rank"
            )
        values[:] = combined[:-4]
        if combined[-4:-2].any() and not is_async:
            self.points.forget()
            self.catch_up()
        if is_async:
            self.client.refresh()
            self.note_new_values()
        self.saving.after_collective()

    def save_checkpoint(self) -> None:
        self.check_is_open("save_checkpoint()")
        if not self.saving.is_on:
            message = "save_checkpoint() saves nothing, since the job has no folder of checkpoints"
            warnings.warn(message, stacklevel=3)
            return
        self._check_may_train()
        # First without asking, since trainers with more data may have steps to take.
        self.all_reduce("save_checkpoint()", "sum", np.empty(0))
        self.settle_edits()
        self.saving.pass_on_signals()
        if self.place.rank == 0:
            self.client.ask_for_checkpoint(False)
        self.all_reduce("save_checkpoint()", "sum", np.empty(0))
        self.saving.complete_own_save()

    def _hand_over(self, moment: Moment) -> BadInput | None:
        """Returns what is wrong with the script's state, which is no reason to lose the weights."""
        refusal = None
        if self.points.is_behind:
            self.before_unrepeatable("the end of the job")
        for prepare in (self.settle_edits, lambda: self.saving.give_state(moment)):
            try:
                prepare()
            except BadInput as error:
                refusal = error
        self.before_leaving()
        return refusal

    def _check_others_have_ended(self, raised: BaseException) -> None:
        """A close() in a `finally` looks like one in an `except`. If the exception is a failure,
        the steps that the others would take without this trainer are not the job's."""
        is_sync = self.settings.mode == "sync" and self.place.trainers > 1
        if is_sync and not self.client.all_reduce("close()", _native.Reduction.sum, np.empty(0)):
            raise JobFailed(
                f"close() was called during {describe(raised)}, while other trainers go on; if "
                "that is no failure, call it after the `except` block"
            )

    def close(self) -> None:
        if not self.is_open:
            return
        self._close_during(sys.exc_info()[1])

    def _close_during(self, raised: BaseException | None) -> None:
        is_orderly = raised is None or isinstance(raised, StopIteration) or is_success(raised)
        try:
            self._threads.report_idle_failure()
            if raised is not None and not is_orderly:
                self._check_others_have_ended(raised)
            refusal = self._hand_over(Moment.END if is_orderly else Moment.INTERRUPTION)
            if self._own is None:
                launched_pservers.keep_for_next_job(
                    self.place, self.plan_in_force().block_map.pservers
                )
            self.client.close()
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
        self.saving.stop()
        self.points.stop()
        self._threads.stop()
        self._kill_own_pservers()
        self._log.stop()
        self.release()

    def _kill_own_pservers(self) -> None:
        if self._own is not None:
            self._own.kill()
            self._own.checkpoints.remove_if_unused()

    def _at_exit(self) -> None:
        if os.getpid() != self._process:
            return
        # At a prompt it is only the last of the errors that the user has seen.
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        # A folder of our choosing has no earlier checkpoint to outdate, so a script that fails
        # after hours of training still keeps its table.
        is_default = self._own is not None and self._own.checkpoints.is_default
        keeps_all = is_default and self.place.trainers == 1 and self.saving.is_on
        if error is not None:
            with contextlib.suppress(Error):
                self._close_during(error) if keeps_all else self.abort(describe(error))
            return
        try:
            if keeps_all:
                self._close_during(None)
                return
            self._threads.report_idle_failure()
            if (refusal := self._hand_over(Moment.END)) is not None:
                _tell(str(refusal))
            # Only the C library learns the exit status, which says whether the script has failed.
            own, self._own = self._own, None
            self.client.close_at_exit(refusal is not None, own.hand_over() if own else [])
            self._end()
        except Error as failure:
            # Python would report it and yet exit with 0.
            self.abort(describe(failure))
            _tell(str(failure))
            sys.stdout.flush()
            os._exit(1)


def _tell(message: str) -> None:
    print(f"blockmap: {message}", file=sys.stderr, flush=True)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")[:1000]
