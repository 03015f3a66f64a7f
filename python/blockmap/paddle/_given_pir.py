"""A script's PIR programs, as the transpiler gets them."""

from __future__ import annotations

import json
from typing import Any

from .._errors import BadInput
from . import _pir_json as pir
from ._pir_json import Json
from ._scope import Scope

_INITIALIZERS = (
    *("1.full", "1.uniform", "1.gaussian", "1.truncated_gaussian_random"),
    *("1.assign_value", "1.assign_value_"),
)


class LivePir:
    def __init__(self, program: Any) -> None:
        document = pir.load(program)
        assert document is not None
        self._document, self._program = document, program  # A value's hash is its address.
        self._names: dict[int, str] = {}
        for live, saved in zip(program.global_block().ops, pir.ops_of(document), strict=True):
            ids = [saved["O"]] if saved["#"] == "p" else saved["O"]
            for value, result in zip(live.results(), ids, strict=True):
                self._names[value.hash()] = pir.variable_of(saved) or f"%{result['%']}"

    def name_of(self, value: Any) -> str:
        if (name := self._names.get(value.hash())) is None:
            raise BadInput(
                "cannot fetch a value that the program's top block lacked when the executor was "
                "made; fetch one of that program, and not of a clone"
            )
        return name

    def with_input(self, name: str | None) -> bytes:
        ops = [
            pir.data(name, op["O"], is_from_scope=False)
            if op["#"] == "p" and name is not None and pir.variable_of(op) == name
            else op
            for op in pir.ops_of(self._document)
        ]
        return json.dumps(pir.with_ops(self._document, ops)).encode()


def _without_unused(ops: list[Json]) -> list[Json]:
    needed: set[int] = set()
    kept = []
    for op in reversed(ops):
        results = {each["%"] for each in pir.results(op)}
        changes_needed = op["#"].endswith("_") and not needed.isdisjoint(pir.operands(op))
        if op["#"] in pir.SETTERS or changes_needed or not needed.isdisjoint(results):
            kept.append(op)
            needed.update(pir.operands(op))
    return kept[::-1]


def trimmed_startup(startup: Any, fed: str | None, scope: Scope) -> Any:
    """Pservers lack many ops of initializers such as Orthogonal, and need none that Paddle ran."""
    if (document := pir.load(startup)) is None:
        return startup
    try:
        ops = pir.ops_of(document)
        setters = [op for op in ops if op["#"] in pir.SETTERS]
        known = {op["I"][0]["%"] for op in setters if scope.has_value(pir.variable_of(op))}
        trimmed: list[Json] = []
        for op in ops:
            results = pir.results(op)
            if op["#"] not in _INITIALIZERS and len(results) == 1 and results[0]["%"] in known:
                trimmed.append(pir.zeros(results[0]))
            elif pir.variable_of(op) != fed:
                trimmed.append(op)
        return json.dumps(pir.with_ops(document, _without_unused(trimmed))).encode()
    except (LookupError, TypeError, AttributeError):
        return startup  # The transpiler says what is wrong with it.
