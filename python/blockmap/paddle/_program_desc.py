"""Reads and edits a ProgramDesc, through Paddle's own schema."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from paddle.base.framework import Program
from paddle.base.proto import framework_pb2 as schema

BACKWARD = 1


def parse(data: bytes) -> Any:
    return schema.ProgramDesc.FromString(data)


def load(program: Any) -> Any:
    """From a Paddle program, bytes or a path. None for the rest, which the transpiler judges."""
    try:
        if isinstance(program, str | os.PathLike):
            program = Path(program).read_bytes() if Path(program).is_file() else None
        elif isinstance(program, Program):
            program = program.desc.serialize_to_string()
        parsed = parse(program) if isinstance(program, bytes) else None
    except (OSError, DecodeError):
        return None
    return parsed if parsed is not None and parsed.blocks and parsed.IsInitialized() else None


def with_ops(program: Any, ops: Iterable[Any]) -> Any:
    """A copy that has these in its top block."""
    copy = schema.ProgramDesc()
    copy.CopyFrom(program)
    del copy.blocks[0].ops[:]
    copy.blocks[0].ops.extend(ops)
    return copy


def attribute(op: Any, name: str) -> Any:
    """An absent one is false, 0 and empty."""
    return next((each for each in op.attrs if each.name == name), schema.OpDesc.Attr())


def slot(slots: Any, name: str) -> list[str]:
    return [argument for each in slots if each.parameter == name for argument in each.arguments]


def within(program: Any, op: Any) -> Iterator[Any]:
    """The op, and those of its sub-blocks."""
    yield op
    for each in op.attrs:
        for index in [each.block_idx] if each.type == schema.BLOCK else each.blocks_idx:
            for inner in program.blocks[index].ops:
                yield from within(program, inner)


def reads(program: Any, op: Any) -> set[str]:
    ops = list(within(program, op))
    # Some attributes may name a variable in place of a value.
    names = {name for o in ops for a in o.attrs for name in (a.var_name, *a.vars_name) if name}
    return names | {name for o in ops for each in o.inputs for name in each.arguments}


def writes(program: Any, op: Any) -> set[str]:
    return {name for o in within(program, op) for each in o.outputs for name in each.arguments}


def make_op(
    kind: str, inputs: Mapping[str, Sequence[str]], outputs: Mapping[str, Sequence[str]], role: int
) -> Any:
    op = schema.OpDesc(type=kind)
    for slots, given in ((op.inputs, inputs), (op.outputs, outputs)):
        for name, arguments in given.items():
            slots.add(parameter=name, arguments=arguments)
    op.attrs.add(name="op_role", type=schema.INT, i=role)
    return op


def zero_fill(declared: Any) -> Any:
    # Releases name this field differently.
    tensor = declared.type.ListFields()[-1][1].tensor
    op = make_op("fill_constant", {}, {"Out": [declared.name]}, 0)
    op.attrs.add(name="shape", type=schema.LONGS, longs=tensor.dims)
    op.attrs.add(name="dtype", type=schema.INT, i=tensor.data_type)
    op.attrs.add(name="value", type=schema.FLOAT, f=0)
    return op


def declaration(block: Any, name: str | None) -> Any:
    return next((each for each in block.vars if each.name == name), None)


def declare_like(block: Any, name: str, like: Any) -> Any:
    declared = declaration(block, name) or block.vars.add(name=name)
    declared.type.CopyFrom(like.type)
    return declared


def is_tensor(declared: Any) -> bool:
    # Releases name the dense kind differently.
    dense = getattr(schema.VarType, "DENSE_TENSOR", None) or schema.VarType.LOD_TENSOR
    return bool(declared.type.type == dense) or is_selected_rows(declared)


def is_selected_rows(declared: Any) -> bool:
    return bool(declared.type.type == schema.VarType.SELECTED_ROWS)
