"""A Paddle layer and its optimizers in a job."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import paddle
from numpy.typing import NDArray
from paddle.optimizer.lr import LRScheduler

from .._errors import BadInput
from .._job.description import Description, Travel, Value
from .._job.exported_state import take_from
from .._job.generators import Generator
from .._job.place import find_place, settings
from .._job.replica import Replica, Writes
from .._job.saved_state import Raw
from .._job.served import Served
from .._job.step_summary import Gradients
from .._job.table import Table
from .._native import ValueOrigin
from . import _random, _tensors
from ._adam_powers import AdamPowers
from ._buffers import Buffers, is_statistic
from ._embedding import TableWeight, count_holders
from ._keyed_state import named_tensors
from ._optimizer_state import read_state, writes_of
from ._parameter import Parameter
from ._previews import PaddlePreviews
from ._rules import Group, Update, groups_of
from ._table import PaddleTable
from ._traps import Traps, gradient_of

_PaddleServed = Parameter | PaddleTable
_UPDATED_TYPES = ("float32", "float64")


def _find_served(model: Any, groups: Sequence[Group]) -> dict[int, _PaddleServed]:
    """By the id of the parameter. Statistics and frozen ones of other types stay with trainers."""
    holders = count_holders(model)
    sparse = {
        id(layer.weight)
        for layer in model.sublayers(include_self=True)
        if isinstance(layer, paddle.nn.Embedding) and layer._sparse
    }
    optimized = {id(tensor) for group in groups for tensor in group.tensors}
    if not optimized <= holders.keys():
        raise BadInput(
            "the optimizer has a parameter that the model lacks; make the optimizer last, and give "
            "a layer that holds all, such as a LayerDict"
        )
    served: dict[int, _PaddleServed] = {}
    for name, tensor in named_tensors(model).items():
        if id(tensor) not in holders or 0 in tensor.shape or is_statistic(name, tensor):
            continue
        dtype = _tensors.type_name(tensor.dtype)
        if not tensor._is_initialized():
            raise BadInput(f"{name!r} has no values yet; call its initialize() first")
        if isinstance(tensor, TableWeight):
            if tensor.table.replica is not None:
                raise BadInput(f"{name!r} was on the pservers of an earlier job; make a new model")
            tensor.check_is_unwritten()
            tensor.table.value = dataclasses.replace(tensor.table.value, name=name)
            served[id(tensor)] = tensor.table
        elif dtype in _UPDATED_TYPES:
            by_rows = id(tensor) in sparse and holders[id(tensor)] == 1
            served[id(tensor)] = Parameter(name, tensor, Travel.ROWS if by_rows else Travel.DENSE)
        elif not tensor.stop_gradient and id(tensor) in optimized:
            raise BadInput(
                f"{name!r} is {dtype}, and pservers update float32 and float64; keep it in "
                "float32, and compute under auto_cast at level O1"
            )
        if id(tensor) in served:
            served[id(tensor)].exported_state = take_from(tensor)
    return served


class LayerReplica(Replica):
    previews: PaddlePreviews | None

    def __init__(
        self,
        optimizers: Sequence[Any],
        model: Any,
        loss_reduction: Literal["mean", "sum"],
        *,
        broadcast_buffers: bool,
    ) -> None:
        self._optimizers, self._model = optimizers, model
        self._groups: list[Group] = []
        for optimizer in optimizers:
            for position in range(len(groups_of(optimizer))):
                self._groups.append(Group(optimizer, position, len(self._groups)))
        self._by_tensor = _find_served(model, self._groups)
        self._updates: dict[int, Update] = {}
        self._hooks: list[Any] = []
        self._traps = Traps()
        self._chosen: set[Served] = set()  # For the step under way.
        description = self._describe()
        first_state = self._first_state()
        self._powers = self._find_powers()
        served = list(self._by_tensor.values())
        seed = next((each.seed for each in served if isinstance(each, PaddleTable)), None)
        super().__init__(description, served, loss_reduction, seed=seed)
        members = {self.served_as(tensor) for group in self._groups for tensor in group.tensors}
        self.loose_tables = [table for table in self._self_updating if table not in members]
        self.start(lambda: first_state)
        self._start_kept()
        self._restore_powers()
        self._watch_gradients()
        if broadcast_buffers and self.has_sync_company:
            self._buffers = Buffers(model, self.client, self.place.rank) or None
        if self.saving.is_on:
            layers, hook = model.sublayers(include_self=True), _BeforeForward(self)
            self._hooks = [layer.register_forward_pre_hook(hook) for layer in layers]

    def _find_powers(self) -> dict[str, AdamPowers]:
        found = {}
        for key, update in self._updates.items():
            if update.sparse_betas and isinstance(each := self._by_tensor[key], Parameter):
                found[each.value.name] = powers = AdamPowers(each, update.sparse_betas)
                powers.are_behind = None if each.exported_state else False
        return found

    def _restore_powers(self) -> None:
        if self.client.origin() != ValueOrigin.startup_program:
            saved = self.saving.restored_loop.get("powers_are_behind", {})
            for name, powers in self._powers.items():
                powers.are_behind = saved.get(name, False)

    def _watch_gradients(self) -> None:
        gradients = {key: each.script_gradient for key, each in self._by_tensor.items()}
        if self.has_sync_company:
            self.previews = PaddlePreviews(self, gradients.values())
            self._traps.watch_parameters(gradients)
        self._traps.watch_scalers(self._unscale)
        for each in self._by_tensor.values():
            each.script_gradient.previews = self.previews
            if isinstance(each, Parameter):
                if each.is_optimized and each.travel is Travel.DENSE:
                    each.script_gradient.offer = functools.partial(self.offer, each.index)
                if each.script_gradient.offer or self.previews:
                    each.script_gradient.watch_passes()

    def _start_kept(self) -> None:
        for prefix, layer in self._model.named_sublayers(include_self=True):
            for key, tensor in layer._buffers.items():
                # One that the first forward pass makes.
                saved = self.saving.restored_tensors.get(f"{prefix}.{key}" if prefix else key)
                if tensor is None and saved is not None:
                    layer._buffers[key] = self.from_raw(saved)
        for name, tensor in self._kept().items():
            saved = self.saving.restored_tensors.get(name)
            if self.is_shared_at_start:
                own = _tensors.to_raw(tensor)
                own = own[0], own[1], own[2].copy()
                saved = own if self.take_first_trainers(name, own[2]) else None
            if saved is not None:
                storage = tensor.get_tensor()
                storage.set(_tensors.from_raw(saved), _tensors.place_of(storage))

    def _describe(self) -> Description:
        program = Description(is_async=settings().mode == "async")
        tables = {key: each for key, each in self._by_tensor.items() if isinstance(each, Table)}
        values = {
            key: each.value
            for key, each in self._by_tensor.items()
            if not (key in tables and tables[key].has_own_optimizer)
        }
        group_of: dict[int, Group] = {}
        for group in self._groups:
            for key in filter(values.__contains__, map(id, group.tensors)):
                if key in group_of:
                    raise BadInput(f"{values[key].name!r} is given to optimizers twice")
                group_of[key] = group
                if key in tables and tables[key].is_hashed:
                    group.check_is_lazy(key, values[key])
        has_company = find_place().trainers > 1
        for key, each in self._by_tensor.items():
            program.parameter(each.value, each.travel, each.initializer)
            if key not in group_of:
                program.hold_still(each.value)
            if isinstance(each, Parameter):
                each.is_optimized, each.has_company = key in group_of, has_company
                minds_sparsity = key in group_of and group_of[key].minds_sparsity
                each.script_gradient.minds_sparsity = minds_sparsity
        for name, tensor in self._kept().items():
            program.keep(Value(name, tuple(tensor.shape), _tensors.type_name(tensor.dtype)))
        for group in self._groups:
            self._updates |= group.describe(program, values)
        return program

    def _kept(self) -> dict[str, Any]:
        """Those of the model's `state_dict` that no pserver holds."""
        return {
            name: tensor
            for name, tensor in named_tensors(self._model).items()
            if id(tensor) not in self._by_tensor and tensor._is_initialized()
        }

    def _updates_of(self, optimizers: Sequence[Any]) -> list[Update]:
        return [each for each in self._updates.values() if each.group.optimizer in optimizers]

    def _first_state(self) -> Writes:
        """From the steps that the optimizers have taken alone, or from what they have loaded."""
        writes: dict[Value, Any] = {}
        for optimizer in self._optimizers:
            state = {**optimizer._accumulators_holder, **type(optimizer).state_dict(optimizer)}
            is_loaded = bool(optimizer._accumulators_holder)
            writes |= writes_of(state, self._updates_of([optimizer]), is_complete=is_loaded)
        return writes

    def _read_as_paddles(self, value: Value) -> NDArray[Any]:
        values = self.read(value)
        for powers in self._powers.values():
            values = powers.to_paddles(value, values)
        return values

    def read_state(self, optimizers: Sequence[Any]) -> dict[str, Any]:
        self.check_optimizers_hold_all_state()
        return read_state(self._read_as_paddles, self._updates_of(optimizers))

    def write_state(self, optimizers: Sequence[Any], state: Mapping[str, Any]) -> None:
        writes = writes_of(state, self._updates_of(optimizers), is_complete=True)
        for powers in self._powers.values():
            for power in powers.betas.keys() & writes.keys():
                powers.are_behind = bool(powers.are_behind)
                writes[power] = powers.to_stored(power, writes[power])
        super().assign(writes)

    def assign(self, writes: Writes) -> None:
        """Any optimizer state among them is from an export."""
        super().assign(writes)
        for powers in self._powers.values():
            if powers.betas.keys() & writes.keys():
                powers.are_behind = None

    def _shift_powers(self, name: str, powers: AdamPowers) -> None:
        purpose = f"a change between sparse and dense gradients of {name[:100]!r}"
        try:
            if self.settings.mode == "async":
                self._check_async_trainers_agree(purpose)
            self._overwrite(purpose, lambda: self._write_all(powers.shifted(self.read)))
        except BadInput as error:
            raise BadInput(
                f"{name!r} has a {'sparse' if powers.are_behind else 'dense'} gradient now, which "
                "changes Paddle's Adam; all trainers must come to that in the same step, and async "
                "ones in their first, so give sparse=False to a table that has other uses"
            ) from error

    def begin_step(self, gradients: Gradients) -> None:
        """A checkpoint that is due comes first, so that its powers agree with its loop state."""
        super().begin_step(gradients)
        for name, powers in self._powers.items():
            if powers.parameter not in self._chosen or not powers.parameter.script_gradient.exists:
                continue
            is_dense = powers.parameter.script_gradient.is_dense()
            if powers.are_behind not in (None, is_dense) and not self.saving.steps_to_replay:
                self._shift_powers(name, powers)
            powers.are_behind = is_dense

    def served_as(self, parameter: Any) -> Served | None:
        return self._by_tensor.get(id(parameter))

    def to_raw(self, value: Any) -> Raw | None:
        return _tensors.to_raw(value) if isinstance(value, paddle.Tensor) else None

    def from_raw(self, raw: Raw) -> Any:
        return paddle.to_tensor(_tensors.from_raw(raw))

    def kept_tensors(self) -> dict[str, Raw]:
        return {name: _tensors.to_raw(tensor) for name, tensor in self._kept().items()}

    def generator(self) -> Generator:
        return _random.GENERATOR

    def is_loader(self, value: Any) -> bool:
        return isinstance(value, paddle.io.DataLoader)

    def optimizer_settings(self) -> dict[str, float]:
        return {name: n for group in self._groups for name, n in group.settings().items()}

    def loop_state(self) -> dict[str, Any]:
        rates = [optimizer._learning_rate for optimizer in self._optimizers]
        return {
            "rates": [r.state_dict() if isinstance(r, LRScheduler) else r for r in rates],
            "powers_are_behind": {name: each.are_behind for name, each in self._powers.items()},
        }

    def restore_loop_state(self, state: dict[str, Any]) -> None:
        for optimizer, saved in zip(self._optimizers, state["rates"], strict=True):
            # A script that has since gained or lost its scheduler keeps its own rate.
            has_scheduler = isinstance(optimizer._learning_rate, LRScheduler)
            if has_scheduler and isinstance(saved, dict):
                optimizer._learning_rate.set_state_dict(saved)
            elif not has_scheduler and not isinstance(saved, dict):
                optimizer.set_lr(saved)

    def release(self) -> None:
        super().release()
        self._traps.remove()
        for each in self._by_tensor.values():
            each.script_gradient.release()
        for hook in self._hooks:
            hook.remove()

    def _served_of(self, tensors: Sequence[Any]) -> list[_PaddleServed]:
        """With the tables that take part in every step."""
        served = [self._by_tensor[id(each)] for each in tensors if id(each) in self._by_tensor]
        return served + [each for each in self.loose_tables if isinstance(each, PaddleTable)]

    def _unscale(self, unscale: Callable[[Any, Any], None], scaler: Any, optimizer: Any) -> None:
        """A GradScaler judges the combined gradient, so that all trainers skip the same steps."""
        groups = groups_of(optimizer) if getattr(optimizer, "_param_groups", None) else []
        tensors = [tensor for group in groups for tensor in group["params"]]
        is_ours = scaler._enable and any(id(each) in self._by_tensor for each in tensors)
        served = self._served_of(tensors) if is_ours else []
        for each in served:
            each.script_gradient.look()
        unscale(scaler, optimizer)
        for each in served:
            if isinstance(each, PaddleTable) and each.script_gradient.unscale(scaler._scale.item()):
                scaler._found_inf = paddle.ones_like(scaler._found_inf)

    def _has_overflowed(self, optimizers: Sequence[Any], served: Sequence[Served]) -> bool:
        """A GradScaler leaves its verdict with the optimizer."""
        verdicts = [each._get_auxiliary_var("found_inf") for each in optimizers]
        if all(each is None for each in verdicts):
            return False
        for each in served:
            if not isinstance(each, PaddleTable):
                continue
            if each.has_gradient and not each.script_gradient.is_unscaled:
                raise BadInput(
                    f"the scaler has not unscaled the gradient of the table {each.value.name!r}; "
                    "take every step through a plain paddle.amp.GradScaler"
                )
        return any(verdicts)

    def step_optimizers(
        self, optimizers: Sequence[Any], samples: int | None, only: Sequence[Any] | None = None
    ) -> None:
        """`only` limits the step to those parameters."""
        self.check_is_open("step()")
        numbers = self.optimizer_settings()
        tensors = [
            tensor for g in self._groups if g.optimizer in optimizers for tensor in g.tensors
        ]
        if sum(len(g["params"]) for each in optimizers for g in groups_of(each)) != len(tensors):
            raise BadInput(
                "a group cannot be added once the optimizer is wrapped; give it all parameters at "
                "first, and freeze some with stop_gradient"
            )
        if only is not None and not set(map(id, only)) <= set(map(id, tensors)):
            raise BadInput("minimize() is given a parameter that the optimizer lacks")
        tensors = tensors if only is None else list(only)
        chosen: set[Served] = set()
        for tensor in tensors:
            if tensor.stop_gradient or 0 in tensor.shape:
                continue
            if id(tensor) not in self._by_tensor:
                if gradient_of(tensor) is None:  # As for a statistic that was thawed with the rest.
                    continue
                raise BadInput(
                    f"{tensor.name!r} was frozen when the optimizer was wrapped, and its name or "
                    "type kept it from the pservers; freeze it afterwards"
                )
            chosen.add(self._by_tensor[id(tensor)])
        samples = self.samples if samples is None else operator.index(samples)
        has_overflowed = self._has_overflowed(optimizers, [*chosen, *self.loose_tables])
        members = self._served_of(tensors)
        if self.previews is not None:
            self.previews.before_step(members, samples)
        self._chosen = chosen
        self.step(chosen, numbers, 0 if has_overflowed else samples)
        self.spend_samples()
        for each in members:
            each.script_gradient.stop_watching()
            if isinstance(each, PaddleTable) and each.has_own_optimizer:
                each.clear_gradient()


class _BeforeForward:
    """By the next training pass, the script has done its bookkeeping for the last step."""

    def __init__(self, replica: LayerReplica | None = None) -> None:
        self._replica = replica

    @paddle.jit.not_to_static
    def __call__(self, layer: Any, *_: Any) -> None:
        replica = self._replica
        is_training = paddle.in_dynamic_mode() and paddle.is_grad_enabled() and layer.training
        if replica is None or not is_training or not replica.is_on_training_thread:
            return
        if replica.saving.awaits_forward:
            replica.before_pass()

    def __reduce__(self) -> Any:
        """A copy of the model is in no job."""
        return _BeforeForward, ()
