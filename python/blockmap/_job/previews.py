"""The combined gradient, for a script that looks at gradients before its step.

A backward pass leaves each trainer with gradients of its own. The first look at any of them sends
all as a preview, which the pservers answer with the combined ones. The script then works on those,
and the step sends what it has made of them. A loop that never looks sends no preview.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from types import FrameType, SimpleNamespace
from typing import TYPE_CHECKING, cast

from .._errors import BadInput
from .._native import Preview
from .deadlock import DeadlockBreaker
from .served import Pushed, Rows, Served, sort_pushes

if TYPE_CHECKING:
    from .replica import Replica


@dataclass(frozen=True)
class Look:
    """How a combined gradient came about."""

    is_by_all: bool
    """Whether every trainer has it. One that has not looked goes on with its own gradient."""
    is_weighted: bool
    """Whether the trainers had said how many samples they have."""
    share: float
    """What each trainer must send of it, for the pservers to arrive at it again."""


class Gradient(ABC):
    """One parameter's, as the script sees it."""

    def __init__(self, served: Served) -> None:
        self.served = served
        self.previews: Previews | None = None
        """None if there is nothing to combine, as in a job of one trainer."""
        self._look: Look | None = None  # While the trainer's own gradient is kept too.

    @abstractmethod
    def to_push(self) -> Pushed:
        """This trainer's part. A dense one must be in the client's buffer."""

    @abstractmethod
    def _show(self, combined: Pushed) -> None:
        """Puts a copy in the place of the trainer's own, and keeps both that and `combined`."""

    @abstractmethod
    def _is_edited(self) -> bool: ...

    @abstractmethod
    def _is_zero(self) -> bool: ...

    @abstractmethod
    def _go_back_to_own(self) -> None: ...

    @abstractmethod
    def _keep_combined(self, share: float) -> None: ...

    def show(self, combined: Pushed, look: Look) -> None:
        self._look = look
        self._show(combined)

    def settle(self, *, weights_may_follow: bool) -> bool:
        """Chooses between the two gradients. Returns whether an edit has lost the weights."""
        look, self._look = self._look, None
        if look is None:
            return False
        lacks_weights = weights_may_follow and not look.is_weighted
        if (lacks_weights or not look.is_by_all) and not self._is_edited():
            self._go_back_to_own()
            return False
        if not look.is_by_all and not self._is_zero():
            raise BadInput(
                f"this trainer has changed the gradient of {self.served.value.name!r}, which "
                "another has not looked at; make the same change on all trainers"
            )
        self._keep_combined(look.share)
        return lacks_weights and not self._is_zero()


class Previews(ABC):
    are_samples_spent = False
    """They hold for every optimizer that steps before the next pass."""

    def __init__(self, replica: Replica, gradients: Iterable[Gradient]) -> None:
        self._replica = replica
        self.gradients = {each.served: each for each in gradients}
        self._values = {each.index: each.value for each in replica.served}
        self.are_uncombined = False
        """Whether a backward pass has ended since the last preview or step."""
        self._has_stepped_a_part = False  # Of gradients that were uncombined.
        self._has_unweighted_edit = False
        self._deadlock_breaker = DeadlockBreaker(self, replica)

    @property
    def may_be_awaited(self) -> bool:
        """Another trainer may also look between the steps of two optimizers."""
        return self.are_uncombined or self._has_stepped_a_part

    def release(self) -> None:
        self._deadlock_breaker.stop()

    @abstractmethod
    def note_gradient(self) -> None:
        """From within a backward pass."""

    @abstractmethod
    def count_collectives(self) -> int | None:
        """Those of the framework, among all trainers, that this one has begun."""

    @abstractmethod
    def is_backward_pass(self, frame: FrameType) -> bool: ...

    def _take(
        self, pushed: Mapping[Served, Pushed], samples: int | None, *, is_final: bool
    ) -> tuple[Preview, dict[int, Pushed]]:
        replica, client = self._replica, self._replica.client
        if replica.saving.steps_to_replay:  # The others are past this step, which is not sent.
            alone = SimpleNamespace(trainers=1, askers=1, has_equal_samples=True)
            return cast("Preview", alone), {each.index: own for each, own in pushed.items()}
        pushes = sort_pushes({each: pushed.get(each) for each in replica.served if samples != 0})
        collectives = None if is_final else self.count_collectives()
        preview = client.take_preview(samples, is_final, *pushes, collectives=collectives)
        values = self._values
        combined: dict[int, Pushed] = {}
        for index in preview.dense:
            value = values[index]
            combined[index] = client.combined(index).view(value.dtype).reshape(value.shape)
        for index, ids, rows in preview.by_rows:
            value = values[index]
            shape = (len(ids) // 8, *value.shape[1:])
            combined[index] = Rows(ids.view("int64"), rows.view(value.dtype).reshape(shape))
        return preview, combined

    def _settle(self, served: Collection[Served], *, weights_may_follow: bool) -> None:
        for each in served:
            if (gradient := self.gradients.get(each)) is not None:
                self._has_unweighted_edit |= gradient.settle(weights_may_follow=weights_may_follow)

    def settle_before_more(self, gradient: Gradient) -> None:
        """A backward pass is adding to what the script may have looked at."""
        self._settle([gradient.served], weights_may_follow=True)

    def _show_all(self, samples: int | None, *, is_final: bool) -> Preview:
        self.are_uncombined = self._has_stepped_a_part = False
        pushed = {each: gradient.to_push() for each, gradient in self.gradients.items()}
        preview, combined = self._take(pushed, samples, is_final=is_final)
        share = 1.0 if self._replica.is_mean else 1 / max(preview.trainers, 1)
        look = Look(preview.askers == preview.trainers, samples is not None, share)
        for each, gradient in self.gradients.items():
            gradient.show(combined.get(each.index), look)
        return preview

    def look(self) -> None:
        self._settle(self.gradients, weights_may_follow=True)
        self._show_all(self._replica.samples, is_final=False)

    def combine_earlier(self, served: Served, pushed: Pushed) -> Pushed:
        """For a gradient that the script has kept from before a `zero_grad`."""
        return self._take({served: pushed}, self._replica.samples, is_final=False)[1].get(
            served.index
        )

    def _check_weights(self, preview: Preview) -> None:
        if not preview.has_equal_samples:
            raise BadInput(
                "the trainers have unequal samples, but the script changed their combined gradient "
                "before step() said how many; call optimizer.set_samples(n) before backward()"
            )

    def forget_spent_samples(self) -> None:
        if self.are_samples_spent:
            self._replica.samples, self.are_samples_spent = None, False

    def combine_for_step(self, samples: int | None) -> int:
        """For an optimizer on the trainers. Returns the rank whose result counts, or -1."""
        self._settle(self.gradients, weights_may_follow=samples is not None)
        preview = self._show_all(samples, is_final=True)
        is_checked, self._has_unweighted_edit = self._has_unweighted_edit, False
        if is_checked:
            self._check_weights(preview)
        return preview.first_asker

    def before_step(
        self, chosen: Collection[Served], samples: int | None, *, is_part: bool
    ) -> None:
        """`is_part` if the step leaves out some of the job's optimizers."""
        self._has_stepped_a_part = is_part and self.may_be_awaited
        self.are_uncombined = False
        self._settle(chosen, weights_may_follow=samples is not None)
        is_checked, self._has_unweighted_edit = self._has_unweighted_edit, False
        if is_checked and samples is not None:
            self._check_weights(self._take({}, samples, is_final=True)[0])
