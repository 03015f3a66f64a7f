#!/usr/bin/env python3
"""Kills random processes of PyTorch jobs. Each must end with an unbroken run's bits."""

import argparse
import functools
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from job import BLOCKMAP, ROOT, kill_a_child, words

SCRIPT = Path(__file__).with_name("torch_script.py")
STYLES = ("epochs", "loader", "workers", "stateful")
STEPS = 300  # Of trainer 0, at least.


def start(python, out, style, trainers, flags, log):
    layout = ["--trainers", trainers, "--log-dir", out / "log", "--checkpoints", out / "saved"]
    command = words(BLOCKMAP, "launch", *layout, *flags, "--", python, SCRIPT, style, out / "steps")
    variables = {"PYTHONPATH": str(ROOT / "build/python"), "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log)


def exported(out):
    path = out / "all.safetensors"
    export = words(BLOCKMAP, "export", out / "saved", "--with-state", "--out", path)
    subprocess.run(export, check=True, capture_output=True)
    return path.read_bytes()


@functools.cache
def unbroken(python, scratch, style, trainers):
    out = scratch / f"unbroken-{style}-{trainers}"
    out.mkdir()
    if start(python, out, style, trainers, ["--pservers", 1], subprocess.DEVNULL).wait() != 0:
        sys.exit(f"the unbroken job failed:\n{(out / 'log/workerlog.0').read_text()[-3000:]}")
    return exported(out)


def run_job(python, out, style, trainers, dice, tally):
    """Returns the job's log, and whether it succeeded."""
    flags = ["--checkpoint-every", dice.choice([1, 7, 50]), "--keep", dice.choice([1, 3])]
    flags += ["--transport", dice.choice(["auto", "tcp"]), "--max-restarts", 10, "--resume"]
    out.mkdir()
    (steps := out / "steps").touch()
    with tempfile.TemporaryFile("w+") as log:

        def launch():
            pservers = ["--pservers", dice.randint(1, 3)]
            return start(python, out, style, trainers, [*flags, *pservers], log)

        job = launch()
        try:
            # By steps, since most of such a job's time goes on importing PyTorch.
            for step in sorted(dice.sample(range(1, STEPS), dice.randint(1, 2))):
                deadline = time.monotonic() + 120
                while steps.stat().st_size < step and job.poll() is None:
                    if time.monotonic() > deadline:
                        job.kill()
                    time.sleep(0.002)
                if dice.random() > 0.2:
                    tally["pservers and trainers killed"] += kill_a_child(job, dice)
                elif job.poll() is None:
                    job.kill()
                    job.wait()
                    time.sleep(0.5)
                    tally["whole jobs killed"] += 1
                    job = launch()
                time.sleep(0.5)
            status = job.wait(timeout=120)
        finally:
            job.kill()
        log.seek(0)
        return log.read(), status == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="one that has PyTorch and torchdata")
    parser.add_argument("--jobs", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0, help="of the first job")
    args = parser.parse_args()
    tally = Counter()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for seed in range(args.seed, args.seed + args.jobs):
            dice = random.Random(seed)
            out, style, trainers = scratch / str(seed), STYLES[seed % 4], dice.randint(1, 2)
            log, succeeded = run_job(args.python, out, style, trainers, dice, tally)
            logs = (out / "log/serverlog.0").read_text()
            tally["resumptions from a checkpoint"] += logs.count("resuming from")
            tally["trainers replaced alone"] += logs.count(" replaced; epoch")
            if succeeded and exported(out) == unbroken(args.python, scratch, style, trainers):
                tally["jobs with the unbroken run's bits"] += 1
            else:
                print(f"seed {seed} ({style}) failed:\n{log[-3000:]}", flush=True)
    print(f"{args.jobs} jobs: " + ", ".join(f"{count} {what}" for what, count in tally.items()))
    holds = tally["jobs with the unbroken run's bits"] == args.jobs
    recoveries = tally["resumptions from a checkpoint"] + tally["trainers replaced alone"]
    return 0 if holds and recoveries > 0 else 1


if __name__ == "__main__":
    sys.exit(main())
