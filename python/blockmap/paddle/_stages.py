"""A trainer's program as runs of Paddle's executor, with blockmap's own ops between them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from ._scope import Scope
from ._trainer_program import Op, Run, TrainerProgram


@dataclass
class Stage:
    ops: list[Op] = field(default_factory=list)
    then: list[Op] = field(default_factory=list)
    """Our ops. Each waits until some op of Paddle's needs it, since a run has a cost."""
    reads: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)
    inputs: set[str] = field(default_factory=set)
    """Those of `reads` that nothing has written before."""
    run: Run | None = None


def _cut(ops: Sequence[Op]) -> list[Stage]:
    stages, written, awaited = [Stage()], set[str](), set[str]()
    for op in ops:
        if op.is_ours:
            stages[-1].then.append(op)
            awaited |= op.writes
        else:
            if not awaited.isdisjoint(op.reads):
                stages.append(Stage())
                awaited = set()
            stage = stages[-1]
            stage.ops.append(op)
            stage.reads |= op.reads
            stage.writes |= op.writes
            stage.inputs |= op.reads - written
        written |= op.writes
    return stages


def _names_that_outlive_a_run(stages: list[Stage]) -> set[str]:
    names, written = set[str](), set[str]()
    for stage in stages:
        names |= stage.reads & written
        written |= stage.writes
        for op in stage.then:
            written |= op.writes
            names |= op.reads & written | op.writes
    return names


def _prepared(
    program: TrainerProgram, ops: Sequence[Op], scope: Scope, *, is_test: bool
) -> list[Stage]:
    stages = _cut(ops)
    lasting = _names_that_outlive_a_run(stages)
    for stage in filter(lambda each: each.ops, stages):
        stage.run = program.prepare(stage.ops, lasting, scope, is_test=is_test)
    return stages


def stages_of(program: TrainerProgram, scope: Scope) -> list[Stage]:
    return _prepared(program, program.ops, scope, is_test=False)


def forward_stages(program: TrainerProgram, wanted: Collection[str], scope: Scope) -> list[Stage]:
    """The forward ops that `wanted` depend on, in test mode."""
    needed, kept = set(wanted), []
    for op in reversed(program.ops):
        is_exchange = op.is_ours and op.type != "blockmap_pull_rows"
        if not op.is_backward and not is_exchange and not needed.isdisjoint(op.writes):
            kept.append(op)
            needed |= op.reads
    return _prepared(program, kept[::-1], scope, is_test=True)
