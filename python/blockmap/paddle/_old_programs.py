"""Lets this Paddle run what Paddle 1.8 wrote."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.base import core

from .._errors import BadInput
from . import _program_desc as desc


def _add_reserve_space(block: Any, op: Any) -> None:
    """The kernel now wants this output, even where it leaves it empty."""
    if not desc.slot(op.outputs, "ReserveSpace"):
        (mean,) = desc.slot(op.outputs, "SavedMean")
        spare = desc.declare_like(block, f"{mean}@RESERVE", desc.declaration(block, mean))
        for each in [each for each in op.outputs if each.parameter == "ReserveSpace"]:
            op.outputs.remove(each)
        op.outputs.add(parameter="ReserveSpace", arguments=[spare.name])


def _as_assign(op: Any, source: list[str], target: list[str]) -> None:
    role = desc.attribute(op, "op_role").i
    op.CopyFrom(desc.make_op("assign", {"X": source}, {"Out": target}, role))


def _seed_state_gradients(block: Any, op: Any) -> list[Any]:
    """No later time step gives the last one a gradient of its state, so it finds these zeros."""
    ops: list[Any] = []
    states = desc.attribute(op, "states").strings
    for state, first in zip(states, desc.slot(op.inputs, "initial_states"), strict=True):
        zeros = desc.declare_like(block, f"{state}@GRAD", desc.declaration(block, first))
        zeros.persistable = True
        op.inputs.add(parameter=f"blockmap_zeros{len(ops)}", arguments=[zeros.name])
        ops.append(
            desc.make_op("fill_zeros_like", {"X": [first]}, {"Out": [zeros.name]}, desc.BACKWARD)
        )
    return ops


def _replace_old_ops(program: Any) -> None:
    for block in program.blocks:
        ops = []
        for op in block.ops:
            if op.type == "batch_norm":
                _add_reserve_space(block, op)
            elif op.type == "rnn_memory_helper":
                _as_assign(op, desc.slot(op.inputs, "X"), desc.slot(op.outputs, "Out"))
            elif op.type == "rnn_memory_helper_grad":
                _as_assign(op, desc.slot(op.inputs, "Out@GRAD"), desc.slot(op.outputs, "X@GRAD"))
            elif op.type == "recurrent_grad":
                ops += _seed_state_gradients(block, op)
            ops.append(op)
        if len(ops) != len(block.ops):
            copies = [type(op).FromString(op.SerializeToString()) for op in ops]
            del block.ops[:]
            block.ops.extend(copies)


def _check_ops_exist(program: Any) -> None:
    used = {each.type for op in program.blocks[0].ops for each in desc.within(program, op)}
    ours = {kind for kind in used if kind.startswith("blockmap_")}
    if missing := sorted(used - ours - set(core.get_all_op_names())):
        raise BadInput(
            f"Paddle {paddle.__version__} lacks ops of the program: {', '.join(missing)}"
        )


def _add_new_attributes(program: Any) -> None:
    """Paddle knows the defaults of forward ops only, which their gradients' ops share."""
    filled, known = core.ProgramDesc(program.SerializeToString()), set(core.get_all_op_names())
    for block in map(filled.block, range(filled.num_blocks())):
        for op in map(block.op, range(block.op_size())):
            if op.type() in known:
                op.check_attrs()
    defaults: dict[str, dict[str, Any]] = {}
    ops = [op for block in program.blocks for op in block.ops]
    filled_ops = [op for b in desc.parse(filled.serialize_to_string()).blocks for op in b.ops]
    for op, filled_op in zip(ops, filled_ops, strict=True):
        had = {each.name for each in op.attrs}
        added = {each.name: each for each in filled_op.attrs if each.name not in had}
        defaults.setdefault(op.type, {}).update(added)
    for op in ops:
        had = {each.name for each in op.attrs}
        for name, value in defaults.get(op.type.removesuffix("_grad"), {}).items():
            if name not in had:
                op.attrs.append(value)


def modernise(program: Any) -> None:
    _replace_old_ops(program)
    _check_ops_exist(program)
    _add_new_attributes(program)
