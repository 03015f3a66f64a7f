"""What a script gets as the `grad` of a table. It acts like a dense tensor, without being one."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from ._placeholder import Placeholder
from ._row_gradient import RowGradient
from ._tensors import list_tensors, map_tensors

# By their names without underscores at either end.
_PER_ELEMENT = frozenset(
    """abs absolute add and clamp clamp_max clamp_min clip clone contiguous copy cpu cuda div divide
    double eq exp float ge gt iadd idiv imul invert isfinite isinf isnan isub itruediv le lerp
    logical_and logical_not logical_or lt masked_fill maximum minimum mul multiply nan_to_num ne neg
    or pow radd rmul rsub sign sqrt square sub subtract tanh to true_divide truediv where
    """.split()  # noqa: SIM905
)
# A row of zeros adds nothing to the first kind, and the second does not count how often one comes.
_SUMS = frozenset("norm linalg_norm linalg_vector_norm sum nansum count_nonzero".split())  # noqa: SIM905
_EXTREMES = frozenset("max min amax amin any all".split())  # noqa: SIM905


def _is_per_element(name: str, given: list[torch.Tensor]) -> bool:
    others = [each for each in given if not isinstance(each, TableGradient)]
    tables = {each.rows.table for each in given if isinstance(each, TableGradient)}
    is_alike_in_rows = all(each.dim() < 2 or each.shape[:-1].numel() == 1 for each in others)
    return name.strip("_") in _PER_ELEMENT and len(tables) == 1 and is_alike_in_rows


def _is_over_all_elements(name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    is_norm = "norm" in name
    order = arguments[1] if is_norm and len(arguments) > 1 else options.get("p", options.get("ord"))
    return (
        name in _SUMS | _EXTREMES
        and len(arguments) <= 1 + is_norm
        and options.get("dim") is None
        and (order is None or order == "fro" or (name != "linalg_norm" and order != "nuc"))
        and not (isinstance(order, int | float) and order < 0)
    )


class TableGradient(Placeholder):
    rows: RowGradient

    @classmethod
    def of(cls, rows: RowGradient) -> TableGradient:
        made: TableGradient = cls.make(rows.table.shape, rows.dtype, rows.device)
        made.rows = rows
        return made

    def act(self, function: Any, name: str, arguments: tuple[Any, ...], options: Any) -> Any:
        if name == "zero_":
            self.rows.set_rows(None)
            return self
        if name in ("values", "_values"):
            return self.rows.compact()[1][:-1]
        if name in ("indices", "_indices"):
            return torch.tensor(self.rows.compact()[0], device=self.rows.device)[None]
        if name == "coalesce":
            return self
        given = list_tensors((arguments, options))
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            return self._call(function, arguments, options, lambda rows: rows.compact()[1][:-1])
        if _is_per_element(name, given):
            return self._act_per_element(function, arguments, options, given)
        if arguments and arguments[0] is self and _is_over_all_elements(name, arguments, options):
            compact = self.rows.compact()[1]
            if self.rows.has_every_row:
                return function(compact[:-1], *arguments[1:], **options)
            if name in _EXTREMES or not compact[-1].any():
                return function(compact, *arguments[1:], **options)
        return self._call(function, arguments, options, RowGradient.dense)

    @staticmethod
    def _call(function: Any, arguments: tuple[Any, ...], options: Any, values_of: Any) -> Any:
        arguments, options = map_tensors(
            lambda each: values_of(each.rows) if isinstance(each, TableGradient) else each,
            (arguments, options),
        )
        return function(*arguments, **options)

    def _act_per_element(
        self, function: Any, arguments: tuple[Any, ...], options: Any, given: list[torch.Tensor]
    ) -> Any:
        gradients = [each for each in given if isinstance(each, TableGradient)]
        ids = functools.reduce(np.union1d, (each.rows.compact()[0] for each in gradients))
        name = function.__name__
        is_in_place = name.startswith("__i") if name.endswith("__") else name.endswith("_")
        if is_in_place and isinstance(arguments[0], TableGradient):
            arguments[0].rows.widen(ids)
        result = self._call(function, arguments, options, lambda rows: rows.over(ids))
        for each in gradients:
            if result is each.rows.compact()[1]:
                return each
        if isinstance(result, torch.Tensor) and len(result) == len(ids) + 1:
            return TableGradient.of(self.rows.like(ids, result))
        return self._call(function, arguments, options, RowGradient.dense)

    def detach(self) -> Any:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.rows.dense().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, _: Any) -> Any:
        return self.clone()
