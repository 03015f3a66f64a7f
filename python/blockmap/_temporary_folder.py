"""A private temporary folder that is removed even if the script is killed."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ._command import executable
from ._errors import JobFailed
from ._lifeline import lifeline

# `blockmap clean-up` removes no folder whose name starts otherwise.
PREFIX = "blockmap-script-"


@contextlib.contextmanager
def temporary_folder(parent: Path | None = None, prefix: str = PREFIX) -> Iterator[Path]:
    """Give a command that writes there `lifeline().writer` as its standard input."""
    folder = Path(parent or tempfile.gettempdir(), prefix + os.urandom(8).hex())
    try:
        # It starts before the folder exists. It is in neither the script's process group nor its
        # job, since `launch` kills all of those with the script.
        cleaner = subprocess.Popen(
            [executable(), "clean-up", folder],
            stdin=lifeline().reader,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={name: value for name, value in os.environ.items() if name != "BLOCKMAP_JOB_ID"},
            start_new_session=True,
        )
    except OSError as error:
        raise JobFailed(f"cannot run the blockmap command: {error}") from error
    try:
        folder.mkdir(mode=0o700)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        cleaner.kill()
        cleaner.wait()
