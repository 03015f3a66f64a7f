"""The `blockmap` command that comes with the package."""

from __future__ import annotations

from pathlib import Path


def executable() -> str:
    return str(Path(__file__).parent / "bin" / "blockmap")
