"""Saves a live PIR program whole, which Paddle's own functions do not."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_STACK_CREATE = "cf.stack_create"


def is_live(program: Any) -> bool:
    pir = getattr(sys.modules.get("paddle"), "pir", None)
    return pir is not None and isinstance(program, getattr(pir, "Program", ()))


def _stack_makers(block: Any) -> Iterator[Any]:
    for op in list(block.ops):
        if op.name() == _STACK_CREATE:
            yield op
        for inner in op.blocks() if op.num_regions() else ():
            yield from _stack_makers(inner)


def _with_stand_ins(program: Any) -> Any:
    """A copy in which a `full` makes each result of a `stack_create`."""
    paddle, copy = sys.modules["paddle"], program.clone()
    with paddle.static.program_guard(copy):
        for op in list(_stack_makers(copy.global_block())):
            paddle.pir.set_insertion_point(op)
            for result in op.results():
                stand_in = paddle._C_ops.full([], 0, paddle.float32, paddle.CPUPlace())
                stand_in.set_type(result.type())
                result.replace_all_uses_with(stand_in)
            op.erase()
    return copy


def _restore_stack_makers(holder: Any) -> None:
    for block in (block for region in holder.get("regions", ()) for block in region["blocks"]):
        ops: list[Any] = []
        for op in block["ops"]:
            kind = op["O"][0]["TT"]["#"] if op["#"] == "1.full" else ""
            if kind == "2.t_stack":
                ops.append({"#": "2.stack_create", "A": [], "I": [], "O": op["O"], "OA": []})
            elif kind.startswith("2."):
                ops[-1]["O"] += op["O"]
            else:
                _restore_stack_makers(op)
                ops.append(op)
        block["ops"] = ops


def save(program: Any, path: Path) -> None:
    """The file has the program's ops in their order, and the program stays as it is.

    A gradient crosses a `cond` or a `while_loop` on a stack. Paddle's writer erases the ops of
    those from the program, and then aborts the process. Its reader knows them.
    """
    serialize = sys.modules["paddle"].base.core.serialize_pir_program
    if next(_stack_makers(program.global_block()), None) is None:
        serialize(program, str(path))
        return
    serialize(_with_stand_ins(program), str(path))
    document = json.loads(path.read_bytes())
    _restore_stack_makers(document["program"])
    path.write_text(json.dumps(document))
