"""A table on pservers, as PyTorch's autograd and optimizers use it."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._errors import BadInput
from .._job.description import Initializer
from .._job.memory import bytes_of, fits_in_memory
from .._job.served import Rows
from .._job.source import Source
from .._job.table import Table
from ._first_values import KeyedValues, draw_all
from ._gradient_of_table import GradientOfTable
from ._table_copy import TableCopy
from ._tensors import to_array

_ADMISSION = ("admit_after", "admit_probability")
_ZEROS = Initializer("fill_constant", (("value", 0.0),))
# Adam's state is twice as large again, and the model needs the rest.
_SHARE_OF_A_GPU = 1 / 8


class TorchTable(Table):
    """Before its job the trainer has its values, and makes them only if the script needs them."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.script_gradient = GradientOfTable(self)
        self.weight: Any = None
        """Once the job has begun."""
        self.is_sparse = False
        """Whether the script has made its module with `sparse=True`."""
        self.is_converted = False
        self.expects_one_pass = False
        """In a step. Its optimizer was one that PyTorch runs in every backward pass."""
        self._last_pass = -1
        # A digest draws nothing, so the model's other layers get the numbers that they would have.
        self.seed = zlib.crc32(torch.get_rng_state().numpy().data)
        self.copy: TableCopy | None = None
        """For an optimizer on the trainers."""
        self._lent: list[tuple[torch.Tensor, int]] = []  # With their versions then.
        self._keyed: KeyedValues | None = None  # A hashed one's, once it is read before its job.

    @property
    def shown_name(self) -> str:
        return repr(self.value.name) if self.value.name else "a table"

    @property
    def is_held_by_trainers(self) -> bool:
        """Whether a lookup now would use `values_before_job`."""
        is_elsewhere = self.replica or self.source or self.is_hashed or self._file is not None
        return not is_elsewhere and fits_in_memory(self.value)

    def device_for_all_rows(self, of_weight: torch.device) -> torch.device:
        """As in plain PyTorch, unless the model's tables are on pservers since no GPU has room."""
        if of_weight.type != "cuda":
            return of_weight
        served = [self] if self.replica is None else self.replica.served
        tables = [each for each in served if isinstance(each, Table) and not each.is_hashed]
        room = torch.cuda.get_device_properties(of_weight).total_memory * _SHARE_OF_A_GPU
        fits = not self.is_hashed and sum(bytes_of(each.value) for each in tables) <= room
        return of_weight if fits else torch.device("cpu")

    def first_values(self) -> tuple[int, NDArray[Any] | Rows] | None:
        self.take_lent_values_back()
        return super().first_values()

    def values_before_job(self) -> NDArray[Any]:
        """The script may change them in place, and the job starts from trainer 0's."""
        self.take_lent_values_back()
        return self.values_to_edit(lambda: draw_all(self.value, self.initializer))

    def read(self) -> NDArray[Any]:
        is_here = self.replica is None and self.source is None and not self.is_hashed
        return self.values_before_job() if is_here else super().read()

    def copy_values(self) -> NDArray[Any]:
        self.take_lent_values_back()
        return self.read().copy() if self.replica is None else self.read()

    @torch.inference_mode(False)
    def lend_values(self, of_weight: torch.device) -> torch.Tensor:
        """For a `state_dict`, through which scripts also write."""
        self.take_lent_values_back()
        values = torch.from_numpy(self.read()).to(self.device_for_all_rows(of_weight))
        if self.replica or self.source or not values.is_cpu:
            self._lent.append((values, values._version))
        return values

    def take_lent_values_back(self) -> None:
        while self._lent:
            values, version = self._lent.pop()
            if values._version != version:
                self.assign(to_array(values))

    def release(self) -> None:
        self.script_gradient.stop_watching()
        self.script_gradient.previews = self.copy = self._keyed = None
        self._lent.clear()

    def look_up(self, ids: NDArray[Any]) -> NDArray[Any]:
        self.take_lent_values_back()
        if self.replica is None and self.source is None:
            return self._keys_before_job(ids) if self.is_hashed else self._rows_before_job(ids)
        return super().look_up(ids)

    def _rows_before_job(self, ids: NDArray[Any]) -> NDArray[Any]:
        count = self.value.shape[0]
        if len(bad := ids[(ids < 0) | (ids >= count)]):
            raise BadInput(f"id {bad[0]} is not one of the {count} rows of {self.shown_name}")
        # A file need not fit in memory.
        first = self.first_values() if self._file is not None else None
        values = self.values_before_job() if first is None else first[1]
        rows: NDArray[Any] = np.asarray(values)[ids]
        return rows

    def _keys_before_job(self, keys: NDArray[Any]) -> NDArray[Any]:
        if self._keyed is None:
            given = (self.first_values() or (0, None))[1]
            assert not isinstance(given, np.ndarray)
            self._keyed = KeyedValues(given)
        admits_all = all(self.settings.get(name) in (None, 1) for name in _ADMISSION)
        initializer = self.initializer if admits_all else _ZEROS
        rows = self._keyed.look_up(
            keys, self.value, initializer if self.knows_unseen_keys else None
        )
        rows[keys == self.padding_idx] = 0
        return rows

    def add_rows_of_gradient(self, rows: Rows, *, is_dense: bool) -> None:
        if self.replica is None:
            raise BadInput("training a table needs the pservers; wrap the model's optimizer first")
        this_pass = torch._C._current_graph_task_id()
        if self.expects_one_pass and self.has_gradient and this_pass != self._last_pass:
            raise BadInput(
                f"{self.shown_name} has an optimizer for every backward pass, but pservers update "
                "it once a step; to add up gradients, give it to the optimizer that you wrap"
            )
        self._last_pass = this_pass
        self.script_gradient.add(rows, is_dense=is_dense)

    @property
    def has_gradient(self) -> bool:
        return self.script_gradient.has_begun

    def clear_gradient(self) -> None:
        self.script_gradient.set(None)

    def gradient(self) -> Rows | None:
        return self.script_gradient.to_push()

    def assign(self, values: NDArray[Any] | Rows, *, is_lent: bool = False) -> None:
        """A table whose job is over is then ready for another."""
        self.copy = self._keyed = None
        if self.replica is not None and not self.replica.is_open:
            self._checked(values, "what is loaded")
            self.replica = None
        if self.replica is None:
            self.take_lent_values_back()  # An earlier write must not come after this one.
        super().assign(values, is_lent=is_lent)

    def read_from(self, source: Source, name: str) -> None:
        self.copy = self._keyed = None
        self._lent.clear()
        super().read_from(source, name)

    def add_rows(self, keys: NDArray[Any], rows: NDArray[Any]) -> None:
        self._keyed = None
        super().add_rows(keys, rows)

    def set_initializer(self, initializer: Any) -> None:
        self._keyed = None
        super().set_initializer(initializer)
