"""Prints the runtime's tables as Markdown. benchmarks/run prepares what it needs."""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from hashed_tables import hashed, sizing
from lifecycle import lifecycle
from losses import recovery, replacing, replicas, resizing
from measure import (
    BENCHMARKS,
    BUILD,
    WORKLOADS,
    Command,
    bench,
    median,
    print_table,
    run,
    take_turns,
    with_range,
)
from recommendation import dlrm, dlrm_growth, prefetch
from transport import TCP, TLS, floor, locks

OURS, OURS_TLS, OURS_TCP = "blockmap on one host", "blockmap over TLS", "blockmap over plain TCP"


class Peer(NamedTuple):
    environment: str
    arguments: str
    is_server: bool
    workloads: tuple[str, ...] = WORKLOADS


PEERS = {
    "PyTorch DDP": Peer("torch", "torch_gloo.py", False),
    "PyTorch gloo, flat": Peer("torch", "torch_gloo.py --flat", False),
    "MXNet (ps-lite)": Peer("mxnet", "mxnet_kvstore.py", True),
    "MXNet, flat": Peer("mxnet", "mxnet_kvstore.py --flat", True, ("big", "small")),
    "Paddle 1.8.5": Peer("paddle18", "paddle_fluid.py", True),
    "Paddle 2.6.2 fleet, async": Peer("paddle26", "paddle_fleet.py", True, ("sparse",)),
}


def peers(args: argparse.Namespace) -> None:
    rows: dict[str, list[str]] = {}
    for workload in WORKLOADS:
        commands = {
            OURS: bench(workload),
            OURS_TLS: bench(workload, TLS),
            OURS_TCP: bench(workload, TCP),
        }
        rivals = {name: peer for name, peer in PEERS.items() if workload in peer.workloads}
        for name, peer in rivals.items():
            script, *flags = peer.arguments.split()
            python = args.environments / peer.environment / "bin/python"
            commands[name] = [python, BENCHMARKS / "peers" / script, "--workload", workload, *flags]
        runs = take_turns(commands, args.rounds)
        for name in [OURS, OURS_TLS, OURS_TCP, *PEERS]:
            rows.setdefault(name, []).append(with_range(runs[name]) if name in runs else "")
        fastest = min(median(runs[name]) for name in rivals)
        server = min(median(runs[name]) for name, peer in rivals.items() if peer.is_server)
        for label, ratio in {
            f"**Fastest peer / {OURS}**": fastest / median(runs[OURS]),
            f"**Fastest parameter server / {OURS_TLS}**": server / median(runs[OURS_TLS]),
            f"**Fastest parameter server / {OURS_TCP}**": server / median(runs[OURS_TCP]),
        }.items():
            rows.setdefault(label, []).append(f"**{ratio:.2f}**")
    print_table(["ms a step", *WORKLOADS], rows)


def pytorch(args: argparse.Namespace) -> None:
    os.environ["PYTHONPATH"] = str(BUILD / "python")
    script = [args.environments / "torch/bin/python", BENCHMARKS / "peers/torch_models.py"]
    sides = {"blockmap": "blockmap", "DDP": "ddp", "DDP, fused Adam": "ddp-fused"}
    rows: dict[str, list[str]] = {}
    for model in ("mlp", "clipped", "sparse"):
        with tempfile.TemporaryDirectory() as logs:
            commands: dict[str, Command] = {
                name: [*script, "--model", model, "--on", side] for name, side in sides.items()
            }
            layout = ["--pservers=1", "--trainers=2", "--no-checkpoints", f"--log-dir={logs}", "--"]
            commands["blockmap"] = [BUILD / "blockmap", "launch", *layout, *commands["blockmap"]]
            runs = take_turns(commands, args.rounds)
        losses = [figures["loss"] for each in runs.values() for figures in each]
        if max(losses) > min(losses) * 1.001:
            sys.exit(f"the sides do not train alike: their last losses are {losses}")
        for name in sides:
            rows.setdefault(name, []).append(with_range(runs[name]))
        for name in list(sides)[1:]:
            ratio = median(runs[name]) / median(runs["blockmap"])
            rows.setdefault(f"**{name} / blockmap**", []).append(f"**{ratio:.2f}**")
    print_table(["ms a step", "MLP", "MLP, clipped in the loop", "Sparse"], rows)


