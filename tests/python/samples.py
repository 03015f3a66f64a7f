"""The programs and data of the checkout that the package's tests use."""

import json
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


def write_tensors(path, tensors):
    header, end = {}, 0
    for name, values in tensors.items():
        kind, span = (
            {"int64": "I64", "float32": "F32"}[values.dtype.name],
            [end, end + values.nbytes],
        )
        header[name], end = {"dtype": kind, "shape": values.shape, "data_offsets": span}, span[1]
    text = json.dumps(header).encode()
    content = b"".join(values.tobytes() for values in tensors.values())
    path.write_bytes(len(text).to_bytes(8, "little") + text + content)
    return path
