"""Runs clang-tidy on files of the checkout, many to a translation unit, and remembers passes.

clang-tidy spends nearly all its time in the headers of Protobuf, Abseil and GoogleTest, so a dozen
files in one translation unit cost little more than one. Run it from the top of the checkout.
"""

import argparse
import functools
import hashlib
import json
import math
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path.cwd()
CONFIG = ROOT / ".clang-tidy"
MAX_FILES_IN_A_BATCH = 16
DIAGNOSTIC = re.compile(r"^(/.+?):\d+:\d+: error: .*\[([^\]]+)\]$", re.MULTILINE)
# Flags that only GCC knows, and its precompiled header, which would hide a missing include.
NOT_FOR_TIDY = re.compile(
    r" (-Werror|-Wno-subobject-linkage|--param=\S+|-Winvalid-pch"
    r"|-include .*?cmake_pch\.hxx\"?)(?= )"
)

Command = tuple[str, ...]  # A compiler and its flags, without input or output.


@dataclass(frozen=True)
class Source:
    path: Path
    command: Command
    passed: Path | None  # Exists if the same input has passed. None if the input cannot be listed.


def sources_in(unit: Path) -> list[Path]:
    """The files of the checkout that a translation unit of the build compiles."""
    if unit.parent.name == "unity":
        return [ROOT / name for name in re.findall(r'^#include "(.+)"', unit.read_text(), re.M)]
    return [] if unit.resolve().is_relative_to((ROOT / "build").resolve()) else [unit.resolve()]


def read_commands() -> dict[Path, Command]:
    commands = {}
    for entry in json.loads((ROOT / "build/compile_commands.json").read_text()):
        if entry["file"].endswith(".cu"):
            continue  # No other file may borrow nvcc's flags.
        words = shlex.split(NOT_FOR_TIDY.sub("", entry["command"]))
        for path in sources_in(Path(entry["file"])):
            commands[path] = tuple(words[: words.index("-o")])
    return commands


def command_for(path: Path, commands: dict[Path, Command]) -> Command:
    """A file that the build does not compile, such as a header, borrows from its nearest."""
    nearest = max(commands, key=lambda other: len(Path(os.path.commonpath([path, other])).parts))
    return commands.get(path, commands[nearest])


@functools.cache
def content_hash(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


@functools.cache
def tidy_version() -> str:
    text = subprocess.check_output(["clang-tidy", "--version"], text=True)
    return text.strip().splitlines()[0]


def input_hash(path: Path, command: Command) -> str | None:
    """A hash of all that decides the verdict on a file, the same in any clone."""
    listing = subprocess.run(
        [*command, "-M", "-x", "c++", path], capture_output=True, text=True, check=False
    )
    if listing.returncode != 0:
        return None
    included = shlex.split(listing.stdout.replace("\\\n", " "))[1:]
    contents = [f"{name} {content_hash(name)}" for name in [__file__, str(CONFIG), *included]]
    text = "\n".join([tidy_version(), *command, *contents])
    return hashlib.sha256(text.replace(str(ROOT), "").encode()).hexdigest()


def make_batches(sources: list[Source]) -> list[list[Source]]:
    by_command = defaultdict(list)
    for source in sorted(sources, key=lambda source: source.path):
        by_command[source.command].append(source)
    batches = []
    for group in by_command.values():
        size = math.ceil(len(group) / math.ceil(len(group) / MAX_FILES_IN_A_BATCH))
        batches += [group[start : start + size] for start in range(0, len(group), size)]
    return sorted(batches, key=len, reverse=True)


def run_tidy(batch: list[Source]) -> subprocess.CompletedProcess[str]:
    with tempfile.NamedTemporaryFile("w", suffix=".cc") as unit:
        unit.writelines(f'#include "{source.path}"  // NOLINT\n' for source in batch)
        unit.flush()
        options = ["--quiet", f"--config-file={CONFIG}", "--extra-arg=-ferror-limit=0"]
        command = ["clang-tidy", *options, unit.name, "--", *batch[0].command[1:]]
        return subprocess.run(command, capture_output=True, text=True, check=False)


def lint(batch: list[Source]) -> list[str]:
    """Returns clang-tidy's complaints, and records the files that have none."""
    result = run_tidy(batch)
    diagnostics = DIAGNOSTIC.findall(result.stdout)
    broken = {Path(name) for name, check in diagnostics if check == "clang-diagnostic-error"}
    if broken and len(batch) > 1:
        # Private names of two files may clash. The later file gets the error, so part them.
        later = [source for source in batch if source.path in broken]
        earlier = [source for source in batch if source.path not in broken]
        half = len(batch) // 2
        parts = (earlier, later) if earlier and later else (batch[:half], batch[half:])
        return [complaint for part in parts for complaint in lint(part)]

    blamed = {Path(name) for name, _ in diagnostics}
    # A crash, or a finding in a header, may be any file's.
    if result.returncode == 0 or (blamed and blamed <= {source.path for source in batch}):
        for source in batch:
            if source.passed and source.path not in blamed:
                source.passed.touch()
    if result.returncode == 0:
        return []
    return [result.stdout if blamed else result.stdout + result.stderr]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--cache", type=Path, required=True)
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    commands = read_commands()

    def describe(file: Path) -> Source:
        path = file.resolve()
        command = command_for(path, commands)
        key = input_hash(path, command)
        return Source(path, command, args.cache / key if key else None)

    jobs = int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(jobs) as pool:
        sources = list(pool.map(describe, args.files))
        fresh = [source for source in sources if not (source.passed and source.passed.exists())]
        print(f"{len(fresh)} to check, {len(sources) - len(fresh)} passed before", flush=True)
        complaints = [text for texts in pool.map(lint, make_batches(fresh)) for text in texts]
    print("".join(complaints), end="")
    return 1 if complaints else 0


if __name__ == "__main__":
    sys.exit(main())
