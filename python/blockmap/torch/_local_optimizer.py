"""Runs on every trainer what the pservers cannot compute of an optimizer."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from .._errors import BadInput
from .._job import saved_state
from .._job.continuation import Continuation, carried_or_refused
from .._job.held import set_in_mid_step
from .._job.helper_state import HelperState
from .._job.place import settings
from .._job.reordering import Layout
from .._job.served import Pushed, Served
from ._attribute_state import AttributeState
from ._carried_state import CarriedState
from ._fresh_state import FirstStates
from ._group_state import GroupState
from ._helpers import TorchHelpers
from ._nested import layouts_of
from ._optimizer_state import OptimizerState
from ._own_form import load_own_state
from ._rules import gets_sparse_gradient, is_lazy
from ._served import TorchServed
from ._state_objects import StateObjects
from ._table import TorchTable
from ._table_copy import TableCopy
from ._tensors import map_tensors
from ._weight_copies import TorchWeightCopies

_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


def _values_of(tensor: torch.Tensor, served: TorchServed) -> torch.Tensor:
    if not isinstance(served, TorchTable):
        return tensor.detach()
    return torch.tensor(served.read()).to(served.device_for_all_rows(tensor.device), tensor.dtype)


class LocalOptimizer:
    def __init__(self, optimizer: Optimizer, *, is_whole: bool) -> None:
        """Unless it `is_whole`, the pservers update some of the optimizer's parameters."""
        self.optimizer, self.is_whole = optimizer, is_whole
        self.served: dict[torch.Tensor, TorchServed] = {}
        self._saved: dict[str, Any] = {}  # By name: of parameters that are yet to be added.
        self.is_stepping = False
        self.is_between_parts = False
        """Whether a loop has taken the first part of a step, so that a pass begins none."""
        self._state_before_step: dict[str, Any] | None = None
        self._last_part: Callable[[], Any] | None = None
        self._group_state = GroupState(optimizer)
        self._copies: TorchWeightCopies | None = None
        self._attributes: AttributeState | None = None
        self._helpers: HelperState | None = None
        self._waiting_attributes: dict[str, Any] = {}  # For parameters that are yet to be added.
        self._unsaved: Sequence[str] | None = None  # Of the restored state, if there is any.

    def note_first_state(self, model: torch.nn.Module, served: Mapping[int, TorchServed]) -> None:
        """Call it while the model has the script's weights."""
        if self.is_custom:
            self._copies = TorchWeightCopies(self.optimizer, model, served)
            self._attributes = AttributeState(
                self.optimizer, self._copies.tensors(), has_own_form=self._has_own_state_dict
            )

    def follow_weights(self, model: torch.nn.Module, *, is_continued: bool) -> None:
        """Call it once the model has the job's weights, and before `restore`."""
        if self._copies is not None:
            self._copies.update()
            kind, helpers = type(self.optimizer).__name__, TorchHelpers(self.optimizer, model)
            copies = self._copies.tensors()
            self._helpers = HelperState(kind, helpers, copies, is_continued=is_continued)

    def check_fits_checkpoint(self, *, will_catch_up: bool) -> None:
        """Call it after `restore`, if the weights are not those of a first run."""
        kind = type(self.optimizer).__name__
        if self._unsaved and kind not in settings().fresh_optimizers:
            raise BadInput(
                f"the checkpoint lacks the tensors that {kind} keeps in {self._unsaved[0]!r}; keep "
                "them in lists and dicts, or give the class state_dict() and load_state_dict(); to "
                f"go on without them, call blockmap.configure(fresh_optimizers=[{kind!r}])"
            )
        is_restored = self._unsaved is not None and not self._unsaved
        if self._copies is not None and not (is_restored or will_catch_up):
            self._copies.check_may_start_afresh()

    def add(self, tensor: torch.Tensor, served: TorchServed) -> None:
        self.served[tensor] = served
        if (entry := self._saved.pop(served.value.name, None)) is not None:
            self._set_entry(tensor, entry)
        if self._attributes is not None and self._waiting_attributes:
            self._waiting_attributes = self._attributes.restore(self._waiting_attributes)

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

    @contextlib.contextmanager
    def stepping_by(self, last_part: Callable[[], Any]) -> Iterator[None]:
        """Meanwhile, a step calls that in place of the optimizer's `step`."""
        self._last_part = last_part
        try:
            yield
        finally:
            self._last_part = None

    def begin_step(self) -> None:
        """From now until its step has ended, the optimizer may move the weights between passes."""
        self.is_between_parts = not self.is_stepping
        set_in_mid_step(self.served.values(), is_so=True)

    def end_step(self) -> None:
        self.is_between_parts = False
        set_in_mid_step(self.served.values(), is_so=False)

    def keep_state_before_step(self, framework: saved_state.Tensors) -> None:
        """A resume point is taken at the closure's pass, and must not have half of a step."""
        self._state_before_step = saved_state.copied(self.to_save(), framework)

    def step(self, closure: Callable[[], Any] | None) -> Any:
        if closure is not None and any(self._tables()) and self.changes_values_between_closures:
            raise BadInput("LBFGS cannot train a table on pservers; leave it a torch.nn.Embedding")
        helpers = contextlib.nullcontext() if self._helpers is None else self._helpers.watching()
        if closure is not None and self._helpers is not None:
            closure = functools.partial(self._helpers.unwatched, closure)
        step: Callable[..., Any] = self._last_part or functools.partial(
            type(self.optimizer).step, self.optimizer
        )
        self.is_stepping = True
        try:
            with self._group_state.watching(), helpers, self._narrowed():
                if closure is None:
                    return step()
                self.begin_step()
                return step(closure)
        finally:
            self.end_step()
            self.is_stepping, self._state_before_step = False, None
            self.take_tables_back()

    @property
    def is_custom(self) -> bool:
        """Whether it runs wholly on the trainers, and is not one of PyTorch's own."""
        return self.is_whole and not type(self.optimizer).__module__.startswith("torch.optim.")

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
        placed = self._placed(tensor, entry)
        self.optimizer.state[tensor] = StateObjects(self.optimizer).rebuilt(placed)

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
        if self.is_stepping and self._state_before_step is not None:
            return self._state_before_step
        if not (self.served or self._has_own_state_dict):
            return {}
        state: dict[str, Any] = {
            "class": type(self.optimizer).__name__,
            "layouts": self._layouts(),
            "groups": self._group_state.to_save(),
        }
        objects, saved = StateObjects(self.optimizer), None
        if self._has_own_state_dict:
            saved = objects.flattened(type(self.optimizer).state_dict(self.optimizer))
        if self._attributes is not None:
            state |= self._attributes.to_save(saved)
            state["attributes"] |= self._waiting_attributes
        if self._helpers is not None:
            state["helpers"] = self._helpers.to_save(saved)
        if saved is not None:
            return state | {"state_dict": {k: v for k, v in saved.items() if k != "param_groups"}}
        entries = objects.flattened(self._entries())
        if isinstance(self.optimizer, torch.optim.LBFGS):
            # It keeps all under its first parameter, which may be a frozen one.
            return state | {"history": dict(entries.get(self._first_parameter, {}))}
        by_name = {each.value.name: dict(entries.get(p, {})) for p, each in self.served.items()}
        others = {key: each for key, each in entries.items() if isinstance(key, str)}
        return state | {"parameters": self._saved | by_name, "others": others}

    @property
    def _first_parameter(self) -> torch.Tensor:
        first: torch.Tensor = self.optimizer.param_groups[0]["params"][0]
        return first

    def _layouts(self) -> dict[str, Layout]:
        return layouts_of(self.optimizer, {k: v.value for k, v in self.served.items()})

    def carried_over(
        self,
        saved: Sequence[Mapping[str, Any]],
        changed: Continuation,
        on_pservers: Mapping[torch.Tensor, TorchServed],
    ) -> dict[str, Any]:
        """From what the optimizers of another model have saved. The result is for `restore`.

        The earlier job's trainers may have had the state of those that are now `on_pservers`.
        """
        served = {**self.served, **on_pservers}
        values = {tensor: each.value for tensor, each in served.items()}
        first = FirstStates(self.optimizer, served, lambda each: _values_of(each, served[each]))
        carried = CarriedState(
            self.optimizer, values, changed, first, has_own_form=self._has_own_state_dict
        )
        return carried_or_refused(self.optimizer, lambda: carried.of(saved))

    def restore(self, saved: Mapping[str, Any]) -> None:
        saved = copy.deepcopy(saved)
        is_own = saved.get("class") == type(self.optimizer).__name__
        self._unsaved = saved.get("unsaved", ()) if is_own else None
        if "state_dict" in saved and self._has_own_state_dict:
            load_own_state(self.optimizer, saved["state_dict"])
        if self._attributes is not None and is_own:
            self._waiting_attributes = self._attributes.restore(saved.get("attributes", {}))
        if self._helpers is not None and is_own:
            self._helpers.restore(saved.get("helpers", {}))
        if "history" in saved and isinstance(self.optimizer, torch.optim.LBFGS):
            first = self._first_parameter
            self.optimizer.state[first] = map_tensors(
                lambda x: x.to(first.device), saved["history"]
            )
        self._group_state.restore(saved.get("groups", {}))
        self._saved = saved.get("parameters", {})
        for key, each in saved.get("others", {}).items():
            self.optimizer.state[key] = StateObjects(self.optimizer).rebuilt(each)
        for tensor, served in self.served.items():
            if (entry := self._saved.pop(served.value.name, None)) is not None:
                self._set_entry(tensor, entry)

    def has_saved(self, served: Served) -> bool:
        return served.value.name in self._saved
