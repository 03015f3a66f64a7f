"""Tells when a script's look at a gradient must combine the trainers' gradients first."""

from __future__ import annotations

import sys
import traceback
from abc import abstractmethod
from types import FrameType
from typing import Any

import numpy as np
import paddle

from .._job.held import have_same_bits
from .._job.previews import Gradient, Previews
from .._job.served import Pushed, Rows, Served

_MODULES_WITH_BACKWARD = (
    "paddle.base.dygraph.tensor_patch_methods",
    "paddle.autograd.backward_mode",
)


def _is_backward_pass(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__")
    return frame.f_code.co_name == "backward" and module in _MODULES_WITH_BACKWARD


def _is_in_backward_pass() -> bool:
    """Paddle does not tell, but it runs hooks on the thread that has called `backward`."""
    return any(_is_backward_pass(frame) for frame, _ in traceback.walk_stack(sys._getframe()))


def scaled(gradient: Pushed, factor: float) -> Pushed:
    if gradient is None or factor == 1:
        return gradient
    if isinstance(gradient, Rows):
        return Rows(gradient.ids, gradient.values * factor)
    return np.asarray(gradient * factor)


class PaddlePreviews(Previews):
    changes = 0
    """Counts the gradients that backward passes have changed.

    Any change outdates all, since another trainer's pass may have reached other parameters.
    """

    collectives = 0

    def count_collectives(self) -> int | None:
        return self.collectives if paddle.distributed.is_initialized() else None

    def is_backward_pass(self, frame: FrameType) -> bool:
        return _is_backward_pass(frame)

    def note_collective(self, group: Any) -> None:
        self.collectives += group.size() == self._replica.place.trainers

    def set_combined(self, gradient: WatchedGradient, is_so: bool) -> None:
        """Whether a look combines this one too."""
        gradient.previews = self if is_so else None
        if is_so:
            self.gradients[gradient.served] = gradient
        else:
            del self.gradients[gradient.served]

    def note_gradient(self) -> None:
        self.changes += 1
        self.are_uncombined = True
        self.forget_spent_samples()


class WatchedGradient(Gradient):
    previews: PaddlePreviews | None

    def __init__(self, served: Served) -> None:
        super().__init__(served)
        self._changes_seen = 0
        self._share = 1.0  # What this trainer must send of the gradient that the script sees.
        self._own: Pushed = None
        self._shown: Pushed = None

    @abstractmethod
    def _read(self) -> Pushed:
        """What the script sees now. Later edits leave the result alone."""

    @abstractmethod
    def _write(self, gradient: Pushed) -> None:
        """Gives the script a copy."""

    @abstractmethod
    def own_part(self) -> Pushed:
        """A dense one is in the client's buffer."""

    def seen(self) -> Pushed:
        """What the script would get, but without a look."""
        return self._read()

    def look(self) -> None:
        """A hook sees the trainer's own gradients."""
        previews = self.previews
        if previews and self._changes_seen != previews.changes and not _is_in_backward_pass():
            previews.look()

    def stop_watching(self) -> None:
        """Until the next backward pass."""
        if self.previews is not None:
            self._changes_seen = self.previews.changes

    def note_cleared(self) -> None:
        self._look = self._own = self._shown = None
        self._share = 1.0
        self.stop_watching()

    def _before_pass(self) -> None:
        """A backward pass must add to this trainer's part, and not to the combined gradient."""
        if self.previews is None or (self._look is None and self._share == 1):
            return
        self.previews.settle_before_more(self)
        if self._share != 1:
            self._write(scaled(self._read(), self._share))
        self._share = 1.0
        self.previews.note_gradient()

    def to_push(self) -> Pushed:
        self._own = self.own_part()
        return self._own

    def _show(self, combined: Pushed) -> None:
        self._write(combined)
        self._shown = self._read() if isinstance(combined, Rows) else combined
        self._share = 1.0
        self.stop_watching()

    def _is_edited(self) -> bool:
        now, shown = self._read(), self._shown
        if isinstance(now, Rows) and isinstance(shown, Rows):
            return not all(map(have_same_bits, now, shown))
        if isinstance(now, np.ndarray) and isinstance(shown, np.ndarray):
            return not have_same_bits(now, shown)
        return now is not shown

    def _is_zero(self) -> bool:
        now = self._read()
        return now is None or not (now.values if isinstance(now, Rows) else now).any()

    def _go_back_to_own(self) -> None:
        self._write(self._own)
        self._own = self._shown = None

    def _keep_combined(self, share: float) -> None:
        self._own, self._shown, self._share = None, None, share

    def release(self) -> None:
        self.note_cleared()
        self.previews = None