def update(args: argparse.Namespace) -> None:
    counts = sorted({1, len(os.sched_getaffinity(0))})
    commands: dict[str, Command] = {
        str(count): [BUILD / "benchmarks/fused_update", str(count)] for count in counts
    }
    keys = ("update_ms", "update_gb_per_s", "copy_gb_per_s", "ratio")
    rows = {
        name: [with_range(runs, key) for key in keys]
        for name, runs in take_turns(commands, args.rounds).items()
    }
    print_table(["Threads", "ms", "GB/s", "memcpy GB/s", "Ratio"], rows)


def memory(_: argparse.Namespace) -> None:
    rows = {}
    for optimizer, arrays in (("sgd", 1), ("adam", 3)):
        for scale in (1, 10):
            needed = 64 * scale * (arrays + 2)
            flags = f"--optimizer {optimizer} --scale {scale} --transport"
            peaks = [
                run(bench("big", f"{flags} {transport}"))["pserver_max_mem_reserved_mb"]
                for transport in ("auto", "tcp")
            ]
            rows[f"{optimizer}, {64 * scale} MB"] = [str(needed), *map(str, peaks)]
    head = ["Weights", "Parameters, state and 2 gradients", "Peak, one host", "Peak, TCP"]
    print_table(head, rows)


def growth(args: argparse.Namespace) -> None:
    # Each with how many times the bytes of its table's first row it moves.
    series = {
        "--trainers": {count: count for count in (1, 2, 4, 8, 16)},
        "--pservers": dict.fromkeys((1, 2, 4, 8), 1),
        "--scale": {1: 1, 10: 10},
    }
    for flag, growths in series.items():
        rows = {str(count): [str(factor)] for count, factor in growths.items()}
        for workload in WORKLOADS:
            commands = {name: bench(workload, f"{flag} {name}") for name in rows}
            runs = take_turns(commands, args.rounds)
            for name, cells in rows.items():
                milliseconds = median(runs[name])
                cells.append(f"{milliseconds:.3g} ({milliseconds / median(runs['1']):.1f}x)")
        print_table([f"`{flag}`", "Dense bytes moved", *WORKLOADS], rows)


def checkpoint(args: argparse.Namespace) -> None:
    # Under the build, since /tmp may be in memory.
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:
        threads = str(len(os.sched_getaffinity(0)))
        runs = [run([BUILD / "benchmarks/checkpoint", folder, threads]) for _ in range(args.rounds)]
    rows = {}
    for label, ours, plain in (
        ("Save, against write and fsync", "save_ms", "write_ms"),
        ("Load, against read", "load_ms", "read_ms"),
        ("Pause for a snapshot, against memcpy", "pause_ms", "copy_ms"),
    ):
        ratio = median(runs, ours) / median(runs, plain)
        rows[label] = [with_range(runs, ours), with_range(runs, plain), f"**{ratio:.2f}**"]
    print_table([f"{runs[0]['bytes'] / 1e9:.2f} GB, in ms", "blockmap", "Plain", "Ratio"], rows)


def main() -> None:
    makers = [dlrm, prefetch, dlrm_growth, peers, pytorch, hashed, sizing, update, memory]
    tables = {table.__name__: table for table in [*makers, growth, floor, locks, checkpoint]}
    tables |= {each.__name__: each for each in (lifecycle, recovery, resizing, replacing, replicas)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"some of {', '.join(tables)}; by default all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--environments", type=Path, required=True, help="the peers' Pythons")
    args = parser.parse_args()
    if args.rounds < 1 or set(args.tables) - set(tables):
        parser.error(f"give at least one round, and tables out of {', '.join(tables)}")
    for name in args.tables or tables:
        tables[name](args)


if __name__ == "__main__":
    main()
