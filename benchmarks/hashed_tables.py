"""The tables on hashed tables, and the check of the model in docs/sizing.md."""

import argparse
import os

from measure import BENCHMARKS, Command, bench, median, print_table, run, take_turns, with_range
from transport import TCP, TLS

CORES = len(os.sched_getaffinity(0))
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
        "blockmap `--hashed`, over TLS": bench("sparse", f"--hashed {TLS}"),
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


def link_cost(transport: str, rounds: int) -> float:
    """Core time for a link, from jobs that move the same bytes and keep all cores busy."""
    commands = {
        str(pservers): bench("small", f"{transport} --trainers 16 --pservers {pservers}", 60)
        for pservers in (4, 16)
    }
    runs = take_turns(commands, rounds)
    return (median(runs["16"]) - median(runs["4"])) * CORES / (16 * (16 - 4))


def sizing(args: argparse.Namespace) -> None:
    link_ms = link_cost(TLS, args.rounds)
    print(f"A link: {link_ms:.3f} ms of a core, or {link_cost(TCP, args.rounds):.3f} without TLS")
    layouts = [(8, 2), (2, 2), (2, 16), (4, 1), (4, 8), (8, 8), (16, 4), (16, 16)]
    flags = TLS + " --optimizer adagrad --trainers {} --pservers {}"
    commands = {str(each): bench("new-keys", flags.format(*each), 20) for each in layouts}
    runs = take_turns(commands, args.rounds)
    # The first layout gives the cost of a key. The others check the model.
    keys_ms = median(runs[str(layouts[0])]) * CORES / 8 - 2 * link_ms
    print(f"A key: {keys_ms / IDS_IN_A_STEP * 1e3:.2f} us of a core\n")
    rows = {}
    for trainers, pservers in layouts:
        model = trainers * (keys_ms + pservers * link_ms) / CORES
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
