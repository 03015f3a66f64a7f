"""The words of a text as numbers, with no Python step for each word."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

# No number is longer, and so many spaces on each side let a word be read at a fixed width.
_MARGIN = 64
_EACH_BYTE = 0x0101010101010101
_LAST_BYTES = np.array([2**64 - 2 ** (64 - 8 * count) for count in range(9)], "uint64")
_IS_IN_A_FLOAT = np.isin(np.arange(256), list(b"0123456789+-.eE "))


def _eight_digits(text: NDArray[Any], counts: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """What the last `counts` bytes of each uint64 spell, and whether those are all digits."""
    digits = (text ^ np.uint64(0x30 * _EACH_BYTE)) & _LAST_BYTES[np.minimum(counts, 8)]
    over_nine = (digits | (digits + np.uint64(0x76 * _EACH_BYTE))) & np.uint64(0x80 * _EACH_BYTE)
    # Neighbours join into numbers of two digits, then of four, then of eight.
    for width, mask in ((1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0xFFFFFFFF)):
        digits = (digits * np.uint64(10**width) + (digits >> np.uint64(8 * width))) & np.uint64(
            mask
        )
    return digits, over_nine == 0


def _float_or_nan(word: bytes) -> float:
    try:
        return float(word)
    except ValueError:
        return math.nan


class Words:
    def __init__(self, text: bytes) -> None:
        self._text = text
        self._padded = np.frombuffer(b"".join([b" " * _MARGIN, text, b" " * _MARGIN]), "uint8")
        self._bytes = self._padded[_MARGIN:]
        around = self._padded[_MARGIN - 1 :]
        is_space = (around == ord(" ")) | ((around >= ord("\t")) & (around <= ord("\r")))
        edges = np.flatnonzero(is_space[1:] != is_space[:-1])
        self.starts, self._ends = edges[::2].copy(), edges[1::2].copy()
        self.integers, self.is_integer = self._as_integers()
        """From -2^63 to 2^64 - 1, as the int64 with the same bits."""

    def _as_integers(self) -> tuple[NDArray[Any], NDArray[Any]]:
        eights: NDArray[Any] = np.ndarray(len(self._padded) - 7, "<u8", self._padded, strides=1)
        is_negative = self._bytes[self.starts] == ord("-")
        lengths, ends = self._ends - self.starts - is_negative, self._ends + _MARGIN
        values, is_valid = _eight_digits(eights[ends - 8], lengths)
        is_valid &= (lengths > 0) & (lengths <= 24)
        for done in (8, 16):
            longer = np.flatnonzero(lengths > done)
            more, are_digits = _eight_digits(
                eights[ends[longer] - done - 8], lengths[longer] - done
            )
            low = values[longer]
            values[longer] = low + more * np.uint64(10**done)
            is_valid[longer] &= are_digits & (more <= ~low // np.uint64(10**done))
        is_valid &= ~is_negative | (values <= np.uint64(2**63))
        np.negative(values, out=values, where=is_negative)
        return values.view("int64"), is_valid

    def lines(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """For each line that has words, its first word and the one after its last."""
        breaks = np.searchsorted(self.starts, np.flatnonzero(self._bytes == ord("\n")))
        bounds = np.unique(np.concatenate([[0], breaks, [len(self.starts)]]))
        return bounds[:-1].copy(), bounds[1:]

    def text(self, place: int) -> str:
        """For a message."""
        return self._text[self.starts[place] : self._ends[place]][:40].decode(errors="replace")

    def floats(self, places: NDArray[Any]) -> NDArray[Any]:
        """Those words as float32. One that is no such number gives a value that is not finite."""
        starts = self.starts[places]
        lengths = self._ends[places] - starts
        width = min(int(lengths.max(initial=1)), _MARGIN)
        letters = sliding_window_view(self._bytes, width)[starts]
        letters[np.arange(width) >= lengths[:, None]] = ord(" ")
        letters[~_IS_IN_A_FLOAT[letters]] = letters[lengths > width] = ord("?")
        spelled = letters.view(f"S{width}").reshape(-1)
        try:
            values: NDArray[Any] = spelled.astype("float64")
        except ValueError:
            values = np.array([_float_or_nan(word) for word in spelled])
        with np.errstate(over="ignore"):
            return values.astype("float32")
