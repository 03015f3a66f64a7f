"""What a script can ask of its job, whatever its framework."""

from __future__ import annotations

from typing import Any

from .._plan import Plan
from .session import Session


class Member:
    _replica: Session

    @property
    def plan(self) -> Plan:
        """The job's. Its block map follows a resize, while its files are those of the start."""
        return self._replica.plan_in_force()

    @property
    def steps(self) -> int:
        """How many this trainer has taken, those before a restart included."""
        self._replica.saving.progress.note_read_of_steps()
        return self._replica.saving.steps

    def resume(self, **state: Any) -> dict[str, Any]:
        """Returns a dict that checkpoints hold from now on: `state`, or what was saved of it.

        Keep the loop's counters there. A DataLoader, a random generator and anything with a
        `state_dict`, such as a scheduler, are restored in place. So are the rates and the global
        random generators, so call it just before the loop.
        """
        return self._replica.resume(state)

    def save_checkpoint(self) -> None:
        """Returns once the job is saved as it is now. All trainers must call it."""
        self._replica.save_checkpoint()

    def close(self) -> None:
        """Waits for the other trainers, and leaves the model with the job's last values.

        A script that ends without an error does so by itself.
        """
        self._replica.close()
