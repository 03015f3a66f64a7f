"""A Paddle job resumes in the middle of its DataLoader's epoch, and loads an export's state."""

import shutil
import subprocess

import numpy as np
import paddle
import pytest
from jobs import assert_same_bits
from paddle import io, nn
from paddle_cases import arrays

import blockmap
from blockmap._command import executable
from blockmap.paddle import DistributedOptimizer, Embedding, load_export


class Samples(io.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return np.array([index * 2**40])


def start():
    paddle.seed(0)
    np.random.seed(0)
    table = Embedding(None, 2, optimizer="adagrad", learning_rate=0.1)
    model = nn.Sequential(table, nn.Linear(2, 1))
    rate = paddle.optimizer.lr.ExponentialDecay(0.1, 0.9)
    return model, paddle.optimizer.Adam(rate, parameters=model[1].parameters())


def step(model, optimizer, keys):
    (model(keys) - 1).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()


def train(folder, make_loader):
    blockmap.configure(checkpoints=folder, checkpoint_every=5)
    model, plain = start()
    optimizer, loader = DistributedOptimizer(plain, model), make_loader()
    state = optimizer.resume(epoch=0, loader=loader)
    first = optimizer.steps
    while state["epoch"] < 3:
        for keys in loader:
            step(model, optimizer, keys)
            plain._learning_rate.step()
        state["epoch"] += 1
    weights = arrays(model)
    optimizer.close()
    return first, weights


def shuffling():
    return io.DataLoader(Samples(), batch_size=4, shuffle=True)


def distributed():
    return io.DataLoader(
        Samples(), batch_sampler=io.DistributedBatchSampler(Samples(), 4, 1, 0, True)
    )


@pytest.mark.parametrize("make_loader", [shuffling, distributed])
def test_a_loader_goes_on_from_its_batch(tmp_path, make_loader):
    _, want = train(tmp_path / "whole", make_loader)
    shutil.copytree(tmp_path / "whole/step-5", tmp_path / "part/step-5")
    first, got = train(tmp_path / "part", make_loader)
    assert first == 5
    assert_same_bits(got, want)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_an_export_replaces_the_keys_and_brings_their_state(tmp_path, is_wrapped):
    blockmap.configure(checkpoints=tmp_path)
    model, plain = start()
    optimizer, keys = DistributedOptimizer(plain, model), paddle.arange(3)
    step(model, optimizer, keys)
    optimizer.save_checkpoint()
    step(model, optimizer, keys)
    want = arrays(model)
    optimizer.close()
    path = tmp_path / "all.safetensors"
    words = ["export", tmp_path / "step-1", "--with-state", "--out", path]
    subprocess.run([executable(), *words], check=True)

    blockmap.configure(checkpoints=False)
    model, plain = start()
    optimizer = DistributedOptimizer(plain, model) if is_wrapped else None
    model[0].add_rows(paddle.to_tensor([7]), paddle.ones([1, 2]))
    load_export(model, path)
    step(model, optimizer or DistributedOptimizer(plain, model), keys)
    assert_same_bits(arrays(model), want)
