#!/usr/bin/env python3
"""Measures the whole process of `blockmap transpile`, verifier and files included.

Prints a line for each side, with the median and range of its runs, and last a JSON object.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

BUILD = Path(__file__).resolve().parent.parent / "build"
Figures = dict[str, float]


class Run(NamedTuple):
    seconds: float
    peak_mib: float


def transpile(case: Path, args: argparse.Namespace) -> Run:
    """Writes a plan into a fresh folder, whose removal is off the clock."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
        command = [args.build / "blockmap", "transpile", case / "main.pb"]
        command += ["--startup", case / "startup.pb", "--out", Path(scratch, "plan")]
        command += ["--pservers", str(args.pservers), "--trainers", str(args.trainers)]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=log, stderr=log) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status != 0:
            log.seek(0)
            sys.exit(f"blockmap failed on {case}:\n{log.read()[-2000:].decode(errors='replace')}")
    return Run(seconds, usage.ru_maxrss / 1024)


def summarize(label: str, values: list[float], unit: str) -> float:
    median = statistics.median(values)
    print(f"{label}: {median:.4g} {unit} ({min(values):.4g} to {max(values):.4g})")
    return median


def compare_with_peer(args: argparse.Namespace) -> Figures:
    transpile(args.case, args)  # Brings the executable and the case into the page cache.
    ours, theirs = [], []
    for _ in range(args.rounds):
        ours.append(transpile(args.case, args).seconds)
        output = subprocess.check_output(shlex.split(args.command), text=True)
        theirs.append(json.loads(output.splitlines()[-1])["seconds"])
    seconds = summarize("blockmap", ours, "s")
    peer_seconds = summarize("peer", theirs, "s")
    return {"seconds": seconds, "peer_seconds": peer_seconds, "speedup": peer_seconds / seconds}


def compare_sizes(args: argparse.Namespace) -> Figures:
    sizes = {"small": args.small, "large": args.large}
    runs: dict[str, list[Run]] = {name: [] for name in sizes}
    with tempfile.TemporaryDirectory() as scratch:
        for name, parameters in sizes.items():
            generator = args.build / "benchmarks/generate_program"
            subprocess.check_call([generator, str(parameters), Path(scratch, name)])
        for _ in range(args.rounds):
            for name in sizes:
                runs[name].append(transpile(Path(scratch, name), args))
    figures = {}
    for name, parameters in sizes.items():
        label = f"{parameters:,} parameters"
        figures[f"{name}_seconds"] = summarize(label, [run.seconds for run in runs[name]], "s")
        figures[f"{name}_peak_mib"] = summarize(label, [run.peak_mib for run in runs[name]], "MiB")
    figures["time_ratio"] = figures["large_seconds"] / figures["small_seconds"]
    figures["memory_ratio"] = figures["large_peak_mib"] / figures["small_peak_mib"]
    return figures


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    peer = commands.add_parser("peer", help="take turns with another transpiler")
    peer.add_argument("case", type=Path, help="a folder with main.pb and startup.pb")
    peer.add_argument("command", help="does the same job and prints last a JSON with `seconds`")
    peer.set_defaults(measure=compare_with_peer)

    scale = commands.add_parser("scale", help="time and peak memory on two generated programs")
    scale.add_argument("--small", type=int, default=10_000, help="parameters")
    scale.add_argument("--large", type=int, default=100_000, help="parameters")
    scale.set_defaults(measure=compare_sizes)

    for command, pservers, trainers in ((peer, 8, 2), (scale, 1024, 1024)):
        command.add_argument("--pservers", type=int, default=pservers)
        command.add_argument("--trainers", type=int, default=trainers)
        command.add_argument("--rounds", type=int, default=5)
        command.add_argument("--build", type=Path, default=BUILD, help="the build folder")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    try:
        figures = args.measure(args)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
    figures["load_average"] = os.getloadavg()[0]
    print(json.dumps({name: round(value, 4) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
