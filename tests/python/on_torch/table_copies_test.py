"""A deep copy of a model that has a table."""

import copy
import os

import pytest
import torch
from jobs import assert_close
from torch import nn, optim
from torch.optim import swa_utils
from torch_cases import Net, batch, plain, seeded, train, values_of, wrapped

import blockmap
from blockmap.torch import Embedding, EmbeddingBag, convert_embeddings


def train_with_copies(wrap):
    model = convert_embeddings(Net(sparse=wrap is wrapped))
    model.penalized = [model.table.weight]
    averages = [swa_utils.AveragedModel(model)]
    optimizer = wrap(optim.SGD(model.parameters(), lr=0.1), model)
    averages += [
        swa_utils.AveragedModel(model, multi_avg_fn=each)
        for each in (None, swa_utils.get_ema_multi_avg_fn(0.5))
    ]
    train(model, optimizer, range(2))
    best = copy.deepcopy(model)
    train(model, optimizer, after_step=lambda: [each.update_parameters(model) for each in averages])
    if wrap is wrapped:
        optimizer.close()
    assert type(best.table) is nn.Embedding
    assert best.penalized[0] is best.table.weight
    train(best, optim.SGD(best.parameters(), lr=0.1), range(1))
    copies = nn.ModuleList([best, *averages])
    return values_of(copies) | {"scores": averages[1](batch(0)[0]).detach().numpy()}


def test_the_best_model_and_averages_equal_pytorchs():
    assert_close(seeded(train_with_copies, wrapped), seeded(train_with_copies, plain))


def test_a_copy_of_a_bag_keeps_its_options():
    bag, ids = EmbeddingBag(5, 2, mode="sum", padding_idx=1), torch.tensor([[0, 1, 4]])
    wrapped(optim.SGD(bag.parameters()), bag)
    copied = copy.deepcopy(bag)
    assert (type(copied), copied.padding_idx) == (nn.EmbeddingBag, 1)
    assert torch.equal(copied(ids), bag(ids))


def test_what_no_plain_module_can_hold_is_refused(monkeypatch):
    subclass = type("Own", (Embedding,), {})
    model = nn.ModuleList([Embedding(None, 2), Embedding(100_000, 8), subclass(3, 2)])
    wrapped(optim.SGD(model.parameters()), model)
    sysconf = os.sysconf
    monkeypatch.setattr(os, "sysconf", lambda name: 1 if name == "SC_PHYS_PAGES" else sysconf(name))
    for table, message in zip(model, ("hashed", "memory", "state_dict"), strict=True):
        with pytest.raises(blockmap.BadInput, match=message):
            copy.deepcopy(table)
