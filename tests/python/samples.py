"""The programs and data of the checkout that the package's tests use."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DIGITS = ROOT / "examples/digits"
PROGRAMS = ROOT / "tests/fixtures/programs"
SCRIPTS = ROOT / "tests/python/scripts"


def programs(name, suffix=".pb"):
    """A fixture's main and startup program."""
    return PROGRAMS / name / f"main{suffix}", PROGRAMS / name / f"startup{suffix}"


def train_digits(out):
    """The command's arguments for a short job."""
    words = ["train", DIGITS / "main.pb", "--startup", DIGITS / "startup.pb", "--out", out]
    words += ["--data", DIGITS / "train.safetensors", "--batch-size=64", "--steps=20"]
    return [*words, "--pservers=2", "--trainers=2", "--log-every=10"]
