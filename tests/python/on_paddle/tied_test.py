"""Adam's state for a sparse Embedding whose weight has another use, and so a dense gradient."""

import shutil
import subprocess

import paddle
import pytest
from jobs import assert_close, assert_same_bits
from paddle_cases import Net, arrays, batch

import blockmap
from blockmap._command import executable
from blockmap.paddle import DistributedOptimizer, load_export

TIED_STEPS = (0, 1, 2, 5)


def start(*, is_wrapped=True):
    with paddle.utils.unique_name.guard():
        model = Net("sparse")
    optimizer = paddle.optimizer.Adam(0.05, parameters=model.parameters())
    return model, DistributedOptimizer(optimizer, model) if is_wrapped else optimizer


def train(model, optimizer, steps):
    for step in steps:
        loss = model(*batch(step))
        if step in TIED_STEPS:
            loss = loss + model.table.weight.square().mean()
        loss.backward()
        with paddle.utils.unique_name.guard():
            optimizer.step()
        optimizer.clear_grad(False)


def alone(steps):
    train(*(pair := start(is_wrapped=False)), range(steps))
    return pair


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_the_state_dict_is_paddles(mode):
    blockmap.configure(mode=mode)
    model, optimizer = start()
    train(model, optimizer, range(2))
    assert_close(arrays(optimizer), arrays(alone(2)[1]))
    optimizer.set_state_dict(optimizer.state_dict())
    train(model, optimizer, range(2, 6))
    assert_close(arrays(model), arrays(alone(6)[0]))


def test_a_job_resumes_from_any_step(tmp_path):
    def run(end, **settings):
        blockmap.configure(**settings)
        model, optimizer = start()
        state = optimizer.resume(step=0)
        first = state["step"]
        while state["step"] < end:
            train(model, optimizer, [state["step"]])
            state["step"] += 1
        result = arrays(model) | arrays(optimizer)
        optimizer.close()
        return first, result

    _, want = run(7, checkpoints=False)
    for step in (2, 3, 5):  # The gradient stays dense, becomes sparse, and becomes dense.
        folder = tmp_path / str(step)
        run(step + 1, checkpoints=folder, checkpoint_every=step)
        shutil.rmtree(folder / f"step-{step + 1}")
        first, got = run(7, checkpoints=folder)
        assert first == step
        assert_same_bits(got, want)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_an_exports_state_goes_on(tmp_path, is_wrapped):
    blockmap.configure(checkpoints=tmp_path / "saved")
    model, optimizer = start()
    train(model, optimizer, range(2))
    optimizer.close()
    path = tmp_path / "all.safetensors"
    words = ["export", tmp_path / "saved", "--with-state", "--out", path]
    subprocess.run([executable(), *words], check=True)

    blockmap.configure(checkpoints=False)
    model, optimizer = start(is_wrapped=is_wrapped)
    load_export(model, path)
    train(model, optimizer if is_wrapped else DistributedOptimizer(optimizer, model), range(2, 5))
    assert_close(arrays(model), arrays(alone(5)[0]))
