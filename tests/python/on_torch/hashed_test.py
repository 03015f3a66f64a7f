"""Hashed tables, and tables with optimizers of their own."""

import subprocess

import numpy as np
import pytest
import torch
from jobs import assert_close, assert_same_bits
from torch import nn, optim
from torch_cases import ROWS, Net, batch, own_batch, seeded, train, values_of, wrapped

import blockmap
from blockmap._command import executable
from blockmap.torch import Embedding, EmbeddingBag, load_export

KEYS = torch.from_numpy(np.random.default_rng(0).integers(-(2**63), 2**63, ROWS))


def keyed(batches):
    return lambda step: (KEYS[batches(step)[0]], batches(step)[1])


def hashed_net(**settings):
    """With the values of the plain one."""
    model = seeded(Net)
    values, model.table = model.table.weight.detach(), Embedding(None, 8, **settings)
    model.table.load_state_dict({"weight": values, "weight@keys": KEYS})
    return model


def optimizers_of(model, kind, options):
    rest = [*model.hidden.parameters(), *model.out.parameters()]
    return [kind(model.table.parameters(), **options), optim.SGD(rest, lr=0.1)]


def by_id(model):
    values = values_of(model)
    order = {key: row for row, key in enumerate(values.pop("table.weight@keys").tolist())}
    values["table.weight"] = values["table.weight"][[order[key] for key in KEYS.tolist()]]
    return values


def in_one_process(kind, options):
    model = seeded(Net, sparse=True)
    table, rest = optimizers_of(model, kind, options)
    return train(model, rest, after_step=lambda: (table.step(), table.zero_grad()))


@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize(
    ("kind", "options", "own"),
    [
        (optim.SGD, {"lr": 0.5}, {"optimizer": "sgd"}),
        (optim.Adagrad, {"lr": 0.1, "eps": 1e-4}, {"optimizer": "adagrad", "epsilon": 1e-4}),
        (optim.SparseAdam, {"lr": 0.01, "eps": 1e-12}, {"optimizer": "adam", "epsilon": 1e-12}),
    ],
)
def test_equals_a_table_with_a_row_for_each_key(kind, options, own, is_own):
    blockmap.configure(pservers=3)
    if is_own:
        model = hashed_net(learning_rate=options["lr"], **own)
        optimizer = optim.SGD(model.parameters(), lr=0.1)
    else:
        model = hashed_net()
        optimizer = optimizers_of(model, kind, options)
    train(model, wrapped(optimizer, model), batches=keyed(batch))
    assert_close(by_id(model), in_one_process(kind, options))


def clipped_and_evicting():
    model = seeded(Net)
    model.table = Embedding(None, 8, admit_after=2, evict_after=5)
    optimizer = wrapped(optim.Adagrad(model.parameters(), maximize=True), model, max_grad_norm=0.1)
    return train(model, optimizer, range(20), keyed(own_batch))


def test_two_trainers_give_the_same_bits_on_every_layout(launcher):
    want, _ = launcher.results(clipped_and_evicting)
    assert 50 < len(want["table.weight"]) < ROWS - 50
    for got in launcher.results(clipped_and_evicting, pservers=3, flags=["--transport=tcp"]):
        assert_same_bits(got, want)


def test_a_table_with_rows_takes_its_own_rate_and_bounds():
    table = Embedding(9, 2, initializer=("constant", 0), learning_rate=0.5, bounds=(-0.75, 1))
    optimizer = wrapped(optim.SGD(table.parameters(), lr=100), table)
    table(torch.tensor([1, 2, 2])).sum().backward()
    optimizer.step()
    assert table(torch.tensor([0, 1, 2]))[:, 0].tolist() == [0, -0.5, -0.75]


def test_padding_and_evaluation_make_no_row():
    bag = EmbeddingBag(None, 2, mode="sum", padding_idx=-7, initializer=("constant", 1))
    optimizer = wrapped(optim.SGD(bag.parameters(), lr=0.25), bag)
    bag(torch.tensor([[-7, 2**62]])).sum().backward()
    optimizer.step()
    with torch.no_grad():
        assert bag(torch.tensor([[-7, 2**62, 5]])).tolist() == [[1.75, 1.75]]
    assert bag.state_dict()["weight@keys"].tolist() == [2**62]


def test_added_rows_add_up_and_a_dropped_batch_is_dropped():
    table = Embedding(None, 1, optimizer="sgd", learning_rate=1)
    state = {"weight@keys": torch.tensor([1, 2]), "weight": torch.full((2, 1), 5.0)}
    table.load_state_dict(state)
    table.add_rows(torch.tensor([2, 3]), torch.full((2, 1), 7.0))
    with pytest.raises(blockmap.BadInput, match="export without --since"):
        table.load_state_dict(state | {"weight@evicted": torch.tensor([1])})
    model = nn.Sequential(table, nn.Linear(1, 1))
    optimizer = wrapped(optim.SGD(model[1].parameters()), model)
    model(torch.tensor([1])).sum().backward()
    optimizer.zero_grad()
    optimizer.step()
    assert table(torch.tensor([1, 2, 3])).flatten().tolist() == [5, 7, 7]


def test_an_export_fills_a_new_table(tmp_path):
    blockmap.configure(checkpoints=tmp_path / "saved", pservers=2)
    model = hashed_net(optimizer="rowwise_adagrad", learning_rate=0.1)
    optimizer = wrapped(optim.SGD(model.parameters(), lr=0.1), model)
    want = train(model, optimizer, batches=keyed(batch))
    optimizer.close()
    path = tmp_path / "model.safetensors"
    subprocess.run([executable(), "export", tmp_path / "saved", "--out", path], check=True)

    blockmap.configure()
    for file in (path, None):
        model = Net()
        model.table = Embedding(None, 8, file=file)
        wrapped(optim.SGD(model.parameters()), model)
        assert len(model.state_dict()["table.weight"]) == (ROWS if file else 0)
        load_export(model, path)
        assert_same_bits(values_of(model), want)


@pytest.mark.parametrize(
    ("settings", "make", "message"),
    [
        ({}, optim.Adam, "Adam would touch every key"),
        ({}, lambda p: optim.SGD(p, momentum=0.9), "SGD with momentum would touch"),
        ({"evict_after": 0}, optim.SGD, "evict_after is 0"),
        ({"optimizer": "sgd"}, optim.SGD, "needs a learning_rate"),
        ({"evict": 5}, optim.SGD, "cannot have evict=5"),
    ],
)
def test_refusals(settings, make, message):
    with pytest.raises(blockmap.BadInput, match=message):
        model = nn.Sequential(Embedding(None, 2, **settings))
        wrapped(make(model.parameters()), model)
