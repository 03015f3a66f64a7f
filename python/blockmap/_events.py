"""What blockmap's commands and its extension tell the script. base/event.h is the other side."""

from __future__ import annotations

import json
import os
from typing import NamedTuple


class Event(NamedTuple):
    kind: str
    role: str
    message: str
    unix_microseconds: int


def decode(line: bytes) -> Event | None:
    """None if the line is something else, such as a part of a stack trace."""
    try:
        fields = json.loads(line)
        return Event(*(fields[name] for name in Event._fields))
    except (ValueError, TypeError, KeyError):
        return None


def environment_for(standard_error: int) -> dict[str, str]:
    """Makes a command that gets this descriptor as standard error write its log as events."""
    file = os.fstat(standard_error)
    return {**os.environ, "BLOCKMAP_EVENTS": f"2:{file.st_dev}:{file.st_ino}"}
