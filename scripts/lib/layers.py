"""Checks the includes of C++ files against scripts/layers.toml, and for cycles between folders.

Run it from the top of the checkout.
"""

import argparse
import graphlib
import itertools
import re
import sys
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

TABLE = Path("scripts/layers.toml")
INCLUDE = re.compile(r'\s*#\s*include\s*["<](.+?)[">]')


@dataclass(frozen=True)
class Include:
    source: Path
    line: int
    header: Path

    def __str__(self) -> str:
        return f"{self.source}:{self.line}: includes {self.header}"


def expand(pattern: str) -> list[str]:
    """Turns a/{b,c} into a/b and a/c."""
    stem, brace, names = pattern.removesuffix("}").partition("{")
    return [stem + name for name in names.split(",")] if brace else [pattern]


class Layers:
    def __init__(self, text: str) -> None:
        table = tomllib.loads(text)
        self._patterns = {
            row: [name for pattern in [row, *table["everyone"], *uses] for name in expand(pattern)]
            for row, uses in table["folders"].items()
        }

    def row_of(self, file: Path) -> str | None:
        return next((str(each) for each in file.parents if str(each) in self._patterns), None)

    def allows(self, user: str, used: str) -> bool:
        return any(
            fnmatchcase(used, pattern) or pattern == f"{used}/*" for pattern in self._patterns[user]
        )


def includes_of(source: Path) -> Iterator[Include]:
    """Those of the checkout's own headers, with generated ones counted as their schema's."""
    for number, line in enumerate(source.read_text().splitlines(), start=1):
        if match := INCLUDE.match(line):
            name = re.sub(r"\.pb\.h$", ".proto", match[1])
            places = (folder / name for folder in (source.parent, Path(), Path("include")))
            if header := next((place for place in places if place.is_file()), None):
                yield Include(source, number, header.resolve().relative_to(Path.cwd()))


def forbidden(includes: Iterable[Include], layers: Layers) -> Iterator[str]:
    for include in includes:
        user, used = layers.row_of(include.source), layers.row_of(include.header)
        if user is None or used is None:
            folder = (include.source if user is None else include.header).parent
            yield f"{include}, but {folder} has no row in {TABLE}; add one"
        elif not layers.allows(user, used):
            yield f"{include}, but {TABLE} does not let {user} use {used}"


def cycles(includes: Iterable[Include]) -> Iterator[str]:
    edges: dict[Path, dict[Path, Include]] = defaultdict(dict)
    for include in includes:
        if include.source.parent != include.header.parent:
            edges[include.source.parent].setdefault(include.header.parent, include)
    while True:
        try:
            graphlib.TopologicalSorter(edges).prepare()
            return
        except graphlib.CycleError as error:
            folders = error.args[1][::-1]
        steps = [edges[user].pop(used) for user, used in itertools.pairwise(folders)]
        yield "\n  ".join(
            [f"a cycle between folders: {' -> '.join(map(str, folders))}", *map(str, steps)]
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    includes = [include for file in parser.parse_args().files for include in includes_of(file)]
    faults = [*forbidden(includes, Layers(TABLE.read_text())), *cycles(includes)]
    for fault in faults:
        print(fault)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
