"""Which job this script is in, and how it wants that run."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from .. import _native
from .._errors import BadInput

_PSERVER_VARIABLES = ("PADDLE_PSERVERS_IP_PORT_LIST", "PADDLE_PSERVER_IPS", "PADDLE_INIT_PSERVERS")


@dataclass(frozen=True)
class Settings:
    mode: Literal["sync", "async"] = "sync"
    checkpoints: Path | None = None
    checkpoint_every: int | None = None
    pservers: int = 1
    min_block_size: int | None = None
    connect_timeout: float = 300.0
    failure_timeout: float = 20.0
    profile: Path | None = None
    previous: Path | None = None


@dataclass(frozen=True)
class Place:
    pservers: tuple[str, ...]
    """Empty if no launcher has started any."""
    trainers: int
    rank: int


_settings = [Settings()]


def settings() -> Settings:
    return _settings[0]


def find_place() -> Place:
    if any(os.environ.get(name, "").strip() for name in _PSERVER_VARIABLES):
        pservers, trainers, rank = _native.find_place()
        return Place(tuple(pservers), trainers, rank)
    for name in ("WORLD_SIZE", "PADDLE_TRAINERS_NUM", "OMPI_COMM_WORLD_SIZE"):
        if os.environ.get(name, "").strip() not in ("", "1"):
            raise BadInput(
                f"{name} is {os.environ[name]!r}, but no pservers are named, so each process "
                "would train alone; start the script with `blockmap launch`"
            )
    return Place((), 1, 0)


def _absolute(path: str | os.PathLike[str] | None) -> Path | None:
    return None if path is None else Path(path).absolute()


def configure(
    *,
    mode: Literal["sync", "async"] = "sync",
    checkpoints: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    pservers: int = 1,
    min_block_size: int | None = None,
    connect_timeout: float = 300,
    failure_timeout: float = 20,
    profile: str | os.PathLike[str] | None = None,
    previous: str | os.PathLike[str] | None = None,
) -> None:
    """Sets up the job that the next optimizer starts or joins. Calling it is optional.

    `pservers`, `checkpoints` and `checkpoint_every` are for a script that runs alone, which resumes
    from that folder. Under `blockmap launch`, its flags of the same names count. Times are seconds.
    """
    if mode not in ("sync", "async"):
        raise BadInput(f"mode must be 'sync' or 'async', not {mode!r}")
    if checkpoint_every is not None and checkpoints is None:
        raise BadInput("checkpoint_every needs a folder in checkpoints")
    if not isinstance(pservers, int) or not 1 <= pservers <= 512:
        raise BadInput(f"pservers must be a count from 1 to 512, not {pservers!r}")
    if not all(0.001 <= time <= 7 * 24 * 3600 for time in (connect_timeout, failure_timeout)):
        raise BadInput("a timeout must be a number of seconds from 0.001 to 604800")
    _settings[0] = Settings(
        mode,
        _absolute(checkpoints),
        checkpoint_every,
        pservers,
        min_block_size,
        float(connect_timeout),
        float(failure_timeout),
        _absolute(profile),
        _absolute(previous),
    )


def rank() -> int:
    """This trainer's index, from 0."""
    return find_place().rank


def trainers() -> int:
    """How many trainers the job has. A script that runs alone is the only one."""
    return find_place().trainers
