"""Tells a job's gradients when a backward pass has ended."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from types import FrameType
from typing import Any

import torch

from .._job.previews import Gradient, Previews


def is_in_backward_pass() -> bool:
    """A hook sees the trainer's own gradients, as under DistributedDataParallel."""
    return bool(torch._C._current_graph_task_id() != -1)


def call_after_backward_pass(callback: Any) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


class WatchedGradient(Gradient):
    @abstractmethod
    def watch(self) -> bool:
        """From now on, the script's first look at it combines the trainers' gradients.

        False if the script can reach its values unseen, as through a flat buffer of its own.
        """

    @abstractmethod
    def stop_watching(self) -> None: ...


class TorchPreviews(Previews):
    gradients: dict[Any, WatchedGradient]  # type: ignore[assignment]
    _pass = -1
    may_be_ddps_memory = False

    def note_gradient(self) -> None:
        if (current := torch._C._current_graph_task_id()) != self._pass:
            self._pass = current
            call_after_backward_pass(self._watch_all)

    def count_collectives(self) -> int | None:
        distributed = torch.distributed
        if not (distributed.is_available() and distributed.is_initialized()):
            return None
        count = 0
        for group in list(distributed.distributed_c10d._world.pg_map):
            with contextlib.suppress(RuntimeError):  # MPI's groups do not count theirs.
                if group.size() == self._replica.place.trainers:
                    count += group._get_sequence_number_for_group()
        return count

    def is_backward_pass(self, frame: FrameType) -> bool:
        return frame.f_code in (torch.autograd.backward.__code__, torch.autograd.grad.__code__)

    def _watch_all(self) -> None:
        """Also those that this trainer's pass has not reached, since another's may have."""
        self.forget_spent_samples()
        self.are_uncombined = True
        with torch._C.DisableTorchFunctionSubclass():
            watched = [gradient.watch() for gradient in self.gradients.values()]
        if not (all(watched) or self.may_be_ddps_memory):
            self.look()
