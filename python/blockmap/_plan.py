"""`blockmap transpile` as a function."""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import _pir
from ._block_map import BlockMap, parse_block_map
from ._command import executable
from ._errors import BadInput, JobFailed
from ._events import decode, environment_for
from ._lifeline import lifeline
from ._log import log
from ._temporary_folder import temporary_folder

if TYPE_CHECKING:
    from typing import Literal  # Not in Python 3.7.

_BAD_INPUT_STATUS = 2
_SOURCE_FILE = "plan_source.bin"


@dataclass(frozen=True, repr=False)
class Plan:
    """What `transpile` makes. It is shown as its block map is."""

    block_map: BlockMap
    files: Mapping[str, bytes]
    """What a plan's folder holds, by name: "block_map.json", "pserver_0.pb" and so on."""

    def __str__(self) -> str:
        return str(self.block_map)

    def __repr__(self) -> str:
        return f"<Plan of {self.block_map!r}>"

    def _repr_html_(self) -> str:
        return self.block_map._repr_html_()


def transpile(
    program: Any,
    startup: Any = None,
    *,
    pservers: int | str | Iterable[str],
    trainers: int,
    out: str | os.PathLike[str] | None = None,
    mode: Literal["sync", "async"] = "sync",
    replicas: int = 1,
    policy: Literal["balanced", "round-robin"] = "balanced",
    target: Literal["native", "fluid-1.8"] = "native",
    min_block_size: int | None = None,
    pserver_memory: int | str | None = None,
    loss_reduction: Literal["mean", "sum"] | None = None,
    hashed: str | Sequence[str] = (),
    table_config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    profile: str | os.PathLike[str] | None = None,
    previous: str | os.PathLike[str] | None = None,
    dump_dir: str | os.PathLike[str] | None = None,
    transit_dtype: Literal["bfloat16", "float16"] | None = None,
) -> Plan:
    """Turns a one-process training program into a plan, and logs its block map.

    `program` and `startup` are each a Paddle program, its serialized bytes or a path. They are not
    changed. `pservers` is a count or the endpoints. The plan is also written to the folder `out`,
    if there is one. The other keywords are the flags of `blockmap transpile`.

    Raises `BadInput` for what the command refuses, and `JobFailed` if it fails otherwise.
    """
    if isinstance(pservers, (bytes, bytearray)):
        raise BadInput("pservers must be a count, a text or a list of endpoints, not bytes")
    if isinstance(pservers, Iterable) and not isinstance(pservers, str):
        pservers = ",".join(map(str, pservers))
    with temporary_folder() as scratch:
        main = _as_file(program, scratch / "program")
        folder = scratch / "plan" if out is None else _as_word(out)
        flags = {
            "--startup": None if startup is None else _as_file(startup, scratch / "startup"),
            "--pservers": pservers,
            "--trainers": trainers,
            "--out": folder,
            "--mode": mode,
            "--replicas": replicas,
            "--policy": policy,
            "--target": target,
            "--min-block-size": min_block_size,
            "--pserver-memory": pserver_memory,
            "--loss-reduction": loss_reduction,
            "--table-config": _as_config(table_config, scratch / "table_config"),
            "--profile": None if profile is None else _as_word(profile),
            "--previous": None if previous is None else _as_word(previous),
            "--transit-dtype": transit_dtype,
            "--dump-dir": None if dump_dir is None else _as_word(dump_dir),
        }
        words = [str(word) for flag in flags.items() if flag[1] is not None for word in flag]
        words += [f"--hashed={name}" for name in ([hashed] if isinstance(hashed, str) else hashed)]
        _run(["transpile", main, *words], scratch, writes_outside=out is not None)
        return _read_plan(Path(folder))


def _as_word(path: str | os.PathLike[str]) -> str:
    """So that the command does not take it for a flag."""
    text = os.fsdecode(path)
    return f"./{text}" if text.startswith("-") else text


def _as_file(program: Any, spare: Path) -> str:
    """The path of `program`, which is written to `spare` unless it is a path already."""
    if isinstance(program, (str, os.PathLike)):
        return _as_word(program)
    desc = getattr(program, "desc", program)
    if isinstance(program, (bytes, bytearray, memoryview)):
        spare.write_bytes(program)
    elif hasattr(desc, "serialize_to_string") and hasattr(desc, "num_blocks"):
        spare.write_bytes(desc.serialize_to_string())
    elif _pir.is_live(program):
        _pir.save(program, spare)
    else:
        raise BadInput(
            f"'{spare.name}' must be a Paddle program, its serialized bytes or a path, "
            f"not {type(program).__name__}"
        )
    return str(spare)


def _as_config(config: Any, spare: Path) -> str | None:
    if not isinstance(config, Mapping):
        return None if config is None else _as_word(config)
    try:
        # NumPy's numbers are no numbers to JSON.
        spare.write_text(json.dumps(config, default=float, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise BadInput(f"a table's settings are finite numbers, text and lists: {error}") from None
    return str(spare)


def _run(words: list[str], scratch: Path, *, writes_outside: bool) -> None:
    """Runs the command, passes on its log, and raises its complaint."""
    events = scratch / "log"
    with events.open("wb") as stream:
        try:
            # In a session of its own, so that what Ctrl-C does to it is decided below.
            process = subprocess.Popen(
                [executable(), *words],
                stdin=lifeline().writer,
                stdout=subprocess.DEVNULL,
                stderr=stream,
                env=environment_for(stream.fileno()),
                start_new_session=True,
            )
        except ValueError as error:
            raise BadInput(f"a path or an option cannot be passed on: {error}") from None
        except OSError as error:
            raise JobFailed(f"cannot run the blockmap command: {error}") from error
        status = _wait(process, may_finish=writes_outside)

    complaint = []
    for line in events.read_bytes().splitlines():
        event = decode(line)
        if event is None:
            complaint.append(line.decode(errors="backslashreplace"))
        elif event.kind == "exit":
            complaint.append(event.message)
        else:
            log(event)
    if status == 0:
        return
    message = "\n".join(complaint).strip().replace(f"{scratch}/", "")
    if status == _BAD_INPUT_STATUS:
        raise BadInput(message)
    ending = f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
    raise JobFailed(message or f"blockmap transpile {ending}")


def _wait(process: subprocess.Popen[bytes], *, may_finish: bool) -> int:
    try:
        return process.wait()
    except KeyboardInterrupt:
        # Killed while it writes, it would leave hidden files in the user's folder. A second Ctrl-C
        # does not wait.
        if may_finish:
            process.wait()
        raise
    finally:
        process.kill()
        process.wait()


def _read_plan(folder: Path) -> Plan:
    files = {name: (folder / name).read_bytes() for name in ("block_map.json", "block_map.txt")}
    document = json.loads(files["block_map.json"])
    for program in document["programs"]:
        files[program["name"]] = (folder / program["name"]).read_bytes()
    if "source_checksum" in document:
        files[_SOURCE_FILE] = (folder / _SOURCE_FILE).read_bytes()
    return Plan(parse_block_map(document, files["block_map.txt"].decode()), files)
