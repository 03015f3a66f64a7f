"""What the scripts share. The fixture's result changes if recovery forgets anything."""

import os
import signal
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BLOCKMAP = ROOT / "build/blockmap"
FIXTURE = ROOT / "tests/fixtures/programs/every_state"
PROGRAMS = [FIXTURE / "main.pb", "--startup", FIXTURE / "startup.pb", "--min-block-size", "1"]
FEED = ROOT / "tests/fixtures/formats/every_state_feed.safetensors"
DATA = ["--data", FEED, "--batch-size", "5", "--shuffle"]


def words(*parts):
    return [str(part) for part in parts]


def train_command(out, pservers, trainers, steps, *flags):
    layout = ["--pservers", pservers, "--trainers", trainers]
    rest = ["--steps", steps, "--log-every", 100, "--out", out, *flags]
    return words(BLOCKMAP, "train", *PROGRAMS, *DATA, *layout, *rest)


def unbroken_weights(scratch, trainers, steps):
    out = scratch / f"unbroken-{trainers}"
    subprocess.run(train_command(out, 1, trainers, steps), check=True, capture_output=True)
    return (out / "weights.safetensors").read_bytes()


def kill_a_child(train, dice):
    """Returns whether there was one. Its descriptor keeps a reused id from being hit."""
    listing = Path(f"/proc/{train.pid}/task/{train.pid}/children")
    try:
        child = dice.choice(listing.read_text().split())
        descriptor = os.pidfd_open(int(child))
    except (OSError, IndexError):
        return False
    try:
        if child not in listing.read_text().split():
            return False
        signal.pidfd_send_signal(descriptor, signal.SIGKILL)
    except OSError:
        return False
    finally:
        os.close(descriptor)
    return True
