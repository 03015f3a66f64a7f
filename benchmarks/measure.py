"""Runs commands that print their figures as JSON, and makes Markdown tables of those."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).resolve().parent
BUILD = BENCHMARKS.parent / "build"
Command = list[str | Path]
Figures = dict[str, float]
WORKLOADS = ("big", "small", "sparse")


def run(command: Command) -> Figures:
    result = subprocess.run(command, capture_output=True, text=True, timeout=900, check=False)
    if result.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stderr[-2000:]}")
    figures: Figures = json.loads(result.stdout.splitlines()[-1])
    return figures


def timed_steps(workload: str) -> int:
    return 12 if workload == "big" else 300


def bench(workload: str, flags: str = "", steps: int | None = None) -> Command:
    count = str(steps or timed_steps(workload))
    return [BUILD / "blockmap", "bench", "--workload", workload, "--steps", count, *flags.split()]


def take_turns(commands: dict[str, Command], rounds: int) -> dict[str, list[Figures]]:
    runs: dict[str, list[Figures]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            runs[name].append(run(command))
    return runs


def median(runs: list[Figures], key: str = "median_step_ms") -> float:
    return statistics.median(figures[key] for figures in runs)


def with_range(runs: list[Figures], key: str = "median_step_ms") -> str:
    values = [figures[key] for figures in runs]
    style = ".0f" if max(values) >= 1000 else ".3g"
    return f"{median(runs, key):{style}} ({min(values):{style}}-{max(values):{style}})"


def print_table(head: list[str], rows: dict[str, list[str]]) -> None:
    print("| " + " | ".join(head) + " |\n" + "|---" * len(head) + "|")
    for label, cells in rows.items():
        print("| " + " | ".join([label, *cells]) + " |")
    print(flush=True)
