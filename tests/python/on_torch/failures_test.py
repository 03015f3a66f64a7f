"""How a job ends when one of its trainers fails."""

import atexit
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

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
        train(model, optimizer, itertools.count() if blockmap.rank() else [0])
        raise ValueError("no more data")
    finally:
        optimizer.close()


def test_a_close_in_a_finally_does_not_let_the_others_train_on(launcher):
    job = launcher.run(closes_while_failing)
    assert job.returncode == 1
    assert "close() was called during ValueError: no more data" in job.stderr


def leaves(how):
    model, optimizer = joined()

    def loop():
        train(model, optimizer, range(0 if how == "idle thread" else 2))
        if blockmap.rank() == 0:
            train(model, optimizer, range(50))
        elif how == "exit":
            sys.exit("a line is damaged")
        elif how in ("raise", "exit in a thread"):
            raise SystemExit(4)
        else:
            raise OSError("a line is damaged")

    if "thread" not in how:
        return loop()
    thread = threading.Thread(target=loop)
    thread.start()
    return thread.join()


@pytest.mark.parametrize("how", ["exit", "raise", "thread", "idle thread", "exit in a thread"])
def test_a_trainer_that_fails_quietly_has_not_finished(launcher, tmp_path, how):
    job = launcher.run(leaves, how, flags=[f"--checkpoints={tmp_path}/saved"])
    assert job.returncode != 0
    assert list(tmp_path.glob("saved/step*")) == []


ALONE = """
import sys, threading, blockmap, torch
blockmap.configure(checkpoints="saved")
model = torch.nn.Linear(1, 1)
optimizer = blockmap.torch.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
def step(divisor=1):
    model(torch.ones(1)).backward()
    optimizer.step()
    1 / divisor
def in_a_thread(*arguments):
    thread = threading.Thread(target=step, args=arguments)
    thread.start()
    thread.join()
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [("step(); sys.exit(0)", 0), ("step(); sys.exit(5)", 5), ("in_a_thread(0)", 1)],
)
def test_a_script_alone_is_saved_only_if_it_succeeds(ending, status):
    script = subprocess.run(
        [sys.executable, "-c", ALONE + ending], capture_output=True, text=True, check=False
    )
    assert script.returncode == status
    assert Path("saved/step-1/manifest.json").exists() == (status == 0)
    assert ("saved the checkpoint" in script.stderr) == (status == 0)


@pytest.mark.parametrize("ending", ["1 / 0", "sys.exit(5)"])
def test_a_script_alone_that_fails_keeps_a_table_that_it_has_no_folder_for(ending):
    source = ALONE.replace('checkpoints="saved"', "").replace("Linear(1, 1)", "Sequential(table)")
    source = source.replace("model =", "table = blockmap.torch.Embedding(None, 1); model =")
    source = source.replace("ones(1)", "tensor([1])") + f"step(); {ending}"
    assert subprocess.run([sys.executable, "-c", source], check=False).returncode in (1, 5)
    assert len(list(Path().glob("blockmap-checkpoints/*/step-1/manifest.json"))) == 1


def test_the_death_of_a_thread_that_does_not_train_is_the_scripts_own_business(monkeypatch):
    monkeypatch.setattr(threading, "excepthook", lambda _: None)
    model, optimizer = joined()
    for _ in range(2):
        thread = threading.Thread(target=lambda: 1 / 0)
        thread.start()
        thread.join()
        train(model, optimizer, [0])
    optimizer.close()
    assert optimizer.steps == 2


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
