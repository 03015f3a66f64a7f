import re
import subprocess
import sys

from samples import ROOT
from serving import export

from blockmap._command import executable


def test_deepfms_dense_part_matches_in_onnxruntime(tmp_path):
    def output_of(script, *arguments, launcher=()):
        words = [*launcher, sys.executable, ROOT / "examples/deepfm" / script, *arguments]
        return subprocess.check_output(words, text=True)

    log, saved = tmp_path / "clicks.txt", tmp_path / "saved"
    log.write_text(output_of("make_log.py", "--samples=3000"))
    launcher = [
        executable(),
        "launch",
        "--pservers=1",
        "--trainers=1",
        "--checkpoints",
        saved,
        "--",
    ]
    output_of("train.py", log, launcher=launcher)
    said = output_of("to_onnx.py", log, export(saved, tmp_path / "model"), tmp_path / "dense.onnx")
    assert float(re.search(r"within (\S+) of PyTorch on 300 samples", said)[1]) < 1e-5
