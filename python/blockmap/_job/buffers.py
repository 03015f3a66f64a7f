"""Makes the other trainers' buffers follow trainer 0's, as DistributedDataParallel does.

Trainer 0 sends them along with any step before which one has changed. So a model whose buffers are
constants sends nothing, and no trainer waits for another when it evaluates.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._native import BroadcastTime, Client
from .point_format import MAX_BYTES
from .saved_state import Raw, raw_of, view_of

# A larger one is watched by its version and by a sample of its values, and sent only if it changes.
_MAX_SMALL_BYTES = 1 << 18
_SAMPLED_ELEMENTS = 4096

Place = tuple[Mapping[str, Any], str]
"""A module's dict and a key, since a script may replace the tensor."""


class Buffers(ABC):
    def __init__(self, places: Sequence[Place], client: Client, rank: int) -> None:
        self._places, self._client, self._is_sender = places, client, rank == 0
        self._small: NDArray[Any] | None = None
        self._small_sizes: list[tuple[int, int]] = []
        self._marks: dict[int, tuple[Any, ...]] = {}
        self._large_in_flux: set[int] = set()
        self._last: Mapping[str, Raw] | None = None  # Once trainer 0 has finished.
        if self._is_sender:
            self._have_changed()

    @abstractmethod
    def _size_of(self, tensor: Any) -> int:
        """In bytes, and 0 unless it is dense and has values."""

    @abstractmethod
    def _join(self, tensors: Sequence[Any]) -> NDArray[Any]:
        """A copy of all their bytes."""

    @abstractmethod
    def _mark_of(self, large: Any, samples: int) -> tuple[Any, ...]:
        """What changes with its values, and is quick to find."""

    @abstractmethod
    def _overwrite(self, tensors: Sequence[Any], parts: Sequence[NDArray[Any]]) -> None: ...

    @property
    def has_last(self) -> bool:
        return self._last is not None

    def take_over(self) -> None:
        """In place of a lost trainer, of which it is not known what it has sent."""
        self._small = np.empty((0, 0), "uint8")  # It equals nothing that is joined.
        # Any that its resume point can hold may have changed before that.
        self._large_in_flux = {i for i, (_, size) in self._tensors().items() if size <= MAX_BYTES}

    def __bool__(self) -> bool:
        return bool(self._places)

    def _tensors(self) -> dict[int, tuple[Any, int]]:
        """By the index of their places, with their sizes."""
        found = ((index, holder.get(key)) for index, (holder, key) in enumerate(self._places))
        return {i: (t, size) for i, t in found if t is not None and (size := self._size_of(t))}

    def _have_changed(self) -> bool:
        small, sizes, has_changed = [], [], False
        for index, (tensor, size) in self._tensors().items():
            if size <= _MAX_SMALL_BYTES:
                small.append(tensor)
                sizes.append((index, size))
                continue
            mark = self._mark_of(tensor, _SAMPLED_ELEMENTS)
            if self._small is not None and self._marks.get(index) != mark:
                self._large_in_flux.add(index)
                has_changed = True
            self._marks[index] = mark
        before, self._small_sizes = self._small, sizes
        self._small = self._join(small) if small else np.empty(0, "uint8")
        return has_changed or before is None or not np.array_equal(before, self._small)

    def _send(self, time: BroadcastTime) -> None:
        """The small ones as they were last looked at."""
        assert self._small is not None
        parts, sizes = [self._small], list(self._small_sizes)
        for index, (tensor, size) in self._tensors().items() if self._large_in_flux else ():
            if index in self._large_in_flux and size > _MAX_SMALL_BYTES:
                parts.append(self._join([tensor]))
                sizes.append((index, size))
        sent = {"buffers": raw_of(np.concatenate(parts)), "sizes": raw_of(np.array(sizes, "int64"))}
        if time is BroadcastTime.next_step_or_end:
            sent["is_last"] = raw_of(np.ones(1, "bool"))
        self._client.broadcast(sent, time)

    def before_step(self, *, is_idle: bool) -> None:
        """While trainer 0 has no batch, the others' buffers change and its own do not."""
        if self._is_sender and (self._have_changed() or is_idle):
            self._send(BroadcastTime.next_step)

    def before_leaving(self) -> None:
        if self._is_sender:
            self._have_changed()
            self._send(BroadcastTime.next_step_or_end)

    def take(self, received: Mapping[str, Raw] | None) -> None:
        if (received := received or self._last) is None:
            return
        if "is_last" in received:
            self._last = received
        own, data = self._tensors(), received["buffers"][2].copy()
        tensors, parts, end = [], [], 0
        for index, size in view_of(received["sizes"]).reshape(-1, 2).tolist():
            end += size
            # A cache may have another length on each trainer.
            if index in own and own[index][1] == size:
                tensors.append(own[index][0])
                parts.append(data[end - size : end])
        self._overwrite(tensors, parts)
