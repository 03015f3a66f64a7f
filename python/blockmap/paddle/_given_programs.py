"""A script's programs, as the transpiler gets them."""

from __future__ import annotations

from typing import Any

from .. import _pir
from .._job.description import Description
from . import _program_desc as desc
from ._given_pir import LivePir, trimmed_startup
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


def _joins_weights(op: Any) -> bool:
    """It makes an RNN's weights views of one variable, for cuDNN, and computes nothing."""
    return bool(op.type == "coalesce_tensor")


def _trimmed(program: Any, fed: str | None, scope: Scope) -> Any:
    ops = [op for op in program.blocks[0].ops if not _joins_weights(op)]
    ops = [op for op in ops if fed not in desc.writes(program, op)]
    program = desc.with_ops(program, _without_computed_values(program, ops, scope))
    if (declared := desc.declaration(program.blocks[0], fed)) is not None:
        program.blocks[0].vars.remove(declared)
    return program.SerializeToString()


class GivenPrograms(Description):
    """They need no describing."""

    def __init__(self, main: Any, startup: Any, scope: Scope) -> None:
        super().__init__(is_async=False)
        # Paddle's executor, too, finds that a CompiledProgram has nothing to compile.
        main, startup = (getattr(each, "_program", each) for each in (main, startup))
        self.scheduler = getattr(main, "lr_scheduler", None)
        # Paddle's executor sets the rate before each run, which makes it an input.
        fed = None if self.scheduler is None else self.scheduler._var_name
        self.sparse_embeddings: set[str] = set()
        self.flat_weights: dict[str, list[str]] = {}
        """In one process each is these weights end to end, and loading it overwrites them."""
        self._live: LivePir | None = None
        if _pir.is_live(main):
            self._live = LivePir(main)
            self._main = self._live.with_input(fed)
        else:
            self._main = main if fed is None else _with_input(main, fed)
        if (parsed := desc.load(startup)) is not None:
            self._given_startup = _trimmed(parsed, fed, scope)
            for op in filter(_joins_weights, parsed.blocks[0].ops):
                (flat,) = desc.slot(op.outputs, "FusedOutput")
                self.flat_weights[flat] = desc.slot(op.inputs, "Input")
            declared = parsed.blocks[0].vars
            self.sparse_embeddings = {each.name for each in declared if desc.is_selected_rows(each)}
        else:
            self._given_startup = trimmed_startup(startup, fed, scope)

    def programs(self) -> tuple[Any, Any]:
        return self._main, self._given_startup

    def name_of(self, fetched: Any) -> str:
        if isinstance(fetched, str):
            return fetched
        return str(fetched.name) if self._live is None else self._live.name_of(fetched)
