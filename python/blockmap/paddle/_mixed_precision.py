"""A trainer's conversions between a program in mixed precision and pservers that have float32."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._native import Client
from ._scope import Scope
from ._tensors import narrowed, widened
from ._trainer_program import Op, TrainerProgram


def widen(op: Op, scope: Scope) -> None:
    for source, name in zip(op.inputs["X"], op.outputs["Out"], strict=True):
        scope.set(name, widened(scope.get(source)))


def unscale(op: Op, scope: Scope, client: Client | None) -> None:
    """With a `client`, an overflow on any trainer counts for all."""
    inverse = 1 / scope.get(op.inputs["Scale"][0]).reshape(())
    with np.errstate(over="ignore", invalid="ignore"):
        gradients = {name: np.asarray(scope.get(name) * inverse) for name in op.inputs["X"]}
    overflows = np.array([not all(np.isfinite(each).all() for each in gradients.values())], "f8")
    if client is not None:
        client.sum_over_step(overflows)
    for name, gradient in gradients.items():
        scope.set(name, np.zeros_like(gradient) if overflows[0] else gradient)
    scope.set(op.outputs["Overflow"][0], (overflows > 0).astype("f4"))
    if "Steps" in op.inputs:
        _adapt_scale(op, scope, has_overflowed=bool(overflows[0]))


def _adapt_scale(op: Op, scope: Scope, *, has_overflowed: bool) -> None:
    name = op.inputs["Scale"][0]
    scale, (good, bad) = scope.get(name), map(scope.get, op.inputs["Steps"])
    good, bad = (good * 0, bad + 1) if has_overflowed else (good + 1, bad * 0)
    until_growth, until_backoff = op.attrs["patience"]
    if has_overflowed and bad == until_backoff:
        scale, bad = np.maximum(scale * np.float32(op.attrs["backoff"]), 1), bad * 0
    elif not has_overflowed and good == until_growth:
        with np.errstate(over="ignore"):
            grown = scale * np.float32(op.attrs["growth"])
        scale, good = np.where(np.isfinite(grown), grown, scale), good * 0
    for each, value in zip([name, *op.inputs["Steps"]], [scale, good, bad], strict=True):
        scope.set(each, np.array(value))


class RoundedWeights:
    """The 16-bit parameters of a program, whose float32 masters the pservers serve."""

    def __init__(self, program: TrainerProgram, scope: Scope) -> None:
        self._scope, self._variables = scope, program.variables
        self._masters = {
            name: master
            for op in program.ops
            if op.type == "blockmap_round"
            for master, name in zip(op.inputs["X"], op.outputs["Out"], strict=True)
        }

    def fill_in_masters(self) -> None:
        """For a script that has loaded the parameters alone."""
        for name, master in self._masters.items():
            if self._scope.has_value(name) and not self._scope.has_value(master):
                self._scope.set(master, widened(self._scope.get(name)))

    def with_masters_instead(self, state: Mapping[str, Any]) -> dict[str, Any]:
        given = self._masters.keys() & state.keys()
        implied = {self._masters[name]: widened(np.asarray(state[name])) for name in given}
        return implied | {name: state[name] for name in state if name not in given}

    def follow_masters(self) -> None:
        for name, master in self._masters.items():
            self._scope.set(name, narrowed(self._scope.get(master), self._variables[name].dtype))
