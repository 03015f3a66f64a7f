"""Where a script's own pservers load from, and where they save."""

from __future__ import annotations

import contextlib
import fcntl
import secrets
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from .._errors import BadInput
from .place import Settings


@dataclass(frozen=True)
class OwnCheckpoints:
    folder: Path | None = None
    continue_from: Path | None = None
    is_default: bool = False
    """The folder is one that we chose, and is kept only if the job trains."""
    is_read_only: bool = False
    """The script has named one checkpoint, to which nothing can be added."""

    def flags(self) -> list[str]:
        named = {"checkpoints": self.folder, "continue-from": self.continue_from}
        flags = [f"--{name}={value}" for name, value in named.items() if value is not None]
        if self.is_default or self.is_read_only:
            flags.append("--only-if-trained")
        if self.is_default and self.continue_from is None:
            flags.append("--only-for-tables")
        return flags if self.folder is None else [*flags, "--resume"]

    def remove_if_unused(self) -> None:
        if self.is_default and self.folder is not None:
            with contextlib.suppress(OSError):
                (self.folder / ".lock").unlink(missing_ok=True)
                self.folder.rmdir()
                self.folder.parent.rmdir()


# How many jobs of this script have used each folder.
_uses: Counter[Path] = Counter()


def _folder_of_next_job(folder: Path) -> Path:
    """As runtime/job/job_folders.h names it. A restarted script so finds each job's checkpoints."""
    _uses[folder] += 1
    return folder if _uses[folder] == 1 else folder / f"job-{_uses[folder]}"


def _await_earlier_job(folder: Path, seconds: float) -> None:
    """A launcher restarts its trainers without waiting for their pservers to exit."""
    deadline = time.monotonic() + seconds
    # Pserver 0 reports whatever else is wrong, and a lock that is still taken.
    with contextlib.suppress(OSError), (folder / ".lock").open("rb") as lock:
        while time.monotonic() < deadline:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                time.sleep(0.05)


def _new_folder() -> Path:
    name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(4)}"
    return Path.cwd() / "blockmap-checkpoints" / name


def choose(settings: Settings, scratch: Path | None, *, is_launched: bool) -> OwnCheckpoints:
    """`scratch` is a temporary folder, if there is one that all pservers see."""
    given, source = settings.checkpoints, settings.continue_from
    if given and (given / "manifest.json").exists():
        if source is not None:
            raise BadInput(f"{str(given)!r} is one checkpoint; give checkpoints a new folder")
        unused = _new_folder() if scratch is None else scratch / "unused"
        return OwnCheckpoints(unused, given, is_default=scratch is None, is_read_only=True)
    if given and is_launched:
        given = _folder_of_next_job(given)
        _await_earlier_job(given, settings.failure_timeout)
    if given:
        return OwnCheckpoints(given, source)
    if given is False and source is not None:
        raise BadInput("continue_from needs a folder to save in; leave out checkpoints=False")
    return (
        OwnCheckpoints()
        if given is False
        else OwnCheckpoints(_new_folder(), source, is_default=True)
    )
