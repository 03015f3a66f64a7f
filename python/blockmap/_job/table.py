"""An embedding table that only the pservers hold."""

from __future__ import annotations

import math
import os
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._errors import BadInput
from .description import Initializer, Travel, Value
from .served import Rows, Served

if TYPE_CHECKING:
    from .replica import Replica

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


def _map_file(path: str, name: str) -> NDArray[Any]:
    if path.endswith(".npy"):
        try:
            return np.load(path, mmap_mode="r", allow_pickle=False)  # type: ignore[no-any-return]
        except (OSError, ValueError, EOFError) as error:
            raise BadInput(f"cannot read {path!r}: {error}") from None
    tensors = _native.map_tensors(path)
    if name not in tensors and len(tensors) != 1:
        raise BadInput(f"{path!r} has neither a tensor {name!r} nor just one")
    dtype, shape, data = tensors.get(name) or next(iter(tensors.values()))
    if dtype == "bfloat16":
        raise BadInput(f"{path!r} holds bfloat16; save the table as float32")
    return data.view(dtype).reshape(shape)


class Table(Served):
    def __init__(
        self,
        shape: tuple[int, int],
        dtype: str,
        padding_idx: int | None,
        initializer: Any,
        file: str | os.PathLike[str] | None,
    ) -> None:
        super().__init__(Value("", shape, dtype), Travel.REMOTE)
        if padding_idx is not None and not -shape[0] <= padding_idx < shape[0]:
            raise BadInput(f"padding_idx {padding_idx} is not one of the table's {shape[0]} rows")
        self.padding_idx = None if padding_idx is None else padding_idx % shape[0]
        self.initializer = _parse_initializer(initializer)
        self._file = None if file is None else os.fsdecode(file)
        self._given: NDArray[Any] | None = None
        self._gradients: list[Rows] = []
        self.replica: Replica | None = None

    def set_initializer(self, initializer: Any) -> None:
        """It replaces any values that were given."""
        self.initializer, self._file, self._given = _parse_initializer(initializer), None, None

    def _job(self, what: str) -> Replica:
        if self.replica is None:
            raise BadInput(f"{what} needs the pservers; wrap the model's optimizer first")
        self.replica.check_is_open(f"{what} of the table {self.value.name!r}")
        return self.replica

    def _checked(self, values: NDArray[Any], source: str) -> NDArray[Any]:
        if values.shape != self.value.shape or values.dtype.kind != "f":
            raise BadInput(
                f"{source} has {values.dtype} {list(values.shape)}, but the table is "
                f"{self.value.dtype} {list(self.value.shape)}"
            )
        return values

    def first_values(self) -> tuple[int, NDArray[Any]] | None:
        """A first row and the rows from there, to be written over the initializer's."""
        if self._given is not None:
            return 0, self._given
        if self._file is not None:
            return 0, self._checked(_map_file(self._file, self.value.name), repr(self._file))
        if self.padding_idx is not None:
            return self.padding_idx, np.zeros((1, self.value.shape[1]))
        return None

    def join(self, replica: Replica) -> None:
        self.replica, self._given = replica, None

    def assign(self, values: NDArray[Any]) -> None:
        """Once the job has begun, all trainers must call it."""
        self._checked(values, "what is loaded")
        if self.replica is None:
            self._given = values
        else:
            self._job("loading").assign({self.value: values})

    def read(self) -> NDArray[Any]:
        if self._given is not None:
            return self._given
        return self._job("state_dict()").read(self.value)

    def look_up(self, ids: NDArray[Any]) -> NDArray[Any]:
        """`ids` are flat int64."""
        client = self._job("a lookup").client
        rows = np.empty((len(ids), self.value.shape[1]), self.value.dtype)
        client.pull_rows(self.index, ids, rows)
        return rows

    def add_gradient(self, ids: NDArray[Any], values: NDArray[Any]) -> None:
        """Keeps both until the gradient is cleared."""
        if self.padding_idx is not None:
            is_kept = ids != self.padding_idx
            ids, values = ids[is_kept], values[is_kept]
        self._gradients.append(Rows(ids, np.ascontiguousarray(values, self.value.dtype)))

    @property
    def has_gradient(self) -> bool:
        return bool(self._gradients)

    def clear_gradient(self, *, to_zero: bool = False) -> None:
        self._gradients = []
        if to_zero:
            self.add_gradient(np.empty(0, "int64"), np.empty((0, self.value.shape[1])))

    def gradient(self) -> Rows | None:
        if len(self._gradients) > 1:
            ids, values = zip(*self._gradients, strict=True)
            self._gradients = [Rows(np.concatenate(ids), np.concatenate(values))]
        return self._gradients[0] if self._gradients else None
