"""The table on saving, serving and exporting a large hashed table."""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

from measure import BENCHMARKS, BUILD, Command, Figures, print_table, with_range

ROWS = {
    "A local lookup, ms": "lookup_ms",
    "`nn.Embedding`'s on dense ids, ms": "plain_lookup_ms",
    "Local lookup / `nn.Embedding`'s": "lookup_ratio",
    "A save's bytes, % of a whole one's": "bytes_percent",
    "What it adds to the pserver's peak memory, %": "memory_percent",
    "Its pause, ms": "pause_ms",
    "A step of the table alone, ms": "step_ms",
    "From the saved step until its rows are served, s": "served_after_s",
    "A whole export, s": "export_s",
    "An export `--since` the save before, s": "delta_s",
    "`load_export` of the whole one, s": "load_s",
}


def run_job(python: Path) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        words: Command = [BUILD / "blockmap", "launch", "--pservers=1", "--trainers=1"]
        words += [f"--log-dir={folder}/log", f"--checkpoints={folder}/saved"]
        words += ["--", python, BENCHMARKS / "large_table_job.py"]
        subprocess.run(
            [*words, folder, "127.0.0.1:6270"],
            env=os.environ | {"PYTHONPATH": str(BUILD / "python")},
            timeout=900,
            check=True,
        )
        figures: Figures = json.loads(Path(folder, "figures").read_text())
    return figures | {"lookup_ratio": figures["lookup_ms"] / figures["plain_lookup_ms"]}


def lifecycle(args: argparse.Namespace) -> None:
    runs = [run_job(args.environments / "torch/bin/python") for _ in range(args.rounds)]
    rows = {label: [with_range(runs, key)] for label, key in ROWS.items()}
    print_table(["20M keys of 16 floats", "Median (range)"], rows)
