"""What is loaded into a model is what the job then has."""

import copy
import subprocess

import pytest
import torch
from jobs import assert_same_bits
from torch import nn, optim
from torch_cases import ROWS, Net, seeded, train, values_of, wrapped

import blockmap
from blockmap._command import executable
from blockmap.torch import Embedding, convert_embeddings, load_export
from blockmap.torch._tensors import from_raw


def keys_of(table):
    return sorted(table.state_dict()["weight@keys"].tolist())


@pytest.mark.parametrize("count", [0, 3, 300_000])
def test_a_hashed_table_becomes_equal_to_what_was_saved(count):
    blockmap.configure(pservers=3)
    table = Embedding(None, 1, admit_after=2)
    optimizer = wrapped(optim.SGD(table.parameters(), 1), table)

    def step(*keys):
        optimizer.zero_grad()
        table(torch.tensor(keys)).sum().backward()
        optimizer.step()

    table.add_rows(torch.arange(count), torch.rand(count, 1))
    best, want = copy.deepcopy(table.state_dict()), values_of(table)
    step(1, -1, -2)
    step(1, -1)
    table.add_rows(-torch.arange(10, 20_000), torch.ones(19_990, 1))
    table.load_state_dict(best)
    assert_same_bits(values_of(table), want)
    step(-2)  # Its earlier sighting is forgotten too.
    assert keys_of(table) == list(range(count))


def test_before_wrapping_the_last_load_counts():
    table = Embedding(None, 1)
    for keys in ([1, 2], [2, 3]):
        table.load_state_dict({"weight@keys": torch.tensor(keys), "weight": torch.ones(2, 1)})
    wrapped(optim.SGD(table.parameters()), table)
    assert keys_of(table) == [2, 3]


def net_with(table):
    model = seeded(Net, sparse=True)
    if table is not None:
        rows, settings = table
        model.table = Embedding(rows, 8, **settings)
    return model


def optimizer_of(model):
    rest = [*model.hidden.parameters(), *model.out.parameters()]
    return wrapped([optim.Adagrad(model.table.parameters(), 0.1), optim.Adam(rest)], model)


def export_after_three_steps(folder, table):
    """Returns the export, and the values after three more steps."""
    blockmap.configure(checkpoints=folder, pservers=2)
    model = net_with(table)
    optimizer = optimizer_of(model)
    train(model, optimizer, range(3))
    optimizer.save_checkpoint()
    want = train(model, optimizer, range(3, 6))
    optimizer.close()
    path = folder / "all.safetensors"
    words = ["export", folder / "step-3", "--with-state", "--out", path]
    subprocess.run([executable(), *words], check=True)
    blockmap.configure(checkpoints=False, pservers=3)
    return path, want


OWN = [{"optimizer": name, "learning_rate": 0.1} for name in ("rowwise_adagrad", "adam", "ftrl")]


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize(
    "table", [None, (ROWS, {}), (ROWS, OWN[1]), (None, {}), *((None, own) for own in OWN)]
)
def test_an_export_with_state_goes_on_like_the_job_that_it_is_of(tmp_path, table, is_wrapped):
    path, want = export_after_three_steps(tmp_path, table)
    model = net_with(table)
    if is_wrapped:
        optimizer = optimizer_of(model)
        train(model, optimizer, [9])
        load_export(model, path)
    else:
        load_export(model, path)
        optimizer = optimizer_of(convert_embeddings(model))
    assert_same_bits(train(model, optimizer, range(3, 6)), want)


@pytest.mark.parametrize("way", ["load_state_dict", "file"])
def test_a_table_takes_its_state_by_every_way_in(tmp_path, way):
    path, _ = export_after_three_steps(tmp_path, (None, OWN[0]))

    def trained(model):
        optimizer = wrapped(optim.SGD(model.parameters(), 0), model)
        model.table(torch.arange(ROWS)).sum().backward()
        optimizer.step()
        return values_of(model.table)

    load_export(model := net_with((None, OWN[0])), path)
    want = trained(model)
    model = net_with((None, OWN[0] | {"file": path if way == "file" else None}))
    if way == "load_state_dict":
        state = {name: from_raw(raw) for name, raw in blockmap._native.map_tensors(path).items()}
        model.load_state_dict(state, strict=False)
    assert_same_bits(trained(model), want)


def test_another_optimizer_starts_afresh(tmp_path):
    path, _ = export_after_three_steps(tmp_path, None)
    load_export(model := Net(), path)
    plain = copy.deepcopy(model)
    with pytest.warns(match="state of another optimizer"):
        optimizer = wrapped(optim.RMSprop(model.parameters()), model)
    got = train(model, optimizer)
    assert_same_bits(got, train(plain, wrapped(optim.RMSprop(plain.parameters()), plain)))


def test_what_is_loaded_after_the_last_save_is_in_the_last_checkpoint(tmp_path):
    blockmap.configure(checkpoints=tmp_path, pservers=2)
    model = nn.Sequential(Embedding(None, 1))
    optimizer = wrapped(optim.SGD(model.parameters()), model)
    model(torch.tensor([1])).backward()
    optimizer.step()
    optimizer.save_checkpoint()
    model[0].add_rows(torch.tensor([2]), torch.ones(1, 1))
    optimizer.close()
    model = nn.Sequential(Embedding(None, 1))
    wrapped(optim.SGD(model.parameters()), model)
    assert keys_of(model[0]) == [1, 2]
