"""The tables on losing a pserver, on resizing, and on what it costs to be ready for a loss."""

import argparse
import array
import json
import os
import random
import statistics
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from measure import BENCHMARKS, BUILD, Command, Figures, median, print_table, with_range

DIGITS = BENCHMARKS.parent / "examples/digits"
REPLACING = {"Plain": [], "`--max-restarts 1`": ["--max-restarts=1"]}
Flags = list[str]


def run_in(folder: str, command: Command) -> None:
    environment = os.environ | {"PYTHONPATH": str(BUILD / "python")}
    result = subprocess.run(
        command,
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )
    if result.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stderr[-2000:]}")


def launch(folder: str, flags: Flags, trainer: Command) -> None:
    run_in(folder, [BUILD / "blockmap", "launch", "--no-checkpoints", *flags, "--", *trainer])


def run_script(args: argparse.Namespace, flags: Flags, *words: str) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        python = args.environments / "torch/bin/python"
        launch(folder, flags, [python, BENCHMARKS / "losses_job.py", *words])
        if "goes back to its last checkpoint" in Path(folder, "log/workerlog.0").read_text():
            sys.exit("the script cannot be replaced, so its steps lack that cost")
        figures: Figures = json.loads(Path(folder, "figures").read_text())
    return figures


def write_chain(folder: str) -> None:
    """32 layers of 256 x 256 with Adam, and their data."""
    run_in(folder, [BUILD / "benchmarks/generate_program", "64", "."])
    values = array.array("f", (random.random() for _ in range(1024 * 256))).tobytes()
    entry = {"dtype": "F32", "shape": [1024, 256], "data_offsets": [0, len(values)]}
    header = json.dumps({"x": entry}).encode().ljust(248)
    Path(folder, "train.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + values)


def run_built_in(flags: Flags, model: str) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        source, steps = (DIGITS, 5000) if model == "digits" else (Path(folder), 200)
        if model != "digits":
            write_chain(folder)
        programs: Command = [source / "main.pb", "--startup", source / "startup.pb"]
        layout = ["--pservers=1", "--trainers=2"]
        run_in(folder, [BUILD / "blockmap", "transpile", *programs, *layout, "--out=plan"])
        trainer: Command = [BUILD / "blockmap", "trainer", "--data", source / "train.safetensors"]
        trainer += ["--batch-size=64", f"--steps={steps}", f"--log-every={steps // 20}"]
        launch(folder, ["--plan=plan", *flags], [*trainer, "--metrics=metrics"])
        lines = map(json.loads, Path(folder, "metrics").read_text().splitlines())
        costs = [line["batch_cost"] for line in lines if "batch_cost" in line]
    return {"median_step_ms": 1000 * statistics.median(costs)}


def compare(
    rounds: int, sides: dict[str, Flags], run: Callable[[Flags], Figures], key: str
) -> list[str]:
    runs: dict[str, list[Figures]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, flags in sides.items():
            runs[name].append(run(flags))
    first, second = runs.values()
    ratio = median(second, key) / median(first, key)
    return [with_range(first, key), with_range(second, key), f"**{ratio:.2f}**"]


def recovery(args: argparse.Namespace) -> None:
    flags, rows = ["--pservers=3", "--trainers=1", "--replicas=2"], {}
    for label, kind in {"A table": "table", "Dense layers": "dense"}.items():
        runs = [run_script(args, flags, "kill", kind) for _ in range(args.rounds)]
        rows[label] = [with_range(runs), with_range(runs, "recovery_ms")]
    print_table(["1 GB, in ms", "A step", "From SIGKILL to the next finished step"], rows)


def resizing(args: argparse.Namespace) -> None:
    flags, rows = ["--pservers=2", "--trainers=1"], {}
    for label, kind in {"With rows": "rows", "Hashed": "hashed"}.items():
        runs = [run_script(args, flags, "resize", kind) for _ in range(args.rounds)]
        keys = ("median_step_ms", "longest_step_ms", "resize_s")
        rows[label] = [with_range(runs, key) for key in keys]
    print_table(["A 2 GB table", "A step, ms", "The longest step, ms", "The resize, s"], rows)


def replacing(args: argparse.Namespace) -> None:
    layout = ["--pservers=1", "--trainers=2"]
    runners: dict[str, Callable[[Flags], Figures]] = {
        "Built-in, 32 layers of 256": lambda flags: run_built_in(flags, "chain"),
        "Built-in, the digits": lambda flags: run_built_in(flags, "digits"),
        "PyTorch, clicks": lambda flags: run_script(args, layout + flags, "train", "clicks"),
        "PyTorch, 6 layers of 1,024": lambda flags: run_script(
            args, layout + flags, "train", "mlp"
        ),
        "PyTorch, 2 layers of 64": lambda flags: run_script(args, layout + flags, "train", "tiny"),
    }
    rows = {k: compare(args.rounds, REPLACING, run, "median_step_ms") for k, run in runners.items()}
    print_table(["ms a step", *REPLACING, "Ratio"], rows)


def replicas(args: argparse.Namespace) -> None:
    sides = {
        f"`--replicas {n}`": ["--pservers=3", "--trainers=2", f"--replicas={n}"] for n in (1, 2)
    }
    runners: dict[str, Callable[[Flags], Figures]] = {
        "Clicks": lambda flags: run_script(args, flags, "train", "clicks"),
        "6 layers of 1,024": lambda flags: run_script(args, flags, "train", "mlp"),
    }
    rows = {k: compare(args.rounds, sides, run, "pserver_core_ms") for k, run in runners.items()}
    print_table(["The pservers' core time, ms a step", *sides, "Ratio"], rows)
