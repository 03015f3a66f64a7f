"""Reads a click log in the Criteo layout: a label, 13 counts and 26 categories, between tabs."""

from __future__ import annotations

import gzip
import itertools
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

COUNTS, CATEGORIES = 13, 26
HELD_OUT_EVERY = 10
_MISSING = 1 << 32
# What each field must be. A number may end in .0, since pandas writes a column with gaps so.
_FIELDS = [
    ("a label, 0 or 1", r"[01](?:\.0+)?"),
    *[("an integer or nothing", r"(?:-?[0-9]{1,18}(?:\.0+)?)?")] * COUNTS,
    *[("8 hexadecimal digits or nothing", "(?:[0-9a-fA-F]{8})?")] * CATEGORIES,
]
_LINE = re.compile("\t".join(pattern for _, pattern in _FIELDS))

Line = tuple[int, str]
"""Its number and its text."""


class BadLog(Exception):
    pass


class Batch(NamedTuple):
    clicks: NDArray[Any]
    counts: NDArray[Any]
    """The logarithm of 1 more than each. One that is missing or negative counts as 0."""
    keys: NDArray[Any]
    """A category's number above its value, so that all can share a table."""


def _lines(path: Path, *, held_out: bool) -> Iterator[Line]:
    opener: Any = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            numbered = (line for line in enumerate(file, 1) if not line[1].isspace())
            for sample, (number, text) in enumerate(numbered, 1):
                if (sample % HELD_OUT_EVERY == 0) == held_out:
                    yield number, text.removesuffix("\n")
    except (OSError, EOFError, zlib.error) as error:
        raise BadLog(f"cannot read {path}: {error}") from None


def _fault(fields: Sequence[str]) -> str:
    if len(fields) != len(_FIELDS):
        return (
            f"expected {len(_FIELDS)} fields between tabs, and no header, but found {len(fields)}"
        )
    return next(
        f"field {n} is {field[:40]!r}, but must be {wanted}"
        for n, (field, (wanted, pattern)) in enumerate(zip(fields, _FIELDS, strict=True), 1)
        if not re.fullmatch(pattern, field)
    )


def _parse(path: Path, lines: Sequence[Line]) -> Batch:
    numbers, values = [], []
    for number, text in lines:
        fields = text.split("\t")
        if not _LINE.fullmatch(text):
            fields = [field.strip(' "') for field in fields]
            if not _LINE.fullmatch("\t".join(fields)):
                raise BadLog(f"{path}, line {number}: {_fault(fields)}")
        numbers.append([float(field or 0) for field in fields[: 1 + COUNTS]])
        values.append([int(field, 16) if field else _MISSING for field in fields[1 + COUNTS :]])
    table = np.array(numbers, "float32").reshape(-1, 1 + COUNTS)
    keys = np.array(values, "int64").reshape(-1, CATEGORIES) + (np.arange(CATEGORIES) << 33)
    return Batch(table[:, 0], np.log1p(table[:, 1:].clip(0)), keys)


def batches(
    path: Path, size: int, share: slice, *, held_out: bool = False, done: int = 0
) -> Iterator[Batch]:
    """That share, which may be empty, of each `size` samples after the first `done` batches."""
    lines = itertools.islice(_lines(path, held_out=held_out), done * size, None)
    while some := list(itertools.islice(lines, size)):
        yield _parse(path, some[share])
