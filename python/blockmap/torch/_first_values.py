"""A table's initializer, run on the trainer because the script needs values before the job."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._errors import BadInput
from .._job.description import Initializer, Value
from .._job.served import Rows
from ._tensors import to_array

_ERF_AT_TRUNCATION = math.erf(2 / math.sqrt(2))  # At two standard deviations.


def draw_all(table: Value, initializer: Initializer) -> NDArray[Any]:
    draw = dict(initializer.attributes)
    values = torch.empty(table.shape, dtype=getattr(torch, table.dtype), device="cpu")
    if "value" in draw:
        values.fill_(draw["value"])
    elif "min" in draw:
        values.uniform_(draw["min"], draw["max"])
    elif initializer.op == "gaussian_random":
        values.normal_(draw["mean"], draw["std"])
    else:
        torch.nn.init.trunc_normal_(values).mul_(draw["std"]).add_(draw["mean"])
    return to_array(values)


def _scrambled(words: NDArray[Any]) -> NDArray[Any]:
    """The output function of SplitMix64."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(factor)
    words ^= words >> np.uint64(31)
    return words


class KeyedValues:
    """A hashed table before its job: the rows that it was given, and a draw for any other key."""

    def __init__(self, given: Rows | None) -> None:
        self._given = given
        if given is not None:
            self._order = np.argsort(given.ids, kind="stable")
            self._sorted_keys = given.ids[self._order]
        self._salt: np.uint64 | None = None

    def look_up(
        self, keys: NDArray[Any], table: Value, initializer: Initializer | None
    ) -> NDArray[Any]:
        """Without an initializer, a key that has no row is refused."""
        rows = np.empty((len(keys), table.shape[1]), table.dtype)
        is_known = np.zeros(len(keys), bool)
        if self._given is not None and len(self._order):
            places = np.searchsorted(self._sorted_keys, keys, "right") - 1
            is_known = self._sorted_keys[places] == keys
            rows[is_known] = self._given.values[self._order[places[is_known]]]
        if not is_known.all():
            if initializer is None:
                raise BadInput(
                    f"key {keys[~is_known][0]} has no row, and a table that is pickled or added to "
                    "forgets what its export says of such keys; call load_export() again"
                )
            rows[~is_known] = self._draw(keys[~is_known], table.shape[1], initializer)
        return rows

    def _draw(self, keys: NDArray[Any], width: int, initializer: Initializer) -> Any:
        """A key always reads the same, and yet takes no memory."""
        draw = dict(initializer.attributes)
        if "value" in draw:
            return draw["value"]
        if self._salt is None:
            self._salt = np.uint64(int(torch.randint(2**62, (), device="cpu")))
        starts = _scrambled(keys.view("uint64") + self._salt)
        words = _scrambled(starts[:, None] + np.arange(width, dtype="uint64"))
        fractions = ((words >> np.uint64(12)) + 0.5) / 2**52
        if "min" in draw:
            return draw["min"] + fractions * (draw["max"] - draw["min"])
        reach = 1 if initializer.op == "gaussian_random" else _ERF_AT_TRUNCATION
        normal = torch.from_numpy((2 * fractions - 1) * reach).erfinv().numpy() * math.sqrt(2)
        return draw["mean"] + normal * draw["std"]
