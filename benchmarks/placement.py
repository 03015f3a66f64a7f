#!/usr/bin/env python3
"""Trains one table on Zipf ids under three layouts, and compares the bytes that pservers count.

The profile comes from the run on the even split, and the layouts are measured on other ids than it
saw. A fourth run shows what recording costs. Prints a line for each run, and last a JSON object.
"""

import argparse
import itertools
import json
import random
import statistics
import struct
import subprocess
import sys
import tempfile
from array import array
from pathlib import Path

BUILD = Path(__file__).resolve().parent.parent / "build"
IDS_A_TRAINER = 26_624
EXPONENT = 1.05
WIDTH = 16
Figures = dict[str, float]


def var(name: str, dims: list[int], dtype: str = "FP32", *, persistable: bool = False) -> str:
    tensor = f"tensor {{ data_type: {dtype} dims: {dims} }}"
    kind = f"type {{ type: LOD_TENSOR lod_tensor {{ {tensor} }} }}"
    return f'vars {{ name: "{name}" {kind} persistable: {str(persistable).lower()} }}'


def op(kind: str, inputs: dict[str, str], outputs: dict[str, str], attrs: str = "") -> str:
    slots = [
        f'{side} {{ parameter: "{slot}" arguments: "{name}" }}'
        for side, names in (("inputs", inputs), ("outputs", outputs))
        for slot, name in names.items()
    ]
    return f'ops {{ type: "{kind}" {" ".join(slots)} {attrs} }}'


def fill(name: str, dims: list[int], value: float) -> str:
    shape = f'attrs {{ name: "shape" type: LONGS longs: {dims} }}'
    return op(
        "fill_constant",
        {},
        {"Out": name},
        f'{shape} attrs {{ name: "value" type: FLOAT f: {value} }}',
    )


def write_programs(folder: Path, rows: int) -> None:
    """The loss is the mean of the rows that are looked up."""
    shape = [rows, WIDTH]
    kept = [var("table", shape, persistable=True), var("rate", [1], persistable=True)]
    lookup = {"Ids": "ids", "W": "table"}
    sparse = 'attrs { name: "is_sparse" type: BOOLEAN b: true }'
    gradient = f"type {{ type: SELECTED_ROWS selected_rows {{ data_type: FP32 dims: {shape} }} }}"
    main_block = [
        *kept,
        var("ids", [-1], "INT64"),
        *(var(name, [-1, WIDTH]) for name in ("rows", "rows@GRAD")),
        *(var(name, [1]) for name in ("loss", "loss@GRAD")),
        f'vars {{ name: "table@GRAD" {gradient} }}',
        op("lookup_table_v2", lookup, {"Out": "rows"}, sparse),
        op("mean", {"X": "rows"}, {"Out": "loss"}),
        fill("loss@GRAD", [1], 1),
        op("mean_grad", {"X": "rows", "Out@GRAD": "loss@GRAD"}, {"X@GRAD": "rows@GRAD"}),
        op(
            "lookup_table_v2_grad",
            {**lookup, "Out@GRAD": "rows@GRAD"},
            {"W@GRAD": "table@GRAD"},
            sparse,
        ),
        op(
            "sgd",
            {"Param": "table", "Grad": "table@GRAD", "LearningRate": "rate"},
            {"ParamOut": "table"},
        ),
    ]
    startup_block = [*kept, fill("table", shape, 0), fill("rate", [1], 0.1)]
    for name, lines in (("main", main_block), ("startup", startup_block)):
        text = "\n".join(["blocks {", "idx: 0 parent_idx: -1", *lines, "}"])
        (folder / f"{name}.pbtxt").write_text(text)


def write_feeds(paths: list[Path], rows: int, count: int) -> None:
    """An id is its rank, from 0."""
    weights = array("d", itertools.accumulate(rank**-EXPONENT for rank in range(1, rows + 1)))
    for seed, path in enumerate(paths):
        ids = array("q", random.Random(seed).choices(range(rows), cum_weights=weights, k=count))
        tensor = {"dtype": "I64", "shape": [count], "data_offsets": [0, count * ids.itemsize]}
        header = json.dumps({"ids": tensor}).encode().ljust(128)
        path.write_bytes(struct.pack("<Q", len(header)) + header + ids.tobytes())


def train(args: argparse.Namespace, folder: Path, feed: Path, flags: list[str]) -> Figures:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        run = Path(scratch, "run")
        command = [args.build / "blockmap", "train", folder / "main.pbtxt", *flags]
        command += ["--startup", folder / "startup.pbtxt", "--data", feed, "--out", run]
        command += [f"--pservers={args.pservers}", f"--trainers={args.trainers}"]
        command += [f"--batch-size={IDS_A_TRAINER * args.trainers}", f"--steps={args.steps}"]
        command += [f"--transport={args.transport}", "--no-checkpoints", "--log-every=1"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            sys.exit(result.stderr[-2000:])
        steps = [steps_of(run / "metrics" / f"pserver_{j}.jsonl") for j in range(args.pservers)]
        block_map = json.loads((run / "block_map.json").read_text())
    loads = [each[-1][0] for each in steps]
    return {
        "busiest_over_mean": max(loads) / statistics.mean(loads),
        "fullest_over_mean": block_map["imbalance"],
        "blocks": len(block_map["variables"][0]["blocks"]),
        "mean_bytes_a_step": statistics.mean(loads) / args.steps,
        "median_step_ms": 1000 * statistics.median(seconds for _, seconds in steps[0]),
    }


def steps_of(metrics: Path) -> list[tuple[int, float]]:
    """A pserver's bytes in and out up to each step, and that step's seconds."""
    events = map(json.loads, metrics.read_text().splitlines())
    return [
        (sum(event["bytes_in"]) + sum(event["bytes_out"]), event["batch_cost"])
        for event in events
        if event["event"] == "step"
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=BUILD)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--pservers", type=int, default=8)
    parser.add_argument("--trainers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--transport", choices=["auto", "tcp"], default="tcp")
    args = parser.parse_args()

    figures = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        seen, fresh, profile = folder / "seen", folder / "fresh", folder / "profile.jsonl"
        write_programs(folder, args.rows)
        write_feeds([seen, fresh], args.rows, IDS_A_TRAINER * args.trainers * args.steps)
        for name, feed, flags in (
            ("even split", seen, ["--policy=round-robin", f"--write-profile={profile}"]),
            ("no profile", fresh, []),
            ("profile", fresh, [f"--profile={profile}"]),
            ("profile, recording", fresh, [f"--profile={profile}", f"--write-profile={profile}"]),
        ):
            figures[name] = train(args, folder, feed, flags)
            print(
                f"{name}:", ", ".join(f"{key} {value:.6g}" for key, value in figures[name].items())
            )
        print(json.dumps({**figures, "profile_bytes": profile.stat().st_size}))


if __name__ == "__main__":
    main()
