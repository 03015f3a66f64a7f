"""Paddle's MultiSlot text files, as batches. docs/fleet.md has the format."""

from __future__ import annotations

import codecs
import gzip
import os
import stat
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._errors import BadInput
from ._job.place import find_place
from ._words import Words

__all__ = ["Ragged", "read"]

_PIECE_BYTES = 1 << 19
_MOST_LINE_BYTES = 1 << 26
_TYPES = ("int64", "float32")


class Ragged(NamedTuple):
    """A slot whose length varies: all samples' values, and where each sample's begin."""

    values: NDArray[Any]
    offsets: NDArray[Any]


class _Column(NamedTuple):
    values: NDArray[Any]
    counts: NDArray[Any]


@dataclass(frozen=True)
class _Slot:
    name: str
    dtype: str | None
    count: int | None = None


@dataclass(frozen=True)
class _Range:
    """The lines that begin in these bytes. Without an end, the whole of a compressed file."""

    path: Path
    start: int = 0
    end: int | None = None


class _BadLine(Exception):
    def __init__(self, byte: int, cause: str) -> None:
        self.byte, self.cause = byte, cause


def _slot(name: str, kind: Any) -> _Slot:
    if kind is None or kind in _TYPES:
        return _Slot(name, kind)
    is_pair = isinstance(kind, tuple | list) and len(kind) == 2
    if is_pair and kind[0] in _TYPES and isinstance(kind[1], int) and kind[1] > 0:
        return _Slot(name, *kind)
    raise BadInput(
        f"the slot {name!r} is {kind!r}; make it 'int64' or 'float32', a pair of such a type and "
        "a count, or None"
    )


def _size(path: Path) -> int:
    try:
        status = path.stat()
    except OSError as error:
        raise BadInput(f"cannot read {str(path)!r}: {error.strerror}") from None
    if not stat.S_ISREG(status.st_mode):
        raise BadInput(f"{str(path)!r} is no regular file, so it cannot be shared out")
    return status.st_size


def _ranges(paths: Sequence[Path], index: int, count: int) -> list[_Range]:
    sizes = [_size(path) for path in paths]
    if not any(sizes):
        raise BadInput(f"{str(paths[0])!r} is empty, and no other file has a sample")
    start, end = (sum(sizes) * each // count for each in (index, index + 1))
    ranges = []
    for path, size in zip(paths, sizes, strict=True):
        if path.suffix == ".gz":
            if start <= size // 2 < end:
                ranges.append(_Range(path))
        elif max(start, 0) < min(end, size):
            ranges.append(_Range(path, max(start, 0), min(end, size)))
        start, end = start - size, end - size
    return ranges


def _column(words: Words, slot: _Slot, at: NDArray[Any], ends: NDArray[Any]) -> _Column:
    """`at` has each line's next word and is moved past the slot. `ends` are past the last."""

    def check(is_bad: NDArray[Any], places: NDArray[Any], cause: str) -> None:
        if is_bad.any():
            place = int(places[is_bad.argmax()])
            cause = cause.format(slot=slot.name, word=words.text(place), count=slot.count)
            raise _BadLine(words.starts[place], cause)

    check(at == ends, at - 1, "it ends before the slot {slot!r}")
    counts = words.integers[at]
    check(~words.is_integer[at] | (counts < 0), at, "the slot {slot!r} has {word!r} for a count")
    if slot.count is not None:
        check(counts != slot.count, at, "the slot {slot!r} has the count {word}, not {count}")
    check(counts >= ends - at, at, "it ends inside the slot {slot!r}, whose count is {word}")
    places = np.arange(counts.sum()) + np.repeat(at + 1 - (counts.cumsum() - counts), counts)
    at += 1 + counts
    if slot.dtype == "int64":
        check(~words.is_integer[places], places, "{word!r} in {slot!r} is no 64-bit integer")
        return _Column(words.integers[places], counts)
    if slot.dtype == "float32":
        values = words.floats(places)
        check(~np.isfinite(values), places, "{word!r} in {slot!r} is no finite float32")
        return _Column(values, counts)
    return _Column(places, counts)


def _parse(text: bytes, slots: Sequence[_Slot]) -> list[_Column]:
    words = Words(text)
    at, ends = words.lines()
    columns = [_column(words, slot, at, ends) for slot in slots]
    if len(extra := at[at != ends]):
        cause = f"it goes on after the last slot, {slots[-1].name!r}, with {words.text(extra[0])!r}"
        raise _BadLine(words.starts[extra[0]], cause)
    return [column for column, slot in zip(columns, slots, strict=True) if slot.dtype]


def _rest_of_line(file: IO[bytes]) -> bytes:
    rest = file.readline(_MOST_LINE_BYTES)
    if len(rest) == _MOST_LINE_BYTES:
        raise _BadLine(0, f"it is longer than {_MOST_LINE_BYTES >> 20} MiB")
    return rest


def _line_number(file: IO[bytes], byte: int) -> int:
    file.seek(0)
    pieces = (file.read(min(_PIECE_BYTES, byte - at)) for at in range(0, byte, _PIECE_BYTES))
    return 1 + sum(piece.count(b"\n") for piece in pieces)


def _pieces(file: IO[bytes], part: _Range, slots: Sequence[_Slot]) -> Iterator[list[_Column]]:
    position = part.start
    try:
        if part.start:
            file.seek(part.start - 1)
            _rest_of_line(file)
        while True:
            position = file.tell()
            left = _PIECE_BYTES if part.end is None else max(part.end - position, 0)
            text = file.read(min(left, _PIECE_BYTES))
            if not text:
                return
            if not text.endswith(b"\n"):
                text += _rest_of_line(file)
            if position == 0 and text.startswith(codecs.BOM_UTF8):
                position = len(codecs.BOM_UTF8)
                text = text[position:]
            yield _parse(text, slots)
    except _BadLine as bad:
        line = _line_number(file, position + int(bad.byte))
        raise BadInput(f"{str(part.path)!r}, line {line}: {bad.cause}") from None


def _read_range(part: _Range, slots: Sequence[_Slot]) -> Iterator[list[_Column]]:
    opener: Any = gzip.open if part.end is None else open
    try:
        with opener(part.path, "rb") as file:
            yield from _pieces(file, part, slots)
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"cannot read {str(part.path)!r}: {error}") from None


