"""What a script in dynamic mode sees of a failure or a signal."""

import os
import signal

import paddle
import pytest
from jobs import assert_close, fail_on_trainer_one
from paddle_cases import Net, arrays, batch, train, wrapped

import blockmap
from blockmap.paddle._parameter_gradient import ParameterGradient
from blockmap.paddle._table import PaddleTable


def sgd(parameters):
    return paddle.optimizer.SGD(0.1, parameters=parameters)


def one_fails_before_a_backward_pass(table, folder):
    (model, optimizer), _ = wrapped(lambda: Net(table), sgd)
    loss = model(*batch(0))
    fail_on_trainer_one(folder)
    loss.backward()
    with pytest.raises(blockmap.JobFailed) as failure:
        optimizer.step()
    return str(failure.value)


@pytest.mark.parametrize("table", [None, "remote"])
def test_a_peers_failure_is_raised_as_job_failed(launcher, table, tmp_path):
    job = launcher.run(one_fails_before_a_backward_pass, table, tmp_path, flags=["--grace=60s"])
    assert job.results == ["trainer 1 failed: ValueError: no more data"]


@pytest.fixture
def press_ctrl_c():
    # A shell's background job starts with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda *_: os.kill(os.getpid(), signal.SIGINT)
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("place", [(ParameterGradient, "_fill"), (PaddleTable, "add_gradient")])
def test_ctrl_c_within_a_backward_pass_is_raised_as_itself(monkeypatch, press_ctrl_c, place):
    tables = iter(["remote", "sparse"])
    pairs = wrapped(lambda: Net(next(tables)), sgd)
    model, optimizer = pairs[0]
    loss = model(*batch(0))
    with monkeypatch.context() as patch:
        patch.setattr(*place, press_ctrl_c)
        with pytest.raises(KeyboardInterrupt):
            loss.backward()
    optimizer.clear_grad()
    for pair in pairs:
        train(*pair)
    assert_close(*(arrays(model) for model, _ in pairs))
