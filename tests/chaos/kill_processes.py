#!/usr/bin/env python3
"""Kills random processes of jobs at random moments. Each must end with an unbroken run's bits."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from job import BLOCKMAP, kill_a_child, train_command, unbroken_weights

STEPS = 1500


def run_job(out, trainers, dice, tally):
    """Returns the job's log, and whether it succeeded."""
    flags = ["--checkpoint-every", dice.choice([7, 50, 400]), "--keep", dice.choice([1, 3])]
    flags += ["--transport", dice.choice(["auto", "tcp"]), "--max-restarts", 10, "--resume"]
    if dice.random() < 0.3:
        flags += ["--pserver-memory", "1MiB"]  # No room for a snapshot.
    with tempfile.TemporaryFile("w+") as log:

        def start():
            command = train_command(out, dice.randint(1, 4), trainers, STEPS, *flags)
            return subprocess.Popen(command, stdout=log, stderr=log)

        train = start()
        for _ in range(dice.randint(1, 4)):
            time.sleep(dice.uniform(0.02, 0.7))
            if dice.random() > 0.15:
                tally["pservers and trainers killed"] += kill_a_child(train, dice)
            elif train.poll() is None:
                # As when a machine is lost. The job is then requeued, on another layout.
                train.kill()
                train.wait()
                time.sleep(0.1)
                tally["whole jobs killed"] += 1
                train = start()
        try:
            status = train.wait(timeout=120)
        finally:
            train.kill()
        log.seek(0)
        return log.read(), status == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the first job")
    args = parser.parse_args()
    tally = Counter()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        expected = {count: unbroken_weights(scratch, count, STEPS) for count in (1, 2, 3)}
        for seed in range(args.seed, args.seed + args.jobs):
            dice = random.Random(seed)
            out, trainers = scratch / str(seed), dice.randint(1, 3)
            log, succeeded = run_job(out, trainers, dice, tally)
            tally["resumptions from a checkpoint"] += log.count("resuming from")
            tally["trainers replaced alone"] += log.count(" replaced; epoch")
            verify = [BLOCKMAP, "verify", out / "checkpoints"]
            if (
                succeeded
                and "damaged" not in log
                and (out / "weights.safetensors").read_bytes() == expected[trainers]
                and subprocess.run(verify, check=False, capture_output=True).returncode == 0
            ):
                tally["jobs with the unbroken run's bits"] += 1
            else:
                print(f"seed {seed} failed:\n{log[-3000:]}", flush=True)
    print(f"{args.jobs} jobs: " + ", ".join(f"{count} {what}" for what, count in tally.items()))
    holds = tally["jobs with the unbroken run's bits"] == args.jobs
    recoveries = tally["resumptions from a checkpoint"] + tally["trainers replaced alone"]
    return 0 if holds and recoveries > 0 else 1


if __name__ == "__main__":
    sys.exit(main())