def _regrouped(pieces: Iterable[list[_Column]], size: int) -> Iterator[list[_Column]]:
    """In batches of `size` samples, and a last one of the rest."""

    def joined(held: list[list[_Column]]) -> list[_Column]:
        return [
            _Column(*map(np.concatenate, zip(*parts, strict=True)))
            for parts in zip(*held, strict=True)
        ]

    held, samples = [], 0
    for piece in pieces:
        held.append(piece)
        samples += len(piece[0].counts)
        if samples < size:
            continue
        columns = joined(held)
        bounds = [np.append(0, column.counts.cumsum()) for column in columns]
        for first in range(0, samples + 1, size):
            end = min(first + size, samples)
            batch = [
                _Column(values[starts[first] : starts[end]], counts[first:end])
                for (values, counts), starts in zip(columns, bounds, strict=True)
            ]
            if end - first == size:
                yield batch
        held, samples = [batch], samples % size
    if samples:
        yield joined(held)


def _batch(slots: Sequence[_Slot], columns: Sequence[_Column]) -> dict[str, Any]:
    return {
        slot.name: values.reshape(-1, slot.count)
        if slot.count
        else Ragged(values, counts.cumsum() - counts)
        for slot, (values, counts) in zip(slots, columns, strict=True)
    }


def read(
    files: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    slots: Mapping[str, Any],
    batch_size: int,
    *,
    share: tuple[int, int] | None = None,
) -> Iterator[dict[str, Any]]:
    """One pass over this trainer's share of the files, which all trainers list in one order.

    `slots` has every slot of a line, in order. "int64" or "float32" gives a `Ragged`, a pair such
    as ("float32", 13) an array [samples, 13], and None nothing. `share` is an index and a count,
    by default the rank and the number of trainers.
    """
    described = [_slot(name, kind) for name, kind in slots.items()]
    wanted = [slot for slot in described if slot.dtype]
    if not wanted:
        raise BadInput("at least one slot needs a type")
    if batch_size < 1:
        raise BadInput(f"batch_size must be at least 1, not {batch_size}")
    index, count = share or ((place := find_place()).rank, place.trainers)
    if not 0 <= index < count:
        raise BadInput(f"share must be an index from 0 and a greater count, not {share!r}")
    paths = [Path(files)] if isinstance(files, str | os.PathLike) else list(map(Path, files))
    if not paths:
        raise BadInput("the list of files is empty")
    ranges = _ranges(paths, index, count)
    pieces = (piece for part in ranges for piece in _read_range(part, described))
    return (_batch(wanted, columns) for columns in _regrouped(pieces, batch_size))
