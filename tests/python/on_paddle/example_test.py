import subprocess
import sys
from pathlib import Path

import pytest

from blockmap._command import executable

SCRIPT = Path(__file__).parents[3] / "examples/paddle_fashion_mnist/train.py"

pytestmark = pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").exists(), reason="needs dataset-fashion-mnist"
)


def accuracy(*command):
    arguments = ["--limit=2000", "--epochs=1"]
    done = subprocess.run(
        [*command, *arguments], capture_output=True, text=True, timeout=300, check=False
    )
    assert done.returncode == 0, done.stderr
    (line,) = {line for line in done.stdout.splitlines() if line.startswith("epoch 1: ")}
    return float(line.split()[-1])


def test_the_example_learns_alone_and_launched_as_its_plain_form_does(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    lines = SCRIPT.read_text().splitlines(keepends=True)
    plain = [line for line in lines if not line.endswith("  # blockmap\n")]
    assert len(lines) - len(plain) == 6
    (tmp_path / "plain.py").write_text("".join(plain))
    want = accuracy(sys.executable, tmp_path / "plain.py")
    assert want > 0.65
    assert accuracy(sys.executable, SCRIPT) == pytest.approx(want, abs=0.01)
    launch = [executable(), "launch", "--pservers=2", "--trainers=2", f"--log-dir={tmp_path}/log"]
    got = accuracy(*launch, "--", sys.executable, SCRIPT, "--batch_size=32")
    assert got == pytest.approx(want, abs=0.06)
