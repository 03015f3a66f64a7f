"""Where the pservers of a script that runs alone load from, and where they save."""

from __future__ import annotations

import contextlib
import json
import secrets
import time
from dataclasses import dataclass
from pathlib import Path

from .._errors import BadInput
from .place import Settings


@dataclass(frozen=True)
class OwnCheckpoints:
    folder: Path | None = None
    continue_from: Path | None = None
    seed: int | None = None
    is_default: bool = False
    """The folder is one that we chose, and is kept only if the job trains."""
    is_read_only: bool = False
    """The script has named one checkpoint, to which nothing can be added."""

    def flags(self) -> list[str]:
        named = {"checkpoints": self.folder, "continue-from": self.continue_from, "seed": self.seed}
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


def _seed_in(checkpoint: Path) -> int | None:
    """It decides how a hashed table's unseen keys read. The pservers report any damage."""
    with contextlib.suppress(OSError, ValueError, KeyError, AttributeError):
        for table in json.loads((checkpoint / "manifest.json").read_bytes())["tables"].values():
            return int(table["seed"])
    return None


def choose(settings: Settings, scratch: Path) -> OwnCheckpoints:
    given, source, seed = settings.checkpoints, settings.continue_from, settings.seed
    if given and (given / "manifest.json").exists():
        if source is not None:
            raise BadInput(f"{str(given)!r} is one checkpoint; give checkpoints a new folder")
        seed = _seed_in(given) if seed is None else seed
        return OwnCheckpoints(scratch / "unused", given, seed, is_read_only=True)
    if given:
        return OwnCheckpoints(given, source, seed)
    if given is False and source is not None:
        raise BadInput("continue_from needs a folder to save in; leave out checkpoints=False")
    if given is False:
        return OwnCheckpoints(seed=seed)
    name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(4)}"
    return OwnCheckpoints(Path.cwd() / "blockmap-checkpoints" / name, source, seed, is_default=True)
