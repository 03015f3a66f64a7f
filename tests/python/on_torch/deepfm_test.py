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
from serving import export as export_to
from serving import serving, wait_until

from blockmap import _native
from blockmap._command import executable
from blockmap.torch import connect, load_export

EXAMPLE = ROOT / "examples/deepfm"
STEPS_IN_AN_EPOCH = 37  # The last has one sample, and so none for trainer 1.


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return lambda name: runpy.run_path(f"{EXAMPLE}/{name}.py")


def launch(folder, name, pservers, epochs, *flags, script_flags=()):
    words = [executable(), "launch", f"--pservers={pservers}", "--trainers=2", "--resume"]
    words += [f"--checkpoints={folder}/{name}", "--checkpoint-every=15", "--keep=1000", *flags]
    words += [f"--log-dir={folder}/log{pservers}", "--", sys.executable, EXAMPLE / "train.py"]
    words += [folder / "clicks.txt", f"--epochs={epochs}", "--evict_after=10", *script_flags]
    return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def last_auc(job):
    output, _ = job.communicate(timeout=300)
    assert job.returncode == 0, output
    return float(re.findall(r"AUC (\S+) on 1024 held-out samples", output)[-1])


def export(source, *flags):
    path = source.parent / f"{source.name}{len(flags)}.safetensors"
    export_to(source, path, *flags)
    return {k: v[2].view(v[0]).reshape(v[1]) for k, v in _native.map_tensors(path).items()}


def rows_of(tensors):
    keys, rows = tensors["factors.weight@keys"].tolist(), tensors["factors.weight"].tolist()
    return dict(zip(keys, rows, strict=True))


def test_it_learns_and_is_killed_resumed_and_exported(example, tmp_path):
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


def test_a_server_gives_the_trainers_predictions_on_each_of_three_days(example, tmp_path):
    log, current = tmp_path / "clicks.txt", tmp_path / "current"

    def train(day, *flags):
        log.write_text("".join(example("make_log")["lines"](10_241, day)))
        (tmp_path / f"day{day}").mkdir()
        earlier = [f"--continue-from={tmp_path}/day{day - 1}"] * (day > 1)
        own = [f"--predictions={tmp_path}/own", *flags]
        return launch(tmp_path, f"day{day}", day, 1, *earlier, script_flags=own)

    def follow(job, reading):
        """It predicts all the while, and comes to what the trainer ends with."""
        while job.poll() is None:
            assert len(predictions(reading, log).split()) == 1000
            time.sleep(0.1)
        assert last_auc(job) > 0.6
        wait_until(lambda: predictions(reading, log) == (tmp_path / "own").read_text())

    names = example("model")
    model, predictions = names["DeepFM"](), names["predictions"]
    job = train(1)
    current.symlink_to("day1")
    with serving(current, tmp_path / "served") as addresses:
        connect(model, addresses[0], timeout=120)
        follow(job, model)
        job = train(2)
        current.unlink()
        current.symlink_to("day2")
        follow(job, model)
        of_day_two = names["DeepFM"]()
        load_export(of_day_two, export_to(tmp_path / "day2", tmp_path / "day2.safetensors"))
        job, larger = train(3, "--crosses"), names["DeepFM"](crosses=True)
        with serving(tmp_path / "day3", tmp_path / "served3") as others:
            connect(larger, others[0], timeout=120)
            follow(job, larger)
            words = [sys.executable, EXAMPLE / "predict.py", log, "--crosses", "--pservers"]
            printed = subprocess.check_output([*words, others[0]], text=True)
            assert printed == (tmp_path / "own").read_text()
        assert predictions(model, log) == predictions(of_day_two, log)
    assert "'crosses.weight' is new" in (tmp_path / "log3/serverlog.0").read_text()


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
