"""The tables on what the network costs: a step against its floor, and the time under a lock."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from measure import (
    BUILD,
    WORKLOADS,
    Command,
    Figures,
    bench,
    median,
    print_table,
    run,
    take_turns,
    timed_steps,
    with_range,
)

TCP, TLS = "--transport tcp", "--transport tcp --tls"


def floor(args: argparse.Namespace) -> None:
    rows: dict[str, list[str]] = {}
    with tempfile.TemporaryDirectory() as folder:
        credentials = Path(folder) / "job.pem"
        subprocess.run(
            [BUILD / "blockmap", "credentials", credentials], capture_output=True, check=True
        )
        for workload in WORKLOADS:
            sent = round(run(bench(workload, TCP, 5))["trainer_bytes_per_step"] / 2)
            raw: Command = [BUILD / "benchmarks/raw_tcp", str(sent), str(timed_steps(workload))]
            commands = {
                "blockmap in shared memory": bench(workload),
                "Raw TCP": raw,
                "blockmap over TCP": bench(workload, TCP),
                "Raw TLS": [*raw, credentials],
                "blockmap over TLS": bench(workload, TLS),
            }
            runs = take_turns(commands, args.rounds)
            for name, each in runs.items():
                rows.setdefault(name, []).append(with_range(each))
            for link in ("TCP", "TLS"):
                least = median(runs[f"Raw {link}"]) + median(runs["blockmap in shared memory"])
                ratio = median(runs[f"blockmap over {link}"]) / least
                rows.setdefault(f"**Over {link} / its floor**", []).append(f"**{ratio:.2f}**")
    print_table(["ms a step", *WORKLOADS], rows)


def lock_times(command: Command) -> Figures:
    with tempfile.NamedTemporaryFile("r") as report:
        library = BUILD / "benchmarks/liblock_times.so"
        run(["env", f"LD_PRELOAD={library}", f"BLOCKMAP_LOCK_TIMES={report.name}", *command])
        (pserver,) = (times for times in map(json.loads, report) if times["is_pserver"])
    return {
        "share": 100 * pserver["held_ns"] / pserver["cpu_ns"],
        "mean": pserver["held_ns"] / pserver["holds"] / 1e3,
        "longest": pserver["longest_ns"] / 1e3,
    }


def locks(args: argparse.Namespace) -> None:
    commands = {f"`{workload}`": bench(workload, TLS) for workload in WORKLOADS}
    commands["`new-keys`"] = bench("new-keys", f"{TLS} --optimizer adagrad", 100)
    rows = {}
    for name, command in commands.items():
        runs = [lock_times(command) for _ in range(args.rounds)]
        share = median(runs, "share")
        rows[name] = [f"{share:.1f}%", with_range(runs, "mean"), with_range(runs, "longest")]
    head = ["Workload", "Share of the pserver's core time", "Mean hold, us", "Longest hold, us"]
    print_table(head, rows)
