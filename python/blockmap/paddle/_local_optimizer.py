"""Runs on every trainer what the pservers cannot compute of an optimizer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import paddle
from paddle.base.framework import EagerParamBase

from .._job.helper_state import HelperState
from .._job.served import Pushed, Served
from ._rules import groups_of, with_nested
from ._served import PaddleServed
from ._table import PaddleTable
from ._table_copy import TableCopy

REDIRECTED = (
    "step",
    "minimize",
    "state_dict",
    "set_state_dict",
    "load_state_dict",
    "_add_param_group",
)
"""An optimizer's methods that lead to the job once it is wrapped."""


def minds_sparsity(optimizer: Any) -> bool:
    """Whether it has other maths for a sparse gradient."""
    return any(isinstance(each, paddle.optimizer.Adam) for each in with_nested(optimizer))


def _takes_sparse_gradient(optimizer: Any, weight: Any) -> bool:
    """Several of Paddle's optimizers crash on one, and so do its regularizers and a clip by value.

    All but Adam make of a dense gradient what they would of a sparse one.
    """
    for each in with_nested(optimizer):
        clips = [group.get("grad_clip", each._grad_clip) for group in groups_of(each)]
        if each.regularization or any(isinstance(c, paddle.nn.ClipGradByValue) for c in clips):
            return False
    return weight.regularizer is None and minds_sparsity(optimizer)


class LocalOptimizer:
    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.served: dict[int, PaddleServed] = {}
        """By the id of the parameter, as `tensors` are."""
        self.tensors: dict[int, Any] = {}
        self.helpers: HelperState | None = None
        """None for Paddle's own classes, which have no such state."""
        self._patches = {k: v for k, v in vars(optimizer).items() if k in REDIRECTED}

    def add(self, tensor: Any, served: PaddleServed) -> None:
        self.tensors[id(tensor)], self.served[id(tensor)] = tensor, served

    def undo_redirection(self) -> None:
        for name in REDIRECTED:
            vars(self.optimizer).pop(name, None)
        vars(self.optimizer).update(self._patches)

    @contextlib.contextmanager
    def as_unwrapped(self) -> Iterator[Any]:
        """Its methods may call each other."""
        attributes = vars(self.optimizer)
        redirected = {name: attributes[name] for name in REDIRECTED if name in attributes}
        self.undo_redirection()
        try:
            yield self.optimizer
        finally:
            attributes.update(redirected)

    @contextlib.contextmanager
    def _narrowed(self, hidden: Collection[int]) -> Iterator[None]:
        """Without the parameters that have these ids."""

        def without(entries: list[Any]) -> list[Any]:
            if not (entries and isinstance(entries[0], dict)):
                return [each for each in entries if id(each) not in hidden]
            groups = [group | {"params": without(list(group["params"]))} for group in entries]
            return [group for group in groups if group["params"]]

        wholes = []
        for each in with_nested(self.optimizer) if hidden else ():
            wholes.append((each, each._param_groups, each._parameter_list))
            each._param_groups = each._parameter_list = without(each._param_groups)
            each._use_multi_tensor = False  # That keeps the parameters of its first step.
        try:
            yield
        finally:
            for each, groups, parameters in wholes:
                each._param_groups, each._parameter_list = groups, parameters

    def _tables(self) -> Iterator[tuple[Any, PaddleTable]]:
        for key, each in self.served.items():
            if isinstance(each, PaddleTable):
                yield self.tensors[key], each

    def values_of(self, tensor: Any) -> Any | None:
        """A table's come from the pservers. None for a table that updates itself."""
        if isinstance(served := self.served.get(id(tensor)), PaddleTable):
            return paddle.to_tensor(served.read())
        return tensor.detach() if type(tensor) is EagerParamBase else None

    def lend_tables(self, steps: int) -> None:
        for weight, table in self._tables():
            if table.copy is None or table.copy.steps != steps:
                table.copy = TableCopy(weight, table.read(), steps)
            is_sparse = _takes_sparse_gradient(self.optimizer, weight)
            table.copy.lend(table.script_gradient.seen_rows(), is_sparse=is_sparse)

    def take_tables_back(self) -> None:
        for _, table in self._tables():
            if table.copy is not None:
                table.copy.take_back()

    def run(self, call: Callable[[Any], Any], hidden: Collection[int], steps: int) -> Any:
        """`call` gets the optimizer, without the `hidden` parameters and with whole tables."""
        helpers = contextlib.nullcontext() if self.helpers is None else self.helpers.watching()
        try:
            self.lend_tables(steps)
            with self.as_unwrapped() as optimizer, helpers, self._narrowed(hidden):
                return call(optimizer)
        finally:
            self.take_tables_back()

    def new_values(self, steps: int) -> dict[Served, Pushed]:
        """Once the job has taken `steps`, they will be its own."""
        values: dict[Served, Pushed] = {}
        for each in self.served.values():
            if not isinstance(each, PaddleTable):
                values[each] = each.new_values()
            elif each.copy is not None:
                values[each] = each.copy.take_changes(steps)
        return values
