"""The `blockmap` command that comes with the package."""

from __future__ import annotations

import os
import signal
import sys
from pathlib import Path


def executable() -> str:
    return str(Path(__file__).parent / "bin" / "blockmap")


def main() -> None:
    """Becomes the command, so that signals and the exit status are its own."""
    # Python ignores these, and every process of a job would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(executable(), [executable(), *sys.argv[1:]])
