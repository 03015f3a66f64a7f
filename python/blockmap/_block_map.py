"""The block map as Python values. docs/block-map.md describes the file that they come from."""

from __future__ import annotations

import html
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

# A notebook stalls on a table much longer than this.
_MOST_ROWS_SHOWN = 500


@dataclass(frozen=True)
class Block:
    """Whole rows of a variable, as a range of its flattened elements."""

    name: str
    offset: int
    size: int
    pserver: int
    """The first owner, as an index into `BlockMap.pservers`."""
    replicas: tuple[int, ...] = ()
    """The other owners, in the order in which they would take over."""


@dataclass(frozen=True)
class Variable:
    """A parameter or a frozen table that pservers serve."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    blocks: tuple[Block, ...]
    """In order of offset. They tile the variable."""
    push_rows: bool
    """Only the touched rows of the gradient travel."""
    pull_rows: bool
    """Trainers fetch the rows that they look up, and never hold it all."""
    hashed: bool = False
    """Its ids are any 64-bit keys, and the rows of its shape are virtual shards."""
    trainer_update_reason: str = ""
    """Why the trainers run its optimizer, if the pservers do not."""


@dataclass(frozen=True, repr=False)
class BlockMap:
    """Which pserver owns which part of which variable. `str` gives it as a table."""

    fingerprint: str
    pservers: tuple[str, ...]
    trainers: int
    variables: Mapping[str, Variable]
    """The parameters that are updated, by name."""
    frozen_tables: Mapping[str, Variable]
    """The tables that are served and never updated, by name."""
    warnings: tuple[str, ...]
    _table: str = field(compare=False)
    replicas: int = 1
    """How many owners each block has."""

    def __str__(self) -> str:
        return self._table

    def __repr__(self) -> str:
        return f"<{self._summary()}>"

    def _repr_html_(self) -> str:
        blocks = self._blocks()
        header = ("variable", "type", "shape", "offset", "size", "pserver", "endpoint")
        rows = [
            (
                variable.name,
                variable.dtype,
                list(variable.shape),
                block.offset,
                block.size,
                "+".join(map(str, (block.pserver, *block.replicas))),
                self.pservers[block.pserver],
            )
            for variable, block in blocks[:_MOST_ROWS_SHOWN]
        ]
        notes = [f"Warning: {warning}" for warning in self.warnings]
        if len(rows) < len(blocks):
            notes.insert(0, f"These are the first {len(rows)} blocks; print() shows all.")
        return (
            f"<table>{_elements('caption', [self._summary()])}"
            f"<thead><tr>{_elements('th', header)}</tr></thead><tbody>"
            + "".join(f"<tr>{_elements('td', row)}</tr>" for row in rows)
            + f"</tbody></table>{_elements('p', notes)}"
        )

    def _blocks(self) -> list[tuple[Variable, Block]]:
        served = [*self.variables.values(), *self.frozen_tables.values()]
        return [(variable, block) for variable in served for block in variable.blocks]

    def _summary(self) -> str:
        variables = _counted(len(self.variables) + len(self.frozen_tables), "variable")
        blocks = _counted(len(self._blocks()), "block")
        pservers = _counted(len(self.pservers), "pserver")
        return f"Block map {self.fingerprint}: {variables} in {blocks} on {pservers}"


def parse_block_map(document: Mapping[str, Any], table: str) -> BlockMap:
    """From the block_map.json and block_map.txt that the command has just written and verified."""
    return BlockMap(
        fingerprint=document["fingerprint"],
        pservers=tuple(document["pservers"]),
        trainers=document["trainers"],
        variables={each["name"]: _variable(each) for each in document["variables"]},
        frozen_tables={each["name"]: _variable(each) for each in document["frozen_tables"]},
        warnings=tuple(document["warnings"]),
        _table=table,
        replicas=document["replicas"],
    )


def _variable(entry: Mapping[str, Any]) -> Variable:
    return Variable(
        name=entry["name"],
        shape=tuple(entry["shape"]),
        dtype=entry["dtype"],
        blocks=tuple(map(_block, entry["blocks"])),
        push_rows=entry.get("push_rows", False),
        pull_rows=entry.get("pull_rows", False),
        hashed=entry.get("hashed", False),
        trainer_update_reason=entry.get("trainer_update_reason", ""),
    )


def _block(entry: Mapping[str, Any]) -> Block:
    replicas = tuple(entry["replicas"])
    return Block(entry["name"], entry["offset"], entry["size"], entry["pserver"], replicas)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _elements(tag: str, texts: Iterable[object]) -> str:
    return "".join(f"<{tag}>{html.escape(str(text))}</{tag}>" for text in texts)
