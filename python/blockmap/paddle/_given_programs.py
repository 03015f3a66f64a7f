"""A script's programs, as the transpiler gets them."""

from __future__ import annotations

from typing import Any

from .._job.description import Description
from . import _program_desc as desc
from ._scope import Scope


def _with_input(main: Any, name: str) -> Any:
    program = desc.parse(main.desc.serialize_to_string())
    desc.declaration(program.blocks[0], name).persistable = False
    return program.SerializeToString()


def _without_computed_values(startup: Any, ops: list[Any], scope: Scope) -> list[Any]:
    """Pservers lack many ops of initializers such as Orthogonal, and need none that Paddle ran."""
    lasting = {each.name: each for each in startup.blocks[0].vars if each.persistable}
    computing = [op for op in ops if desc.reads(startup, op)]
    computed = {name for op in computing for name in desc.writes(startup, op)} & lasting.keys()
    if not computed or not all(map(scope.has_value, computed)):
        return ops
    simple = [op for op in ops if desc.writes(startup, op) <= lasting.keys() - computed]
    return simple + [desc.zero_fill(lasting[name]) for name in sorted(computed)]


def _trimmed(startup: Any, fed: str | None, scope: Scope) -> Any:
    program = desc.load(startup)
    if program is None:
        return startup
    # That op joins an RNN's weights for cuDNN, and so would tie them to one process.
    ops = [op for op in program.blocks[0].ops if op.type != "coalesce_tensor"]
    ops = [op for op in ops if fed not in desc.writes(program, op)]
    program = desc.with_ops(program, _without_computed_values(program, ops, scope))
    if (declared := desc.declaration(program.blocks[0], fed)) is not None:
        program.blocks[0].vars.remove(declared)
    return program.SerializeToString()


class GivenPrograms(Description):
    """They need no describing. `fed` names a persistable that is to be an input instead."""

    def __init__(self, main: Any, startup: Any, fed: str | None, scope: Scope) -> None:
        super().__init__(is_async=False)
        self._main = main if fed is None else _with_input(main, fed)
        self._given_startup = _trimmed(startup, fed, scope)
        parsed = desc.load(startup)
        declared = [] if parsed is None else parsed.blocks[0].vars
        self.sparse_embeddings = {each.name for each in declared if desc.is_selected_rows(each)}

    def programs(self) -> tuple[Any, Any]:
        return self._main, self._given_startup
