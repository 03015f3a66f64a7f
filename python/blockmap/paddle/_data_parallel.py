"""Living with `paddle.DataParallel`, in which `paddle.Model` wraps any network of several trainers.

It leaves tables alone, since their weights say `no_sync`. Where the job's optimizers have all its
other parameters, it reduces nothing either, so that each gradient crosses the network once.
Otherwise it works as ever, and the script's own optimizer trains the rest.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import paddle

from ._embedding import TableWeight


def unwrapped(model: Any) -> Any:
    """The wrapper's `state_dict()` has the names of this layer's."""
    return model._layers if isinstance(model, paddle.DataParallel) else model


def _is_table(layer: Any) -> bool:
    return isinstance(layer._parameters.get("weight"), TableWeight)


def reduced_by(wrapper: Any) -> list[Any]:
    return [p for p in wrapper.parameters() if p.trainable and not getattr(p, "no_sync", False)]


def can_stop_reducing(wrapper: Any) -> bool:
    """Its hooks cannot be removed, and crash on a sparse gradient that they are not to reduce."""
    layers = [each for each in wrapper.sublayers() if isinstance(each, paddle.nn.Embedding)]
    return not any(each._sparse and not _is_table(each) for each in layers)


def find_tie() -> str:
    """Why a trainer cannot be replaced alone, or nothing."""
    if paddle.distributed.is_initialized():
        return "the script uses paddle.distributed, whose group a new process cannot join"
    return ""


def _choose_backend() -> None:
    """As Paddle's launcher does. Its "auto" finds none on a CPU, and `blockmap launch` cannot tell
    which build of Paddle a script has."""
    device = paddle.device
    has_devices = device.is_compiled_with_cuda() or device.is_compiled_with_xpu()
    if "PADDLE_MASTER" in os.environ and not (has_devices or device.get_all_custom_device_type()):
        os.environ.setdefault("PADDLE_DISTRI_BACKEND", "gloo")


@contextlib.contextmanager
def _hiding(layers: list[Any]) -> Iterator[None]:
    """Their weights. Paddle 2.6's reducer fails on a parameter that says `no_sync`."""
    weights = [each._parameters["weight"] for each in layers]
    for each in layers:
        each._parameters["weight"] = None
    try:
        yield
    finally:
        for each, weight in zip(layers, weights, strict=True):
            each._parameters["weight"] = weight


def _keep_tables_from_reducer() -> None:
    plain = paddle.DataParallel.init_reducer

    @functools.wraps(plain)
    def init_reducer(wrapper: Any) -> None:
        tables = list(filter(_is_table, wrapper.sublayers()))
        if tables and not reduced_by(wrapper):  # It would refuse a model with nothing else.
            wrapper.grad_need_sync = False
            return
        with _hiding(tables):
            plain(wrapper)

    paddle.DataParallel.init_reducer = init_reducer


_choose_backend()
_keep_tables_from_reducer()
