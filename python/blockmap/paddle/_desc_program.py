"""A trainer's program that is a ProgramDesc."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from typing import Any

import paddle
import paddle.pir_utils
from paddle.base.framework import Program

from . import _program_desc as desc
from ._loans import run_without_loans
from ._old_programs import modernise
from ._scope import Scope
from ._tensors import type_name
from ._trainer_program import Feed, Op, Run, TrainerProgram, Variable, own_op

# Paddle 3 runs a ProgramDesc only inside this.
_old_ir = getattr(paddle.pir_utils, "OldIrGuard", contextlib.nullcontext)


def _value_of(attribute: Any) -> Any:
    if attribute.HasField("float64"):
        return attribute.float64
    return attribute.s or attribute.b or [*attribute.longs, *attribute.ints]


def _op_of(program: Any, op: Any) -> Op:
    if not op.type.startswith("blockmap_"):
        is_backward = bool(desc.attribute(op, "op_role").i & desc.BACKWARD)
        reads, writes = desc.reads(program, op), desc.writes(program, op)
        return Op(op.type, reads, writes, op, is_backward=is_backward)
    inputs, outputs = ({s.parameter: s.arguments for s in side} for side in (op.inputs, op.outputs))
    attrs = {each.name: _value_of(each) for each in op.attrs}
    return own_op(op.type, inputs, outputs, attrs)


class DescProgram(TrainerProgram):
    def __init__(self, data: bytes) -> None:
        self._program = program = desc.parse(data)
        with _old_ir():
            modernise(program)
            block = Program.parse_from_string(
                desc.with_ops(program, []).SerializeToString()
            ).global_block()
            self.variables = {
                each.name: Variable(
                    type_name(block.var(each.name).dtype),
                    tuple(block.var(each.name).shape),
                    each.persistable,
                    each.need_check_feed,
                    desc.is_selected_rows(each),
                )
                for each in program.blocks[0].vars
                if desc.is_tensor(each)
            }
        self.ops = [_op_of(program, op) for op in program.blocks[0].ops]

    def prepare(
        self, ops: Sequence[Op], lasting: Collection[str], scope: Scope, *, is_test: bool
    ) -> Run:
        part = desc.with_ops(self._program, [op.native for op in ops])
        for declared in part.blocks[0].vars:
            declared.persistable |= declared.name in lasting
        for op in (op for block in part.blocks for op in block.ops) if is_test else ():
            desc.attribute(op, "is_test").b = True
        with _old_ir():
            program = Program.parse_from_string(part.SerializeToString())
            kept_executor = paddle.base.Executor(scope.place)
        # An executor keeps a DynamicRNN's arrays, and then fails on a batch of shorter ones.
        has_dynamic_rnn = any(op.type == "lod_rank_table" for op in ops)
        inner = scope.inner.new_scope() if has_dynamic_rnn else scope.inner

        def run(feed: Feed, names: Sequence[str]) -> Any:
            with _old_ir():
                if has_dynamic_rnn:
                    inner.drop_kids()
                executor = paddle.base.Executor(scope.place) if has_dynamic_rnn else kept_executor
                return run_without_loans(
                    executor, program, feed, names, scope=inner, return_numpy=False
                )

        return run
