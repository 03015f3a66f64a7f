"""How trainers that another launcher has started tell each other things before they have pservers.

They use files in a folder of trainer 0's, which only their user can open. The launcher's own store
would not do: anyone who reaches torchrun's port can read it, and srun and mpirun offer none.

The folder's name starts with a hash of the job's name and ends at random. A trainer greets in every
folder of its job, since one may be left from before a restart. Its greeting has a random name too,
and it stays with the folder in which that name is answered.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from .._errors import BadInput, JobFailed
from .._temporary_folder import PREFIX, temporary_folder
from .other_launchers import Task

FOLDER_VARIABLE = "BLOCKMAP_RENDEZVOUS"
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.1

Gather = Callable[[Any], list[Any]]
"""Takes what JSON can hold, and returns every trainer's in rank order. All must call it."""

_T = TypeVar("_T")


class _PrivateFolder:
    """It is used through a descriptor, so nobody can swap it once it has been checked."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        facts = os.fstat(self._descriptor)
        if facts.st_uid != os.geteuid() or facts.st_mode & 0o077:
            self.close()
            raise PermissionError(f"other users could open {str(path)!r}")

    def close(self) -> None:
        os.close(self._descriptor)

    def _open(self, name: str, flags: int) -> int:
        return os.open(name, flags, 0o600, dir_fd=self._descriptor)

    def names(self) -> list[str]:
        """Opening the folder anew makes NFS forget that a name in it was missing."""
        try:
            fresh = self._open(".", os.O_RDONLY)
        except OSError:
            return []
        try:
            return os.listdir(fresh)  # noqa: PTH208
        finally:
            os.close(fresh)

    def write(self, name: str, value: Any) -> None:
        with open(f".{name}", "w", opener=self._open) as file:
            json.dump(value, file)
        os.rename(f".{name}", name, src_dir_fd=self._descriptor, dst_dir_fd=self._descriptor)

    def read(self, name: str) -> Any:
        with open(name, opener=self._open) as file:
            return json.load(file)


class _Side:
    def __init__(self, task: Task, seconds: float) -> None:
        self._task, self._seconds = task, seconds
        self._rounds = 0
        self._prefix = f"{PREFIX}{hashlib.sha256(task.job.encode()).hexdigest()[:16]}-"
        default = tempfile.gettempdir() if task.is_on_one_machine else "."
        self._parent = Path(os.environ.get(FOLDER_VARIABLE) or default).absolute()

    def _poll(self, look: Callable[[], _T | None], awaited: Callable[[], str]) -> _T:
        start = time.monotonic()
        while (found := look()) is None:
            if (waited := time.monotonic() - start) > self._seconds:
                raise JobFailed(
                    f"trainer {self._task.rank} of {self._task.tasks} has waited "
                    f"{self._seconds:g} s for {awaited()} in {str(self._parent)!r}; every process "
                    f"must wrap its optimizer and see that folder. Name a shared one in "
                    f"{FOLDER_VARIABLE}, or start the script with `blockmap launch`"
                )
            time.sleep(min(max(waited / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE))
        return found

    def refusal(self, error: OSError) -> BadInput:
        return BadInput(
            f"the trainers cannot meet in {str(self._parent)!r}: {error}; name a folder that all "
            f"can write to in {FOLDER_VARIABLE}, or start the script with `blockmap launch`"
        )


class _Host(_Side):
    """Trainer 0. A file of the others is named KIND-RANK-TOKEN."""

    def _collect(self, kind: str) -> list[str]:
        absent: list[int] = []

        def look() -> list[str] | None:
            files: dict[int, str] = {}
            for name in self._folder.names():
                if name.startswith("failure-"):
                    raise JobFailed(self._folder.read(name))
                if name.startswith(f"{kind}-"):
                    rank = int(name.split("-")[1])
                    if files.setdefault(rank, name) != name or rank >= self._task.tasks:
                        raise BadInput(
                            f"a process of another job calls itself trainer {rank} of this one; "
                            f"give each job a {FOLDER_VARIABLE} of its own"
                        )
            absent[:] = [rank for rank in range(1, self._task.tasks) if rank not in files]
            return None if absent else [files[rank] for rank in sorted(files)]

        def awaited() -> str:
            return f"trainer {absent[0]}" + (f" and {len(absent) - 1} more" if absent[1:] else "")

        return self._poll(look, awaited)

    def gather(self, value: Any) -> list[Any]:
        self._rounds += 1
        values = [value, *map(self._folder.read, self._collect(f"round{self._rounds}"))]
        self._folder.write(f"all{self._rounds}", values)
        return values

    @contextlib.contextmanager
    def meeting(self) -> Iterator[Gather]:
        with temporary_folder(self._parent, self._prefix) as path:
            self._folder = _PrivateFolder(path)
            with contextlib.closing(self._folder):
                self._folder.write("guests", self._collect("greeting"))
                yield self.gather
                self._collect("farewell")


class _Guest(_Side):
    def _file(self, kind: str) -> str:
        return f"{kind}-{self._task.rank}-{self._token}"

    def _find_host(self, opened: contextlib.ExitStack) -> _PrivateFolder:
        greeted: dict[str, _PrivateFolder] = {}

        def look() -> _PrivateFolder | None:
            for name in (path.name for path in self._parent.iterdir()):
                if not name.startswith(self._prefix):
                    continue
                # It may be another user's, or about to be removed.
                with contextlib.suppress(OSError):
                    if name not in greeted:
                        greeted[name] = _PrivateFolder(self._parent / name)
                        opened.callback(greeted[name].close)
                        greeted[name].write(self._file("greeting"), None)
                    folder = greeted[name]
                    if "guests" in folder.names() and self._file("greeting") in folder.read(
                        "guests"
                    ):
                        return folder
            return None

        return self._poll(look, lambda: "trainer 0")

    def gather(self, value: Any) -> list[Any]:
        self._rounds += 1
        answer = f"all{self._rounds}"

        def look() -> list[Any] | None:
            if "guests" not in (names := self._folder.names()):
                raise JobFailed("trainer 0 has failed before the job began; its log says why")
            return list(self._folder.read(answer)) if answer in names else None

        with contextlib.suppress(FileNotFoundError):  # `look` says why.
            self._folder.write(self._file(f"round{self._rounds}"), value)
        return self._poll(look, lambda: "the others")

    @contextlib.contextmanager
    def meeting(self) -> Iterator[Gather]:
        self._token = secrets.token_hex(8)
        with contextlib.ExitStack() as opened:
            self._folder = self._find_host(opened)
            try:
                yield self.gather
            except BaseException as error:
                with contextlib.suppress(OSError):
                    message = f"trainer {self._task.rank} has failed: {error}"
                    self._folder.write(self._file("failure"), message)
                raise
            self._folder.write(self._file("farewell"), None)


@contextlib.contextmanager
def meet(task: Task | None, seconds: float) -> Iterator[Gather]:
    """Each wait may take that long. No file is left afterwards."""
    if task is None:
        yield lambda value: [value]
        return
    side = _Host(task, seconds) if task.rank == 0 else _Guest(task, seconds)
    try:
        with side.meeting() as gather:
            yield gather
    except OSError as error:
        raise side.refusal(error) from error
