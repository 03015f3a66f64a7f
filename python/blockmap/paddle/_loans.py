"""Lends a scope what it lacks, when Paddle itself is about to save it or to run another program."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import paddle
from numpy.typing import NDArray
from paddle.static import io

from .. import _pir
from .._job.held import have_same_bits
from ._scope import Scope

run_without_loans = paddle.base.Executor.run


def _names_read_by(program: Any) -> set[str]:
    program = getattr(program, "_program", program)
    program = paddle.static.default_main_program() if program is None else program
    if _pir.is_live(program):
        sources = ("builtin.parameter", "pd_op.data")
        return {op.result(0).name for op in program.global_block().ops if op.name() in sources}
    return {name for block in program.blocks for op in block.ops for name in op.input_arg_names}


class Loans:
    def __init__(self, scope: Scope, names: set[str], read: Callable[[str], NDArray[Any]]) -> None:
        """`names` are those that the scope lacks."""
        self._scope, self._names, self._read = scope, names, read
        self._lent: dict[str, NDArray[Any]] = {}
        self._replaced: list[tuple[Any, str, Any]] = []
        run = paddle.base.Executor.run

        @functools.wraps(run)
        def lend_and_run(executor: Any, program: Any = None, *more: Any, **options: Any) -> Any:
            if (options.get("scope") or paddle.static.global_scope()) is scope.inner:
                self._lend(names & _names_read_by(program))
            return run(executor, program, *more, **options)

        self._replace(paddle.base.Executor, "run", lend_and_run)
        self._replace(
            paddle.static.Program,
            "state_dict",
            self._after_lending_all(paddle.static.Program.state_dict),
        )
        for module in (paddle.static, io):
            for name in ("save", "save_inference_model"):
                self._replace(module, name, self._after_lending_all(getattr(module, name)))

    def _replace(self, owner: Any, name: str, value: Any) -> None:
        self._replaced.append((owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    def _after_lending_all(self, save: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(save)
        def lend_and_save(*arguments: Any, **options: Any) -> Any:
            if paddle.static.global_scope() is self._scope.inner:
                self._lend(self._names)
            return save(*arguments, **options)

        return lend_and_save

    def _lend(self, names: Iterable[str]) -> None:
        # Weights may have changed since, as under a moving average's `apply`.
        self.take_back()
        for name in sorted(names):
            if not self._scope.has_value(name):
                self._lent[name] = self._read(name)
                self._scope.set(name, self._lent[name].copy())

    def take_back(self) -> None:
        """What the script has changed stays, and counts as loaded."""
        while self._lent:
            name, values = self._lent.popitem()
            if self._scope.has_value(name) and have_same_bits(self._scope.get(name), values):
                self._scope.withhold(name)

    def end(self) -> None:
        self.take_back()
        while self._replaced:
            setattr(*self._replaced.pop())
