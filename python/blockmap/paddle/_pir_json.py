"""Reads and edits the JSON of a PIR program. docs/pir.md describes it."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .. import _pir
from .._temporary_folder import temporary_folder

Json = dict[str, Any]

SETTERS = ("0.set_parameter", "0.shadow_output")
_SOURCES = ("p", "1.data", "1.feed")
_ELEMENT_TYPES = {"bf": "bfloat", "ui": "uint", "f": "float", "i": "int", "c": "complex"}


def load(program: Any) -> Json | None:
    """From a Paddle program, bytes or a path. None for the rest, which the transpiler judges."""
    try:
        if _pir.is_live(program):
            with temporary_folder() as folder:
                _pir.save(program, folder / "program.json")
                program = (folder / "program.json").read_bytes()
        elif isinstance(program, str | os.PathLike) and Path(program).is_file():
            program = Path(program).read_bytes()
        document = json.loads(program) if isinstance(program, bytes) else None
        return document if document and isinstance(ops_of(document), list) else None
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None


def ops_of(document: Json) -> Any:
    return document["program"]["regions"][0]["blocks"][0]["ops"]


def with_ops(document: Json, ops: Sequence[Json]) -> Json:
    block = {"#": "block_0", "args": [], "ops": list(ops)}
    program = {"regions": [{"#": "region_0", "blocks": [block]}]}
    return {"base_code": document["base_code"], "program": program}


def within(op: Json) -> Iterator[Json]:
    """The op, and those of its regions."""
    yield op
    for region in op.get("regions", ()):
        for block in region["blocks"]:
            for inner in block["ops"]:
                yield from within(inner)


def results(op: Json) -> list[Json]:
    return [op["O"]] if op["#"] == "p" else [each for each in op["O"] if each["%"]]


def operands(op: Json) -> list[int]:
    """With those of the ops in its regions."""
    return [each["%"] for inner in within(op) for each in inner.get("I", ()) if each["%"] > 0]


def attribute(op: Json, name: str) -> Any:
    found = (each["AT"] for each in (*op["A"], *op.get("OA", ())) if each["N"] == name)
    return next((typed.get("D") for typed in found), None)


def is_source(op: Json) -> bool:
    """Whether it takes a variable from the scope or the feed."""
    return op["#"] in _SOURCES


def variable_of(op: Json) -> str:
    """The name that a source reads, or that a setter writes. Empty for other ops."""
    if op["#"] == "p":
        return str(op["A"][3])
    if not (is_source(op) or op["#"] in SETTERS):
        return ""
    return str(
        next(
            filter(None, (attribute(op, n) for n in ("name", "parameter_name", "output_name"))), ""
        )
    )


def is_persistable(op: Json) -> bool:
    return op["#"] == "p" or any(each["D"] for each in attribute(op, "persistable") or ())


def is_tensor(result: Json) -> bool:
    return bool(result["TT"]["#"] == "0.t_dtensor")


def dtype_of(tensor_type: Json) -> str:
    short: str = tensor_type["D"][0]["#"].removeprefix("0.t_")
    return _ELEMENT_TYPES.get(kind := short.rstrip("0123456789"), kind) + short[len(kind) :]


def shape_of(tensor_type: Json) -> tuple[int, ...]:
    return tuple(tensor_type["D"][1])


def _typed(name: str, kind: str, value: Any) -> Json:
    return {"N": name, "AT": {"#": kind, "D": value}}


def _flags(name: str, values: Sequence[bool]) -> Json:
    return _typed(name, "0.a_array", [{"#": "0.a_bool", "D": each} for each in values])


def _like(result: Json) -> list[Json]:
    return [
        _typed("shape", "1.a_intarray", shape_of(result["TT"])),
        _typed("dtype", "1.a_dtype", dtype_of(result["TT"])),
        _typed("place", "1.a_place", [0, 0, ""]),
    ]


def _op(kind: str, attrs: list[Json], result: Json, *, lasts: bool) -> Json:
    flags = [_flags("persistable", [lasts]), _flags("stop_gradient", [True])]
    return {"#": kind, "A": attrs, "I": [], "O": [result], "OA": flags}


def data(name: str, result: Json, *, is_from_scope: bool) -> Json:
    attrs = [_typed("name", "0.a_str", name), *_like(result)]
    return _op("1.data", attrs, result, lasts=is_from_scope)


def zeros(result: Json) -> Json:
    return _op("1.full", [_typed("value", "0.a_f64", 0.0), *_like(result)], result, lasts=True)


def copy_into(source: int, destination: int, result: Json) -> Json:
    operands = [{"%": source}, {"%": destination}]
    return {**_op("1.assign_out_", [], result, lasts=False), "I": operands}
