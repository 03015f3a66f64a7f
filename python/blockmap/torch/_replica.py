"""A PyTorch model and its optimizers in a job."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .._errors import BadInput
from .._job.description import Description
from .._job.generators import Generator
from .._job.place import find_place, settings
from .._job.replica import Replica, Writes
from .._job.saved_state import Raw
from .._job.served import Pushed, Served
from .._job.trainer_updates import share_newest_state
from .._native import ValueOrigin
from . import _ddp, _random, _tensors
from ._buffers import Buffers
from ._kept import KeptTensors
from ._loop_state import LoopState
from ._optimizer_state import OptimizerState
from ._own_parameters import OwnParameters
from ._parameter import Parameter
from ._previews import TorchPreviews
from ._recorder import Recorder
from ._routing import Routing
from ._served import find_served
from ._served_state import ServedState
from ._step import NO_CLIPPING, Step
from ._table import TorchTable


@torch.inference_mode(False)
@torch.enable_grad()
def _drop_unfinished_backward_passes() -> None:
    """An exception leaves the rest of a pass in the thread's queue, until the next pass drops it.

    Without one, the queue is freed after the interpreter. The process then crashes on any tensor
    that views a NumPy array, as our parameters do, since freeing it takes the GIL.
    """
    torch.zeros((), device="cpu", requires_grad=True).clone().backward()


class TorchReplica(Replica):
    previews: TorchPreviews | None

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        model: torch.nn.Module,
        *,
        max_grad_norm: float | None,
        loss_reduction: Literal["mean", "sum"],
        broadcast_buffers: bool,
    ) -> None:
        # Without the prefix that torch.compile gives every name.
        self.model = model = getattr(model, "_orig_mod", model)
        self.max_grad_norm = max_grad_norm
        self.by_tensor = find_served(model, optimizers)
        counts = itertools.accumulate((len(each.param_groups) for each in optimizers), initial=0)
        self.routings = {
            id(each): Routing(each, self.by_tensor, first)
            for each, first in zip(optimizers, counts, strict=False)
        }
        self._own_parameters = OwnParameters(self.by_tensor, has_company=find_place().trainers > 1)
        self.kept = KeptTensors(model, self.by_tensor)
        self.loop = LoopState(model, list(self.routings.values()), self)
        self.grad_norm: float | None = None
        self.steps_of_local_state = 0
        """The job's steps when the optimizers on this trainer were last up to date."""
        self.has_handed_back = False
        """Whether a later job has ended it, and left the optimizers with their state."""
        self._hook: Any = None
        self._undo_ddp: list[Callable[[], None]] = []
        self._modules = {id(module) for module in model.modules()}
        served = list(self.by_tensor.values())
        self._tables = [each for each in served if isinstance(each, TorchTable)]
        seed = self._tables[0].seed if self._tables else None
        super().__init__(self._describe(), served, loss_reduction, seed=seed)
        for routing in self.routings.values():
            routing.local.note_first_state(model, self.by_tensor)
        self.start(
            lambda: {k: v for r in self.routings.values() for k, v in r.first_state(self).items()}
        )
        with self._ending_the_job_on_refusal():
            self._take_part(broadcast_buffers)

    def _describe(self) -> Description:
        program = Description(is_async=settings().mode == "async")
        routings = self.routings.values()
        planned = [each for routing in routings for each in routing.planned()]
        reasons = {each: why for routing in routings for each, why in routing.reasons.items()}
        taken: set[Served] = set()
        for each in (each for routing in routings for each in routing.members):
            if each in taken:
                raise BadInput(f"{each.value.name!r} is given to optimizers twice")
            taken.add(each)
        on_pservers = set(planned)
        for each in self.by_tensor.values():
            program.parameter(each.value, each.travel, each.initializer)
            if each not in on_pservers:
                program.hold_still(each.value, reasons.get(each, ""))
        for value in self.kept.values():
            program.keep(value)
        gradients = {each.value: program.gradient(each.value) for each in planned}
        if self.max_grad_norm is not None and gradients:
            spread = program.affine(program.norm(gradients), 1, 1e-6)
            ratio = program.over(program.setting("max_grad_norm"), spread)
            factor = program.compute("clip", ratio, min=0.0, max=1.0)
            gradients = {p: program.times(gradient, factor) for p, gradient in gradients.items()}
        for routing in routings:
            routing.describe(program, gradients)
        return program

    def _take_part(self, broadcast_buffers: bool) -> None:
        self.kept.restore(self.saving.restored_tensors)
        if self.is_shared_at_start or (self.has_sync_company and self.starts_in_company):
            self._own_parameters.compare(self.client)
        if self.is_shared_at_start:
            self.kept.take_first_trainers(self, are_persistent=True)
        for routing in self.routings.values():
            routing.take_state_over(self)
            routing.local.follow_weights(self.model, is_continued=self.saving.is_continued)
        self.loop.restore_model(self.saving.restored_loop, self.saving.continuation)
        if self.client.origin() != ValueOrigin.startup_program and not self._only_reads:
            for routing in self.routings.values():
                routing.local.check_fits_checkpoint(will_catch_up=self.is_replacement)
        self.steps_of_local_state = self.saving.restored_loop.get("optimizers_at", 0)
        if self.has_sync_company:
            gradients = [each.script_gradient for each in self.by_tensor.values()]
            self.previews = TorchPreviews(self, gradients)
            for gradient in gradients:
                gradient.previews = self.previews
            if broadcast_buffers:
                self._share_buffers()
            if self.starts_in_company and self.client.origin() != ValueOrigin.startup_program:
                self.catch_up()
        self.note_routes()
        for wrapper in _ddp.find_wrappers():
            self._share_with_ddp(wrapper)
        _ddp.listeners.append(self._share_with_ddp)
        self.watch_forward()
        if self.points.is_on:
            self.points.recorder = Recorder(self)

    def _share_buffers(self) -> None:
        if self.starts_in_company and self.kept.take_first_trainers(self, are_persistent=False):
            self.points.give_up(
                "a buffer that is not persistent starts with other values on each trainer, and a "
                "new process could not get trainer 0's; seed the model alike on all"
            )
        self._buffers = Buffers(self.model, self.client, self.place.rank) or None
        if self._buffers is not None and self.is_replacement:
            self._buffers.take_over()

    def find_tie(self) -> str:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return "the script uses torch.distributed, whose group a new process cannot join"
        return ""

    def owns(self, module: torch.nn.Module) -> bool:
        """Whether it is part of the model, or torch.compile's wrapper of a part."""
        return id(module._modules.get("_orig_mod", module)) in self._modules

    @property
    def has_local_optimizer(self) -> bool:
        return any(each.local.served for each in self.routings.values())

    def note_routes(self) -> None:
        """Call it when parameters have joined an optimizer, or moved to the trainers."""
        routings = self.routings.values()
        members = set().union(*(routing.members for routing in routings))
        planned = {each for routing in routings for each in routing.planned()}
        for each in self.by_tensor.values():
            if isinstance(each, Parameter):
                each.is_optimized, each.has_company = each in members, self.place.trainers > 1
                if each.is_optimized and each.is_trained_elsewhere:
                    self._set_trained_elsewhere(each, False)
                offer = functools.partial(self.offer, each.index) if each in planned else None
                each.script_gradient.offer = offer
        self.loose_tables = [table for table in self._self_updating if table not in members]

    def follow_script(self, routings: Sequence[Routing]) -> None:
        for routing in routings:
            if routing.follow_script():
                self.note_routes()

    def _share_with_ddp(self, wrapper: DistributedDataParallel) -> None:
        self._own_parameters.note_ddp(wrapper)
        reduced = [self.by_tensor.get(id(each)) for each in _ddp.reduced_by(wrapper)]
        ours = [each for each in reduced if isinstance(each, Parameter)]
        if id(wrapper.module) in self._modules or ours:
            self._buffers = self._buffers if _ddp.sends_buffers(wrapper) else None
        is_all_ours = len(ours) == len(reduced) and all(each.is_optimized for each in ours)
        # With a static graph it must reduce in its first pass.
        if ours and is_all_ours and not wrapper.static_graph:
            self._undo_ddp.append(_ddp.stop_reducing(wrapper))
            return
        if self.previews is not None and ours:
            self.previews.may_be_ddps_memory |= wrapper.gradient_as_bucket_view
        for each in ours:
            if not each.is_optimized:
                self._set_trained_elsewhere(each, True)

    def _set_trained_elsewhere(self, parameter: Parameter, is_so: bool) -> None:
        parameter.is_trained_elsewhere, gradient = is_so, parameter.script_gradient
        if self.previews is not None:
            gradient.stop_watching()
            gradient.previews = None if is_so else self.previews
            self.previews.gradients[parameter] = gradient
            if is_so:
                del self.previews.gradients[parameter]

    def served_as(self, parameter: Any) -> Served | None:
        return self.by_tensor.get(id(parameter))

    def to_raw(self, value: Any) -> Raw | None:
        return _tensors.to_raw(value) if isinstance(value, torch.Tensor) else None

    def from_raw(self, raw: Raw) -> torch.Tensor:
        return _tensors.from_raw(raw)

    def kept_tensors(self) -> dict[str, Raw]:
        return self.kept.to_save()

    def generator(self) -> Generator:
        held = [each.tensor for each in self.by_tensor.values() if isinstance(each, Parameter)]
        return _random.generator(lambda: (each.device for each in held))

    def is_loader(self, value: Any) -> bool:
        return isinstance(value, torch.utils.data.DataLoader)

    def loop_state(self) -> dict[str, Any]:
        return self.loop.to_save() | {"optimizers_at": self.steps_of_local_state}

    def restore_loop_state(self, state: dict[str, Any]) -> None:
        self.loop.restore_loop(state)
        self.follow_script(list(self.routings.values()))

    def has_new_gradients(self) -> bool:
        served = self.by_tensor.values()
        return any(
            each.is_optimized and each.script_gradient.is_new
            for each in served
            if isinstance(each, Parameter)
        )

    def optimizer_settings(self) -> dict[str, float]:
        numbers = {"max_grad_norm": self.max_grad_norm or 0.0}
        for routing in self.routings.values():
            numbers |= routing.settings()
        return numbers

    def own_optimizers_of_tables(self) -> dict[str, ServedState]:
        return {
            table.value.name: ServedState(self, table, self.state_of(table), None)
            for table in self._self_updating
            if isinstance(table, TorchTable)
        }

    def release(self) -> None:
        super().release()
        self._stop_watching_forward()
        for table in self._tables:
            table.release()
        if self._share_with_ddp in _ddp.listeners:
            _ddp.listeners.remove(self._share_with_ddp)
        while self._undo_ddp:
            self._undo_ddp.pop()()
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
        if is_training:
            self.note_start_of_pass()

    @property
    def _is_between_parts(self) -> bool:
        return any(each.local.is_between_parts for each in self.routings.values())

    def give_resume_point(self, inputs: Any) -> None:
        if not self._is_between_parts:
            super().give_resume_point(inputs)

    def note_start_of_pass(self) -> None:
        if self._hook is not None and self.is_on_training_thread and not self._is_between_parts:
            self._stop_watching_forward()
            if self.saving.awaits_forward:
                self.before_pass()

    def settle_edits(self, *, is_for_step: bool = False) -> None:
        for table in self._tables:
            table.take_lent_values_back()
        if writes := {k: v for state in self._states() for k, v in state.edits().items()}:
            self._assign(writes)
        super().settle_edits(is_for_step=is_for_step)

    def _states(self) -> list[OptimizerState]:
        return [state for each in self.routings.values() if (state := each.state()) is not None]

    def _assign(self, writes: Writes) -> None:
        super()._assign(writes)
        self._forget_fetched_state()

    def _forget_fetched_state(self) -> None:
        for state in self._states():
            state.forget()

    def step_optimizers(
        self, optimizers: Sequence[Optimizer], closure: Any, samples: int | None
    ) -> Any:
        self.check_is_open("step()")
        with self._ending_the_job_on_refusal():
            self._own_parameters.check()
        return Step(self, [self.routings[id(each)] for each in optimizers], samples).take(closure)

    def push_step(
        self,
        chosen: set[Served],
        samples: int | None,
        new_values: Mapping[Served, Pushed],
        used_gradients: Mapping[str, Pushed],
        *,
        is_clipped: bool,
    ) -> None:
        numbers = self.optimizer_settings()
        if is_clipped:
            numbers["max_grad_norm"] = NO_CLIPPING
        self.push(chosen, numbers, samples, new_values, used_gradients)
        self.steps_of_local_state = self.client.steps()
        self._forget_fetched_state()
        if self.max_grad_norm is not None and not is_clipped:
            squares = next(iter(self.own_squared_norms), self.client.step_total())
            self.grad_norm = None if squares is None else math.sqrt(squares)

    def _step_without_samples(self) -> None:
        if any(state.edits() for state in self._states()):
            self.settle_edits()
        super()._step_without_samples()
        self._forget_fetched_state()

    def catch_up(self) -> None:
        def save() -> dict[str, Any]:
            return {"optimizers": self.loop.local_state(), "groups": self.loop.local_options()}

        def restore(theirs: dict[str, Any]) -> None:
            self.loop.restore_local_state(theirs["optimizers"])
            self.loop.restore_local_options(theirs["groups"])

        steps = self.steps_of_local_state
        self.steps_of_local_state = share_newest_state(self, steps, save, restore)
