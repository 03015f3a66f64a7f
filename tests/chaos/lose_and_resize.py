#!/usr/bin/env python3
"""Kills single processes of running jobs and resizes them, also both at once.

Each job must end with an unbroken run's bits. With --python, every fourth is a PyTorch job with
hashed tables.
"""

import argparse
import functools
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import kill_torch_jobs
from job import BLOCKMAP, kill_a_child, train_command, unbroken_weights, words

LIMIT_SECONDS = 180
GOOD = "jobs with the unbroken run's bits"
# What the launchers say, for the tally.
SIGNS = {
    "pservers outlived": r"pservers? [\d, -]+ (?:was|were) lost[^;\n]*; epoch",
    "pservers filled again": r" (?:is|are) back[^;\n]*; epoch",
    "trainers replaced alone": r" replaced; epoch",
    "restarts of a whole job": r"starting the job again",
}


class BuiltInJob:
    steps = 3000
    unbroken = staticmethod(functools.cache(unbroken_weights))

    def __init__(self, out, dice):
        self.folder, self.trainers = out, dice.randint(1, 3)

    def start(self, pservers, flags, log):
        command = train_command(self.folder, pservers, self.trainers, self.steps, *flags)
        return subprocess.Popen(command, stdout=log, stderr=log)

    def steps_done(self):
        log = self.folder / "log/workerlog.0"
        steps = re.findall(r": step: (\d+)/", log.read_text()) if log.exists() else []
        return int(steps[-1]) if steps else 0

    def has_unbroken_bits(self):
        expected = self.unbroken(self.folder.parent, self.trainers, self.steps)
        return (self.folder / "weights.safetensors").read_bytes() == expected


class TorchJob:
    steps = kill_torch_jobs.STEPS

    def __init__(self, out, dice, python):
        self.out, self.folder, self.python = out, out / "log", python
        self.style, self.trainers = dice.choice(kill_torch_jobs.STYLES), dice.randint(1, 2)
        out.mkdir()
        (out / "steps").touch()

    def start(self, pservers, flags, log):
        flags = ["--pservers", pservers, *flags]
        return kill_torch_jobs.start(self.python, self.out, self.style, self.trainers, flags, log)

    def steps_done(self):
        return (self.out / "steps").stat().st_size

    def has_unbroken_bits(self):
        expected = kill_torch_jobs.unbroken(self.python, self.out.parent, self.style, self.trainers)
        return kill_torch_jobs.exported(self.out) == expected


def disturb(job, dice, log, tally):
    """Runs the job to its end, and returns whether it succeeded."""
    replicas = dice.choice([1, 2, 2, 2, 3])
    flags = ["--replicas", replicas, "--max-restarts", 10]
    flags += ["--checkpoint-every", dice.choice([7, 50, 400])]
    flags += ["--transport", dice.choice(["auto", "tcp"])]
    launcher = job.start(dice.randint(replicas, 4), flags, log)
    deadline = time.monotonic() + LIMIT_SECONDS
    resizes = []
    try:
        for step in sorted(dice.sample(range(1, job.steps), dice.randint(2, 5))):
            while job.steps_done() < step and launcher.poll() is None:
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.005)
            what = dice.choice(["kill", "kill", "resize", "resize", "both"])
            if what != "kill":
                count = dice.randint(replicas, 4)
                command = words(BLOCKMAP, "resize", job.folder, "--pservers", count)
                resizes.append(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log))
            if what != "resize":
                time.sleep(dice.uniform(0, 0.3 if what == "both" else 0.02))
                tally["processes killed"] += kill_a_child(launcher, dice)
        succeeded = launcher.wait(timeout=deadline - time.monotonic()) == 0
        # One may be refused, since another is going on or the job is about to end.
        tally["resizes"] += sum(resize.wait(timeout=LIMIT_SECONDS) == 0 for resize in resizes)
    except subprocess.TimeoutExpired:
        return False
    finally:
        for process in (launcher, *resizes):
            process.kill()
            process.wait()
    return succeeded


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", help="one that has PyTorch and torchdata")
    parser.add_argument("--jobs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the first job")
    parser.add_argument("--keep", type=Path, help="a folder for the files of jobs that fail")
    args = parser.parse_args()
    tally = Counter()
    with tempfile.TemporaryDirectory() as name:
        for seed in range(args.seed, args.seed + args.jobs):
            dice, out = random.Random(seed), Path(name, str(seed))
            is_torch = args.python and seed % 4 == 3
            job = TorchJob(out, dice, args.python) if is_torch else BuiltInJob(out, dice)
            tally["PyTorch jobs"] += bool(is_torch)
            with tempfile.TemporaryFile("a+") as log:
                succeeded = disturb(job, dice, log, tally)
                log.seek(0)
                said = log.read()
            tally.update({what: len(re.findall(sign, said)) for what, sign in SIGNS.items()})
            if succeeded and job.has_unbroken_bits():
                tally[GOOD] += 1
            else:
                how = "has other bits" if succeeded else "failed"
                lines = [line for line in said.splitlines() if ": step: " not in line]
                print(f"seed {seed} {how}:", *lines[-30:], sep="\n", flush=True)
                if args.keep:
                    shutil.copytree(out, args.keep / str(seed), dirs_exist_ok=True)
            shutil.rmtree(out)
    print(f"{args.jobs} jobs: " + ", ".join(f"{count} {what}" for what, count in tally.items()))
    return 0 if tally[GOOD] == args.jobs and tally["processes killed"] + tally["resizes"] > 0 else 1


if __name__ == "__main__":
    sys.exit(main())
