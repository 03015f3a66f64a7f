"""A trainer of `blockmap launch` for losses.py. Trainer 0 writes its figures as JSON.

It works in a folder of its own, by which it tells its job's pservers from any others.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from measure import BUILD, Figures
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import blockmap

BATCH, FIELDS, WIDTH = 1024, 26, 64
ROWS_IN_A_GB = 10**9 // (4 * WIDTH)
MLPS = {"mlp": (1024, 6), "tiny": (64, 2)}
WARM_UP_STEPS, TIMED_STEPS = 10, 200


class Clicks(nn.Module):  # type: ignore[misc]
    def __init__(self, rows: int, *, is_hashed: bool = False) -> None:
        super().__init__()
        self.table = blockmap.torch.Embedding(None if is_hashed else rows, WIDTH)
        self.head = nn.Sequential(nn.Linear(FIELDS * WIDTH, 64), nn.ReLU(), nn.Linear(64, 1))
        self.rows = rows

    def inputs(self, batches: int) -> torch.Tensor:
        return torch.randint(self.rows, (batches * BATCH, FIELDS))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.table(ids).flatten(1))


class Mlp(nn.Sequential):  # type: ignore[misc]
    def __init__(self, width: int, layers: int) -> None:
        hidden = (each for _ in range(layers) for each in (nn.Linear(width, width), nn.ReLU()))
        super().__init__(*hidden, nn.Linear(width, 1))
        self.width = width

    def inputs(self, batches: int) -> torch.Tensor:
        return torch.randn(batches * 64, self.width)


def pservers() -> dict[int, Path]:
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            words = (process / "cmdline").read_text().replace("=", "\0").split("\0")
            if "pserver" in words and (process / "cwd").samefile("."):
                found[int(words[words.index("--index") + 1])] = process
    return found


def core_seconds(process: Path) -> float:
    user, system = (process / "stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def step_seconds(model: Clicks | Mlp, batches: int, size: int | None = None) -> Iterator[float]:
    """A loop that can be resumed at every step. Each time covers a whole turn of it."""
    inner = torch.optim.SGD(model.parameters(), 0.01)
    optimizer = blockmap.torch.DistributedOptimizer(inner, model)
    if isinstance(model, Clicks) and model.table.num_embeddings is None:
        for keys in torch.arange(model.rows).chunk(64):
            model.table.add_rows(keys, torch.zeros(len(keys), WIDTH))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    inputs = model.inputs(batches)
    size = size or len(inputs) // batches
    order = [slice(first, first + size) for first in range(0, len(inputs), size)]
    loader = DataLoader(TensorDataset(inputs), batch_size=None, sampler=order)
    state, start = optimizer.resume(epoch=0, loader=loader, total=0.0), time.perf_counter()
    while state["epoch"] < 1000:
        for (batch,) in loader:
            optimizer.zero_grad()
            loss = (model(batch) - 1).square().mean()
            loss.backward()
            optimizer.step()
            scheduler.step()
            state["total"] += loss.item()
            yield time.perf_counter() - start
            start = time.perf_counter()
        state["epoch"] += 1


def take(steps: Iterator[float], count: int) -> list[float]:
    """Not by islice, within which a loader cannot be resumed."""
    return [next(steps) for _ in range(count)]


def median_ms(steps: Iterator[float], count: int) -> float:
    return 1000 * statistics.median(take(steps, count))


def kill(kind: str) -> Figures:
    """Without --max-restarts, so the job cannot have gone back to an earlier step."""
    steps = step_seconds(
        Clicks(ROWS_IN_A_GB) if kind == "table" else Mlp(4096, 15),
        100,
        size=None if kind == "table" else 1,
    )
    usual = median_ms(steps, 7)
    victim, start = int(pservers()[0].name), time.perf_counter()
    os.kill(victim, signal.SIGKILL)
    next(steps)
    return {"median_step_ms": usual, "recovery_ms": 1000 * (time.perf_counter() - start)}


def resize(kind: str) -> Figures:
    steps = step_seconds(Clicks(2 * ROWS_IN_A_GB, is_hashed=kind == "hashed"), 400)
    usual, start, during = median_ms(steps, 50), time.perf_counter(), []
    words = [str(BUILD / "blockmap"), "resize", "log", "--pservers=3"]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL) as command:
        while command.poll() is None:
            during.append(next(steps))
    seconds = time.perf_counter() - start
    if command.returncode != 0:
        sys.exit("the resize has failed")
    longest = max(*during, *take(steps, 5))
    return {"median_step_ms": usual, "longest_step_ms": 1000 * longest, "resize_s": seconds}


def train(kind: str) -> Figures:
    model = Clicks(1_000_000) if kind == "clicks" else Mlp(*MLPS[kind])
    steps = step_seconds(model, WARM_UP_STEPS + TIMED_STEPS)
    median_ms(steps, WARM_UP_STEPS)
    processes = pservers().values()
    before = sum(map(core_seconds, processes))
    usual = median_ms(steps, TIMED_STEPS)
    used = sum(map(core_seconds, processes)) - before
    return {"median_step_ms": usual, "pserver_core_ms": 1000 * used / TIMED_STEPS}


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    figures = {"kill": kill, "resize": resize, "train": train}[sys.argv[1]](sys.argv[2])
    if blockmap.rank() == 0:
        Path("figures").write_text(json.dumps(figures))
