"""Pservers that `blockmap launch` or the user has started, which serve a script's jobs in turn."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from collections import Counter
from pathlib import Path

from .. import _native
from .._errors import BadInput
from .place import Place, Settings

_closed_jobs: Counter[tuple[str, ...]] = Counter()  # By their pservers.
_resized: dict[tuple[str, ...], tuple[str, ...]] = {}  # The pservers that have taken their place.
_holds: list[_native.PserverHold] = []  # Trainer 0 has one between two jobs.


def endpoints(place: Place) -> tuple[str, ...]:
    return _resized.get(place.pservers, place.pservers)


def replicas(settings: Settings) -> int:
    """The launcher's --replicas."""
    text = os.environ.get("BLOCKMAP_REPLICAS", "").strip() or "1"
    if not text.isdecimal():
        raise BadInput(f"BLOCKMAP_REPLICAS must be a count, not {text!r}")
    if int(text) > 1 and settings.mode == "async":
        raise BadInput("--replicas is for sync mode, and the script configures mode='async'")
    return int(text)


def is_first_job(place: Place) -> bool:
    return _closed_jobs[place.pservers] == 0


def connect(plan: Path, place: Place, settings: Settings, seed: int | None) -> _native.Client:
    """`seed` counts if the pservers have none, and start from no checkpoint that has one."""
    job = _closed_jobs[place.pservers] + 1
    if job > 1 and os.environ.get("BLOCKMAP_PLAN"):
        raise BadInput(
            "pservers that are started with a plan serve only that job; to run several in turn, "
            "leave out the --plan of `blockmap launch`"
        )
    timeouts = settings.connect_timeout, settings.failure_timeout
    trace = os.environ.get("BLOCKMAP_TRACE", "")
    client = _native.Client(plan, place.rank, "", *timeouts, lambda: False, job, seed, trace)
    _holds.clear()
    return client


def keep_for_next_job(place: Place, pservers: tuple[str, ...]) -> None:
    """Call it before leaving a job that may not be the last. `pservers` are those in force."""
    _resized[place.pservers] = pservers
    _closed_jobs[place.pservers] += 1
    if place.rank == 0:
        # That a pserver does not stay matters only if another job comes, which then says so.
        with contextlib.suppress(BadInput):
            _holds.append(_native.PserverHold(pservers, _closed_jobs[place.pservers] + 1))


@atexit.register
def _release() -> None:
    # After an error the hold lapses, so that Kubernetes restarts the pservers too.
    if _holds and not hasattr(sys, "last_value"):
        _holds[0].release()
    _holds.clear()
