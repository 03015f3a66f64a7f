#!/usr/bin/env python3
"""Takes a program from 8 to 16 pservers with --previous, one at a time, and checks each step."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

FIRST, LAST = 8, 16
MOST_MOVED = 1.1  # Times the new pserver's share.
MOST_IMBALANCE = 1.02
MOST_BLOCKS = 2  # Times a fresh plan's.
Blocks = dict[str, list[dict[str, Any]]]


def transpile(args: argparse.Namespace, out: Path, pservers: int, *flags: str) -> Blocks:
    command = [args.binary, "transpile", args.case / "main.pb", "--out", out, *flags]
    command += ["--startup", args.case / "startup.pb", f"--pservers={pservers}", "--trainers=2"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(result.stderr[-2000:])
    variables = json.loads((out / "block_map.json").read_text())["variables"]
    return {variable["name"]: variable["blocks"] for variable in variables}


def moved(before: Blocks, after: Blocks) -> int:
    return sum(
        max(
            0, min(a["offset"] + a["size"], b["offset"] + b["size"]) - max(a["offset"], b["offset"])
        )
        for name in after
        for a in before[name]
        for b in after[name]
        if a["pserver"] != b["pserver"]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("case", type=Path, help="a folder with main.pb and startup.pb")
    args = parser.parse_args()

    holds = True
    with tempfile.TemporaryDirectory() as scratch:
        plan = Path(scratch, "plan")
        fresh = sum(map(len, transpile(args, plan, LAST).values()))
        before = transpile(args, plan, FIRST)
        for count in range(FIRST + 1, LAST + 1):
            after = transpile(args, plan, count, f"--previous={plan}")
            blocks = [block for each in after.values() for block in each]
            loads = [sum(b["size"] for b in blocks if b["pserver"] == j) for j in range(count)]
            share = sum(loads) / count
            shares_moved, imbalance = moved(before, after) / share, max(loads) / share
            print(
                f"{count} pservers: moved {shares_moved:.4f} shares, fullest {imbalance:.4f} and "
                f"emptiest {min(loads) / share:.4f} of the mean, {len(blocks)} blocks"
            )
            holds &= shares_moved <= MOST_MOVED and imbalance <= MOST_IMBALANCE
            before = after
    holds &= len(blocks) <= MOST_BLOCKS * fresh
    print(f"a fresh plan has {fresh} blocks: growing {'holds' if holds else 'FAILED'}")
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
