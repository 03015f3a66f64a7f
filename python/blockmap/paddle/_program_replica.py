"""A static program in a job: its first values, its state and its steps."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from .._errors import BadInput
from .._job.description import Travel, Value
from .._job.exported_state import KEYS
from .._job.generators import Generator
from .._job.replica import Replica, Writes
from .._job.saved_state import Raw
from .._job.served import AllRows, Rows, Served
from .._job.session import describe
from . import _random, _tensors
from ._data_parallel import find_tie
from ._desc_program import DescProgram
from ._given_programs import GivenPrograms
from ._loans import Loans
from ._mixed_precision import RoundedWeights
from ._pir_program import PirProgram
from ._runs import Runner
from ._scope import Scope, ScopeParameter, ScopeTable
from ._trainer_program import TrainerProgram


class ProgramReplica(Replica):
    def __init__(
        self, main: Any, startup: Any, scope: Scope, loss_reduction: Any, table_config: Any
    ) -> None:
        self._scope = scope
        self._given = given = GivenPrograms(main, startup, scope)
        self.scheduler = given.scheduler
        self.set_rate: float | None = None
        self._scalars: Mapping[str, float] = {}
        self._lost: set[str] = set()  # What an earlier executor's pservers held.
        self._loans: Loans | None = None
        served: list[Served] = []  # The plan says which.
        super().__init__(given, served, loss_reduction, table_config)
        try:
            files = self.plan.files
            programs = [
                PirProgram(files[f"{stem}.json"])
                if f"{stem}.json" in files
                else DescProgram(files[f"{stem}.pb"])
                for stem in ("trainer", "trainer_startup")
            ]
            self._program = programs[0]
            self._needs_rate = any("outside_rate" in op.attrs for op in self._program.ops)
            served += self._read_plan(programs)
            self._drop_rows_in_scope(given.sparse_embeddings)
            self._runner = Runner(programs[0], scope, self.client, self._tables)
            self._rounded = RoundedWeights(programs[0], scope)
            self._rounded.fill_in_masters()
            self.start(dict)
            self._start_kept(programs[1])
            self._loans = Loans(scope, self._remote | given.flat_weights.keys(), self._value_of)
        except BaseException as error:
            self.abort(describe(error))
            raise

    def _read_plan(self, programs: Sequence[TrainerProgram]) -> list[Served]:
        """Sorts the persistables by who holds them, and returns those that are updated."""
        block_map = json.loads(self.plan.files["block_map.json"])
        declared = {**programs[1].variables, **programs[0].variables}
        self._scope.selected_rows = {k for k, v in declared.items() if v.is_selected_rows}
        self._rates: list[str] = block_map["learning_rates"]
        self._tables: dict[str, ScopeTable] = {}
        self._held_by_name: dict[str, ScopeParameter] = {}
        self._hashed: dict[str, Value] = {}
        self._state_by_key: dict[str, tuple[str, Value]] = {}  # With its table's name.
        for entry in (*block_map["variables"], *block_map["frozen_tables"]):
            name, gradient = entry["name"], entry.get("gradient", "")
            value = Value(name, tuple(entry["shape"]), entry["dtype"])
            if entry.get("hashed"):
                self._hashed[name] = value
            if entry.get("pull_rows"):
                self._tables[name] = ScopeTable(self._scope, value, gradient)
            else:
                travel = Travel.ROWS if entry.get("push_rows") else Travel.DENSE
                self._held_by_name[name] = ScopeParameter(self._scope, value, travel, gradient)
        served: dict[str, Served] = {**self._tables, **self._held_by_name}
        self._on_pservers: dict[str, Value] = {}
        self._kept: dict[str, Value] = {}
        for entry in block_map["persistables"]:
            name = entry["name"]
            # One whose size follows the batch was made persistable to be fetched.
            if "dtype" not in entry or -1 in entry["shape"] or name in self._scope.selected_rows:
                continue
            value = Value(name, tuple(entry["shape"]), entry["dtype"])
            if entry["class"] == "state" and entry.get("parameter") in self._hashed:
                self._state_by_key[name] = entry["parameter"], value
            if (
                name in self._hashed
                or name in self._state_by_key
                or name in self._given.flat_weights
            ):
                continue
            if name in served or entry["class"] in ("state", "replicated"):
                self._on_pservers[name] = value
            if name not in served and name in declared and declared[name].is_persistable:
                self._kept[name] = value
        self._remote = self._on_pservers.keys() - self._held_by_name.keys() - self._kept.keys()
        return [served[entry["name"]] for entry in block_map["variables"]]

    def _drop_rows_in_scope(self, sparse_embeddings: set[str]) -> None:
        """They have no keys. Those of a sparse_embedding mean nothing in Paddle's jobs either."""
        for name in sorted({*self._hashed, *self._state_by_key} - sparse_embeddings):
            if self._scope.has_value(name):
                self._scope.withhold(name)
                if name in self._hashed:
                    warnings.warn(
                        f"{name!r} is hashed, so its rows in the scope are dropped; to load some, "
                        "give set_state_dict() keys and rows",
                        stacklevel=4,
                    )

    def _write_first_values(self, optimizer_state: Writes) -> None:
        """What the script has given no value keeps that of the pservers' initializer."""
        self._lost = set(filter(self._scope.is_withheld, self._on_pservers))
        for name, value in self._on_pservers.items():
            if self._scope.has_value(name):
                self._write(value, _fitted(self._scope.get(name), value))

    def _start_kept(self, startup: TrainerProgram) -> None:
        scope = self._scope
        given = {name: scope.get(name) for name in self._kept if scope.has_value(name)}
        self._runner.run_startup(startup)
        for name in self._kept:
            if name in self.saving.restored_tensors:
                scope.set(name, _tensors.from_raw(self.saving.restored_tensors[name]))
            elif name in given:
                scope.set(name, given[name])
        for name in (*self._remote, *self._given.flat_weights):
            if scope.has_value(name):
                scope.withhold(name)
        self._rounded.follow_masters()
        for name in filter(scope.has_value, self._kept if self.is_shared_at_start else ()):
            if self.take_first_trainers(name, values := np.array(scope.get(name), order="C")):
                scope.set(name, values)

    def _step_without_samples(self) -> None:
        if self._loans is not None:
            self._loans.take_back()
        super()._step_without_samples()
        self._rounded.follow_masters()

    def release(self) -> None:
        if self._loans is not None:
            self._loans.end()
            for name in self._given.flat_weights:
                self._scope.set(name, self._value_of(name))
        super().release()

    def settle_edits(self, *, is_for_step: bool = False) -> None:
        """Also what the script has loaded into the scope for a table or for optimizer state."""
        super().settle_edits(is_for_step=is_for_step)
        if self._loans is not None:
            self._loans.take_back()
        for name in filter(self._scope.has_value, self._given.flat_weights):
            self._scope.withhold(name)
        if names := sorted(filter(self._scope.has_value, self._remote)):
            values = [self._on_pservers[name] for name in names]
            self._assign({each: _fitted(self._scope.get(each.name), each) for each in values})
            for name in names:
                self._scope.withhold(name)
            self._lost.difference_update(names)

    def _check_nothing_is_lost(self) -> None:
        if lost := sorted(name for name in self._lost if not self._scope.has_value(name)):
            raise BadInput(
                f"{lost[0]!r} was on the pservers of an earlier executor, while the scope's other "
                "values go on; give set_state_dict() that one's state_dict(), or use a new scope"
            )

    def to_raw(self, value: Any) -> Raw | None:
        return None

    def from_raw(self, raw: Raw) -> Any:
        return _tensors.from_raw(raw)

    def kept_tensors(self) -> dict[str, Raw]:
        names = filter(self._scope.has_value, self._kept)
        return {name: _tensors.to_raw(self._scope.storage(name)) for name in names}

    def generator(self) -> Generator:
        return _random.GENERATOR

    def find_tie(self) -> str:
        return find_tie()

    def is_loader(self, value: Any) -> bool:
        return isinstance(value, paddle.io.DataLoader)

    def optimizer_settings(self) -> dict[str, float]:
        return {} if self.scheduler is None else {"rate": float(self.scheduler())}

    def loop_state(self) -> dict[str, Any]:
        schedule = None if self.scheduler is None else self.scheduler.state_dict()
        return {"schedule": schedule, "rate": self.set_rate}

    def restore_loop_state(self, state: dict[str, Any]) -> None:
        if self.scheduler is not None and state["schedule"] is not None:
            self.scheduler.set_state_dict(state["schedule"])
        if state["rate"] is not None:
            self.set_lr(state["rate"])

    def set_lr(self, rate: float) -> None:
        self.check_is_open("set_lr()")
        if self.scheduler is not None:
            raise BadInput("the program's scheduler sets its rate")
        self.client.set_learning_rate(rate)
        self.set_rate = rate

    def _value_of(self, name: str) -> NDArray[Any]:
        if parts := self._given.flat_weights.get(name):
            return np.concatenate([self._value_of(each).reshape(-1) for each in parts])
        if name in self._held_by_name or name not in self._on_pservers:
            return self._scope.get(name)
        return self.read(self._on_pservers[name])

    def read_state(self) -> dict[str, NDArray[Any]]:
        names = {
            *self._on_pservers,
            *self._given.flat_weights,
            *filter(self._scope.has_value, self._kept),
        }
        state = {name: self._value_of(name) for name in sorted(names)}
        for name, table in self._hashed.items():
            state[name + KEYS], state[name] = self.read_keyed(table)
        for name, (owner, value) in self._state_by_key.items():
            state[name] = self.read_keyed_state(value, len(state[owner]))
        return state

    def add_rows(self, name: str, keys: Any, rows: Any) -> None:
        if name not in self._hashed:
            raise BadInput(f"add_rows() is for a hashed table, and {name!r} is none")
        self.assign({self._hashed[name]: _fitted_rows(keys, rows, self._hashed[name])})

    def _take_keyed(self, state: dict[str, Any]) -> Writes:
        keyed: dict[Value, Rows] = {}
        for name, table in self._hashed.items():
            if name in state or name + KEYS in state:
                given = _fitted_rows(state.pop(name + KEYS, None), state.pop(name, None), table)
                keyed[table] = AllRows(*given)
        for name, (owner, value) in self._state_by_key.items():
            if name in state and (table_rows := keyed.get(self._hashed[owner])) is not None:
                keyed[value] = Rows(table_rows.ids, rows := np.asarray(state.pop(name)))
                if rows.shape not in (table_rows.values.shape, (len(table_rows.ids), 1)):
                    raise BadInput(f"{name!r} must have a row for each of {owner + KEYS!r}")
        return keyed

    def write_state(self, state: Mapping[str, Any]) -> None:
        known = self._kept | self._on_pservers
        # Paddle's own state has these too, which follow from the weights or from the scheduler.
        implied = {*self._given.flat_weights, getattr(self.scheduler, "_var_name", None)}
        state = {k: v for k, v in state.items() if k not in implied}
        state = self._rounded.with_masters_instead(state)
        keyed = self._take_keyed(state)
        self._check_is_not_by_key(state, "set")
        if unknown := state.keys() - known.keys():
            raise BadInput(f"the program has no persistable {min(unknown)!r}")
        arrays = {name: _fitted(np.asarray(state[name]), known[name]) for name in sorted(state)}
        self.assign({**keyed, **{known[k]: v for k, v in arrays.items() if k in self._on_pservers}})
        self._lost -= arrays.keys()
        for name in arrays.keys() & self._kept.keys():
            self._scope.set(name, np.array(arrays[name], known[name].dtype, order="C"))
        self._rounded.follow_masters()

    def computed_scalars(self) -> Mapping[str, float]:
        return self._scalars

    def _check_is_not_by_key(self, names: Iterable[str], verb: str) -> None:
        if found := {*self._hashed, *self._state_by_key}.intersection(names):
            raise BadInput(
                f"cannot {verb} {min(found)!r}, which is stored by key; state_dict() has a hashed "
                "table's keys, their rows and their optimizer state, which go together"
            )

    def _check_fetches(self, names: Sequence[str], computed: set[str]) -> None:
        self._check_is_not_by_key(names, "fetch")
        known = computed | self._on_pservers.keys() | self._kept.keys() | set(self._rates[:1])
        if unknown := [name for name in names if name not in known]:
            raise BadInput(
                f"cannot fetch {unknown[0]!r}: it is not persistable, and this trainer does not "
                "compute it"
            )

    def _fetched(self, name: str, results: Mapping[str, Any]) -> Any:
        if name in results:
            return results[name]
        is_stored = name in self._on_pservers or name in self._kept
        if name in self._rates[:1] and (self.set_rate is not None or not is_stored):
            return np.array([self.client.learning_rate()])
        return self._value_of(name)

    def _with_rate(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        if self.scheduler is None:
            return dict(feed)
        name = self.scheduler._var_name
        declared = self._program.variables[name]
        return {**feed, name: np.full(declared.shape, self.scheduler(), declared.dtype)}

    def names_of(self, fetch_list: Any) -> list[str]:
        listed = fetch_list if isinstance(fetch_list, list | tuple) else [fetch_list]
        given = [self._given.name_of(each) for each in listed if each is not None]
        return [self._program.name_of(each) for each in given]

    def train(
        self, feed: Mapping[str, Any], names: Sequence[str], samples: int | None
    ) -> list[Any]:
        self.check_is_open("run()")
        self._check_nothing_is_lost()
        if samples == 0:
            self.step((), {}, 0)
            self._rounded.follow_masters()
            return []
        if self._needs_rate and self.set_rate is None:
            raise BadInput(
                "the program's learning rate is set from outside it, as by an LRScheduler that a "
                "saved program lacks; call set_lr() before the first step"
            )
        feed = self._with_rate(feed)
        self._check_fetches(names, self._runner.computed | feed.keys())
        self.before_pass()
        self.give_resume_point(feed)

        def exchange(scalars: Mapping[str, float]) -> None:
            self._scalars = scalars
            self.step(set(self.served), {}, samples)
            self._rounded.follow_masters()

        weight = None if self.saving.steps_to_replay else samples or 1
        results = feed | self._runner.train(feed, names, weight, exchange)
        return [self._fetched(name, results) for name in names]

    def evaluate(self, feed: Mapping[str, Any], names: Sequence[str]) -> list[Any]:
        self.check_is_open("evaluate()")
        self._check_nothing_is_lost()
        feed = self._with_rate(feed)
        results = feed | self._runner.evaluate(feed, names)
        self._check_fetches(names, set(results))
        return [self._fetched(name, results) for name in names]


def _fitted_rows(keys: Any, rows: Any, table: Value) -> Rows:
    given, width = Rows(np.asarray(keys), np.asarray(rows)), table.shape[1]
    if (
        given.ids.dtype != "int64"
        or given.values.shape != (*given.ids.shape[:1], width)
        or given.ids.ndim != 1
    ):
        raise BadInput(
            f"{table.name!r} is hashed, so give both {table.name + KEYS!r}, int64 [n], and "
            f"{table.name!r}, [n, {width}]"
        )
    return given


def _fitted(values: NDArray[Any], value: Value) -> NDArray[Any]:
    # A number has the shape [] in one release and [1] in another.
    is_number = values.size == 1 and all(size == 1 for size in value.shape)
    if values.shape != value.shape and not is_number:
        raise BadInput(
            f"{value.name!r} has the shape {list(values.shape)}, and {list(value.shape)} in the "
            "program"
        )
    return values.reshape(value.shape)
