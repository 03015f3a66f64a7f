"""A PyTorch model and its optimizers in a job."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch

from .._errors import BadInput
from .._job.description import Description, Travel, Value
from .._job.exported_state import take_from
from .._job.generators import Generator
from .._job.place import find_place, settings
from .._job.replica import Replica, Writes
from .._job.saved_state import Raw
from .._job.served import Served
from .._job.table import Table
from . import _tensors
from ._embedding import TableModule, count_holders
from ._parameter import Parameter
from ._rules import Group
from ._schedulers import Schedulers

_UPDATED_TYPES = (torch.float32, torch.float64)


def _sparse_weights(model: torch.nn.Module, groups: Sequence[Group]) -> set[int]:
    holders = count_holders(model)
    sparse = {
        id(each.weight)
        for each in model.modules()
        if isinstance(each, torch.nn.Embedding | torch.nn.EmbeddingBag)
        and each.sparse
        and holders[id(each.weight)] == 1
    }
    for group in groups:
        if isinstance(group.optimizer, torch.optim.SparseAdam):
            sparse.update(map(id, group.options["params"]))
    return sparse


def _check_is_unshared(model: torch.nn.Module) -> None:
    """For what would work in one process because of who shares memory with whom."""
    owners: dict[int, str] = {}
    for name, tensor in model.named_parameters():
        if (
            isinstance(tensor, torch.nn.UninitializedParameter)
            or tensor.is_meta
            or not tensor.numel()
        ):
            continue
        if (first := owners.setdefault(tensor.data_ptr(), name)) != name:
            raise BadInput(f"{name!r} shares its memory with {first!r}; use one Parameter for both")
    for name, module in model.named_modules():
        is_table = isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag)
        if is_table and module.max_norm is not None and find_place().trainers > 1:
            raise BadInput(
                f"the max_norm of {name!r} would change each trainer's rows in its own way"
            )


def _find_served(model: torch.nn.Module, groups: Sequence[Group]) -> dict[int, Served]:
    """By the id of the parameter. Frozen ones of other types stay with the trainers."""
    tables = {id(m.weight): m.table for m in model.modules() if isinstance(m, TableModule)}
    sparse = _sparse_weights(model, groups)
    optimized = {id(p) for group in groups for p in group.options["params"]}
    if not optimized <= set(map(id, model.parameters())):
        raise BadInput(
            "the optimizer has a parameter that the model lacks; make the optimizer last, and give "
            "a module that holds all, such as a ModuleDict"
        )
    _check_is_unshared(model)
    served: dict[int, Served] = {}
    for name, tensor in model.named_parameters():
        table, dtype = tables.get(id(tensor)), _tensors.type_name(tensor.dtype)
        if isinstance(tensor, torch.nn.UninitializedParameter) or (tensor.is_meta and not table):
            raise BadInput(f"{name!r} has no values yet; run or initialise its module first")
        if tensor.dtype not in _UPDATED_TYPES:
            if table or (tensor.requires_grad and id(tensor) in optimized):
                raise BadInput(
                    f"{name!r} is {dtype}, and pservers update float32 and float64; keep it in "
                    "float32, and compute under autocast"
                )
        elif table:
            if table.replica is not None:
                raise BadInput(f"{name!r} was on the pservers of an earlier job; make a new model")
            table.value = dataclasses.replace(table.value, name=name, dtype=dtype)
            served[id(tensor)] = table
        elif tensor.numel() > 0:
            by_rows = id(tensor) in sparse and tensor.dim() > 0
            served[id(tensor)] = Parameter(name, tensor, Travel.ROWS if by_rows else Travel.DENSE)
        if id(tensor) in served:
            served[id(tensor)].exported_state = take_from(tensor)
    return served


def _restore(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    if tensor.shape == saved.shape:
        tensor.data.copy_(saved)
    else:
        tensor.data = saved.to(tensor.device)


@torch.inference_mode(False)
@torch.enable_grad()
def _drop_unfinished_backward_passes() -> None:
    """An exception leaves the rest of a pass in the thread's queue, until the next pass drops it.

    Without one, the queue is freed after the interpreter. The process then crashes on any tensor
    that views a NumPy array, as our parameters do, since freeing it takes the GIL.
    """
    torch.zeros((), device="cpu", requires_grad=True).clone().backward()


def _random_state() -> dict[str, Any]:
    gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return {"cpu": torch.get_rng_state(), "gpu": gpu}


def _set_random_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["cpu"])
    if state["gpu"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["gpu"])


class TorchReplica(Replica):
    def __init__(
        self,
        optimizers: Sequence[torch.optim.Optimizer],
        model: torch.nn.Module,
        max_grad_norm: float | None,
        loss_reduction: Literal["mean", "sum"],
    ) -> None:
        # Without the prefix that torch.compile gives every name.
        model = getattr(model, "_orig_mod", model)
        self._model, self._max_grad_norm = model, max_grad_norm
        self._with_extra_state = {
            name: module
            for name, module in model.named_modules()
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state
        }
        self._groups: list[Group] = []
        for optimizer in optimizers:
            for position in range(len(optimizer.param_groups)):
                self._groups.append(Group(optimizer, position, len(self._groups)))
        self._by_tensor = _find_served(model, self._groups)
        self._state: dict[Served, dict[str, Value]] = {}
        self._members: dict[int, set[Served]] = {id(optimizer): set() for optimizer in optimizers}
        self._hook: Any = None
        self._schedulers = Schedulers(optimizers)
        self._modules = {id(module) for module in model.modules()}
        super().__init__(self._describe(), list(self._by_tensor.values()), loss_reduction)
        self.start(lambda: self._writes_of(optimizers, is_complete=False))
        self._start_kept()
        for each in self._by_tensor.values():
            if isinstance(each, Parameter):
                each.offer = self.offer
        self.watch_forward()

    def _start_kept(self) -> None:
        device = next((p.device for p in self._model.parameters() if not p.is_meta), "cpu")
        for prefix, module in self._model.named_modules():
            for key, tensor in module._buffers.items():
                # One that the first forward pass makes or fills.
                saved = self.saving.restored_tensors.get(f"{prefix}.{key}" if prefix else key)
                if saved is not None and (tensor is None or tensor.numel() == 0):
                    module._buffers[key] = self.from_raw(saved).to(device)
        for name, tensor in self._kept().items():
            saved = self.saving.restored_tensors.get(name)
            if self.is_shared_at_start:
                own = _tensors.to_raw(tensor)
                saved = own if self.take_first_trainers(name, own[2]) else None
            if saved is not None:
                _restore(tensor, self.from_raw(saved))
        for name, extra in self.saving.restored_loop.get("extra", {}).items():
            self._with_extra_state[name].set_extra_state(extra)

    def _describe(self) -> Description:
        program = Description(is_async=settings().mode == "async")
        group_of: dict[Served, Group] = {}
        for group in self._groups:
            for tensor in group.options["params"]:
                each = self._by_tensor.get(id(tensor))
                if each in group_of:
                    raise BadInput(f"{each.value.name!r} is given to optimizers twice")
                if each is not None and not (isinstance(each, Table) and each.has_own_optimizer):
                    group_of[each] = group
                    self._members[id(group.optimizer)].add(each)
        has_company = find_place().trainers > 1
        for each in self._by_tensor.values():
            program.parameter(each.value, each.travel, each.initializer)
            if each not in group_of:
                program.hold_still(each.value)
            if isinstance(each, Parameter):
                each.is_optimized, each.has_company = each in group_of, has_company
        for name, tensor in self._kept().items():
            program.keep(Value(name, tuple(tensor.shape), _tensors.type_name(tensor.dtype)))
        gradients = {each.value: program.gradient(each.value) for each in group_of}
        if self._max_grad_norm is not None:
            spread = program.affine(program.norm(gradients), 1, 1e-6)
            ratio = program.over(program.setting("max_grad_norm"), spread)
            factor = program.compute("clip", ratio, min=0.0, max=1.0)
            gradients = {p: program.times(gradient, factor) for p, gradient in gradients.items()}
        for each, group in group_of.items():
            if isinstance(each, Table) and each.is_hashed:
                group.check_is_lazy(each.value)
            self._state[each] = group.describe(program, each.value, gradients[each.value])
        return program

    def _kept(self) -> dict[str, torch.Tensor]:
        """Those of the model's `state_dict` that no pserver holds."""
        kept: dict[int, tuple[str, torch.Tensor]] = {}
        for prefix, module in self._model.named_modules():
            for key, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is None or key in module._non_persistent_buffers_set:
                    continue
                if id(tensor) not in self._by_tensor and tensor.numel() > 0:
                    kept.setdefault(id(tensor), (f"{prefix}.{key}" if prefix else key, tensor))
        return dict(kept.values())

    def served_as(self, parameter: Any) -> Served | None:
        return self._by_tensor.get(id(parameter))

    def to_raw(self, value: Any) -> Raw | None:
        return _tensors.to_raw(value) if isinstance(value, torch.Tensor) else None

    def from_raw(self, raw: Raw) -> torch.Tensor:
        return _tensors.from_raw(raw)

    def kept_tensors(self) -> dict[str, Raw]:
        return {name: _tensors.to_raw(tensor) for name, tensor in self._kept().items()}

    def generator(self) -> Generator:
        return Generator(_random_state, _set_random_state, torch.manual_seed)

    def is_loader(self, value: Any) -> bool:
        return isinstance(value, torch.utils.data.DataLoader)

    def loop_state(self) -> dict[str, Any]:
        groups = [
            {key: value for key, value in group.options.items() if not key.startswith("param")}
            for group in self._groups
        ]
        extra = {name: module.get_extra_state() for name, module in self._with_extra_state.items()}
        return {"groups": groups, "extra": extra, "schedulers": self._schedulers.states(self)}

    def restore_loop_state(self, state: dict[str, Any]) -> None:
        for group, options in zip(self._groups, state["groups"], strict=True):
            group.options.update(options)
        self._schedulers.restore(state.get("schedulers", {}))

    def has_new_gradients(self) -> bool:
        return any(isinstance(each, Parameter) and each.has_new_gradient for each in self._served)

    def optimizer_settings(self) -> dict[str, float]:
        numbers = {"max_grad_norm": self._max_grad_norm or 0.0}
        for group in self._groups:
            numbers |= group.settings()
        return numbers

    def release(self) -> None:
        super().release()
        self._stop_watching_forward()
        _drop_unfinished_backward_passes()

    def watch_forward(self) -> None:
        """By its next training pass, the script has done its bookkeeping for the last step.

        The hook is on all modules, since the script may never call the model itself. It is there
        only until the first pass, and while a checkpoint waits.
        """
        if self._hook is None and self.saving.awaits_forward:
            self._hook = torch.nn.modules.module.register_module_forward_pre_hook(self._on_forward)

    def _stop_watching_forward(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._hook = None

    @torch.compiler.disable
    def _on_forward(self, module: torch.nn.Module, _: Any) -> None:
        is_training = torch.is_grad_enabled() and module.training and id(module) in self._modules
        if is_training and self.is_on_training_thread:
            self._stop_watching_forward()
            if self.saving.awaits_forward:
                self.before_pass()

    def step_optimizers(
        self, optimizers: Sequence[torch.optim.Optimizer], samples: int | None
    ) -> None:
        numbers = self.optimizer_settings()
        for optimizer in optimizers:
            if len(optimizer.param_groups) != sum(g.optimizer is optimizer for g in self._groups):
                raise BadInput(
                    "a group cannot be added once the optimizer is wrapped; give it all parameters "
                    "at first, and freeze some with requires_grad_(False)"
                )
            optimizer._opt_called = True  # Schedulers look for it.
        self.step(set().union(*(self._members[id(each)] for each in optimizers)), numbers, samples)

    def read_state(self, optimizer: torch.optim.Optimizer) -> dict[torch.Tensor, dict[str, Any]]:
        """As the optimizer's `state` would be in one process."""
        self.check_optimizers_hold_all_state()
        state = {}
        for group in optimizer.param_groups:
            for tensor in group["params"]:
                held = self._state.get(self._by_tensor.get(id(tensor)), {})  # type: ignore[arg-type]
                entry: dict[str, Any] = {k: torch.from_numpy(self.read(v)) for k, v in held.items()}
                if "step" in entry:
                    count = int(entry["step"])
                    is_sparse = isinstance(optimizer, torch.optim.SparseAdam)
                    entry["step"] = count if is_sparse else torch.tensor(float(count))
                if entry:
                    state[tensor] = entry
        return state

    def write_state(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self.assign(self._writes_of(optimizers, is_complete=True))

    def _writes_of(
        self, optimizers: Sequence[torch.optim.Optimizer], *, is_complete: bool
    ) -> Writes:
        """From their `state`. If that `is_complete`, what it lacks is set to zero."""
        writes = {}
        for optimizer in optimizers:
            for tensor in (p for group in optimizer.param_groups for p in group["params"]):
                given = optimizer.state.get(tensor, {})
                held = self._state.get(self._by_tensor.get(id(tensor)), {})  # type: ignore[arg-type]
                for key, value in held.items():
                    # SGD counts no steps, and dampens once it has a buffer.
                    found = given.get(key, int(bool(given)) if key == "step" and given else None)
                    if isinstance(found, torch.Tensor):
                        found = None if found.is_meta else _tensors.to_array(found)
                    if found is None and is_complete:
                        found = np.broadcast_to(0.0, value.shape)
                    if found is None:
                        continue
                    if np.size(found) != math.prod(value.shape):
                        raise BadInput(f"the state's {value.name!r} is of another model")
                    writes[value] = np.reshape(found, value.shape)
        return writes
