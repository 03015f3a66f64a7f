"""The form in which a checkpoint holds a script's own state."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch_cases import seeded, wrapped

import blockmap
from blockmap._job import point_format
from blockmap._job.session import Session

SAMPLES = Path(__file__).parents[2] / "fixtures/formats"
STATE = {
    "plain": [None, True, -(2**70), 0.1, "é\n\ud800"],
    "odd_floats": (float("inf"), float("nan"), -0.0),
    "keys": {1: {2}, (3, "4"): Counter(a=5), "tensor": {}},
    "array": np.arange(6, dtype="int16").reshape(2, 3).T,
    "unsigned": np.array([2**63], "uint64"),
    "tensors": [torch.tensor(1.5, dtype=torch.bfloat16), torch.tensor([True]), torch.ones(0, 2)],
}


def start(folder):
    blockmap.configure(checkpoints=folder)
    model = seeded(lambda: nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    return model, wrapped(optim.Adam(model.parameters()), model)


def save(folder):
    """Wrote the samples."""
    model, optimizer = start(folder)
    optimizer.resume(**STATE)
    model(torch.eye(2))[0].sum().backward()
    optimizer.param_groups[0]["lr"] = 0.25
    optimizer.step()
    optimizer.close()


@pytest.mark.parametrize("sample", [None, "torch_checkpoint_v1", "torch_checkpoint_v2"])
def test_every_kind_of_value_comes_back(tmp_path, sample):
    if sample:
        shutil.copytree(SAMPLES / sample, tmp_path / "step-1")
    else:
        save(tmp_path)
    model, optimizer = start(tmp_path)
    random_state = torch.get_rng_state()  # The step that was saved drew nothing.
    torch.manual_seed(1)
    assert repr(optimizer.resume()) == repr(STATE)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert optimizer.param_groups[0]["lr"] == 0.25
    assert model[1].num_batches_tracked == 1
    assert model[1].bias.tolist() == pytest.approx([-0.25, -0.25])
    assert optimizer.state_dict()["state"][3]["exp_avg"].tolist() == pytest.approx([0.1, 0.1])


def test_a_state_of_version_1_trains_on_and_is_saved_again(tmp_path):
    shutil.copytree(SAMPLES / "torch_checkpoint_v1", tmp_path / "step-1")
    model, optimizer = start(tmp_path)
    optimizer.resume()
    model(torch.eye(2))[0].sum().backward()
    optimizer.step()
    optimizer.close()
    _, optimizer = start(tmp_path)
    assert (optimizer.steps, repr(optimizer.resume())) == (2, repr(STATE))


def test_a_tensor_keeps_its_order_in_memory(tmp_path):
    turned = torch.arange(24.0).view(2, 3, 4).permute(1, 2, 0)
    _, optimizer = start(tmp_path)
    optimizer.resume(turned=turned)
    optimizer.step()
    job = Session.current
    of_point = point_format.load(point_format.dump(turned, job), job)
    optimizer.close()
    _, optimizer = start(tmp_path)
    for each in (of_point, optimizer.resume(turned=None)["turned"]):
        assert torch.equal(each, turned)
        assert each.stride() == turned.stride()


def test_a_state_that_holds_itself_is_refused(tmp_path):
    loop = []
    loop.append(loop)
    with pytest.raises(blockmap.BadInput, match="holds itself"):
        start(tmp_path)[1].resume(loop=loop)
