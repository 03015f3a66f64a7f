"""Gives a parameter a sparse gradient."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import paddle

from .._job.served import Rows
from ._tensors import narrowed, place_of, type_name
from ._traps import gradient_of


@contextlib.contextmanager
def thawed(tensor: Any) -> Iterator[None]:
    was_frozen, tensor.stop_gradient = tensor.stop_gradient, False
    try:
        yield
    finally:
        tensor.stop_gradient = was_frozen


def set_sparse_gradient(tensor: Any, rows: Rows) -> None:
    if gradient_of(tensor) is None:  # Nothing but a backward pass can make one.
        with thawed(tensor), paddle.enable_grad():
            ids = paddle.zeros([1], "int64")
            paddle.autograd.backward([paddle.nn.functional.embedding(ids, tensor, sparse=True)])
    gradient = gradient_of(tensor)
    selected = gradient.get_selected_rows()
    selected.set_rows(rows.ids.tolist())
    values = narrowed(rows.values, type_name(tensor.dtype))
    selected.get_tensor().set(values, place_of(tensor.get_tensor()))
