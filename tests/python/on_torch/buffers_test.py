"""Buffers follow trainer 0's."""

import copy

import pytest
import torch
from jobs import assert_same_bits
from torch import nn, optim
from torch_cases import seeded, values_of, wrapped

import blockmap
from blockmap._job.session import Session


class Normed(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        self.register_buffer("codebook", torch.zeros(100_000))
        self.register_buffer("projection", torch.rand(3) + blockmap.rank(), persistent=False)

    def forward(self, features):
        self.codebook.data.add_(features.mean())
        return super().forward(features * self.projection)


def train_for(steps_by_rank, **options):
    model = seeded(Normed)
    optimizer = wrapped(optim.SGD(model.parameters(), lr=0.1), model, **options)
    torch.manual_seed(blockmap.rank())
    for steps in steps_by_rank:
        blockmap.barrier()
        seen = values_of(copy.deepcopy(model))
        for _ in range(steps[blockmap.rank()]):
            optimizer.zero_grad()
            model(torch.randn(5, 3)).square().mean().backward()
            optimizer.step()
    optimizer.close()
    assert model[1].running_mean.untyped_storage().resizable()
    return seen, values_of(model) | {"projection": model.projection.numpy()}


@pytest.mark.parametrize("steps", [(2, 4, 3), (4, 2, 3)])
def test_all_trainers_evaluate_and_end_with_trainer_0s(launcher, steps):
    (seen, last), *others = launcher.results(train_for, [steps, steps], trainers=3)
    assert last["1.num_batches_tracked"] == 2 * steps[0]
    for other in others:
        assert_same_bits(other[0], seen)
        assert_same_bits(other[1], last)


def train_with_own_buffers():
    return train_for([(2, 3)], broadcast_buffers=False)[1]["1.num_batches_tracked"]


def test_each_trainer_may_keep_its_own(launcher):
    assert launcher.results(train_with_own_buffers) == [2, 3]


def bytes_of_a_step():
    model = nn.Linear(1, 1)
    model.register_buffer("mask", torch.ones(50_000))
    optimizer = wrapped(optim.SGD(model.parameters()), model)
    before = Session.current.client.traffic()[0]
    model(torch.ones(1)).backward()
    optimizer.step()
    return Session.current.client.traffic()[0] - before


def test_constants_do_not_travel(launcher):
    assert max(launcher.results(bytes_of_a_step)) < 5000


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16])
def test_a_buffer_of_a_rare_type_is_saved(dtype, tmp_path):
    for value in (3, 0):
        blockmap.configure(checkpoints=tmp_path)
        model = nn.Linear(1, 1)
        model.register_buffer("scale", torch.full((2,), value).to(dtype))
        wrapped(optim.SGD(model.parameters()), model).close()
    assert (model.scale.dtype, model.scale.float().tolist()) == (dtype, [3, 3])
