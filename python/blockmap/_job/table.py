"""An embedding table that only the pservers hold."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._errors import BadInput
from . import prefetch
from .description import Initializer, Travel, Value
from .exported_state import KEYS, State, state_in
from .memory import check_fits_in_memory
from .saved_state import Raw, view_of
from .served import AllRows, Rows, Served

if TYPE_CHECKING:
    from .replica import Replica
    from .source import Source

_SHARDS = 4096
_SETTINGS = frozenset(
    """optimizer learning_rate epsilon initial_accumulator beta1 beta2 l1 l2 bounds admit_after
    admit_probability evict_after max_memory when_full""".split()  # noqa: SIM905
)

# For each kind, its op and the attributes that its numbers are.
_INITIALIZERS = {
    "normal": ("gaussian_random", ("mean", "std")),
    "truncated_normal": ("truncated_gaussian_random", ("mean", "std")),
    "uniform": ("uniform_random", ("min", "max")),
    "constant": ("fill_constant", ("value",)),
}


def _parse_initializer(given: Any) -> Initializer:
    if isinstance(given, tuple | list) and given and str(given[0]) in _INITIALIZERS:
        op, names = _INITIALIZERS[given[0]]
        numbers = [n for n in given[1:] if isinstance(n, int | float) and math.isfinite(n)]
        if len(given) - 1 == len(numbers) == len(names):
            return Initializer(op, tuple(zip(names, map(float, numbers), strict=True)))
    forms = ", ".join(f"({k!r}, {', '.join(names)})" for k, (_, names) in _INITIALIZERS.items())
    raise BadInput(f"the initializer {given!r} is none of {forms}, which pservers can run")


def _array(raw: Raw, path: str) -> NDArray[Any]:
    if raw[0] == "bfloat16":
        raise BadInput(f"{path!r} holds bfloat16; save the table as float32")
    return view_of(raw)


def _map_file(path: str, name: str) -> NDArray[Any]:
    if path.endswith(".npy"):
        try:
            return np.load(path, mmap_mode="r", allow_pickle=False)  # type: ignore[no-any-return]
        except (OSError, ValueError, EOFError) as error:
            raise BadInput(f"cannot read {path!r}: {error}") from None
    tensors = _native.map_tensors(path)
    check_is_whole(tensors, repr(path))
    if name not in tensors and len(tensors) != 1:
        raise BadInput(f"{path!r} has neither a tensor {name!r} nor just one")
    return _array(tensors.get(name) or next(iter(tensors.values())), path)


def check_is_whole(names: Iterable[str], source: str) -> None:
    if any(name.endswith(("@evicted", "@ids")) for name in names):
        raise BadInput(f"{source} has only what changed in a table; export without --since")


def _map_keyed_file(path: str, name: str) -> Rows:
    tensors = _native.map_tensors(path)
    check_is_whole(tensors, repr(path))
    if not {name, name + KEYS} <= tensors.keys():
        raise BadInput(f"{path!r} must have the tensors {name!r} and {name + KEYS!r}, as an export")
    return Rows(_array(tensors[name + KEYS], path), _array(tensors[name], path))


def _followed_by(
    first: NDArray[Any] | Rows, later: NDArray[Any] | Rows | None
) -> NDArray[Any] | Rows:
    if not (isinstance(first, Rows) and isinstance(later, Rows)):
        return first if later is None else later
    stays = ~np.isin(first.ids, later.ids)
    return Rows(*(np.concatenate([a[stays], b]) for a, b in zip(first, later, strict=True)))


class Table(Served):
    """Without a count of rows it is hashed, and its values are `Rows`."""

    source: Source | None = None
    """Without a job, what it reads in place of values of its own. A write ends that."""
    name_in_source = ""
    knows_unseen_keys = True
    """False once it has a source's rows without the source, which alone knew the other keys."""

    def __init__(
        self,
        shape: tuple[int | None, int],
        dtype: str,
        padding_idx: int | None,
        initializer: Any,
        file: str | os.PathLike[str] | None,
        options: Mapping[str, Any],
    ) -> None:
        """`options` are a module's other arguments: settings, or those of the framework's own."""
        rows, width = shape
        self.is_hashed = rows is None
        super().__init__(
            Value("", (_SHARDS if rows is None else rows, width), dtype), Travel.REMOTE
        )
        if padding_idx is not None and rows is not None:
            if not -rows <= padding_idx < rows:
                raise BadInput(f"padding_idx {padding_idx} is not one of the table's {rows} rows")
            padding_idx %= rows
        self.padding_idx = padding_idx
        self.settings: dict[str, Any] = {"hashed": True} if self.is_hashed else {}
        for name, value in options.items():
            if name in _SETTINGS:
                self.settings[name] = value
            elif name not in ("sparse", "device", "norm_type") and value not in (None, False):
                raise BadInput(f"a table on pservers cannot have {name}={value!r}")
        if self.has_own_optimizer and self.settings.get("learning_rate") is None:
            raise BadInput("a table with an optimizer of its own needs a learning_rate too")
        self.initializer = _parse_initializer(initializer)
        self._file = None if file is None else os.fsdecode(file)
        self._given: NDArray[Any] | Rows | None = None
        self._is_lent = False  # What was given may be the script's own memory.
        self.padding_row = np.zeros((1, width))
        self._gradients: list[Rows] = []
        self.replica: Replica | None = None

    @property
    def has_own_optimizer(self) -> bool:
        return self.settings.get("optimizer") is not None

    @property
    def state_width(self) -> int | None:
        if not self.is_hashed:
            return None
        return 1 if self.settings.get("optimizer") == "rowwise_adagrad" else self.value.shape[1]

    def set_initializer(self, initializer: Any) -> None:
        """It replaces any values that were given."""
        self.check_may_change()
        self.initializer, self._file, self._given = _parse_initializer(initializer), None, None
        self.source, self.knows_unseen_keys = None, True

    def check_may_change(self) -> None:
        if self.source is not None:
            self.source.check_may_be_left()

    def read_from(self, source: Source, name: str) -> None:
        """Its job must be over, if it has had one."""
        self.replica = self._file = self._given = None
        self.source, self.name_in_source = source, name

    def _copy_of_source(self) -> NDArray[Any] | Rows:
        assert self.source is not None
        values, dtype = self.source.read(self.name_in_source), self.value.dtype
        if isinstance(values, Rows):
            return AllRows(np.array(values.ids), np.require(values.values, dtype, "W"))
        return np.require(values, dtype, "W")

    def __deepcopy__(self, memo: Any) -> Table:
        made = memo[id(self)] = type(self).__new__(type(self))
        vars(made).update(copy.deepcopy(vars(self), memo))
        return made

    def __getstate__(self) -> dict[str, Any]:
        if self.source is None:
            return vars(self)
        own = {"source": None, "_given": self._copy_of_source(), "knows_unseen_keys": False}
        return vars(self) | own

    @property
    def has_own_values(self) -> bool:
        """Before the job, and in place of the initializer's."""
        return isinstance(self._given, np.ndarray) or (bool(self.source) and not self.is_hashed)

    def values_to_edit(self, draw: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        """Before the job: all of its first values, which the script may change in place."""
        if self.source is not None:
            self.assign(self._copy_of_source())
        if not isinstance(self._given, np.ndarray):
            check_fits_in_memory(
                self.value,
                "a table whose values are needed before its job",
                "leave them to its initializer, and wrap the optimizer before you use the table",
            )
            values = draw()
            if (first := self.first_values()) is not None:
                values[first[0] : first[0] + len(first[1])] = first[1]
            self._given = values
        elif self._is_lent:
            self._given = self._given.copy()
        self._is_lent = False
        return self._given

    def job(self, what: str) -> Replica:
        if self.replica is None:
            raise BadInput(f"{what} needs the pservers; wrap the model's optimizer first")
        self.replica.check_is_open(f"{what} of the table {self.value.name!r}")
        return self.replica

    def _checked(self, given: NDArray[Any] | Rows, source: str) -> NDArray[Any] | Rows:
        if isinstance(given, Rows) != self.is_hashed:
            raise BadInput(f"{source} lacks the keys of a hashed table, which go beside its rows")
        if not isinstance(given, Rows):
            values, shape = given, self.value.shape
        elif given.ids.dtype == "int64" and given.ids.ndim == 1:
            values, shape = given.values, (len(given.ids), self.value.shape[1])
        else:
            raise BadInput(f"the keys of {source} must be a vector of int64")
        if values.shape != shape or values.dtype.kind != "f":
            raise BadInput(
                f"{source} has {values.dtype} {list(values.shape)}, but the table is "
                f"{self.value.dtype} {list(shape)}"
            )
        return given

    def first_values(self) -> tuple[int, NDArray[Any] | Rows] | None:
        """A first row and the rows from there, to be written over the initializer's."""
        if self.source is not None:
            return 0, self.source.read(self.name_in_source)
        if self._given is not None and not self.is_hashed:
            return 0, self._given
        if self._file is not None:
            mapped = (_map_keyed_file if self.is_hashed else _map_file)(self._file, self.value.name)
            return 0, _followed_by(self._checked(mapped, repr(self._file)), self._given)
        if self._given is not None:
            return 0, self._given
        if self.padding_idx is not None and not self.is_hashed:
            return self.padding_idx, self.padding_row
        return None

    def state_in_file(self) -> State:
        if self._file is None or self._file.endswith(".npy"):
            return {}
        path = self._file
        return state_in(_native.map_tensors(path), self.value.name, lambda raw: _array(raw, path))

    def join(self, replica: Replica) -> None:
        self.replica, self._given, self.source = replica, None, None

    def assign(self, values: NDArray[Any] | Rows, *, is_lent: bool = False) -> None:
        """Makes the table equal to `values`. Once the job has begun, all trainers must call it."""
        self._checked(values, "what is loaded")
        if isinstance(values, Rows):
            values = AllRows(*values)
        if self.replica is None:
            self.check_may_change()
            self._file, self._given, self._is_lent = None, values, is_lent
            self.source, self.knows_unseen_keys = None, True
        else:
            self.job("loading").assign({self.value: values})

    def add_rows(self, keys: NDArray[Any], rows: NDArray[Any]) -> None:
        """Like `assign`, but keys that are not given stay."""
        if not self.is_hashed:
            raise BadInput("add_rows() is for a hashed table; this one has all its rows")
        given = self._checked(Rows(np.array(keys), np.array(rows)), "what is added")
        if self.source is not None:
            self.check_may_change()
            self.assign(self._copy_of_source())
            self.knows_unseen_keys = False
        if self.replica is None:
            self._given = given if self._given is None else _followed_by(self._given, given)
        else:
            self.job("add_rows()").assign({self.value: given})

    def read(self) -> NDArray[Any]:
        if self.is_hashed:
            raise BadInput("a hashed table is no matrix; state_dict() has its keys and rows")
        values = self._given if self.source is None else self._copy_of_source()
        if isinstance(values, np.ndarray):
            return values
        return self.job("state_dict()").read(self.value)

    def read_keyed(self) -> Rows:
        values = self._given if self.source is None else self._copy_of_source()
        if isinstance(values, Rows) and self._file is None:
            return values
        if self.replica is None and self._file is None:
            return Rows(np.empty(0, "int64"), np.empty((0, self.value.shape[1]), self.value.dtype))
        return self.job("state_dict()").read_keyed(self.value)

    def look_up(self, ids: NDArray[Any]) -> NDArray[Any]:
        """`ids` are flat int64."""
        if self.source is not None:
            return look_up_in_source([(self, ids)])[0]
        client = self.job("a lookup").client
        rows = np.empty((len(ids), self.value.shape[1]), self.value.dtype)
        client.pull_rows(self.index, ids, rows)
        prefetch.note_lookup(self, ids)
        self.blank_padding(ids, rows)
        return rows

    def blank_padding(self, ids: NDArray[Any], rows: NDArray[Any]) -> None:
        """A table with rows has one for its padding."""
        if self.is_hashed and self.padding_idx is not None:
            rows[ids == self.padding_idx] = 0

    def without_padding(self, ids: NDArray[Any], values: NDArray[Any]) -> Rows:
        if self.padding_idx is not None:
            is_kept = ids != self.padding_idx
            ids, values = ids[is_kept], values[is_kept]
        return Rows(ids, np.ascontiguousarray(values, self.value.dtype))

    def add_gradient(self, ids: NDArray[Any], values: NDArray[Any]) -> None:
        """Keeps both until the gradient is cleared."""
        self._gradients.append(self.without_padding(ids, values))

    @property
    def has_gradient(self) -> bool:
        return bool(self._gradients)

    def clear_gradient(self) -> None:
        self._gradients = []

    def gradient(self) -> Rows | None:
        if len(self._gradients) > 1:
            ids, values = zip(*self._gradients, strict=True)
            self._gradients = [Rows(np.concatenate(ids), np.concatenate(values))]
        return self._gradients[0] if self._gradients else None


def share_a_source(tables: Sequence[Table]) -> bool:
    return all(each.source is not None and each.source is tables[0].source for each in tables)


def look_up_in_source(
    wanted: Sequence[tuple[Table, NDArray[Any]]], threads: int = 1
) -> list[NDArray[Any]]:
    """The tables must share a source, which is asked once. The ids are flat int64."""
    source = wanted[0][0].source
    assert source is not None
    found = source.look_up([(table.name_in_source, ids) for table, ids in wanted], threads)
    for (table, ids), rows in zip(wanted, found, strict=True):
        table.blank_padding(ids, rows)
    return [
        rows.astype(t.value.dtype, copy=False) for (t, _), rows in zip(wanted, found, strict=True)
    ]
