"""A script's rank under a launcher that starts no pservers, such as torchrun, srun or mpirun."""

from __future__ import annotations

import os
import re
import sys
from typing import NamedTuple

from .. import _native
from .._errors import BadInput

_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1")


class Task(NamedTuple):
    rank: int
    tasks: int
    job: str
    """The same in all tasks, and in no other job that runs at the same time."""
    is_on_one_machine: bool
    """False also if the launcher does not say."""


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()


def _number(name: str, least: int, most: int) -> int:
    if not (_text(name).isdecimal() and least <= int(_text(name)) <= most):
        raise BadInput(f"{name}={_text(name)!r} is not a whole number from {least} to {most}")
    return int(_text(name))


def _named_by(names: tuple[str, ...], rank: int, tasks: int, local_size: str) -> Task | None:
    if tasks > 1 and not any(map(_text, names)):
        return None
    job = [*map(_text, names)]
    # Jobs on other machines may have the same loopback address and port, and share our folder.
    if is_loopback := "MASTER_ADDR" in names and _LOOPBACK.fullmatch(_text("MASTER_ADDR")):
        job.append(_native.machine_identity())
    return Task(rank, tasks, repr(job), bool(is_loopback) or _text(local_size) == str(tasks))


def _in_variables(rank: str, size: str, local_size: str, names: tuple[str, ...]) -> Task | None:
    if not (_text(rank) and _text(size)):
        return None
    tasks = _number(size, 1, 2**31)
    return _named_by(names, _number(rank, 0, tasks - 1), tasks, local_size)


# Not the count of restarts, on which torchrun's nodes may disagree.
_TORCH_JOB = ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT")
_PADDLE_JOB = ("PADDLE_TRAINER_ENDPOINTS", "PADDLE_MASTER")


def _under_torchrun() -> Task | None:
    return _in_variables("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", _TORCH_JOB)


def _under_paddle() -> Task | None:
    return _in_variables(
        "PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "PADDLE_LOCAL_SIZE", _PADDLE_JOB
    )


def _process_group() -> tuple[int, int]:
    """This process's rank in PyTorch's, and its size."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return 0, 1
    return distributed.get_rank(), distributed.get_world_size()


def _in_process_group() -> Task | None:
    """`torch.multiprocessing.spawn` and Lightning's own launcher set no RANK."""
    rank, tasks = _process_group()
    return _named_by(_TORCH_JOB, rank, tasks, "LOCAL_WORLD_SIZE") if tasks > 1 else None


def _under_engine() -> Task | None:
    found = _native.find_engine_task()
    return None if found is None else Task(*found)


def find_task() -> Task | None:
    """None for a script that runs alone."""
    # The innermost launcher counts: srun may start a torchrun on each node.
    task = _under_torchrun() or _under_paddle() or _in_process_group()
    # An engine's task may have spawned several processes, which all inherit its rank.
    if task is None and (found := _under_engine()) and _process_group()[1] in (1, found.tasks):
        task = found
    if task is not None and task.tasks > 1:
        return task
    sizes = {name: _text(name) for name in ("WORLD_SIZE", "PADDLE_TRAINERS_NUM")}
    if _process_group()[1] > 1:
        sizes["the process group's size"] = str(_process_group()[1])
    for name, size in sizes.items():
        if size not in ("", "1"):
            raise BadInput(
                f"{name} is {size}, but nothing tells this process its rank and its job, so each "
                "would train alone; start the script with torchrun or `blockmap launch`"
            )
    return None
