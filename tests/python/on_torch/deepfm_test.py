"""The steps of examples/deepfm/README.md, on a short log."""

import gzip
import re
import runpy
import subprocess
import sys
import time

import numpy as np
import pytest
from samples import ROOT

from blockmap import _native
from blockmap._command import executable

EXAMPLE = ROOT / "examples/deepfm"
STEPS_IN_AN_EPOCH = 37  # The last has one sample, and so none for trainer 1.


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    return lambda name: runpy.run_path(f"{EXAMPLE}/{name}.py")


def launch(folder, name, pservers, epochs, *flags):
    words = [executable(), "launch", f"--pservers={pservers}", "--trainers=2", "--resume"]
    words += [f"--checkpoints={folder}/{name}", "--checkpoint-every=15", "--keep=1000", *flags]
    words += [f"--log-dir={folder}/log{pservers}", "--", sys.executable, EXAMPLE / "train.py"]
    words += [folder / "clicks.txt", f"--epochs={epochs}", "--evict_after=10"]
    return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def last_auc(job):
    output, _ = job.communicate(timeout=300)
    assert job.returncode == 0, output
    return float(re.findall(r"AUC (\S+) on 1024 held-out samples", output)[-1])


def export(source, *flags):
    path = source.parent / f"{source.name}{len(flags)}.safetensors"
    subprocess.run([executable(), "export", source, "--out", path, *flags], check=True)
    return {k: v[2].view(v[0]).reshape(v[1]) for k, v in _native.map_tensors(path).items()}


def rows_of(tensors):
    keys, rows = tensors["factors.weight@keys"].tolist(), tensors["factors.weight"].tolist()
    return dict(zip(keys, rows, strict=True))


def test_it_learns_and_is_killed_resumed_and_exported(example, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    (tmp_path / "clicks.txt").write_text("".join(example("make_log")["lines"](10_241, 0)))
    earlier, deadline = tmp_path / "broken/step-15", time.monotonic() + 120
    with launch(tmp_path, "broken", 2, epochs=1000) as job:
        manifest = earlier / "manifest.json"
        while not manifest.exists() and job.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)
        job.kill()
        assert manifest.exists(), job.stdout.read()
    saved = max(int(path.parent.name[5:]) for path in earlier.parent.glob("*/manifest.json"))
    epochs = saved // STEPS_IN_AN_EPOCH + 2
    jobs = [launch(tmp_path, "broken", 3, epochs), launch(tmp_path, "unbroken", 1, epochs)]
    resumed, unbroken = map(last_auc, jobs)
    assert resumed == unbroken > 0.65
    log = (tmp_path / "log3/serverlog.0").read_text()
    assert re.search(f"resuming from the checkpoint '.*/step-{saved}'", log)

    whole, want = export(tmp_path / "broken"), export(tmp_path / "unbroken")
    assert {k: v.tobytes() for k, v in whole.items()} == {k: v.tobytes() for k, v in want.items()}
    delta, served = export(tmp_path / "broken", "--since", earlier), rows_of(export(earlier))
    assert len(delta["factors.weight@evicted"]) > 0
    for key in delta["factors.weight@evicted"].tolist():
        del served[key]
    assert served | rows_of(delta) == rows_of(whole)

    next_day = launch(tmp_path, "next", 1, 1, f"--continue-from={tmp_path}/unbroken")
    assert last_auc(next_day) > 0.65
    assert (tmp_path / f"next/step-{STEPS_IN_AN_EPOCH}/manifest.json").exists()


def test_the_auc_counts_pairs(example):
    others, clicks = np.random.default_rng(0).integers([[0], [3]], [[8], [10]], (2, 50))
    want = np.mean(np.sign(clicks[:, None] - others) + 1) / 2
    counts = [np.bincount(each, minlength=10) for each in (others, clicks)]
    assert example("train")["area_under_curve"](*counts) == pytest.approx(want)


def test_the_log_is_read_or_its_bad_line_is_named(example, tmp_path):
    criteo = example("criteo")
    line = "\t".join(["1", "3.0", ' "-2"', *[""] * 11, "000000fF", *[""] * 25])
    path = tmp_path / "day.gz"
    path.write_bytes(gzip.compress(f"\ufeff{line}\r\n\r\n".encode()))
    ((clicks, counts, keys),) = criteo["batches"](path, 4, slice(None))
    assert (clicks.tolist(), keys[0, :2].tolist()) == ([1], [255, 3 << 32])
    assert counts[0].tolist() == pytest.approx([np.log(4), *[0] * 12])
    for bad, cause in [
        (line[2:], "expected 40 fields between tabs, and no header, but found 39"),
        (line.replace("000000fF", "1.2E+10"), "field 15 is '1.2E+10', but must be 8 hexadecimal"),
    ]:
        path.write_bytes(gzip.compress(f"{line}\n\n{bad}\n".encode()))
        with pytest.raises(criteo["BadLog"], match=re.escape(f"day.gz, line 3: {cause}")):
            list(criteo["batches"](path, 4, slice(None)))
