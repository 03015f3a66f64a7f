"""What a job has kept of another model's checkpoint, as runtime/checkpoint/continued_job.h says."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from .._errors import BadInput
from .._events import Event
from .._log import log
from .description import Value
from .place import Settings, settings
from .reordering import CannotCarryError
from .saved_state import Raw

_ORIGINS = "blockmap.origins"


def _covers(rule: str, name: str) -> bool:
    return name == rule or name.startswith(f"{rule}.")


class Continuation:
    def __init__(self, record: Mapping[str, Any]) -> None:
        self._origins: Mapping[str, tuple[str, int]] = record["origins"]
        self._rules: dict[str, str | None] = dict.fromkeys(record["left_out"])
        self._rules.update(each.split("=", 1) for each in record["renames"])
        self._lines: list[str] = record["log"]
        self.new_names = {saved: name for name, (saved, _) in self._origins.items()}
        """By the names in the checkpoint of what is kept."""

    @classmethod
    def of(cls, restored: Mapping[str, Raw]) -> Continuation | None:
        """None unless the job has continued from a model that differs."""
        return cls(json.loads(restored[_ORIGINS][2].tobytes())) if _ORIGINS in restored else None

    def kept_elements(self, name: str) -> int:
        return self._origins[name][1] if name in self._origins else 0

    def is_kept_whole(self, value: Value) -> bool:
        return self.kept_elements(value.name) == math.prod(value.shape)

    def by_new_names(self, of_modules: Mapping[str, Any]) -> dict[str, Any]:
        """Without those that are left out. One that is renamed displaces one that has that name."""
        stayed, renamed = {}, {}
        for saved, value in of_modules.items():
            rule = max((each for each in self._rules if _covers(each, saved)), key=len, default="")
            if not rule:
                stayed[saved] = value
            elif (new := self._rules[rule]) is not None:
                renamed[new + saved.removeprefix(rule)] = value
        return stayed | renamed

    def check_follows(self, wanted: Settings) -> None:
        """A launcher's flags count, and must not leave out what the script has asked for."""
        for old, new in (*wanted.rename, *((each, None) for each in wanted.leave_out)):
            if self._rules.get(old, "") != new:
                flag = f"--leave-out {old}" if new is None else f"--rename {old}={new}"
                raise BadInput(f"the script wants {flag[2:]}; give `blockmap launch` {flag} too")

    def log_changes(self) -> None:
        """Pserver 0 logs them too, but `launch` shows only trainer 0's output."""
        for line in self._lines:
            log(Event("notice", "trainer 0", line, time.time_ns() // 1000))


def carried_or_refused(optimizer: object, carry: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The state for an optimizer on the trainers. Empty if the script wants it to start afresh."""
    kind = type(optimizer).__name__
    if kind in settings().fresh_optimizers:
        return {}
    try:
        return carry()
    except CannotCarryError as error:
        raise BadInput(
            f"the state of {kind} cannot follow the changes of the model: {error}; to keep the "
            f"weights and start {kind} afresh, call blockmap.configure(fresh_optimizers=[{kind!r}])"
        ) from error.__cause__
