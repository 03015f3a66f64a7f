"""Fits a trainer's program for CompiledProgram and ParallelExecutor, as well as for Executor.

A plan's ops are meant to run in order, on one place. Those two run them as a graph instead, on
several places. They order ops only by the variables that they share, and choose the place of a
transfer from its role, its `op_role_var` and whether a name has ".block" in it.
"""

from __future__ import annotations

import json
from typing import Any

from .._plan import Plan

# Paddle's values of `op_role`.
_FORWARD, _OPTIMIZE, _RPC, _DIST = 0, 2, 4, 8
# Any other op with the role _DIST is refused.
_PLACED_DIST_OPS = ("split_byref", "split_selected_rows", "concat")
# The place of a variable with such a name is passed on, and its value is not broadcast.
_ANCHOR = "transfers.block@blockmap"


def trainer_program(plan: Plan, rank: int) -> bytes:
    """That trainer's program, with the order and the places of its transfers spelt out."""
    from paddle.fluid import core

    gradients = {each["gradient"] for each in json.loads(plan.files["block_map.json"])["variables"]}
    program = core.ProgramDesc(plan.files[f"trainer_{rank}.pb"])
    _Weaver(program.block(0), gradients).weave()
    result: bytes = program.serialize_to_string()
    return result


class _Weaver:
    def __init__(self, block: Any, gradients: set[str]) -> None:
        self._block = block
        self._gradients = gradients
        self._index = 0
        # For what is sent, the gradient or the fed setting that it was made from.
        self._sources: dict[str, str] = {}
        # The outputs of the transfers that the next barrier, token or recv must follow.
        self._pending: list[str] = []
        self._last_gradient = ""

    def weave(self) -> None:
        while self._index < self._block.op_size():
            op = self._block.op(self._index)
            role = op.attr("op_role") if op.has_attr("op_role") else _FORWARD
            if role == _DIST:
                self._helper(op)
            elif role == _RPC and op.type() == "send":
                self._send(op)
            elif role == _RPC and op.type() == "recv":
                self._recv(op)
            elif role == _RPC:
                self._barrier(op)
            self._index += 1

    def _helper(self, op: Any) -> None:
        source = op.input("X")[0] if "X" in op.input_names() else None
        if source is not None:
            self._sources.update(dict.fromkeys(op.output_arg_names(), source))
        if op.type() in _PLACED_DIST_OPS:
            return
        if source in self._gradients:
            # It then runs wherever the places' gradients have been added up.
            op._set_attr("op_role", _OPTIMIZE)
            op._set_attr("op_role_var", [source, source])
        else:
            op._set_attr("op_role", _FORWARD)

    def _send(self, op: Any) -> None:
        source = self._sources.get(op.input("X")[0])
        if source is None:
            # A token, which must follow all else. A send waits only for its own place, which is
            # that of its first input, so a recv that does nothing waits for the others.
            self._block.var(_ANCHOR.encode())
            join = self._insert(self._index, "recv", _RPC)
            join.set_output("Out", [_ANCHOR])
            join._set_attr("do_not_run", 1)
            self._follow_pending(join)
            op.set_input("After", [_ANCHOR])
        else:
            op._set_attr("op_role_var", [source, source])
            if source in self._gradients:
                self._last_gradient = source
        self._pending.append(self._signal(op))

    def _recv(self, op: Any) -> None:
        self._follow_pending(op)
        self._pending = op.output("Out")
        # All arrives on one place. What a concat writes is broadcast to the others, so a whole
        # parameter is joined to itself.
        for name in op.output("Out"):
            if self._block.find_var(name.encode()).persistable():
                concat = self._insert(self._index + 1, "concat", _DIST)
                concat.set_input("X", [name])
                concat.set_output("Out", [name])

    def _barrier(self, op: Any) -> None:
        op.set_input("X", self._pending)
        if op.type() == "send_barrier":
            self._pending = [self._signal(op)]

    def _follow_pending(self, recv: Any) -> None:
        recv.set_input("X", self._pending)
        recv._set_attr("op_role_var", [_ANCHOR, self._last_gradient])

    def _signal(self, op: Any) -> str:
        """Gives the op an output that carries nothing but the order."""
        name = f"__control_var@blockmap.{self._index}"
        self._block.var(name.encode())
        op.set_output("Out", [name])
        return name

    def _insert(self, index: int, kind: str, role: int) -> Any:
        op = self._block._insert_op(index)
        op.set_type(kind)
        op._set_attr("op_role", role)
        if index <= self._index:
            self._index += 1
        return op
