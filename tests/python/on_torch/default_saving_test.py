"""A launched script keeps its tables although nobody has asked for checkpoints."""

import subprocess

import pytest
import torch
from jobs import assert_same_bits

from blockmap import _native
from blockmap._command import executable
from blockmap.torch import DistributedOptimizer, Embedding


def train_a_table(rows):
    table = Embedding(rows, 4, optimizer="adagrad", learning_rate=0.5)
    model = torch.nn.ModuleDict({"table": table, "out": torch.nn.Linear(4, 1)})
    optimizer = DistributedOptimizer(torch.optim.Adam(model.parameters()), model)
    for step in range(3):
        optimizer.zero_grad()
        model["out"](table(torch.arange(10) + 5 * step)).square().mean().backward()
        optimizer.step()
    return {name: value.numpy().copy() for name, value in model.state_dict().items()}


@pytest.mark.parametrize("rows", [None, 100], ids=["hashed", "rows"])
def test_the_job_saves_at_its_end_and_says_where(rows, launcher, tmp_path):
    job = launcher.run(train_a_table, rows, pservers=2, trainers=1, saves_by_default=True)
    assert job.returncode == 0, job.stderr
    (saved,) = job.folder.glob("blockmap-checkpoints/*")
    assert f"step-3 is saved in '{saved}'" in job.stderr
    subprocess.run([executable(), "export", saved, "--out", tmp_path / "export"], check=True)
    tensors = _native.map_tensors(tmp_path / "export")
    (trained,) = job.results
    assert_same_bits({name: tensors[name][2] for name in trained}, trained)


def train_a_dense_model():
    model = torch.nn.Linear(4, 1)
    optimizer = DistributedOptimizer(torch.optim.Adam(model.parameters()), model)
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()


def test_a_job_whose_trainers_hold_all_the_weights_saves_nothing(launcher):
    job = launcher.run(train_a_dense_model, trainers=1, saves_by_default=True)
    assert job.returncode == 0, job.stderr
    assert not (job.folder / "blockmap-checkpoints").exists()
