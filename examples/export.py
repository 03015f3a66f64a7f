"""Saves Paddle programs without the call stacks that hold this machine's paths."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Container

Program = Any  # Paddle ships no types.


def strip_call_stacks(program: Program, keep_writers_of: Container[str] = ()) -> None:
    """Removes each op's call stack, or only its folder names if the op writes a kept variable."""
    for block in map(program.desc.block, range(program.desc.num_blocks())):
        for op in map(block.op, range(block.op_size())):
            if not op.has_attr("op_callstack"):
                continue
            if any(name in keep_writers_of for name in op.output_arg_names()):
                op._set_attr("op_callstack", [_relative(line) for line in op.attr("op_callstack")])
            else:
                op.remove_attr("op_callstack")


def _relative(line: str) -> str:
    before, found, after = line.partition('File "')
    if not found:
        return line
    in_package = after.rpartition("site-packages/")[2]
    return before + found + in_package.replace(f"{Path.cwd()}/", "")


def save(
    main: Program, startup: Program, folder: Path, keep_writers_of: Container[str] = ()
) -> None:
    """Writes main.pb and startup.pb."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, program in (("main.pb", main), ("startup.pb", startup)):
        strip_call_stacks(program, keep_writers_of)
        (folder / name).write_bytes(program.desc.serialize_to_string())
