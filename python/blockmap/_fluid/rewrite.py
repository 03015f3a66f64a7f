"""Gives a Fluid program other contents, under the feet of those who hold its variables."""

from __future__ import annotations

from typing import Any


def rewrite_in_place(program: Any, serialized: bytes) -> None:
    """Makes `program` the serialized one. Blocks and variables that stay keep their objects.

    Python alone knows that a variable is a parameter, or how a reader is started, and scripts
    compare by identity.
    """
    new = type(program).parse_from_string(serialized)
    # Variables and ops that are dropped still point into the old description.
    program._replaced_desc = program.desc
    program.desc = new.desc
    old_blocks = {block.idx: block for block in program.blocks}
    program.blocks = [
        _take_over(old_blocks.get(index, block), block, program)
        for index, block in enumerate(new.blocks)
    ]


def _take_over(block: Any, new: Any, program: Any) -> Any:
    # In the old order, which all_parameters() and list_vars() go by.
    variables = type(new.vars)(
        (name, each) for name, each in block.vars.items() if name in new.vars
    )
    for name, fresh in new.vars.items():
        variable = variables.setdefault(name, fresh)
        variable.block, variable.desc = block, fresh.desc
    block.program, block.desc, block.vars, block.ops = program, new.desc, variables, new.ops
    for op in block.ops:
        op.block = block
    return block
