"""Which job this script is in, and how it wants that run."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from .. import _native
from .._errors import BadInput
from .other_launchers import Task, find_task

_PSERVER_VARIABLES = ("PADDLE_PSERVERS_IP_PORT_LIST", "PADDLE_PSERVER_IPS", "PADDLE_INIT_PSERVERS")


@dataclass(frozen=True)
class Settings:
    mode: Literal["sync", "async"] = "sync"
    checkpoints: Path | Literal[False] | None = None
    checkpoint_every: int | None = None
    pservers: int | None = None
    min_block_size: int | None = None
    connect_timeout: float = 300.0
    failure_timeout: float = 20.0
    profile: Path | None = None
    previous: Path | None = None
    continue_from: Path | None = None
    seed: int | None = None
    exact_resume: bool = True
    transit_dtype: Literal["bfloat16", "float16"] | None = None
    rename: tuple[tuple[str, str], ...] = ()
    leave_out: tuple[str, ...] = ()
    prometheus: int | str | None = None
    fresh_optimizers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Place:
    pservers: tuple[str, ...]
    """Empty if no launcher has started any."""
    trainers: int
    rank: int
    task: Task | None = None
    """Set if there are several trainers, and they start their own pservers."""


_settings = [Settings()]


def settings() -> Settings:
    return _settings[0]


def find_place() -> Place:
    if any(os.environ.get(name, "").strip() for name in _PSERVER_VARIABLES):
        pservers, trainers, rank = _native.find_place()
        return Place(tuple(pservers), trainers, rank)
    task = find_task()
    return Place((), 1, 0) if task is None else Place((), task.tasks, task.rank, task)


def _absolute(path: str | os.PathLike[str] | None) -> Path | None:
    return None if path is None else Path(path).absolute()


def check_timeouts(*times: float) -> None:
    if not all(0.001 <= time <= 7 * 24 * 3600 for time in times):
        raise BadInput("a timeout must be a number of seconds from 0.001 to 604800")


def configure(
    *,
    mode: Literal["sync", "async"] = "sync",
    checkpoints: str | os.PathLike[str] | Literal[False] | None = None,
    checkpoint_every: int | None = None,
    pservers: int | None = None,
    min_block_size: int | None = None,
    connect_timeout: float = 300,
    failure_timeout: float = 20,
    profile: str | os.PathLike[str] | None = None,
    previous: str | os.PathLike[str] | None = None,
    continue_from: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    exact_resume: bool = True,
    transit_dtype: Literal["bfloat16", "float16"] | None = None,
    rename: Mapping[str, str] | None = None,
    leave_out: str | Iterable[str] = (),
    prometheus: int | str | None = None,
    fresh_optimizers: str | Iterable[str] = (),
) -> None:
    """Sets up the job that the next optimizer starts or joins. Calling it is optional.

    `pservers`, `checkpoints`, `checkpoint_every`, `continue_from`, `rename`, `leave_out`, `seed`
    and `prometheus` are for a script that starts its own pservers: alone, or under torchrun, srun
    or mpirun. It starts one on each machine by default. Under `blockmap launch`, its flags of the
    same names count. A table that only the pservers hold is saved at the end, unless `checkpoints`
    is False. Without `exact_resume`, a job resumes even where it may repeat batches or leave some
    out. Times are seconds. With a `transit_dtype`, tables' rows and their gradients are rounded to
    it on their way. `fresh_optimizers` names the classes of optimizers on the trainers that start
    afresh when the job continues from a changed model, also under `blockmap launch`.
    """
    if mode not in ("sync", "async"):
        raise BadInput(f"mode must be 'sync' or 'async', not {mode!r}")
    if transit_dtype not in (None, "bfloat16", "float16"):
        raise BadInput(f"transit_dtype must be 'bfloat16' or 'float16', not {transit_dtype!r}")
    if checkpoint_every is not None and checkpoints in (None, False):
        raise BadInput("checkpoint_every needs a folder in checkpoints")
    if pservers is not None and not (isinstance(pservers, int) and 1 <= pservers <= 512):
        raise BadInput(f"pservers must be a count from 1 to 512, not {pservers!r}")
    check_timeouts(connect_timeout, failure_timeout)
    if seed is not None and not (isinstance(seed, int) and 0 <= seed < 2**63):
        raise BadInput(f"seed must be a whole number from 0 to 2^63 - 1, not {seed!r}")
    left_out = (leave_out,) if isinstance(leave_out, str) else tuple(leave_out)
    if not isinstance(rename, Mapping | None):
        raise BadInput(f"rename must be a dict from old names to new ones, not {rename!r}")
    if (rename or left_out) and continue_from is None:
        raise BadInput("rename and leave_out need continue_from")
    is_one = isinstance(fresh_optimizers, str) or not isinstance(fresh_optimizers, Iterable)
    fresh = (fresh_optimizers,) if is_one else tuple(fresh_optimizers)
    if not all(isinstance(each, str) for each in fresh):
        raise BadInput(f"fresh_optimizers must be names such as 'LBFGS', not {fresh_optimizers!r}")
    _settings[0] = Settings(
        mode,
        False if checkpoints is False else _absolute(checkpoints),
        checkpoint_every,
        pservers,
        min_block_size,
        float(connect_timeout),
        float(failure_timeout),
        _absolute(profile),
        _absolute(previous),
        _absolute(continue_from),
        seed,
        exact_resume,
        transit_dtype,
        tuple((rename or {}).items()),
        left_out,
        prometheus,
        tuple(map(str, fresh)),
    )


def rank() -> int:
    """This trainer's index, from 0."""
    return find_place().rank


def trainers() -> int:
    """How many trainers the job has. A script that runs alone is the only one."""
    return find_place().trainers
