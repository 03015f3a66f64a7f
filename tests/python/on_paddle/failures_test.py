"""What a script in dynamic mode sees of a failure or a signal."""

import os
import signal

import paddle
import pytest
from jobs import assert_close, await_failure
from paddle_cases import Net, arrays, batch, train, wrapped

import blockmap
from blockmap.paddle._parameter import Parameter


def sgd(parameters):
    return paddle.optimizer.SGD(0.1, parameters=parameters)


def one_fails_before_a_backward_pass(table):
    (model, optimizer), _ = wrapped(lambda: Net(table), sgd)
    loss = model(*batch(0))
    blockmap.barrier()
    if blockmap.rank() == 1:
        raise ValueError("no more data")
    await_failure()
    loss.backward()
    with pytest.raises(blockmap.JobFailed) as failure:
        optimizer.step()
    return str(failure.value)


@pytest.mark.parametrize("table", [None, "remote"])
def test_a_peers_failure_is_raised_as_job_failed(launcher, table):
    job = launcher.run(one_fails_before_a_backward_pass, table, flags=["--grace=60s"])
    assert job.results == ["trainer 1 failed: ValueError: no more data"]


def test_ctrl_c_within_a_backward_pass_is_raised_as_itself(monkeypatch):
    pairs = wrapped(Net, sgd)
    model, optimizer = pairs[0]
    loss = model(*batch(0))
    with monkeypatch.context() as patch:
        patch.setattr(Parameter, "_fill", lambda *_: os.kill(os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            loss.backward()
    optimizer.clear_grad()
    for pair in pairs:
        train(*pair)
    assert_close(*(arrays(model) for model, _ in pairs))
