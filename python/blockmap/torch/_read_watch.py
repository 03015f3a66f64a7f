"""Notices when a script learns something from the weights in a step that it repeats.

The weights are updated already, so what comes from them is not what the lost process saw. The
record has only the results of the script's calls of the model. So this follows every other value
that comes from a weight, by its memory, and looks whether one is read or is kept past the step.
Only a process that repeats a step pays for this.
"""

from __future__ import annotations

import dis
import gc
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode, _get_current_function_mode

from .._job.deadlock import call_for_script

_PACKAGE = str(Path(__file__).parents[1])
_CLIPS = {"clip_grad_norm_", "clip_grad_value_"}
_GIVE_VALUES = {"item", "tolist", "numpy", "equal", "allclose", "__array__", "__bool__"}
_GIVE_VALUES |= {"__float__", "__int__", "__index__", "__format__", "__repr__"}
_GIVE_GRADIENTS = {"register_hook", "retain_grad", "grad"}
_READS = "it reads weights or gradients in the last step"
_KEEPS = "it keeps values from inside the model, as by a hook or in a module's attribute"


def _drops_result(frame: FrameType) -> bool:
    later = (each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti)
    return next(later).opname == "POP_TOP"


def _is_harmless(frame: FrameType | None) -> bool:
    """Whether the script learns nothing from the call that `frame` makes."""
    is_in_clip = False
    while frame is not None and frame.f_code is not call_for_script.__code__:
        code = frame.f_code
        if code.co_filename.startswith(_PACKAGE) and code.co_filename != __file__:
            return True
        if code.co_name == "zero_grad":
            return True
        is_torch = frame.f_globals.get("__name__", "").startswith("torch.")
        if is_in_clip and not is_torch:
            return _drops_result(frame)
        is_in_clip |= is_torch and code.co_name in _CLIPS
        frame = frame.f_back
    return False


def _tensors_in(values: list[Any]) -> list[torch.Tensor]:
    flat = (x for each in values for x in (each if isinstance(each, list | tuple) else [each]))
    return [each for each in flat if isinstance(each, torch.Tensor)]


def _memory_of(tensor: torch.Tensor) -> StorageWeakRef | None:
    with torch._C.DisableTorchFunction():
        has_memory = tensor.layout == torch.strided and torch._C._has_storage(tensor)
        return StorageWeakRef(tensor.untyped_storage()) if has_memory else None


def _has_gradient_hooks(model: torch.nn.Module) -> bool:
    """A function mode is off during a backward pass, so what they do cannot be followed."""
    everywhere = torch.nn.modules.module
    tables = [everywhere._global_backward_hooks, everywhere._global_backward_pre_hooks]
    for module in model.modules():
        tables += module._backward_hooks, module._backward_pre_hooks
    for parameter in model.parameters():
        tables += parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    hooks = (hook for each in tables if each for hook in each.values())
    return not all(str(getattr(each, "__module__", "")).startswith("blockmap.") for each in hooks)


def _memory_in_containers() -> set[StorageWeakRef | None]:
    """What a script can get at. Only PyTorch holds a view's base, or what a graph has saved."""
    held = gc.get_referents(*gc.get_objects())
    return {_memory_of(each) for each in held if issubclass(type(each), torch.Tensor)}


class ReadWatch(TorchFunctionMode):
    def __init__(self, model: torch.nn.Module, is_weight: Callable[[torch.Tensor], bool]) -> None:
        super().__init__()
        self._model, self._is_weight = model, is_weight
        self.is_in_model = False
        self.is_in_step = False
        """From the first pass on, when the model's results are the recorded ones."""
        self._is_on, self._has_seen_read = True, False
        self._derived: set[StorageWeakRef | None] = set()
        self.__enter__()

    def stop(self) -> None:
        self._is_on = False
        if _get_current_function_mode() is self:
            self.__exit__(None, None, None)

    def find_leak(self) -> str:
        """At the step, once stopped. Empty if the script has learned nothing."""
        if self._has_seen_read or _has_gradient_hooks(self._model):
            return _READS
        gc.collect()
        # The record restores the buffers, and a view of a weight has the right values by now.
        others = self._derived - self._memory_of_model()
        alive = {each for each in others if each is not None and not each.expired()}
        return _KEEPS if alive and alive & _memory_in_containers() else ""

    def _memory_of_model(self) -> set[StorageWeakRef | None]:
        return set(map(_memory_of, [*self._model.parameters(), *self._model.buffers()]))

    def put_back(self, result: torch.Tensor, recorded: torch.Tensor) -> None:
        """Gives a result of the model the recorded values."""
        with torch._C.DisableTorchFunction(), torch.inference_mode(result.is_inference()):
            # A view keeps its base alive, so that gets the values too if the view is all of it.
            is_whole = result.is_contiguous() and result.nbytes == result.untyped_storage().nbytes()
            memory = _memory_of(result)
            if is_whole and memory in self._derived - self._memory_of_model():
                result.data.copy_(recorded)
                self._derived.remove(memory)
            else:
                result.data = recorded.clone()

    def _is_derived(self, tensor: torch.Tensor) -> bool:
        memory = _memory_of(tensor)
        return self._is_weight(tensor) or (memory is not None and memory in self._derived)

    @torch.compiler.disable
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._is_on and not self._has_seen_read:
            given = _tensors_in([*args, *(kwargs or {}).values()])
            if self._note_call(func, given, result):
                self._has_seen_read = not _is_harmless(sys._getframe(1))
        return result

    def _note_call(self, func: Any, given: list[torch.Tensor], result: Any) -> bool:
        """Returns whether the caller now has something that the record lacks."""
        name = getattr(func, "__name__", "")
        made = given[:1] if name == "__setitem__" else _tensors_in([result])
        if name == "__get__" and made:
            name = getattr(func.__self__, "__name__", "")
        if name in _GIVE_GRADIENTS:
            return True
        if not made and name not in _GIVE_VALUES:
            return False
        is_derived = any(map(self._is_derived, given))
        if not self.is_in_model or (self.is_in_step and name in _GIVE_VALUES):
            return is_derived
        # A table's rows come from no tensor. Our own code puts them into an empty one.
        if self.is_in_step and (is_derived or (name == "empty" and _is_harmless(sys._getframe(2)))):
            self._derived.update(map(_memory_of, made))
        return False
