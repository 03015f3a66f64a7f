"""The tables on a DLRM-style step, beside TorchRec's."""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Iterable

from measure import BENCHMARKS, BUILD, Command, Figures, median, print_table, take_turns, with_range

# The systems add in other orders, and Adagrad's first steps magnify that.
LOSS_TOLERANCE = 0.01
TORCHREC = {
    "TorchRec, whole tables": "",
    "TorchRec, its planner's choice": "--planner",
    "TorchRec, whole tables, its pipeline": "--pipeline",
}


class Commands:
    def __init__(self, args: argparse.Namespace, logs: str) -> None:
        os.environ.update(
            PYTHONPATH=str(BUILD / "python"), OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo"
        )
        self._python, self._logs = args.environments / "torchrec/bin/python", logs

    @staticmethod
    def _script(flags: str) -> Command:
        return [BENCHMARKS / "peers/torch_dlrm.py", "--on", *flags.split()]

    def launched(self, flags: str, transport: str = "auto") -> Command:
        layout = f"--pservers=1 --trainers=2 --no-checkpoints --transport={transport}".split()
        launch: Command = [BUILD / "blockmap", "launch", *layout, f"--log-dir={self._logs}", "--"]
        return [*launch, self._python, *self._script(flags)]

    def under_torchrun(self, flags: str) -> Command:
        torchrun = "-m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1"
        return [self._python, *torchrun.split(), *self._script(flags)]

    def delayed(self, flags: str, milliseconds: int) -> Command:
        link: Command = [sys.executable, BENCHMARKS / "slow_link.py", f"--delay-ms={milliseconds}"]
        return [*link, "--", self._python, *self._script(flags)]


def measure(
    args: argparse.Namespace, choose: Callable[[Commands], dict[str, Command]]
) -> dict[str, list[Figures]]:
    with tempfile.TemporaryDirectory() as logs:
        return take_turns(choose(Commands(args, logs)), args.rounds)


def check_losses(runs: dict[str, list[Figures]], names: Iterable[str], tolerance: float) -> None:
    losses = [figures["loss"] for name in names for figures in runs[name]]
    if max(losses) > min(losses) * (1 + tolerance):
        sys.exit(f"the sides do not train alike: their last losses are {losses}")


def dlrm(args: argparse.Namespace) -> None:
    ours = {
        "A collection, on one host": ("collection", "auto"),
        "A collection, over TLS": ("collection", "tcp"),
        "A module for each table, on one host": ("bags", "auto"),
        "A collection of hashed tables, on one host": ("collection --hashed", "auto"),
    }

    def choose(commands: Commands) -> dict[str, Command]:
        return {
            **{name: commands.launched(*how) for name, how in ours.items()},
            **{name: commands.under_torchrun(f"torchrec {f}") for name, f in TORCHREC.items()},
            "The dense layers alone": commands.under_torchrun("dense"),
        }

    runs = measure(args, choose)
    check_losses(runs, ours, 0)
    check_losses(runs, [*ours, *TORCHREC], LOSS_TOLERANCE)
    best = min(median(runs[name]) for name in TORCHREC)
    rows = {name: [with_range(each), f"{best / median(each):.2f}"] for name, each in runs.items()}
    print_table(["", "ms a step", "Fastest TorchRec / this"], rows)


def prefetch(args: argparse.Namespace) -> None:
    ways = {"A collection": "collection", "A module for each table": "bags"}
    links = {"No delay": ("", 0), "Delay": ("", 1), "Delay, prefetched": ("--prefetch", 1)}
    runs = measure(
        args,
        lambda commands: {
            f"{way}, {link}": commands.delayed(f"{modules} {flags}", delay)
            for way, modules in ways.items()
            for link, (flags, delay) in links.items()
        },
    )
    check_losses(runs, runs, 0)
    rows = {}
    for way in ways:
        own = [runs[f"{way}, {link}"] for link in links]
        rows[way] = [*map(with_range, own), f"{median(own[2]) / median(own[0]):.2f}"]
    print_table(["ms a step", *links, "Prefetched / no delay"], rows)


def dlrm_growth(args: argparse.Namespace) -> None:
    # From a tenth of the rows, so that each fits in memory.
    sizes = {
        "The model with a tenth of its rows": "--rows=0.1",
        "Ten times the tables": "--rows=0.1 --tables=10",
        "Ten times the ids": "--rows=0.1 --ids=10",
        "Ten times the rows": "",
    }
    runs = measure(
        args,
        lambda commands: {
            n: commands.launched(f"collection --steps=15 {f}") for n, f in sizes.items()
        },
    )
    first = median(next(iter(runs.values())))
    rows = {name: [with_range(each), f"{median(each) / first:.1f}"] for name, each in runs.items()}
    print_table(["", "ms a step", "Times the first row"], rows)
