"""How a job ends when one of its trainers fails."""

import atexit
import itertools
import os
import signal
import sys
import threading
import time

import pytest
import torch
from jobs import fail_on_trainer_one
from torch import nn, optim
from torch_cases import Net, train, wrapped

import blockmap


def joined():
    model = Net()
    return model, wrapped(optim.SGD(model.parameters()), model)


def different_models():
    model = nn.Linear(4, 4 + blockmap.rank())
    wrapped(optim.SGD(model.parameters()), model)


def test_a_trainer_with_another_model_is_refused(launcher):
    job = launcher.run(different_models)
    assert job.returncode != 0
    assert "fingerprint" in job.stderr


def one_fails_and_exits_last():
    if blockmap.rank() == 1:
        atexit.register(time.sleep, 3)
    train(*joined(), range(2) if blockmap.rank() else itertools.count())
    raise ValueError("no more data")


def test_an_exception_ends_the_job_and_its_own_traceback_is_shown(launcher):
    job = launcher.run(one_fails_and_exits_last, flags=["--grace=60s"])
    assert job.returncode == 1
    assert "trainer 1 exited with status 1" in job.stderr
    assert 'raise ValueError("no more data")' in job.stderr


def one_fails_before_a_backward_pass(folder):
    model, optimizer = joined()
    train(model, optimizer, [0])
    fail_on_trainer_one(folder)
    with pytest.raises(blockmap.JobFailed) as failure:
        train(model, optimizer, [1])
    return str(failure.value)


def test_a_peers_failure_is_raised_as_job_failed(launcher, tmp_path):
    job = launcher.run(one_fails_before_a_backward_pass, tmp_path, flags=["--grace=60s"])
    assert job.results == ["trainer 1 failed: ValueError: no more data"]


def fails_within_a_backward_pass():
    model, optimizer = joined()
    model.out.bias.register_hook(lambda _: 1 / 0)
    train(model, optimizer)


def test_an_exception_within_a_backward_pass_does_not_crash_the_exit(launcher):
    job = launcher.run(fails_within_a_backward_pass, trainers=1, flags=["--grace=60s"])
    assert job.returncode == 1
    assert "trainer 0 exited with status 1" in job.stderr
    assert "ZeroDivisionError" in job.stderr


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.device("meta")]
)
def test_a_job_closes_in_any_mode(mode):
    model, optimizer = joined()
    before = train(model, optimizer, [0])
    with mode():
        optimizer.close()
    assert model.out.bias.tolist() == before["out.bias"].tolist()


def closes_while_failing():
    model, optimizer = joined()
    try:
        train(model, optimizer, [0])
        if blockmap.rank() == 0:
            raise ValueError("no more data")
    finally:
        optimizer.close()


def test_a_close_that_holds_up_an_exception_says_so(launcher):
    job = launcher.run(closes_while_failing)
    assert job.returncode == 1
    assert "train on without this one, before ValueError: no more data" in job.stdout


def killed():
    joined()
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_trainer_leaves_no_files(launcher, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    assert launcher.run(killed, trainers=1).returncode == 128 + signal.SIGKILL
    assert list(scratch.glob("blockmap*")) == []


def overflows(when_full):
    table = blockmap.torch.Embedding(None, 2, max_memory="3MiB", when_full=when_full)
    optimizer = wrapped(optim.SGD(table.parameters()), table)
    table(torch.arange(200_000)).sum().backward()
    optimizer.step()


def test_a_pservers_failure_is_not_blamed_on_a_trainer(launcher):
    job = launcher.run(overflows, "fail")
    assert "pserver 0 exited with status 1" in job.stderr
    assert "is full" in job.stderr


def test_launch_shows_the_pservers_warnings(launcher):
    job = launcher.run(overflows, "evict", trainers=1, pservers=2)
    assert job.returncode == 0
    for pserver in (0, 1):
        assert f"pserver {pserver}: warning: the hashed table" in job.stderr


def one_exits():
    train(*joined(), itertools.count() if blockmap.rank() else range(2))
    sys.exit(3)


def test_an_exit_with_a_failure_does_not_wait_for_the_others(launcher):
    assert launcher.run(one_exits).returncode == 3


def one_meets_alone():
    train(*joined(), after_step=lambda: blockmap.rank() or blockmap.barrier())


def test_a_collective_that_only_one_trainer_calls_fails_the_job(launcher):
    assert "no other trainer called barrier()" in launcher.run(one_meets_alone).stderr


def interrupted_while_waiting():
    joined()
    if blockmap.rank() == 1:
        time.sleep(600)
    # It runs only if the wait has released the GIL.
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    blockmap.barrier()


def test_ctrl_c_ends_a_wait(launcher):
    job = launcher.run(interrupted_while_waiting)
    assert job.returncode != 0
    assert "KeyboardInterrupt" in job.stdout
