"""The tables on hashed tables, and the check of the model in docs/sizing.md."""

import argparse
import os

from measure import BENCHMARKS, Command, bench, median, print_table, run, take_turns, with_range

IDS_IN_A_STEP, WARM_UP_STEPS = 26_624, 5
RAW_KEY_BYTES = 8 + 2 * 16 * 4
MODEL_KEY_BYTES = 2 * 16 * 4 + 28
MODEL_PROCESS_BYTES = 32 << 20


def keys_after(steps: int) -> int:
    return (steps + WARM_UP_STEPS) * 2 * IDS_IN_A_STEP


def hashed(args: argparse.Namespace) -> None:
    fleet = [args.environments / "paddle26/bin/python", BENCHMARKS / "peers/paddle_fleet.py"]
    commands: dict[str, Command] = {
        "blockmap, with rows": bench("sparse"),
        "blockmap `--hashed`": bench("sparse", "--hashed"),
        "blockmap `--hashed --transport tcp`": bench("sparse", "--hashed --transport tcp"),
        "Paddle 2.6.2 fleet, async": [*fleet, "--workload", "sparse"],
    }
    runs = take_turns(commands, args.rounds)
    peer = median(runs["Paddle 2.6.2 fleet, async"])
    rows = {name: [with_range(each), f"{peer / median(each):.1f}"] for name, each in runs.items()}
    print_table(["`sparse`", "ms a step", "Paddle / this"], rows)

    keys = keys_after(935)
    grown = [run(bench("new-keys", "--optimizer adagrad", 935)) for _ in range(args.rounds)]
    for each in grown:
        each["memory"] = each["pserver_max_mem_reserved_mb"] * 2**20 / keys / RAW_KEY_BYTES
        each["slowest"] = each["slowest_step_ms"] / each["median_step_ms"]
    cells = [with_range(grown, key) for key in ("memory", "median_step_ms", "slowest")]
    head = ["`new-keys`", "Peak memory / raw bytes", "ms a step", "Slowest step / median"]
    print_table(head, {f"{keys:,} keys, Adagrad": cells})


def sizing(args: argparse.Namespace) -> None:
    layouts = [(16, 4), (16, 16), (2, 2), (2, 16), (4, 1), (4, 8), (8, 2), (8, 8)]
    flags = "--optimizer adagrad --transport tcp --trainers {} --pservers {}"
    commands = {str(each): bench("new-keys", flags.format(*each), 20) for each in layouts}
    runs = take_turns(commands, args.rounds)
    cores = len(os.sched_getaffinity(0))
    # The first two layouts keep all cores busy, and give the constants. The others check them.
    four, sixteen = (median(runs[str(each)]) * cores / 16 for each in layouts[:2])
    link_ms = (sixteen - four) / 12
    keys_ms = four - 4 * link_ms
    print(f"Of a core: {keys_ms / IDS_IN_A_STEP * 1e3:.2f} us a key, {link_ms:.2f} ms a link\n")
    rows = {}
    for trainers, pservers in layouts:
        model = trainers * (keys_ms + pservers * link_ms) / cores
        measured = runs[str((trainers, pservers))]
        cells = [f"{model:.0f}", with_range(measured), f"{median(measured) / model:.2f}"]
        rows[f"{trainers}, {pservers}"] = cells
    print_table(["Trainers, pservers", "Model, ms", "Measured, ms", "Measured / model"], rows)

    rows = {}
    for steps, pservers in ((35, 1), (185, 1), (185, 4), (560, 2)):
        flags = f"--optimizer adagrad --pservers {pservers}"
        peak = run(bench("new-keys", flags, steps))["pserver_max_mem_reserved_mb"]
        model = (keys_after(steps) / pservers * MODEL_KEY_BYTES + MODEL_PROCESS_BYTES) / 2**20
        rows[f"{keys_after(steps):,}, {pservers}"] = [
            f"{model:.0f}",
            str(peak),
            f"{peak / model:.2f}",
        ]
    print_table(["Keys, pservers", "Model, MiB", "Measured, MiB", "Measured / model"], rows)
