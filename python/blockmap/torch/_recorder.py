"""What a model gives its script in a step, so that a new process can repeat that step.

By then the weights are those after the step. So the results of the script's calls of the model are
replaced by the recorded ones, and whatever it works out from them, such as a running loss, is as it
was. A loss whose graph leads to a weight in another way gets no record. If one still differs, the
repeat has failed.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .._job.deadlock import call_for_script
from .._job.point_format import MAX_BYTES
from .._job.predecessor import Astray
from ._previews import is_in_backward_pass
from ._read_watch import ReadWatch

if TYPE_CHECKING:
    from ._replica import TorchReplica

_IS_RECORDED = "blockmap.is_recorded"  # On a node of autograd's graph.
_HOOK_KEY = -1  # PyTorch counts its own from 0.


def _dense_tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        if type(value) is torch.Tensor and value.layout == torch.strided:
            yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _dense_tensors(each)


def _has_numbers(value: Any) -> bool:
    """Outside tensors, where a hook cannot put the recorded ones back."""
    if isinstance(value, Mapping | list | tuple):
        return any(map(_has_numbers, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, int | float | np.generic | np.ndarray)


class Recorder:
    """It also tells the job of each training pass. Only the outermost module of a call is hooked,
    so the cost does not grow with the model."""

    def __init__(self, replica: TorchReplica) -> None:
        self._replica = replica
        self._entry_hook: Any = None
        self._entered: torch.nn.Module | None = None
        self._seen: list[torch.Tensor] | None = None  # From a step's first pass to the step.
        self._bytes, self._has_loss, self.gap = 0, False, ""
        self._to_repeat: deque[torch.Tensor] | None = None
        self._open_loss: torch.Tensor | None = None
        self._plain_backward = plain = torch.Tensor.backward

        @functools.wraps(plain)
        def backward(loss: torch.Tensor, *arguments: Any, **options: Any) -> Any:
            # Under a function mode, PyTorch's own method calls this one again.
            if loss is self._open_loss:
                return plain(loss, *arguments, **options)
            self._note_loss(loss)
            self._open_loss = loss
            try:
                return call_for_script(plain, loss, *arguments, **options)
            finally:
                self._open_loss = None

        torch.Tensor.backward = backward
        self._is_stopped = False
        self._watch: ReadWatch | None = None  # Until a step is repeated, or turns out not to be.
        self._await_call()
        if replica.points.is_behind:
            self._watch = ReadWatch(replica.model, lambda each: replica.served_as(each) is not None)

    def _end_watch(self) -> None:
        if self._watch is not None:
            self._watch.stop()
        self._watch = None

    def _set_entered(self, module: torch.nn.Module | None) -> None:
        self._entered = module
        if self._watch is not None:
            self._watch.is_in_model = module is not None

    def stop(self) -> None:
        self._end_watch()
        if not self._is_stopped:
            torch.Tensor.backward = self._plain_backward
        self._is_stopped, self._seen, self._to_repeat = True, None, None
        self._unhook()

    def _unhook(self) -> None:
        if self._entry_hook is not None:
            self._entry_hook.remove()
        if self._entered is not None:
            self._entered._forward_hooks.pop(_HOOK_KEY, None)
            self._entered._forward_hooks_always_called.pop(_HOOK_KEY, None)
        self._entry_hook = None
        self._set_entered(None)

    def _await_call(self) -> None:
        if self._entry_hook is None and not self._is_stopped:
            self._unhook()
            self._entry_hook = torch.nn.modules.module.register_module_forward_pre_hook(self._enter)

    @torch.compiler.disable
    def _enter(self, module: torch.nn.Module, inputs: Any) -> None:
        replica = self._replica
        if not replica.owns(module) or not replica.is_on_training_thread or is_in_backward_pass():
            return
        if torch.is_grad_enabled() and module.training:
            replica.give_resume_point(inputs)
        if not self._is_stopped:
            self._unhook()
            # Not by register_forward_hook, which a ScriptModule refuses.
            module._forward_hooks[_HOOK_KEY] = self._leave
            module._forward_hooks_always_called[_HOOK_KEY] = True
            self._set_entered(module)

    @torch.compiler.disable
    def _leave(self, module: torch.nn.Module, inputs: Any, result: Any) -> None:
        self._await_call()
        if self._to_repeat is not None and self._watch is not None:
            with self._replica.following_predecessor():
                for tensor in _dense_tensors(result):
                    self._watch.put_back(tensor, self._next_like(tensor))
        elif self._seen is not None:
            if _has_numbers(result):
                self.gap = "the model returns plain numbers"
            for tensor in _dense_tensors(result):
                self._keep(tensor)
                if tensor.grad_fn is not None:
                    tensor.grad_fn.metadata[_IS_RECORDED] = True

    def _keep(self, tensor: torch.Tensor) -> None:
        self._bytes += tensor.nbytes
        if self._seen is not None and self._bytes <= MAX_BYTES:
            self._seen.append(tensor.detach().clone())

    def _next_like(self, tensor: torch.Tensor) -> torch.Tensor:
        was = self._to_repeat.popleft() if self._to_repeat else None
        if was is None or (was.dtype, was.shape) != (tensor.dtype, tensor.shape):
            raise Astray("it calls the model in another way when it repeats the last step")
        return was.to(tensor.device)

    @torch.compiler.disable
    def _note_loss(self, loss: torch.Tensor) -> None:
        if not self._replica.is_on_training_thread or type(loss) is not torch.Tensor:
            return
        self._has_loss = True
        if self._to_repeat is None:
            if self._seen is not None:
                self._keep(loss)
                if self._bytes <= MAX_BYTES and self._reaches_weights(loss):
                    self.gap = "the loss uses weights other than through the model's tensors"
            return
        with self._replica.following_predecessor():
            if not torch.equal(self._next_like(loss), loss.detach()):
                raise Astray(
                    "its loss is another when it repeats the last step, as when it reads weights "
                    "outside any module's forward()"
                )

    def _reaches_weights(self, loss: torch.Tensor) -> bool:
        """Other than through what is recorded, as a penalty on their norm does."""
        visited, nodes = set(), [loss.grad_fn]
        while nodes:
            if (node := nodes.pop()) is None or node in visited or _IS_RECORDED in node.metadata:
                continue
            if self._replica.served_as(getattr(node, "variable", None)) is not None:
                return True
            visited.add(node)
            nodes += (each for each, _ in node.next_functions)
        return False

    def begin(self, repeated: Any) -> None:
        self._bytes, self._has_loss, self.gap = 0, False, ""
        self._seen, self._to_repeat = ([], None) if repeated is None else (None, deque(repeated))
        if repeated is None:
            self._end_watch()
        elif self._watch is not None:
            self._watch.is_in_step = True

    def end(self) -> Any:
        seen, left, watch = self._seen, self._to_repeat, self._watch
        self._seen = self._to_repeat = None
        self._await_call()
        self._end_watch()
        if watch is not None and (leak := watch.find_leak()):
            raise Astray(f"{leak}, and those are others by now")
        if left:
            raise Astray("it calls the model less often when it repeats the last step")
        if self._replica.has_local_optimizer:  # It would have to repeat its update too.
            self.gap = "an optimizer runs on the trainers"
        elif self._bytes > MAX_BYTES:
            self.gap = f"the model's results in a step have more than {MAX_BYTES >> 20} MiB"
        elif seen is not None and not self._has_loss:
            self.gap = "the script does not call backward() on its loss"
        return None if self.gap else seen

    def model_state(self) -> Any:
        return self._replica.kept_tensors(), self._replica.loop.extra_states()

    def restore_model_state(self, state: Any) -> None:
        self._replica.kept.restore(state[0])
        self._replica.loop.restore_model({"extra": state[1]}, None)
