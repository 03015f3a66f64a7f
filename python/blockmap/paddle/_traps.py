"""Notices a script's first look at a parameter's gradient, a GradScaler's, and collectives.

Paddle's ops offer no hook, so the ways to get hold of a gradient are replaced while a job runs.
That is done on the class of all parameters, since `paddle.save` does not know a subclass.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import paddle
from paddle.amp import AmpScaler
from paddle.base.framework import EagerParamBase

from .._job.deadlock import call_for_script
from ._previews import WatchedGradient

gradient_of: Callable[[Any], Any] = paddle.Tensor._grad_ivar
"""It is no look."""

clear_gradient_of: Callable[[Any, bool], None] = paddle.Tensor.clear_gradient

_COLLECTIVES = ("all", "barrier", "broadcast", "gather", "reduce", "scatter")
"""How the names of a process group's methods begin."""

_Unscale = Callable[[Any, Any], None]


class Traps:
    def __init__(self) -> None:
        self._replaced: list[tuple[type, str, Any]] = []

    def _replace(self, owner: type, name: str, value: Any) -> None:
        self._replaced.append((owner, name, vars(owner).get(name)))
        setattr(owner, name, value)

    def watch_parameters(self, gradients: Mapping[int, WatchedGradient]) -> None:
        """`gradients` go by the id of their parameter."""

        def after_look(get: Callable[[Any], Any]) -> Callable[[Any], Any]:
            def look_and_get(tensor: Any) -> Any:
                is_idle = tensor.stop_gradient and gradient_of(tensor) is None
                if not is_idle and (gradient := gradients.get(id(tensor))) is not None:
                    gradient.look()
                return get(tensor)

            return look_and_get

        def clear_gradient(tensor: Any, set_to_zero: bool = True) -> None:
            clear_gradient_of(tensor, set_to_zero)
            if (gradient := gradients.get(id(tensor))) is not None:
                gradient.note_cleared()

        for name in ("grad", "grad_"):
            plain = getattr(paddle.Tensor, name)
            self._replace(EagerParamBase, name, property(after_look(plain.__get__), plain.__set__))
        for name in ("_grad_ivar", "_grad_value"):
            self._replace(EagerParamBase, name, after_look(getattr(paddle.Tensor, name)))
        self._replace(EagerParamBase, "clear_gradient", clear_gradient)

    def watch_collectives(self, note: Callable[[Any], None]) -> None:
        """`note` gets the process group, as a collective begins."""

        def after_note(call: Callable[..., Any]) -> Callable[..., Any]:
            def note_and_call(group: Any, *arguments: Any, **options: Any) -> Any:
                note(group)
                return call_for_script(call, group, *arguments, **options)

            return note_and_call

        owner = paddle.base.core.ProcessGroup
        for name in [each for each in vars(owner) if each.startswith(_COLLECTIVES)]:
            self._replace(owner, name, after_note(getattr(owner, name)))

    def watch_scalers(self, unscale: Callable[[_Unscale, Any, Any], None]) -> None:
        """A scaler collects gradients in C++. `unscale` gets its method and the arguments."""
        plain = AmpScaler._unscale
        self._replace(
            AmpScaler, "_unscale", lambda scaler, optimizer: unscale(plain, scaler, optimizer)
        )

    def watch_data_parallel(self, must_reduce: Callable[[Any], bool]) -> None:
        """`must_reduce` gets the wrapper, before each of its forward passes."""
        plain = paddle.DataParallel.forward

        def forward(wrapper: Any, *inputs: Any, **keywords: Any) -> Any:
            if wrapper._strategy.nranks > 1 and must_reduce(wrapper):
                return plain(wrapper, *inputs, **keywords)
            return wrapper._layers(*inputs, **keywords)

        self._replace(paddle.DataParallel, "forward", forward)

    def remove(self) -> None:
        while self._replaced:
            owner, name, before = self._replaced.pop()
            if before is None:
                delattr(owner, name)
            else:
                setattr(owner, name, before)
