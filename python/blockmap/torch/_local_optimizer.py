"""Runs on every trainer what the pservers cannot compute of an optimizer."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from .._errors import BadInput
from .._job.continuation import Continuation
from .._job.description import Value
from .._job.served import Pushed, Served
from ._carried_state import carried_over
from ._fresh_state import fresh_state
from ._optimizer_state import OptimizerState
from ._rules import gets_sparse_gradient, is_lazy
from ._served import TorchServed
from ._table import TorchTable
from ._table_copy import TableCopy
from ._tensors import map_tensors

_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


class LocalOptimizer:
    def __init__(self, optimizer: Optimizer, *, is_whole: bool) -> None:
        """Unless it `is_whole`, the pservers update some of the optimizer's parameters."""
        self.optimizer, self.is_whole = optimizer, is_whole
        self.served: dict[torch.Tensor, TorchServed] = {}
        self._saved: dict[str, Any] = {}  # By name: of parameters that are yet to be added.

    def add(self, tensor: torch.Tensor, served: TorchServed) -> None:
        self.served[tensor] = served
        if (entry := self._saved.pop(served.value.name, None)) is not None:
            self._set_entry(tensor, entry)

    @contextlib.contextmanager
    def _narrowed(self) -> Iterator[None]:
        """To its own parameters, and without the hooks, which the wrapper calls."""
        attributes = vars(self.optimizer)
        narrow: dict[str, Any] = {name: {} for name in _HOOKS if name in attributes}
        if not self.is_whole:
            narrow["param_groups"] = [
                {**group, "params": [each for each in group["params"] if each in self.served]}
                for group in self.optimizer.param_groups
            ]
        whole = {name: attributes[name] for name in narrow}
        attributes.update(narrow)
        try:
            yield
        finally:
            attributes.update(whole)

    def _tables(self) -> Iterator[tuple[torch.Tensor, TorchTable, dict[str, Any]]]:
        for group in self.optimizer.param_groups:
            for tensor in group["params"]:
                if isinstance(table := self.served.get(tensor), TorchTable):
                    yield tensor, table, group

    def lend_tables(self, steps: int) -> None:
        """Their weights then have values. The gradients must be the combined ones."""
        for weight, table, group in self._tables():
            if table.copy is None or table.copy.steps != steps:
                table.copy = TableCopy(table, self._device_of(weight), weight.dtype, steps)
                entry = self.optimizer.state.get(weight, {})
                entry.update(map_tensors(torch.Tensor.contiguous, self._placed(weight, entry)))
            gradient = table.script_gradient
            table.copy.begin_update(
                gradient.rows,
                is_sparse=gets_sparse_gradient(self.optimizer, group, is_dense=gradient.is_dense),
                is_lazy=is_lazy(self.optimizer, group),
            )

    def take_tables_back(self) -> None:
        for _, table, _ in self._tables():
            if table.copy is not None:
                table.copy.is_in_use = False

    def step(self, closure: Callable[[], Any] | None) -> Any:
        if closure is not None and any(self._tables()) and self.changes_values_between_closures:
            raise BadInput("LBFGS cannot train a table on pservers; leave it a torch.nn.Embedding")
        try:
            with self._narrowed():
                step = type(self.optimizer).step
                return step(self.optimizer) if closure is None else step(self.optimizer, closure)
        finally:
            self.take_tables_back()

    @property
    def changes_values_between_closures(self) -> bool:
        return isinstance(self.optimizer, torch.optim.LBFGS)

    def new_values(self, steps: int) -> dict[Served, Pushed]:
        """Once the job has taken `steps`, they will be its own."""
        values: dict[Served, Pushed] = {}
        for served in self.served.values():
            if not isinstance(served, TorchTable):
                values[served] = served.new_values()
            elif served.copy is not None:
                values[served], served.copy.steps = served.copy.changed_rows(), steps
        return values

    @property
    def _has_own_state_dict(self) -> bool:
        return self.is_whole and type(self.optimizer).state_dict is not Optimizer.state_dict

    def _entries(self) -> dict[Any, Any]:
        state = self.optimizer.state
        return state.local_entries() if isinstance(state, OptimizerState) else dict(state)

    def _device_of(self, tensor: torch.Tensor) -> torch.device:
        served, device = self.served[tensor], tensor.device
        return served.device_for_all_rows(device) if isinstance(served, TorchTable) else device

    def _set_entry(self, tensor: torch.Tensor, entry: Mapping[str, Any]) -> None:
        self.optimizer.state[tensor] = self._placed(tensor, entry)

    def _placed(self, tensor: torch.Tensor, entry: Mapping[str, Any]) -> dict[str, Any]:
        device = self._device_of(tensor)
        is_fused = any(self.optimizer.defaults.get(name) for name in ("fused", "capturable"))
        return {
            name: each
            if name == "step" and not is_fused
            else map_tensors(lambda value: value.to(device), each)
            for name, each in entry.items()
        }

    def to_save(self) -> dict[str, Any]:
        if self._has_own_state_dict:
            saved = type(self.optimizer).state_dict(self.optimizer)
            state = {k: v for k, v in saved.items() if k != "param_groups"}
            return {"class": self._class_name, "names": self._names(), "state_dict": state}
        entries = self._entries()
        by_name = {each.value.name: dict(entries.get(p, {})) for p, each in self.served.items()}
        others = {key: each for key, each in entries.items() if isinstance(key, str)}
        state = {"class": self._class_name, "parameters": self._saved | by_name, "others": others}
        return state if by_name else {}

    @property
    def _class_name(self) -> str:
        return type(self.optimizer).__name__

    def _names(self) -> list[str]:
        return [each.value.name for each in self.served.values()]

    def carried_over(
        self, saved: Sequence[Mapping[str, Any]], changed: Continuation
    ) -> dict[str, Any]:
        """From what the optimizers of another model have saved. The result is for `restore`."""
        values = [each.value for each in self.served.values()]
        return carried_over(self.optimizer, values, saved, changed, self._fresh_state)

    def _fresh_state(self, value: Value) -> Any:
        tensor, served = next(each for each in self.served.items() if each[1].value is value)
        if made := self._entries().get(tensor):  # Some optimizers make it in their constructor.
            return made
        values = torch.tensor(served.read()) if isinstance(served, TorchTable) else tensor.detach()
        return fresh_state(self.optimizer, tensor, values.to(self._device_of(tensor), tensor.dtype))

    def restore(self, saved: Mapping[str, Any]) -> None:
        saved = copy.deepcopy(saved)
        if "state_dict" in saved and self._has_own_state_dict:
            kind = type(self.optimizer)
            kind.load_state_dict(
                self.optimizer, kind.state_dict(self.optimizer) | saved["state_dict"]
            )
        self._saved = saved.get("parameters", {})
        for key, each in saved.get("others", {}).items():
            self.optimizer.state[key] = each
        for tensor, served in self.served.items():
            if (entry := self._saved.pop(served.value.name, None)) is not None:
                self._set_entry(tensor, entry)

    def has_saved(self, served: Served) -> bool:
        return served.value.name in self._saved
