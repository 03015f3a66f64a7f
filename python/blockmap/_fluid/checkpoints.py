"""Tells Fluid's save_persistables and load_persistables where each variable is.

Both ask a distributed program's `_parameters_on_pservers`, through the two methods of
`_Whereabouts` that have Fluid's names.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from .._plan import Plan


@dataclass(frozen=True)
class _Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    type: Any


@dataclass(frozen=True)
class _Piece:
    """A variable, or a block of one. Fluid reads these fields."""

    origin: _Tensor
    slice: _Tensor
    block_id: int = 0
    offset: int = 0
    endpoint: str = ""

    @property
    def is_slice(self) -> bool:
        return self.slice != self.origin


@dataclass(frozen=True)
class _Whereabouts:
    held: list[_Piece]
    """What this process holds."""
    remote: dict[str, list[_Piece]]
    """What it must ask pservers for, by variable."""

    def get_distributed_vars_by_ep(self, endpoint: str) -> list[_Piece]:
        return self.held

    def get_distributed_vars_by_vtypes(
        self, vtypes: list[str], groupby: bool
    ) -> dict[str, list[_Piece]]:
        """Fluid streams these from the pservers to files, and saves the rest from the scope."""
        from paddle import fluid

        streamed = {}
        fetch = fluid.Program()
        for name, pieces in self.remote.items():
            if _can_be_streamed(pieces):
                streamed[name] = pieces
            else:
                _append_fetch(fetch, pieces)
        if len(streamed) < len(self.remote):
            fluid.Executor(fluid.CPUPlace()).run(fetch)
        return streamed


def mark_trainer(program: Any, startup: Any, plan: Plan, rank: int) -> None:
    """Lets a trainer's program save the whole job, and load what trainers hold."""
    persistables = _persistables(plan)
    served = {**plan.block_map.variables, **plan.block_map.frozen_tables}
    block = program.global_block()
    held = {
        name
        for name in persistables
        if block.has_var(name) and not (name in served and served[name].pull_rows)
    }
    remote = {name: pieces for name, pieces in _on_pservers(plan).items() if name not in held}
    for name, pieces in remote.items():
        if not _can_be_streamed(pieces):
            # Fluid saves what the program declares, and what is declared must have a value.
            origin = pieces[0].origin
            block.create_var(name=name, shape=origin.shape, dtype=origin.dtype, persistable=True)
            _append_fetch(startup, pieces)
    whole = [_whole(entry) for name, entry in persistables.items() if name in held]
    _mark(program, plan, f"trainer {rank}", _Whereabouts([_Piece(t, t) for t in whole], remote))
    program._is_chief = rank == 0


def mark_pserver(program: Any, startup: Any, plan: Plan, endpoint: str) -> None:
    """Lets a pserver's programs load its blocks from whole variables."""
    block = startup.global_block()
    # By name, since several pservers hold a copy of a rate or a counter.
    held = [
        piece
        for pieces in _on_pservers(plan).values()
        for piece in pieces
        if block.has_var(piece.slice.name)
    ]
    for each in (program, startup):
        _mark(each, plan, endpoint, _Whereabouts(held, {}))


def _mark(program: Any, plan: Plan, endpoint: str, whereabouts: _Whereabouts) -> None:
    program._is_distributed = True
    program._endpoints = list(plan.block_map.pservers)
    program._ps_endpoint = endpoint
    program._parameters_on_pservers = whereabouts


def _persistables(plan: Plan) -> dict[str, dict[str, Any]]:
    """The map's entries for tensors, by name."""
    entries = json.loads(plan.files["block_map.json"])["persistables"]
    return {entry["name"]: entry for entry in entries if "dtype" in entry}


def _whole(entry: dict[str, Any]) -> _Tensor:
    from paddle.fluid import core

    kind = core.VarDesc.VarType.LOD_TENSOR
    return _Tensor(entry["name"], tuple(entry["shape"]), entry["dtype"], kind)


def _on_pservers(plan: Plan) -> dict[str, list[_Piece]]:
    endpoints = plan.block_map.pservers
    served = {**plan.block_map.variables, **plan.block_map.frozen_tables}
    found: dict[str, list[_Piece]] = {}
    for name, entry in _persistables(plan).items():
        whole = _whole(entry)
        variable = served.get(entry.get("parameter", name))
        if variable is None:
            if "pserver" in entry:
                found[name] = [_Piece(whole, whole, endpoint=endpoints[entry["pserver"]])]
            continue
        elements = sum(block.size for block in variable.blocks)
        found[name] = []
        for index, block in enumerate(variable.blocks):
            # State is cut like its parameter, and named with the block's suffix.
            suffix = block.name[len(variable.name) :]
            shape = (whole.shape[0] * block.size // elements, *whole.shape[1:])
            part = _Tensor(name + suffix, shape, whole.dtype, whole.type)
            found[name].append(_Piece(whole, part, index, block.offset, endpoints[block.pserver]))
    return found


def _can_be_streamed(pieces: list[_Piece]) -> bool:
    """Fluid labels every file that it streams as float32, so a step counter must go another way."""
    return pieces[0].origin.dtype == "float32"


def _append_fetch(program: Any, pieces: list[_Piece]) -> None:
    """Adds ops that get a variable whole from its pservers, without waiting for a step."""
    block = program.global_block()
    origin = pieces[0].origin
    whole = block.create_var(
        name=origin.name, shape=origin.shape, dtype=origin.dtype, persistable=True
    )
    parts = [block.create_var(shape=piece.slice.shape, dtype=origin.dtype) for piece in pieces]
    where = {
        "epmap": [piece.endpoint for piece in pieces],
        "varnames": [piece.slice.name for piece in pieces],
        "with_barrier": False,
    }
    block.append_op(type="recv", inputs={"X": []}, outputs={"Out": parts}, attrs=where)
    block.append_op(type="concat", inputs={"X": parts}, outputs={"Out": [whole]})
