import json
import re
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
from samples import train_digits

from blockmap import Averager, BadInput, TrainingLog
from blockmap._command import executable


class Clock:
    now = 0.0

    def slowly(self, batches, seconds):
        for batch in batches:
            self.now += seconds
            yield batch


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    return clock


@pytest.fixture
def lines(capsys):
    """The new lines, without their time and memory."""
    return lambda: [
        line.partition(" ")[2].partition(", max_mem")[0]
        for line in capsys.readouterr().err.splitlines()
    ]


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_averager_divides_totals():
    averager = Averager()
    assert averager.mean() == 0
    averager.add(10, per=1)
    averager.add(np.array([10.0]), per=3)
    assert averager.mean() == 5
    averager.reset()
    averager.add(3)
    assert averager.mean() == 3


def test_a_refused_amount_leaves_the_averager_as_it_was():
    averager = Averager()
    averager.add(2)
    with pytest.raises(BadInput, match="per must be a number"):
        averager.add(100, per=None)
    assert averager.mean() == 2


def test_a_line_holds_the_means_since_the_last(clock, lines):
    log = TrainingLog(3, log_every=2)
    for loss, samples in log.timed(clock.slowly([(1, 30), (5, 10), (7, 5)], 0.5)):
        clock.now += 1.5
        log.step(loss, samples, lr=0.01)
    costs = "batch_cost: 2.00000 s, reader_cost: 0.50000 s"
    assert lines() == [
        f"trainer 0: step: 2/3, lr: 0.010000, loss: 2.000000, {costs}, ips: 10.00 samples/s, "
        "eta: 00:00:02",
        f"trainer 0: step: 3/3, lr: 0.010000, loss: 7.000000, {costs}, ips: 2.50 samples/s, "
        "eta: 00:00:00",
    ]


def test_accumulated_batches_count_in_one_step_and_a_pause_between_epochs_in_none(clock, lines):
    with TrainingLog() as log:
        for _ in range(2):
            clock.now += 100
            for index in log.timed(clock.slowly(range(2), 1)):
                clock.now += 2
                if index == 1:
                    log.step(1, 6)
    assert lines() == [
        "trainer 0: step: 2, loss: 1.000000, batch_cost: 6.00000 s, reader_cost: 2.00000 s, "
        "ips: 1.00 samples/s"
    ]


def test_a_resumed_log_counts_on_and_its_hours_pass_24(clock, lines, monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINER_ID", "3")
    log = TrainingLog(1010, steps_done=9)
    clock.now += 90.5
    log.step(None, 0)
    assert lines() == [
        "trainer 3: step: 10/1010, batch_cost: 90.50000 s, reader_cost: 0.00000 s, "
        "ips: 0.00 samples/s, eta: 25:08:20"
    ]


def test_a_small_rate_does_not_read_as_zero(clock, lines):
    log = TrainingLog(log_every=1)
    clock.now += 400
    log.step(1, 1, lr=2.5e-7)
    (line,) = lines()
    assert "lr: 0.000000250," in line
    assert "ips: 0.00250 samples/s" in line


def test_an_evaluation_follows_its_steps_and_is_in_no_cost(clock, lines):
    with TrainingLog() as log:
        log.step(1, 1)
        clock.now += 100
        log.evaluation(360, accuracy=np.float32(0.5), **{"a\nb": 1})
        clock.now += 1
        log.step(1, 1)
    before, evaluation, after = lines()
    assert "step: 1," in before
    assert evaluation == (
        "trainer 0: evaluation after step 1, eval_samples: 360, eval_accuracy: 0.500000, "
        "'eval_a\\nb': 1.000000"
    )
    assert "batch_cost: 1.00000 s" in after


def test_lines_and_records_have_the_built_in_trainers_form(tmp_path, capsys):
    def form(line):
        return re.sub(r"\d", "0", re.sub(r"(?<![\d.])\d+", "0", line))

    subprocess.run([executable(), *train_digits(tmp_path)], check=True, capture_output=True)
    logged = (tmp_path / "log/workerlog.0").read_text().splitlines()
    built_in = next(line for line in logged if "batch_cost" in line)
    TrainingLog(1, metrics=tmp_path / "ours").step(2.5, 32, lr=0.003)
    # Without a GPU, Python has no count of tensor bytes.
    assert form(capsys.readouterr().err.strip()) + ", max_mem_allocated: 0 MB" == form(built_in)
    theirs = tmp_path / "metrics/trainer_0.jsonl"
    (ours,) = records(tmp_path / "ours")
    assert ours.keys() ^ records(theirs)[0].keys() == {
        "bytes_in",
        "bytes_out",
        "max_mem_allocated_mb",
    }


def test_a_loss_that_is_not_finite_is_null_in_json(tmp_path, lines):
    TrainingLog(1, metrics=tmp_path / "metrics").step(float("nan"), 4)
    assert "loss: nan," in lines()[0]
    (record,) = records(tmp_path / "metrics")
    assert (record["event"], record["samples"], record["loss"]) == ("step", 4, None)


def test_metrics_that_cannot_be_written_are_refused_at_first_and_given_up_later(tmp_path, lines):
    path = tmp_path / "folder/metrics"
    with pytest.raises(BadInput, match=r"cannot write .*metrics': No such file"):
        TrainingLog(metrics=path)
    path.parent.mkdir()
    log = TrainingLog(log_every=1, metrics=path)
    shutil.rmtree(path.parent)
    log.step(1, 1)
    log.step(1, 1)
    assert [line.endswith("going on without it") for line in lines()] == [False, True, False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TrainingLog(log_every=0), "log_every must be a whole number of at least 1, not 0"),
        (lambda: TrainingLog(2.5), "total_steps must be a whole number"),
        (lambda: TrainingLog().step(1, -1), "samples must be a whole number of at least 0"),
        (lambda: TrainingLog().step(np.ones(2), 1), "loss must be a number or a tensor of one"),
        (lambda: TrainingLog().evaluation(1, auc=None), "auc must be a number"),
    ],
)
def test_bad_figures_are_refused_by_name(call, message):
    with pytest.raises(BadInput, match=message):
        call()


def test_memory_is_the_peak_of_this_process():
    script = (
        "import blockmap\nlog = blockmap.TrainingLog(log_every=1)\nlog.step(0, 1)\n"
        "len(b'x' * (100 << 20))\nlog.step(0, 1)"
    )
    log = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    before, after = map(int, re.findall(r"max_mem_reserved: (\d+) MB$", log.stderr, re.MULTILINE))
    assert 95 <= after - before <= 102


@pytest.mark.parametrize("framework", ["paddle", "torch"])
def test_gpu_memory_is_in_whole_megabytes(framework, monkeypatch, capsys):
    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        max_memory_reserved=lambda: 512 << 20,
        max_memory_allocated=lambda: (481 << 20) - 1,
    )
    device = SimpleNamespace(cuda=cuda, get_device=lambda: "gpu:0")
    monkeypatch.setitem(sys.modules, framework, SimpleNamespace(cuda=cuda, device=device))
    TrainingLog(1).step(1, 1)
    assert capsys.readouterr().err.endswith("max_mem_reserved: 512 MB, max_mem_allocated: 480 MB\n")
