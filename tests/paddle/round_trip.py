"""Stock Paddle loads an export, and saves a folder that --init reads. No byte may change.

Run it with a Python that has Paddle 1.8 to 2.6. With an argument, Paddle's folder is left there.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import paddle

ROOT = Path(__file__).resolve().parents[2]
FIXTURE = ROOT / "tests/fixtures/programs/every_state"
CHECKPOINT = ROOT / "tests/fixtures/formats/checkpoint_v1"


def blockmap(*arguments):
    command = [str(word) for word in (ROOT / "build/blockmap", *arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def main(scratch):
    if paddle.__version__.startswith("1."):
        static = paddle.fluid
        io, place = static.io, static.CPUPlace()
    else:
        paddle.enable_static()
        static, io, place = paddle.static, paddle.distributed.io, paddle.CPUPlace()
    program = static.Program.parse_from_string((FIXTURE / "main.pb").read_bytes())
    executor = static.Executor(place)
    exported, again = scratch / "exported", scratch / "again"
    saved = Path(sys.argv[1]) if len(sys.argv) > 1 else scratch / "saved"

    blockmap("export", CHECKPOINT, "--format", "paddle", "--out", exported)
    io.load_persistables(executor, str(exported), program)

    def value(name):
        return np.array(static.global_scope().find_var(name).get_tensor())

    assert value("table").shape == (12, 4)
    assert value("@LR_DECAY_COUNTER@").tolist() == [5]
    assert np.allclose(value("w_beta1_pow_acc_0"), 0.9**7)
    io.save_persistables(executor, str(saved), program)
    assert files(saved) == files(exported)

    programs = [FIXTURE / "main.pb", "--startup", FIXTURE / "startup.pb", "--min-block-size", 1]
    data = ["--data", CHECKPOINT.parent / "every_state_feed.safetensors", "--batch-size", 5]
    layout = ["--pservers", 3, "--trainers", 1, "--steps", 0, "--out", scratch / "run"]
    blockmap("train", *programs, *data, *layout, "--init", saved)
    blockmap("export", scratch / "run", "--format", "paddle", "--out", again)
    assert files(again) == files(saved)
    print(f"Paddle {paddle.__version__} loaded and saved {len(files(saved))} variables unchanged")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
