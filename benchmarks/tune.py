#!/usr/bin/env python3
"""Holds the default search of `blockmap tune` against a full grid, on the digits example.

The grid runs once and the default search several times. The best of many noisy trials is partly
lucky, so the searches' picks and the grid's three best are then measured again, taking turns.
Prints a line for each search, and last a JSON object.
"""

import argparse
import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
DIGITS = ROOT / "examples/digits"
SPACE: dict[str, list[int] | list[str]] = {
    "pservers": [1, 2, 3],
    "threads": [1, 2],
    "transport": ["auto", "tcp"],
    "batch_size": [32, 64, 128, 256],
}
Setting = tuple[str, ...]  # In the order of SPACE.


class Search(NamedTuple):
    seconds: float
    trials: int
    speeds: dict[Setting, float]  # Of the settings that were measured to the end, best first.

    @property
    def pick(self) -> Setting:
        return next(iter(self.speeds))


def tune(args: argparse.Namespace, algorithm: str, only: Setting | None = None) -> Search:
    config: dict[str, object] = {
        "program": str(DIGITS / "main.pb"),
        "startup": str(DIGITS / "startup.pb"),
        "trainers": 2,
        "command": ["blockmap", "trainer", "--data", str(DIGITS / "train.safetensors")],
        "params": {"steps": args.steps},
        "launch_args": ["--log-every", args.steps // 32],
        "search_algo": {"name": algorithm},
        "run_best": False,
    }
    for index, (key, values) in enumerate(SPACE.items()):
        config[key] = [value for value in values if only is None or str(value) == only[index]]
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "digits.json")
        path.write_text(json.dumps(config))
        start = time.perf_counter()
        command = [args.build / "blockmap", "tune", path]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - start
        if result.returncode != 0:
            sys.exit(f"blockmap failed:\n{result.stderr[-2000:]}")
        with Path(scratch, "digits_history.csv").open(newline="") as history:
            rows = list(csv.DictReader(history))
    measured = [row for row in rows if row["outcome"] == "measured"]
    speeds = {tuple(row[key] for key in SPACE): float(row["ips"]) for row in measured}
    return Search(seconds, len(rows), speeds)


def measure_again(args: argparse.Namespace, settings: set[Setting]) -> dict[Setting, list[float]]:
    speeds: dict[Setting, list[float]] = {setting: [] for setting in sorted(settings)}
    for _ in range(args.rounds):
        for setting, values in speeds.items():
            values.append(tune(args, "grid", setting).speeds[setting])
    return speeds


def describe(setting: Setting) -> str:
    return " ".join(f"{key}={value}" for key, value in zip(SPACE, setting, strict=True))


def compare(args: argparse.Namespace) -> dict[str, float]:
    grid = tune(args, "grid")
    slowest, fastest = min(grid.speeds.values()), max(grid.speeds.values())
    print(f"grid: {grid.trials} trials in {grid.seconds:.1f} s, {slowest:.0f} to {fastest:.0f} ips")
    searches = [tune(args, "racing") for _ in range(args.searches)]
    again = measure_again(args, {*list(grid.speeds)[:3], *(search.pick for search in searches)})
    medians = {setting: statistics.median(values) for setting, values in again.items()}
    best = max(medians.values())
    noise = statistics.mean(statistics.stdev(v) / statistics.mean(v) for v in again.values())
    print(f"the grid's pick has {medians[grid.pick] / best:.1%} of the best: {describe(grid.pick)}")
    for search in searches:
        print(
            f"racing: {search.trials} trials in {search.seconds:.1f} s;",
            f"its pick has {medians[search.pick] / best:.1%} of the best: {describe(search.pick)}",
        )
    times = [search.seconds / grid.seconds for search in searches]
    shares = [medians[search.pick] / best for search in searches]
    return {
        "median_time_share": statistics.median(times),
        "worst_time_share": max(times),
        "median_speed_share": statistics.median(shares),
        "worst_speed_share": min(shares),
        "noise": noise,
        "load_average": os.getloadavg()[0],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=640, help="of a trial; at least 32")
    parser.add_argument("--searches", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=7, help="of measuring again; at least 2")
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="the build folder")
    args = parser.parse_args()
    if args.steps < 32 or args.searches < 1 or args.rounds < 2:
        parser.error("give at least 32 steps, 1 search and 2 rounds")
    try:
        figures = compare(args)
    except OSError as error:
        sys.exit(f"error: {error}")
    print(json.dumps({name: round(value, 4) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
