"""A trainer's program from a plan, whichever of Paddle's two formats it has."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ._scope import Scope

Feed = Mapping[str, Any]
Run = Callable[[Feed, Sequence[str]], Sequence[Any]]
"""Runs some ops on Paddle's executor, and returns the values with those names."""


@dataclass(frozen=True)
class Variable:
    dtype: str
    shape: tuple[int, ...]
    is_persistable: bool
    is_feed: bool = False
    is_selected_rows: bool = False


@dataclass(frozen=True, eq=False)
class Op:
    type: str
    reads: set[str]
    writes: set[str]
    native: Any = None
    """Paddle's own form of it. blockmap's ops have the next three instead."""
    inputs: Mapping[str, Sequence[str]] = field(default_factory=dict)
    outputs: Mapping[str, Sequence[str]] = field(default_factory=dict)
    attrs: Mapping[str, Any] = field(default_factory=dict)
    is_backward: bool = False

    @property
    def is_ours(self) -> bool:
        return self.type.startswith("blockmap_")


def own_op(
    kind: str,
    inputs: Mapping[str, Sequence[str]],
    outputs: Mapping[str, Sequence[str]],
    attrs: Mapping[str, Any],
) -> Op:
    reads, writes = (
        {name for each in side.values() for name in each} for side in (inputs, outputs)
    )
    return Op(kind, reads, writes, None, inputs, outputs, attrs)


class TrainerProgram(ABC):
    ops: Sequence[Op]
    variables: Mapping[str, Variable]
    """The tensors among them."""

    @abstractmethod
    def prepare(
        self, ops: Sequence[Op], lasting: Collection[str], scope: Scope, *, is_test: bool
    ) -> Run:
        """For some of Paddle's ops. The `lasting` values come from the scope, or stay there."""

    def name_of(self, given: str) -> str:
        """What the program calls a value that the script has by another name."""
        return given
