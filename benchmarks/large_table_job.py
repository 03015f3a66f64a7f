"""Saves, serves and exports a hashed table of 20M keys, and writes the figures as JSON.

It runs as the one trainer of `blockmap launch`, which lifecycle.py starts.
"""

from __future__ import annotations

import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from measure import BUILD, Command, Figures

import blockmap

KEYS, WIDTH = 20_000_000, 16
STEPS_IN_A_SAVE = 4  # Between them they touch 1% of the keys.
WHOLE_SAVES, SAVES, LOOKUP_IDS = 2, 5, 26_624
FOLDER, SERVER = Path(sys.argv[1]), sys.argv[2]


def new_table() -> blockmap.torch.Embedding:
    return blockmap.torch.Embedding(None, WIDTH, optimizer="sgd", learning_rate=0.1)


def keys_of(ids: torch.Tensor) -> torch.Tensor:
    return ids * 0x1E3779B97F4A7C15


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def own_bytes(checkpoint: Path) -> int:
    """Those of the files that no earlier checkpoint has."""
    facts = [path.stat() for path in checkpoint.iterdir()]
    return sum(each.st_size for each in facts if each.st_nlink == 1)


class Pserver:
    def __init__(self) -> None:
        pid = subprocess.check_output(["pgrep", "--full", f" pserver .*{FOLDER}"], text=True)
        self._process = Path("/proc", pid.strip())

    def forget_peak(self) -> None:
        (self._process / "clear_refs").write_text("5")

    def peak(self) -> int:
        return int(re.findall(r"VmHWM:\s+(\d+)", (self._process / "status").read_text())[0])

    def last_pause(self) -> float:
        log = (FOLDER / "log/serverlog.0").read_text()
        return float(re.findall(r"with a pause of ([\d.]+)", log)[-1])


class Job:
    def __init__(self) -> None:
        self.table, self.steps = new_table(), 0
        inner = torch.optim.SGD(self.table.parameters())
        self.optimizer = blockmap.torch.DistributedOptimizer(inner, self.table)

    def step(self, ids: torch.Tensor) -> None:
        self.table(keys_of(ids)).sum().backward()
        self.optimizer.step()
        self.steps += 1

    def checkpoint(self) -> Path:
        return FOLDER / f"saved/step-{self.steps}"


def measure_save(job: Job, served: torch.nn.Module, pserver: Pserver, whole: int) -> Figures:
    batches = torch.randperm(KEYS)[: KEYS // 100].chunk(STEPS_IN_A_SAVE)
    pserver.forget_peak()
    before = pserver.peak()
    steps = [seconds_of(lambda ids=ids: job.step(ids)) for ids in batches]  # type: ignore[misc]
    due, key = time.perf_counter(), keys_of(batches[-1][:1])
    job.optimizer.save_checkpoint()
    row = job.table(key).detach()
    while not torch.equal(served(key), row):
        time.sleep(0.005)
    return {
        "served_after_s": time.perf_counter() - due,
        "bytes_percent": 100 * own_bytes(job.checkpoint()) / whole,
        "memory_percent": 100 * (pserver.peak() / before - 1),
        "pause_ms": 1000 * pserver.last_pause(),
        "step_ms": 1000 * statistics.median(steps),
    }


def measure_saves() -> Figures:
    job, served = Job(), new_table()
    for ids in torch.arange(KEYS).chunk(80):
        job.table.add_rows(keys_of(ids), torch.rand(len(ids), WIDTH))
    for _ in range(WHOLE_SAVES):
        job.step(torch.arange(1))
        job.optimizer.save_checkpoint()
    words: Command = [BUILD / "blockmap", "serve", FOLDER / "saved", "--pservers", SERVER]
    with subprocess.Popen(words) as server:
        try:
            blockmap.torch.connect(served, SERVER, timeout=300)
            pserver, whole = Pserver(), own_bytes(job.checkpoint())
            saves = [measure_save(job, served, pserver, whole) for _ in range(SAVES)]
        finally:
            server.kill()
    job.optimizer.close()
    return {key: statistics.median(each[key] for each in saves) for key in saves[0]}


def export(name: str, *flags: str | Path) -> float:
    words: Command = [
        BUILD / "blockmap",
        "export",
        FOLDER / "saved",
        "--out",
        FOLDER / name,
        *flags,
    ]
    return seconds_of(lambda: subprocess.run(words, check=True, stdout=subprocess.DEVNULL))


def measure_lookups() -> Figures:
    before_last = FOLDER / f"saved/step-{WHOLE_SAVES + (SAVES - 1) * STEPS_IN_A_SAVE}"
    figures = {"export_s": export("whole"), "delta_s": export("delta", "--since", before_last)}
    local, plain = new_table(), torch.nn.Embedding(KEYS, WIDTH)
    figures["load_s"] = seconds_of(lambda: blockmap.torch.load_export(local, FOLDER / "whole"))
    ours, theirs = [], []
    with torch.no_grad():
        for _ in range(300):
            ids = torch.randint(KEYS, (LOOKUP_IDS,))
            keys = keys_of(ids)
            ours.append(seconds_of(lambda keys=keys: local(keys)))  # type: ignore[misc]
            theirs.append(seconds_of(lambda ids=ids: plain(ids)))  # type: ignore[misc]
    figures["lookup_ms"] = 1000 * statistics.median(ours)
    figures["plain_lookup_ms"] = 1000 * statistics.median(theirs)
    return figures


if __name__ == "__main__":
    (FOLDER / "figures").write_text(json.dumps(measure_saves() | measure_lookups()))
