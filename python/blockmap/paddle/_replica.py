"""A Paddle layer and its optimizers in a job."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import paddle
from numpy.typing import NDArray

from .._errors import BadInput
from .._job.description import Description, Travel, Value
from .._job.generators import Generator
from .._job.helper_state import HelperState
from .._job.place import settings
from .._job.replica import Replica, Writes
from .._job.saved_state import Raw
from .._job.served import Pushed, Served
from .._job.step_summary import Gradients
from .._job.trainer_updates import share_newest_state
from .._native import ValueOrigin
from . import _loop_state, _random, _tensors
from ._adam_powers import AdamPowers
from ._buffers import Buffers
from ._data_parallel import can_stop_reducing, find_tie, reduced_by
from ._helpers import PaddleHelpers
from ._keyed_state import named_tensors
from ._local_optimizer import minds_sparsity
from ._optimizer_state import ServedState, writes_of
from ._parameter import Parameter
from ._previews import PaddlePreviews
from ._routing import Routing
from ._rules import groups_of, parameters_of
from ._served import PaddleServed, find_served
from ._table import PaddleTable
from ._traps import Traps
from ._weight_copies import PaddleWeightCopies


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
        self._model, self._by_tensor = model, find_served(model, optimizers)
        named = {k: v for k, v in named_tensors(model).items() if id(v) in self._by_tensor}
        counts = itertools.accumulate((len(groups_of(each)) for each in optimizers), initial=0)
        self.routings = [
            Routing(each, self._by_tensor, named, first)
            for each, first in zip(optimizers, counts, strict=False)
        ]
        self._steps_of_local_state = 0  # The job's, when this trainer's was last up to date.
        self.gets_means = False
        """Whether `paddle.DataParallel` averages gradients that the job's optimizers use."""
        self._hooks: list[Any] = []
        self._traps = Traps()
        self._chosen: set[Served] = set()  # For the step under way.
        description = self._describe()
        first_state = self._first_state()
        self._powers = self._find_powers()
        served = list(self._by_tensor.values())
        seed = next((each.seed for each in served if isinstance(each, PaddleTable)), None)
        super().__init__(description, served, loss_reduction, seed=seed)
        self._note_members()
        self._weight_copies = {
            number: PaddleWeightCopies(each.optimizer, model, self._by_tensor)
            for number, each in enumerate(self.routings)
            if each.is_whole and not type(each.optimizer).__module__.startswith("paddle.optimizer.")
        }
        self.start(lambda: {**first_state, **self._first_state_of_tables()})
        with self._ending_the_job_on_refusal():
            self._take_part(broadcast_buffers)

    def _take_part(self, broadcast_buffers: bool) -> None:
        model, saved = self._model, self.saving.restored_loop
        self._start_kept()
        self._restore_powers()
        for routing in self.routings:
            routing.take_state_over()
        for number, copies in self._weight_copies.items():
            copies.update()
            local, is_continued = self.routings[number].local, self.saving.is_continued
            kind, helpers = type(local.optimizer).__name__, PaddleHelpers(local.optimizer, model)
            local.helpers = HelperState(kind, helpers, copies.tensors(), is_continued=is_continued)
        if (changed := self.saving.continuation) is not None:
            earlier = saved.get("optimizers", ())
            saved = saved | {
                "optimizers": [r.carried_over(earlier, changed) for r in self.routings]
            }
        self._restore_local_state(saved)
        self._steps_of_local_state = saved.get("optimizers_at", 0)
        self._watch_gradients()
        has_trained = self.client.origin() != ValueOrigin.startup_program
        if has_trained and not (self._only_reads or self.is_replacement):
            self._check_fresh_optimizers(saved.get("optimizers", ()))
        if self.has_sync_company and self.starts_in_company and has_trained:
            self.catch_up()
        if broadcast_buffers and self.has_sync_company:
            self._buffers = Buffers(model, self.client, self.place.rank) or None
        if self._buffers is not None and self.is_replacement:
            self._buffers.take_over()
        if self.saving.follows_loop:
            layers, hook = model.sublayers(include_self=True), _BeforeForward(self)
            self._hooks = [layer.register_forward_pre_hook(hook) for layer in layers]

    def _check_fresh_optimizers(self, saved: Sequence[Mapping[str, Any]]) -> None:
        classes = {number: each.get("class") for number, each in enumerate(saved)}
        for number, copies in self._weight_copies.items():
            if classes.get(number) != type(self.routings[number].optimizer).__name__:
                copies.check_may_start_afresh()

    def _find_powers(self) -> dict[str, AdamPowers]:
        found = {}
        for key, update in (pair for each in self.routings for pair in each.updates.items()):
            if update.sparse_betas and isinstance(each := self._by_tensor[key], Parameter):
                found[each.value.name] = powers = AdamPowers(each, update.sparse_betas)
                powers.are_behind = None if each.exported_state else False
        return found

    def _restore_powers(self) -> None:
        if self.client.origin() != ValueOrigin.startup_program:
            saved = self.saving.restored_loop.get("powers_are_behind", {})
            if (changed := self.saving.continuation) is not None:
                saved = {new: saved.get(old, False) for old, new in changed.new_names.items()}
            for name, powers in self._powers.items():
                if changed is None or name in saved:
                    powers.are_behind = saved.get(name, False)

    def _watch_gradients(self) -> None:
        gradients = {key: each.script_gradient for key, each in self._by_tensor.items()}
        if self.has_sync_company:
            self.previews = PaddlePreviews(self, gradients.values())
            self._traps.watch_parameters(gradients)
            self._traps.watch_collectives(self.previews.note_collective)
        self._traps.watch_scalers(self._unscale)
        self._traps.watch_data_parallel(self._share_with_data_parallel)
        for each in self._by_tensor.values():
            each.script_gradient.previews = self.previews
        self._note_routes()
        for each in self._by_tensor.values():
            if isinstance(each, Parameter) and (each.script_gradient.offer or self.previews):
                each.script_gradient.watch_passes()

    def _check_members_are_apart(self) -> None:
        for key, count in Counter(k for each in self.routings for k in each.members).items():
            if count > 1 and key in self._by_tensor:
                raise BadInput(f"{self._by_tensor[key].value.name!r} is given to optimizers twice")

    def _note_members(self) -> None:
        owners = {key: routing for routing in self.routings for key in routing.members}
        for key, each in self._by_tensor.items():
            if isinstance(each, Parameter):
                each.is_optimized, each.has_company = key in owners, self.place.trainers > 1
                each.script_gradient.minds_sparsity = key in owners and minds_sparsity(
                    owners[key].optimizer
                )
                if each.is_optimized and each.is_trained_elsewhere:
                    self._set_trained_elsewhere(each, False)
        members = {self._by_tensor.get(key) for key in owners}
        self.loose_tables = [table for table in self._self_updating if table not in members]

    def _note_routes(self) -> None:
        planned = {key for routing in self.routings for key in routing.updates}
        for key, each in self._by_tensor.items():
            if isinstance(each, Parameter):
                is_offered = key in planned and each.travel is Travel.DENSE
                offer = functools.partial(self.offer, each.index) if is_offered else None
                each.script_gradient.offer = offer
        self._powers = {k: v for k, v in self._powers.items() if id(v.parameter.tensor) in planned}

    def follow_script(self, routings: Sequence[Routing]) -> None:
        if [each for each in routings if each.follow_script(self.fetch_state)]:
            self._check_members_are_apart()
            self._note_members()
            self._note_routes()

    def _share_with_data_parallel(self, wrapper: Any) -> bool:
        """Returns whether it must go on reducing gradients."""
        reduced = [self._by_tensor.get(id(each)) for each in reduced_by(wrapper)]
        ours = [each for each in reduced if isinstance(each, Parameter)]
        is_all_ours = len(ours) == len(reduced) and all(each.is_optimized for each in ours)
        if is_all_ours and can_stop_reducing(wrapper):
            return False
        self.gets_means |= any(each.is_optimized for each in ours)
        for each in ours:
            # It writes the mean to where the gradient was, so that must not move during the pass.
            each.script_gradient.offer = None
            if not (each.is_optimized or each.is_trained_elsewhere):
                self._set_trained_elsewhere(each, True)
        return True

    def _set_trained_elsewhere(self, parameter: Parameter, is_so: bool) -> None:
        parameter.set_trained_elsewhere(is_so)
        if self.previews is not None:
            self.previews.set_combined(parameter.script_gradient, not is_so)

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
                own = saved or _tensors.to_raw(tensor)
                own = own[0], own[1], own[2].copy()
                saved = own if self.take_first_trainers(name, own[2]) else saved
            if saved is not None:
                storage = tensor.get_tensor()
                storage.set(_tensors.from_raw(saved), _tensors.place_of(storage))

    def _describe(self) -> Description:
        program = Description(is_async=settings().mode == "async")
        self._check_members_are_apart()
        planned = {key: group for each in self.routings for key, group in each.planned().items()}
        reasons = {key: why for each in self.routings for key, why in each.reasons.items()}
        for key, each in self._by_tensor.items():
            program.parameter(each.value, each.travel, each.initializer)
            if key not in planned:
                program.hold_still(each.value, reasons.get(key, ""))
            elif isinstance(each, PaddleTable) and each.is_hashed:
                planned[key].check_is_lazy(key, each.value)
        for name, tensor in self._kept().items():
            program.keep(Value(name, tuple(tensor.shape), _tensors.type_name(tensor.dtype)))
        for routing in self.routings:
            routing.describe(program)
        return program

    def _kept(self) -> dict[str, Any]:
        """Those of the model's `state_dict` that no pserver holds."""
        return {
            name: tensor
            for name, tensor in named_tensors(self._model).items()
            if id(tensor) not in self._by_tensor and tensor._is_initialized()
        }

    def _first_state(self) -> Writes:
        """From the steps that the optimizers have taken alone, or from what they have loaded."""
        writes: dict[Value, Any] = {}
        for routing in (each for each in self.routings if each.updates):
            loaded = routing.optimizer._accumulators_holder
            state = {**loaded, **routing.optimizer.state_dict()}
            writes |= writes_of(state, routing.served_states(), is_complete=bool(loaded))
        return writes

    def _first_state_of_tables(self) -> Writes:
        holders = (each.optimizer._accumulators_holder for each in self.routings)
        loaded = {key: values for holder in holders for key, values in holder.items()}
        return writes_of(loaded, self._states_of_own_optimizers(self.routings), is_complete=False)

    def _states_of_own_optimizers(self, routings: Sequence[Routing]) -> list[ServedState]:
        """Of the tables that move with these optimizers."""
        moved = self.served_among([p for each in routings for p in parameters_of(each.optimizer)])
        return [
            ServedState.of_own_optimizer(weight, self)
            for weight in self._model.parameters()
            if (table := self.served_as(weight)) in self._self_updating and table in moved
        ]

    def _served_states(self, routings: Sequence[Routing]) -> list[ServedState]:
        planned = [state for each in routings for state in each.served_states()]
        return planned + self._states_of_own_optimizers(routings)

    def _read_as_paddles(self, value: Value) -> NDArray[Any]:
        values = self.read(value)
        for powers in self._powers.values():
            values = powers.to_paddles(value, values)
        return values

    def fetch_state(self, state: ServedState) -> dict[str, NDArray[Any]]:
        return state.accumulators(self, self._read_as_paddles)

    def read_state(self, routings: Sequence[Routing]) -> dict[str, Any]:
        """Of what the pservers update."""
        states = self._served_states(routings)
        return {k: v for each in states for k, v in each.entries(self.fetch_state(each)).items()}

    def write_state(self, routings: Sequence[Routing], state: Mapping[str, Any]) -> None:
        writes = writes_of(state, self._served_states(routings), is_complete=True)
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

    def find_tie(self) -> str:
        return find_tie()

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
        return {k: n for r in self.routings for g in r.groups for k, n in g.settings().items()}

    def _local_state(self) -> dict[str, Any]:
        return {"optimizers": [each.state_to_save() for each in self.routings]}

    def _restore_local_state(self, saved: Mapping[str, Any]) -> None:
        """It belongs with the weights, and so also goes to a job that continues from them."""
        for routing, state in zip(self.routings, saved.get("optimizers", ()), strict=False):
            routing.restore_state(state)
        self._note_routes()

    def catch_up(self) -> None:
        self._steps_of_local_state = share_newest_state(
            self, self._steps_of_local_state, self._local_state, self._restore_local_state
        )

    def loop_state(self) -> dict[str, Any]:
        return {
            **_loop_state.to_save(self.routings),
            **self._local_state(),
            "optimizers_at": self._steps_of_local_state,
            "powers_are_behind": {name: each.are_behind for name, each in self._powers.items()},
        }

    def restore_loop_state(self, state: dict[str, Any]) -> None:
        _loop_state.restore(self.routings, state)
        self.follow_script(self.routings)

    def release(self) -> None:
        super().release()
        self._traps.remove()
        for each in self._by_tensor.values():
            each.script_gradient.release()
            if isinstance(each, PaddleTable):
                each.copy = None
        for hook in self._hooks:
            hook.remove()

    def served_among(self, tensors: Sequence[Any]) -> list[PaddleServed]:
        """With the tables that take part in every step."""
        served = [self._by_tensor[id(each)] for each in tensors if id(each) in self._by_tensor]
        return served + [each for each in self.loose_tables if isinstance(each, PaddleTable)]

    def _unscale(self, unscale: Callable[[Any, Any], None], scaler: Any, optimizer: Any) -> None:
        """A GradScaler judges the combined gradient, so that all trainers skip the same steps."""
        tensors = parameters_of(optimizer) if getattr(optimizer, "_param_groups", None) else []
        is_ours = scaler._enable and any(id(each) in self._by_tensor for each in tensors)
        served = self.served_among(tensors) if is_ours else []
        for each in served:
            each.script_gradient.look()
        unscale(scaler, optimizer)
        for each in served:
            if isinstance(each, PaddleTable) and each.script_gradient.unscale(scaler._scale.item()):
                scaler._found_inf = paddle.ones_like(scaler._found_inf)

    def push_step(
        self,
        chosen: set[Served],
        samples: int | None,
        new_values: Mapping[Served, Pushed],
        used_gradients: Gradients,
    ) -> None:
        self._chosen = chosen
        self.push(chosen, self.optimizer_settings(), samples, new_values, used_gradients)
        self._steps_of_local_state = self.client.steps()


class _BeforeForward:
    """By the next training pass, the script has done its bookkeeping for the last step."""

    def __init__(self, replica: LayerReplica | None = None) -> None:
        self._replica = replica

    @paddle.jit.not_to_static
    def __call__(self, layer: Any, inputs: Any) -> None:
        replica = self._replica
        is_training = paddle.in_dynamic_mode() and paddle.is_grad_enabled() and layer.training
        if replica is None or not is_training or not replica.is_on_training_thread:
            return
        if replica.saving.awaits_forward:
            replica.before_pass()
        replica.give_resume_point(inputs)

    def __reduce__(self) -> Any:
        """A copy of the model is in no job."""
        return _BeforeForward, ()
