#!/usr/bin/env python3
"""Cuts and restores the cable between two network namespaces, each with a pserver and a trainer.

The job must end with an unbroken run's bits. Exits with 77 if it cannot make namespaces.
"""

import argparse
import contextlib
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from job import BLOCKMAP, DATA, PROGRAMS, unbroken_weights, words

STEPS_A_CUT = 3000
# A silence of 4 s makes a process call again, and one of 8 s ends the job.
FAILURE_TIMEOUT = "10s"


class Host:
    """A namespace with no name, which lives as long as a process that waits on a pipe."""

    def __init__(self, stack):
        command = ["unshare", "--net", "sh", "-c", "echo && read -r _"]
        pipe = subprocess.PIPE
        self.stack = stack
        self.holder = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe))
        if not self.holder.stdout.readline():
            print("Skipped: making a network namespace needs CAP_SYS_ADMIN")
            sys.exit(77)

    def inside(self, *command):
        return words("nsenter", f"--net=/proc/{self.holder.pid}/ns/net", *command)

    def ip(self, arguments):
        subprocess.run(self.inside("ip", *arguments.split()), check=True)

    def start(self, log, *arguments):
        with log.open("w") as file:
            process = subprocess.Popen(self.inside(BLOCKMAP, *arguments), stderr=file)
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process


def wait_for_a_step(log, processes):
    before = log.read_text().count(": step: ")
    while log.read_text().count(": step: ") == before:
        if any(process.poll() is not None for process in processes):
            return False
        time.sleep(0.01)
    return True


def run(scratch, stack, cuts, dice):
    hosts = [Host(stack), Host(stack)]
    hosts[0].ip(f"link add cable type veth peer name cable netns {hosts[1].holder.pid}")
    for index, host in enumerate(hosts):
        host.ip(f"address add 192.0.2.{index + 1}/24 dev cable")
        host.ip("link set cable up")
        host.ip("link set lo up")
    plan, secret, weights = scratch / "plan", scratch / "job.pem", scratch / "weights"
    layout = ["--pservers", "192.0.2.1:6170,192.0.2.2:6170", "--trainers", 2, "--out", plan]
    for command in (["transpile", *PROGRAMS, *layout], ["credentials", secret]):
        subprocess.run(words(BLOCKMAP, *command), check=True, capture_output=True)
    shared = [plan, "--credentials", secret, "--failure-timeout", FAILURE_TIMEOUT]
    saving = ["--checkpoints", scratch / "checkpoints", "--checkpoint-every", 50]
    training = [*DATA, "--steps", cuts * STEPS_A_CUT, "--weights", weights]
    processes = []
    for i, host in enumerate(hosts):
        processes += [
            host.start(scratch / f"pserver{i}.log", "pserver", *shared, "--index", i, *saving),
            host.start(scratch / f"trainer{i}.log", "trainer", *shared, "--rank", i, *training),
        ]
    made = 0
    while made < cuts and wait_for_a_step(scratch / "trainer0.log", processes):
        time.sleep(dice.uniform(0, 0.1))
        host = dice.choice(hosts)
        host.ip("link set cable down")
        # TCP outlasts a short cut by itself. After a long one the connections are made again.
        time.sleep(dice.uniform(4.2, 5) if made % 2 == 0 else dice.uniform(0.05, 2))
        host.ip("link set cable up")
        made += 1
    succeeded = all(process.wait(timeout=300) == 0 for process in processes)
    logs = [log.read_text() for log in sorted(scratch.glob("*.log"))]
    mended = sum(log.count(" is back") for log in logs) // 2
    same = succeeded and weights.read_bytes() == unbroken_weights(scratch, 2, cuts * STEPS_A_CUT)
    print(f"{made} cuts, {mended} connections made again, the unbroken run's bits: {same}")
    if not same:
        print("\n".join(log[-1500:] for log in logs))
    return same and made == cuts and mended > 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuts", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        return 0 if run(Path(scratch), stack, args.cuts, random.Random(args.seed)) else 1


if __name__ == "__main__":
    sys.exit(main())
