import subprocess
import sys
from pathlib import Path

import pytest

from blockmap._command import executable

SCRIPT = Path(__file__).parents[3] / "examples/fashion_mnist/train.py"

pytestmark = pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").exists(), reason="needs dataset-fashion-mnist"
)


def accuracies(*command):
    done = subprocess.run(
        [*command, "--limit=2000"], capture_output=True, text=True, timeout=300, check=False
    )
    assert done.returncode == 0, done.stderr
    lines = [line.split() for line in done.stdout.splitlines() if line.startswith("epoch ")]
    return {words[1]: float(words[3]) for words in lines}


def test_the_example_learns_as_its_plain_form_does_and_resumes(tmp_path):
    lines = SCRIPT.read_text().splitlines(keepends=True)
    plain = [line for line in lines if not line.endswith("  # blockmap\n")]
    assert len(lines) - len(plain) == 6
    (tmp_path / "plain.py").write_text("".join(plain))
    want = accuracies(sys.executable, tmp_path / "plain.py")["2:"]
    assert want > 0.65

    launch = [executable(), "launch", "--pservers=2", "--trainers=2", f"--log-dir={tmp_path}/log"]
    launch += [f"--checkpoints={tmp_path}/saved", "--resume", "--", sys.executable, SCRIPT]
    assert accuracies(*launch, "--batch_size=32", "--epochs=1").keys() == {"1:"}
    assert accuracies(*launch, "--batch_size=32") == {"2:": pytest.approx(want, abs=0.06)}
