"""What a job has kept of another model's checkpoint, as runtime/checkpoint/continued_job.h says."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from .._errors import BadInput
from .description import Value
from .saved_state import Raw

if TYPE_CHECKING:
    from .place import Settings

_ORIGINS = "blockmap.origins"


def _covers(rule: str, name: str) -> bool:
    return name == rule or name.startswith(f"{rule}.")


class Continuation:
    def __init__(self, origins: Mapping[str, tuple[str, int]]) -> None:
        self._origins = origins
        self.new_names = {saved: name for name, (saved, _) in origins.items()}
        """By the names in the checkpoint of what is kept."""

    @classmethod
    def of(cls, restored: Mapping[str, Raw]) -> Continuation | None:
        """None unless the job has continued from a model that differs."""
        return cls(json.loads(restored[_ORIGINS][2].tobytes())) if _ORIGINS in restored else None

    def kept_elements(self, name: str) -> int:
        return self._origins[name][1] if name in self._origins else 0

    def is_kept_whole(self, value: Value) -> bool:
        return self.kept_elements(value.name) == math.prod(value.shape)

    def new_name_of_module(self, saved: str) -> str:
        """Judging by its tensors. One that has none keeps its name."""
        for old, new in self.new_names.items():
            if saved and _covers(saved, old):
                return new.removesuffix(old.removeprefix(saved))
        return saved

    def check_follows(self, settings: Settings) -> None:
        """A launcher's flags count, and must not leave out what the script has asked for."""
        pairs = self.new_names.items()
        for old, new in settings.rename:
            if not any(_covers(old, saved) and _covers(new, name) for saved, name in pairs):
                raise BadInput(f"the script renames {old!r}; give `blockmap launch` --rename too")
        for old in settings.leave_out:
            if any(_covers(old, saved) and saved == name for saved, name in pairs):
                raise BadInput(
                    f"the script leaves {old!r} out; give `blockmap launch` --leave-out too"
                )
