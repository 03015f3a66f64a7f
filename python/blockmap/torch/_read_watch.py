"""Notices when a script reads a weight or a gradient in a step that it repeats.

The weights are updated already, so neither is what the lost process saw, and no record has them.
Only a process that repeats a step pays for this.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode

_PACKAGE = str(Path(__file__).parents[1])
_CLIPS = {"clip_grad_norm_", "clip_grad_value_"}
_GIVE_VALUES = {"item", "tolist", "numpy", "equal", "allclose", "__array__", "__bool__"}
_GIVE_VALUES |= {"__float__", "__int__", "__format__", "__repr__"}


def _drops_result(frame: FrameType) -> bool:
    later = (each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti)
    return next(later).opname == "POP_TOP"


def _is_harmless(frame: FrameType | None) -> bool:
    """Whether the script learns nothing from the call that `frame` makes."""
    is_in_clip = False
    while frame is not None:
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


class ReadWatch(TorchFunctionMode):
    def __init__(self, is_unrecorded_weight: Callable[[torch.Tensor], bool]) -> None:
        super().__init__()
        self._is_unrecorded_weight = is_unrecorded_weight
        self._is_on, self._has_seen_read = True, False
        self.__enter__()

    def end(self) -> bool:
        """Returns whether there was a read."""
        self._is_on = False
        if _get_current_function_mode() is self:
            self.__exit__(None, None, None)
        return self._has_seen_read

    @torch.compiler.disable
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        gives_values = getattr(func, "__name__", "") in _GIVE_VALUES or _tensors_in([result])
        if self._is_on and gives_values:
            given = _tensors_in([*args, *(kwargs or {}).values()])
            if any(map(self._is_unrecorded_weight, given)):
                self._has_seen_read |= not _is_harmless(sys._getframe(1))
        return result


def _tensors_in(values: list[Any]) -> list[torch.Tensor]:
    flat = (x for each in values for x in (each if isinstance(each, list | tuple) else [each]))
    return [each for each in flat if isinstance(each, torch.Tensor)]
