"""Small models, their data, and a loop that runs with and without blockmap."""

import pytest
import torch
from torch import nn

import blockmap
from blockmap._job.session import Session

ROWS = 300
STEPS = 6
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
CUDA = pytest.param("cuda", marks=needs_gpu)


class Net(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.table = nn.Embedding(ROWS, 8, sparse=sparse)
        self.hidden = nn.Linear(8, 40)
        self.out = nn.Linear(40, 1)

    def forward(self, ids):
        return self.out(torch.tanh(self.hidden(self.table(ids).mean(1)))).squeeze(1)


def seeded(make, *arguments, **options):
    torch.manual_seed(0)
    return make(*arguments, **options)


def batch(step, size=12):
    generator = torch.Generator().manual_seed(step)
    ids = torch.randint(ROWS, (size, 5), generator=generator)
    return ids, torch.randn(size, generator=generator)


def own_batch(step):
    return [part[blockmap.rank() :: blockmap.trainers()] for part in batch(step)]


def loss_of(model, ids, target):
    return (model(ids) - target).square().mean()


def train(model, optimizer, steps=range(STEPS), batches=batch, after_step=lambda: None):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, *batches(step)).backward()
        optimizer.step()
        after_step()
    return values_of(model)


def values_of(model):
    return {name: value.cpu().numpy().copy() for name, value in model.state_dict().items()}


def plain(optimizer, _model):
    return optimizer


def wrapped(optimizer, model, **options):
    return blockmap.torch.DistributedOptimizer(optimizer, model, **options)


def run_in_turn(loops):
    """Each as a job of its own, since starting trainers takes longer than a loop does."""
    results = {}
    for loop in loops:
        results[loop.__name__] = loop(wrapped, own_batch)
        Session.current.close()
    return results
