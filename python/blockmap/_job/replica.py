"""A live model in a job: its first values, its steps, and what its script writes to it."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import os
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .._errors import BadInput, JobFailed
from .._native import Reduction, ValueOrigin
from . import exported_state, prefetch
from .buffers import Buffers
from .continuation import Continuation
from .description import Description, Value
from .finite import check_update, check_write
from .held import Held
from .memory import check_fits_in_memory
from .previews import Previews
from .served import AllRows, Pushed, Rows, Served, sort_pushes
from .session import Session, describe
from .step_summary import Gradients
from .table import Table

_PIECE_ELEMENTS = 1 << 20
_MOST_NUMBERS_IN_A_MEETING = 65_536
# The script has first values for the job.
_UNFINISHED_ORIGINS = (ValueOrigin.startup_program, ValueOrigin.changed_model)

Writes = Mapping[Value, NDArray[Any] | Rows]


def _squared_norm(gradient: NDArray[Any] | Rows | None) -> float:
    if isinstance(gradient, Rows):
        ids, places = np.unique(gradient.ids, return_inverse=True)
        merged = np.zeros((len(ids), *gradient.values.shape[1:]), gradient.values.dtype)
        np.add.at(merged, places, gradient.values)
        gradient = merged
    return 0.0 if gradient is None else float(np.square(gradient).sum(dtype="float64"))


class Replica(Session):
    previews: Previews | None = None
    """None unless there are other trainers' gradients to combine."""
    _buffers: Buffers | None = None  # None unless some follow trainer 0's.

    def __init__(
        self,
        description: Description,
        served: Sequence[Served],
        loss_reduction: Literal["mean", "sum"],
        table_config: Any = None,
        seed: int | None = None,
    ) -> None:
        """`start` must follow. The tables' own settings count, unless there is a `table_config`."""
        self._description = description
        self.served = served
        self._held: list[Held] = []  # Once they are bound.
        self._is_stale = False  # In async mode: others may have changed what this trainer sees.
        self._steps_noted = 0  # After which the parameters last got new values.
        self._unchanged: Collection[int] = ()  # The variables that the step under way leaves alone.
        self._has_forked = False  # Since the last step.
        self._kept_at_start: Continuation | None = None  # While first values are written.
        tables = [each for each in served if isinstance(each, Table)]
        for table in tables:
            table.check_may_change()
        self._self_updating = [table for table in tables if table.has_own_optimizer]
        self.loose_tables = self._self_updating
        """Those of them that move at every step, since none of the script's optimizers has them."""
        self.is_mean = loss_reduction == "mean"
        self.samples: int | None = None
        """Of the coming step, if the script has said so beforehand."""
        self.own_squared_norms: list[float] = []
        """Of the last async step."""
        if configured := {table.value.name: table.settings for table in tables if table.settings}:
            table_config = table_config or {"tables": configured}
        super().__init__(*description.programs(), loss_reduction, table_config, seed)

    def start(self, optimizer_state: Callable[[], Writes]) -> None:
        """Unless the job resumes, trainer 0's model and that state become the job's.

        A job that continues from another model takes only what the checkpoint lacks.
        """
        try:
            origin = ValueOrigin.training if self.is_replacement else self.client.origin()
            if origin == ValueOrigin.init_file:
                raise BadInput("--init is not for a live model; load the values in the script")
            if origin == ValueOrigin.changed_model:
                self._kept_at_start = self.saving.continuation
                self._check_may_be_changed()
            if origin in _UNFINISHED_ORIGINS:
                self._take_turns("the start", lambda: self._write_first_values(optimizer_state()))
            self._kept_at_start = None
            for each in self.served:
                each.index, each.exported_state = self.client.find(each.value.name), {}
                if isinstance(each, Held):
                    each.join(self.client)
                    self._held.append(each)
                elif isinstance(each, Table):
                    each.join(self)
            self._steps_noted = self.client.steps()
        except BaseException as error:
            self.abort(describe(error))
            raise

    def _check_may_be_changed(self) -> None:
        kept = self._kept_at_start
        new = [
            each.value.name for each in self.served if not (kept and kept.is_kept_whole(each.value))
        ]
        if new and self._only_reads:
            raise BadInput(
                f"the checkpoint is of another model, and lacks all or part of {new[0]!r}; to "
                "train on from what the two have in common, give it to continue_from"
            )

    @property
    def is_shared_at_start(self) -> bool:
        """Whether `take_first_trainers` is due for what trainers keep."""
        return self.starts_in_company and self.client.origin() in _UNFINISHED_ORIGINS

    @property
    def starts_in_company(self) -> bool:
        """Whether other trainers take part in collectives of the start."""
        return self.place.trainers > 1 and not self.is_replacement

    @property
    def has_sync_company(self) -> bool:
        return self.place.trainers > 1 and self.settings.mode == "sync"

    def take_first_trainers(self, name: str, values: NDArray[Any]) -> bool:
        """No pserver holds a buffer or a frozen weight, and each trainer may have drawn its own.

        Makes the contiguous `values` trainer 0's, and returns whether any trainer's differed.
        """
        purpose, data = f"the start of {name[:100]!r}", values.reshape(-1).view("u1")
        checksum = float(zlib.crc32(data.data))
        extremes = np.array([checksum, -checksum])
        self.client.all_reduce(purpose, Reduction.max, extremes)
        if extremes[0] == -extremes[1]:
            return False
        words = data.view(f"u{math.gcd(len(data), 4)}")
        for start in range(0, len(words), _MOST_NUMBERS_IN_A_MEETING):
            piece = words[start : start + _MOST_NUMBERS_IN_A_MEETING]
            numbers = piece * float(self.place.rank == 0)
            self.client.all_reduce(purpose, Reduction.sum, numbers)
            piece[:] = numbers
        return True

    def _write_keyed(self, table: Value, given: Rows) -> None:
        """`table` may also be a tensor of its optimizer's state."""
        if isinstance(given, AllRows):
            self.client.retain_keys(self.client.find(table.name), np.array(given.ids))
        step = max(_PIECE_ELEMENTS // table.shape[1], 1)
        for row in range(0, len(given.ids), step):
            keys = np.array(given.ids[row : row + step])
            rows = np.array(given.values[row : row + step], table.dtype, order="C")
            self.client.write_rows(table.name, keys, rows)

    def _write(self, value: Value, values: NDArray[Any] | Rows, first_row: int = 0) -> None:
        """A piece at a time, since `values` may be a file that is larger than memory."""
        kept = self._kept_at_start.kept_elements(value.name) if self._kept_at_start else 0
        if isinstance(values, Rows):
            if kept == 0:
                self._write_keyed(value, values)
            return
        rows = np.atleast_1d(values)
        width = math.prod(rows.shape[1:])
        step = max(_PIECE_ELEMENTS // width, 1)
        for row in range(max(kept // width - first_row, 0), len(rows), step):
            piece = np.ascontiguousarray(rows[row : row + step], value.dtype)
            self.client.write(value.name, (first_row + row) * width, piece.reshape(-1).view("u1"))

    def _write_first_values(self, optimizer_state: Writes) -> None:
        for each in self.served:
            if isinstance(each, Held):
                self._write(each.value, each.values())
            elif isinstance(each, Table) and (first := each.first_values()) is not None:
                self._write(each.value, first[1], first[0])
        self._write_all(optimizer_state)
        states = {each: each.exported_state for each in self.served}
        for each in self.served:
            if isinstance(each, Table):
                states[each] = states[each] or each.state_in_file()
        self._write_all(exported_state.writes_of(states, self.plan))

    def _write_all(self, writes: Writes) -> None:
        for value, values in writes.items():
            self._write(value, values)

    def _overwrite(self, purpose: str, write: Callable[[], None]) -> None:
        self.before_unrepeatable(purpose)
        self._take_turns(purpose, write)

    def _take_turns(self, purpose: str, write: Callable[[], None]) -> None:
        """The lowest rank writes, while the others wait."""
        lowest = np.array([float(self.place.rank)])
        while not self.client.all_reduce(purpose, Reduction.min, lowest):
            if not self.join_preview():
                raise BadInput(
                    f"this trainer alone is in {purpose}; all must make such a change, after a "
                    "barrier() if they have unequal numbers of batches"
                )
        if lowest[0] == self.place.rank:
            write()
        self.client.all_reduce(f"the end of {purpose}", Reduction.min, lowest)
        self.client.refresh()

    def _check_is_finite(self, value: Value, given: NDArray[Any] | Rows) -> None:
        if isinstance(given, Rows):
            check_write(value, given.values, self.client.steps(), lambda: np.zeros(()))
        else:
            check_write(value, given, self.client.steps(), lambda: self.read(value))

    def _check_async_trainers_agree(self, purpose: str) -> None:
        """A write must not take back steps that this trainer has not seen."""
        count = np.ones(1)
        if (
            self._is_stale
            or not self.client.all_reduce(purpose, Reduction.sum, count)
            or count[0] < self.place.trainers
        ):
            raise BadInput(
                f"in async mode {purpose} would undo other trainers' steps; all trainers must make "
                "it, before their first step or right after a barrier()"
            )

    def is_so_on_any_trainer(self, purpose: str, is_so: bool) -> bool:
        """If the others cannot come, the change that follows says so."""
        self.before_unrepeatable(purpose)
        answer = np.array([float(is_so)])
        return not self.client.all_reduce(purpose, Reduction.max, answer) or bool(answer[0])

    def _assign(self, writes: Writes) -> None:
        for value, given in writes.items():
            self._check_is_finite(value, given)
        names = [value.name for value in writes]
        purpose = f"a change of {names[0][:100]!r}"
        if len(names) > 1:
            purpose += f" and {len(names) - 1} more ({zlib.crc32(repr(names).encode()):08x})"
        if self.settings.mode == "async":
            self._check_async_trainers_agree(purpose)
        self._overwrite(purpose, lambda: self._write_all(writes))
        self.saving.progress.note_write_to_weights()
        # A quicker trainer may have taken a step before this one fetched the values.
        if self.settings.mode == "async" and self.place.trainers > 1:
            self.note_new_values()

    def assign(self, writes: Writes) -> None:
        """All trainers must call it."""
        self.check_is_open("loading")
        if writes:
            self.settle_edits()
            self._assign(writes)
            for held in self._held:
                if held.value in writes:
                    held.note_new_values()

    def served_as(self, parameter: Any) -> Served | None:
        """For a parameter of the framework's."""
        return None

    def _room_for(self, value: Value, shape: tuple[int, ...]) -> NDArray[Any]:
        remedy = "save a checkpoint, which `blockmap export` writes out a piece at a time"
        check_fits_in_memory(Value("", shape, value.dtype), repr(value.name), remedy)
        return np.empty(shape, value.dtype)

    def read(self, value: Value) -> NDArray[Any]:
        self.check_is_open("state_dict()")
        values = self._room_for(value, value.shape)
        self.client.read(value.name, 0, values.reshape(-1))
        return values

    def read_keys(self, table: Value) -> NDArray[Any]:
        self.check_is_open("state_dict()")
        return np.frombuffer(self.client.read_keys(self.client.find(table.name)), "int64")

    def read_keyed(self, table: Value) -> Rows:
        keys, index = self.read_keys(table), self.client.find(table.name)
        rows = self._room_for(table, (len(keys), table.shape[1]))
        step = max(_PIECE_ELEMENTS // table.shape[1], 1)
        for row in range(0, len(keys), step):
            self.client.read_rows(index, keys[row : row + step], rows[row : row + step])
        return Rows(keys, rows)

    def read_keyed_state(self, state: Value, keys: int) -> NDArray[Any]:
        """In the order of `read_keyed`."""
        values = np.frombuffer(self.client.read_keyed_state(state.name), state.dtype)
        return values.reshape(keys, -1 if keys else state.shape[1])

    @functools.cached_property
    def _state_in_plan(self) -> Mapping[str, Mapping[str, Value]]:
        return exported_state.state_in_plan(self.plan)

    def state_of(self, served: Served) -> dict[str, Value]:
        """What the plan's optimizer keeps for it, by the ends of those names."""
        held = self._state_in_plan.get(served.value.name, {})
        return {end.removeprefix("@"): value for end, value in held.items()}

    def settle_edits(self, *, is_for_step: bool = False) -> None:
        # After Ctrl-C some may lack the last step, and must not pass for the script's own values.
        if self._steps_noted != self.client.steps():
            self.note_new_values()
        if moved := [held for held in self._held if held.has_moved()]:
            self._check_are_apart()
            for held in moved:
                held.adopt_new_memory()
        watched = [h for h in self._held if not (is_for_step and h.is_trained_elsewhere)]
        if edited := [held for held in watched if not held.is_in_mid_step and held.is_edited()]:
            for held in edited:
                held.check_may_be_edited()
            writes = {held.value: np.array(held.values(), order="C") for held in edited}
            self._assign(writes)
            for held in edited:
                # On the trainer whose values count, another thread may have written more since.
                if not held.job_has(writes[held.value]):
                    held.note_new_values()
        for held in self._held:
            if not held.is_in_mid_step:  # That would give it the job's values.
                held.become_view_if_possible()

    def _check_are_apart(self) -> None:
        """In one process, both updates would go to the one tensor."""
        owners: dict[int, Held] = {}
        for held in self._held:
            address = held.location()[0] if held.is_optimized else 0
            if address and (first := owners.setdefault(address, held)) is not held:
                raise BadInput(
                    f"{held.value.name!r} now shares its memory with {first.value.name!r}; give it "
                    "a clone, or use one parameter for both before the optimizer is wrapped"
                )

    def set_samples(self, samples: int) -> None:
        self.samples = operator.index(samples)
        if self.previews is not None:
            self.previews.are_samples_spent = False

    def spend_samples(self) -> None:
        """After a step. Other optimizers may yet step on the same batch."""
        if self.previews is None:
            self.samples = None
        else:
            self.previews.are_samples_spent = True

    def join_preview(self) -> bool:
        if self.previews is None or not self.previews.are_uncombined:
            return False
        self.previews.look()
        return True

    def before_leaving(self) -> None:
        if self._buffers is not None:
            self._buffers.before_leaving()

    def _step_without_samples(self) -> None:
        if self._buffers is not None:
            self._buffers.before_step(is_idle=True)
        # One that has moved can wait: the script may have swapped an average in for a metric.
        watched = (h for h in self._held if not (h.is_trained_elsewhere or h.has_moved()))
        if any(held.is_edited() for held in watched):
            self.settle_edits(is_for_step=True)
        super()._step_without_samples()

    def _reduce(self, purpose: str, reduction: str, values: NDArray[Any]) -> None:
        super()._reduce(purpose, reduction, values)
        self._is_stale = False

    def _note_unchanged(self, absent: Collection[int], stepped: Collection[Served]) -> None:
        """These get no new values, and so keep what another thread writes during the step."""
        for held in self._held:
            held.is_left_out = held not in stepped
        self._unchanged = {held.index for held in self._held if not held.is_optimized}
        # Another trainer may have a gradient, and new values also free a fork's snapshot.
        if self.place.trainers == 1 and not self._has_forked:
            self._unchanged.update(absent)
        self._has_forked = False

    def prepare_for_fork(self) -> None:
        """The child must keep the values of this moment, while the pservers go on to others."""
        self._has_forked = True
        for held in self._held:
            if held.is_optimized:
                self.client.snapshot_parameter(held.index)

    def note_new_values(self) -> None:
        for held in self._held:
            if held.index not in self._unchanged:
                held.note_new_values()
            held.is_left_out = False
        self._unchanged, self._steps_noted = (), self.client.steps()
        if self._buffers is not None:
            self._buffers.take(next(reversed(self.client.take_broadcasts()), None))
            if self._buffers.has_last:
                self.points.give_up("its buffers follow those of trainer 0, which has finished")

    def release(self) -> None:
        if self.previews is not None:
            self.previews.release()
        for held in self._held:
            held.release()

    def offer(self, index: int) -> None:
        """From within a backward pass. A job's failure lasts, and the step raises it."""
        if not self.saving.steps_to_replay:
            with contextlib.suppress(JobFailed):
                self.client.offer(index)

    def computed_scalars(self) -> Mapping[str, float]:
        """What a step pushes beside the description's settings."""
        return {}

    def step(
        self, chosen: Collection[Served], settings: Mapping[str, float], samples: int | None
    ) -> None:
        """Updates the `chosen`. `settings` has at least the description's, by their short names."""
        self.check_is_open("step()")
        self.settle_edits(is_for_step=True)
        samples = None if samples is None else operator.index(samples)
        try:
            self.push({*chosen, *self.loose_tables}, settings, samples, {})
        finally:
            self.clear_loose_tables()

    def _scalars_to_push(
        self, settings: Mapping[str, float], gradients: Gradients
    ) -> dict[str, float]:
        numbers = {"blockmap.no_rate": 0.0} | {f"blockmap.{k}": v for k, v in settings.items()}
        own_norms = self._description.own_norms
        for name, members in own_norms.items():
            numbers[name] = sum(_squared_norm(gradients[member]) for member in members)
        self.own_squared_norms = [numbers[name] for name in own_norms]
        for name in self._description.settings:
            if not math.isfinite(numbers[name]):
                raise BadInput(f"the optimizer's {name.partition('.')[2]} is {numbers[name]}")
        scalars = {name: float(numbers[name]) for name in self._description.settings}
        return scalars | dict(self.computed_scalars())

    def push(
        self,
        chosen: Collection[Served],
        settings: Mapping[str, float],
        samples: int | None,
        new_values: Mapping[Served, Pushed],
        used_gradients: Gradients | None = None,
    ) -> None:
        """Takes a step with the gradients of the `chosen`, and with new values for others.

        `used_gradients` have led to those values, and serve to check a resumed job.
        """
        if self._buffers is not None and not self.saving.steps_to_replay:
            self._buffers.before_step(is_idle=samples == 0)
        pushed = {
            each: each.gradient() if samples != 0 and each in chosen else new_values.get(each)
            for each in self.served
        }
        assigned = [each for each, values in new_values.items() if values is not None]
        try:
            for each in assigned:
                check_update(each.value, pushed[each], self.client.steps() + 1)
        except JobFailed as failure:
            self.abort(str(failure))
            raise
        gradients = {k.value.name: None if k in new_values else v for k, v in pushed.items()}
        scalars = self._scalars_to_push(settings, gradients)
        self.begin_step({**gradients, **(used_gradients or {})})
        dense, by_rows, absent = sort_pushes(pushed)
        self._is_stale = self.settings.mode == "async" and self.place.trainers > 1
        self._note_unchanged(absent, {*chosen, *new_values})
        try:
            if self.saving.steps_to_replay:
                self.saving.steps_to_replay -= 1
            elif samples != 0:
                indexes = [each.index for each in assigned]
                gets_buffers = self._buffers is not None and self.place.rank != 0
                point = self.points.before_step(is_model_final=not gets_buffers)
                # After that, since taking a batch may draw numbers, and a repeated step takes none.
                ahead = [(k.index, v) for k, v in prefetch.next_ids().items() if k.replica is self]
                pushes = dense, by_rows, absent, indexes
                self.client.take_step(samples, scalars, *pushes, ahead, point)
            else:
                self.points.forget()
                self.client.take_step(0, {}, [], [], [], [])
        except BaseException:
            self.points.forget()
            raise
        finally:
            self.end_step()

    def clear_loose_tables(self) -> None:
        """No optimizer of the script would ever clear their gradients."""
        for table in self.loose_tables:
            table.clear_gradient()


def is_in_job(parameters: Iterable[Any]) -> bool:
    job = Session.current
    return isinstance(job, Replica) and any(job.served_as(each) is not None for each in parameters)


def load_optimizer_state(states: Iterable[tuple[Any, exported_state.State]]) -> None:
    """Gives each parameter of a framework its state from an export, now or when it is wrapped."""
    job, now = Session.current, {}
    for parameter, state in states:
        if isinstance(job, Replica) and (served := job.served_as(parameter)) is not None:
            now[served] = state
        else:
            exported_state.keep_for(parameter, state)
    if isinstance(job, Replica) and now:
        job.assign(exported_state.writes_of(now, job.plan))


def _before_fork() -> None:
    if isinstance(Session.current, Replica):
        Session.current.prepare_for_fork()


os.register_at_fork(before=_before_fork)
