"""The state with which any optimizer begins, for the new rows of a parameter that has grown."""

from __future__ import annotations

import collections
import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import paddle
from paddle.base.layer_helper import LayerHelper

from ._local_optimizer import REDIRECTED
from ._local_state import LocalState
from ._rules import parameters_of, with_nested

ValuesOf = Callable[[Any], Any]
"""Gives a parameter's values, or None if the trainer has none."""


def _stand_in(shape: list[int], dtype: Any) -> Any:
    zeros = paddle.nn.initializer.Constant()
    return paddle.create_parameter(shape, dtype, default_initializer=zeros)


def fresh_accumulators(optimizer: Any, tensor: Any) -> dict[str, Any]:
    """By their kinds, as the optimizer would make them for the parameter. Empty if it cannot."""
    trial = copy.copy(optimizer)
    trial._accumulators, trial._accumulators_holder = collections.defaultdict(dict), {}
    trial._master_weights, trial._opti_name_list = {}, []
    trial._already_create_accumulator = trial._already_create_accumulater = set()
    trial.helper = LayerHelper(type(optimizer).__name__)
    with paddle.no_grad(), paddle.utils.unique_name.guard(), contextlib.suppress(Exception):
        stand_in = _stand_in(tensor.shape, tensor.dtype)
        trial._create_accumulators(paddle.base.default_main_program().global_block(), [stand_in])
    return {kind: each for kind, held in trial._accumulators.items() for each in held.values()}


def _trial_of(optimizer: Any, memo: dict[int, Any]) -> Any:
    """A copy with none of the patched methods, and none of what refers to a program."""
    originals = with_nested(optimizer)
    memo |= {id(each): object.__new__(type(each)) for each in originals}
    for each in originals:
        made = {"helper": LayerHelper(type(each).__name__), "_learning_rate_map": {}}
        rest = {k: v for k, v in vars(each).items() if k not in made and k not in REDIRECTED}
        vars(memo[id(each)]).update(copy.deepcopy(rest, memo) | made)
    return memo[id(optimizer)]


def trial_states(
    optimizer: Any, parameters: Mapping[str, Any], values_of: ValuesOf
) -> Iterator[dict[str, Any]]:
    """What a copy of the optimizer would save after each step with gradients of zero."""
    own = {id(each): values_of(each) for each in parameters_of(optimizer)}
    stand_ins = {}
    with paddle.utils.unique_name.guard():
        for name, tensor in parameters.items():
            values = own.get(id(tensor))
            stand_ins[name] = each = _stand_in(
                [1] if values is None else values.shape, tensor.dtype
            )
            each.name, each.stop_gradient = tensor.name, values is None or tensor.stop_gradient
    trial = _trial_of(optimizer, {id(parameters[k]): each for k, each in stand_ins.items()})
    state = LocalState(trial, stand_ins)
    # What it keeps by the ids of parameters must go by those of the stand-ins.
    state.restore(copy.deepcopy(LocalState(optimizer, parameters).to_save()))
    while True:
        for name, each in stand_ins.items():
            if not each.stop_gradient:
                each.set_value(own[id(parameters[name])])
                each._copy_gradient_from(paddle.zeros_like(each))
        with paddle.utils.unique_name.guard():
            trial.step()
        yield state.to_save()
