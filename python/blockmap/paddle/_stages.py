"""A trainer's program as runs of Paddle's executor, with blockmap's own ops between them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from paddle.base.framework import Program

from . import _program_desc as desc


@dataclass
class Stage:
    ops: list[Any] = field(default_factory=list)
    then: list[Any] = field(default_factory=list)
    """Our ops. Each waits until some op of Paddle's needs it, since a run has a cost."""
    reads: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)
    inputs: set[str] = field(default_factory=set)
    """Those of `reads` that nothing has written before."""
    program: Any = None


def _cut(program: Any) -> list[Stage]:
    stages, written, awaited = [Stage()], set[str](), set[str]()
    for op in program.blocks[0].ops:
        reads, writes = desc.reads(program, op), desc.writes(program, op)
        if op.type.startswith("blockmap_"):
            stages[-1].then.append(op)
            awaited |= writes
        else:
            if not awaited.isdisjoint(reads):
                stages.append(Stage())
                awaited = set()
            stage = stages[-1]
            stage.ops.append(op)
            stage.reads |= reads
            stage.writes |= writes
            stage.inputs |= reads - written
        written |= writes
    return stages


def _names_that_outlive_a_run(program: Any, stages: list[Stage]) -> set[str]:
    names, written = set[str](), set[str]()
    for stage in stages:
        names |= stage.reads & written
        written |= stage.writes
        for op in stage.then:
            written |= desc.writes(program, op)
            names |= desc.reads(program, op) & written | desc.writes(program, op)
    return names


def stages_of(program: Any) -> list[Stage]:
    stages = _cut(program)
    lasting = _names_that_outlive_a_run(program, stages)
    for stage in filter(lambda each: each.ops, stages):
        part = desc.with_ops(program, stage.ops)
        for declared in part.blocks[0].vars:
            declared.persistable |= declared.name in lasting
        stage.program = Program.parse_from_string(part.SerializeToString())
    return stages


def forward_pass(program: Any, wanted: Collection[str]) -> Any:
    """The forward ops that `wanted` depend on, in test mode."""
    needed, kept = set(wanted), []
    for op in reversed(program.blocks[0].ops):
        is_forward = not desc.attribute(op, "op_role").i & desc.BACKWARD
        is_exchange = op.type.startswith("blockmap_") and op.type != "blockmap_pull_rows"
        if is_forward and not is_exchange and not needed.isdisjoint(desc.writes(program, op)):
            kept.append(op)
            needed |= desc.reads(program, op)
    forward = desc.with_ops(program, reversed(kept))
    for block in forward.blocks:
        for op in block.ops:
            desc.attribute(op, "is_test").b = True
    return forward
