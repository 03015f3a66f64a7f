"""Embeddings whose tables only the pservers hold."""

import copy
import io
import os
import resource

import numpy as np
import pytest
import torch
from jobs import assert_close, assert_same_bits
from torch import nn, optim
from torch_cases import (
    ROWS,
    Net,
    batch,
    loss_of,
    own_batch,
    plain,
    seeded,
    train,
    values_of,
    wrapped,
)

import blockmap
from blockmap._job.session import Session
from blockmap.torch import Embedding, EmbeddingBag, convert_embeddings


def converted(wrap, model):
    return convert_embeddings(model) if wrap is wrapped else model


def train_bags(wrap, options, call):
    bag = converted(wrap, nn.EmbeddingBag(10, 4, sparse=options["mode"] != "max", **options))
    if wrap is wrapped and not isinstance(bag, EmbeddingBag):
        values, bag = bag.state_dict(), EmbeddingBag(10, 4, **options)
        bag.load_state_dict(values)
    model = nn.ParameterDict({"bag": bag, "weights": nn.Parameter(torch.rand(8))})
    optimizer = wrap(optim.SGD(model.parameters(), lr=0.1), model)
    for _ in range(4):
        optimizer.zero_grad()
        call(bag, torch.randint(10, (8,)), model["weights"]).sin().sum().backward()
        optimizer.step()
    return values_of(model)


OFFSETS = torch.tensor([0, 3, 3, 8])


@pytest.mark.parametrize("padding_idx", [None, 2, -1])
@pytest.mark.parametrize(
    ("options", "call"),
    [
        ({"mode": "mean"}, lambda bag, ids, _: bag(ids.reshape(2, 4))),
        ({"mode": "mean"}, lambda bag, ids, _: bag(ids.int(), OFFSETS.int())),
        ({"mode": "max"}, lambda bag, ids, _: bag(ids, OFFSETS)),
        ({"mode": "sum"}, lambda bag, ids, weights: bag(ids, OFFSETS, weights)),
        ({"mode": "sum", "include_last_offset": True}, lambda bag, ids, _: bag(ids, OFFSETS)),
        ({"mode": "sum"}, lambda bag, ids, _: bag(ids[:0], OFFSETS[:1])),
    ],
)
def test_bags_equal_pytorchs(options, call, padding_idx):
    blockmap.configure(pservers=2, min_block_size=4)
    options = {**options, "padding_idx": padding_idx}
    got = seeded(train_bags, wrapped, options, call)
    assert_close(got, seeded(train_bags, plain, options, call))


def train_with_many_lookups(wrap):
    model = Net()
    model.table = nn.Embedding(ROWS, 8, padding_idx=7, sparse=True)
    model = converted(wrap, model)
    optimizer = wrap(optim.Adagrad(model.parameters(), lr=0.1), model)
    for step in range(6):
        for part in range(2):
            ids, target = batch(2 * step + part)
            (loss_of(model, ids % 20, target) + model.table(ids[0]).sum()).backward()
        with torch.no_grad():
            model(batch(99)[0])
        optimizer.step()
        (optimizer if step % 2 else model).zero_grad(set_to_none=step < 3)
    return values_of(model)


def test_lookups_add_up_until_zero_grad():
    assert_close(seeded(train_with_many_lookups, wrapped), seeded(train_with_many_lookups, plain))


@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW, optim.RMSprop])
def test_a_dense_optimizer_moves_every_row_as_it_does_in_pytorch(kind):
    model = seeded(Net)
    want = train(model, kind(model.parameters(), lr=0.003))
    model = convert_embeddings(seeded(Net, sparse=True))
    assert_close(train(model, wrapped(kind(model.parameters(), lr=0.003), model)), want)


def first_values(pservers, **options):
    blockmap.configure(pservers=pservers)
    table = Embedding(5000, 8, **options)
    wrapped(optim.SGD(table.parameters()), table)
    return values_of(table)


@pytest.mark.parametrize(
    ("initializer", "mean", "deviation"),
    [(("normal", 1, 2), 1, 2), (("uniform", 0, 6), 3, 3**0.5), (("constant", 0.25), 0.25, 0)],
)
def test_pservers_fill_a_table_whatever_their_count(initializer, mean, deviation):
    values = first_values(1, initializer=initializer, padding_idx=3)
    assert_same_bits(first_values(3, initializer=initializer, padding_idx=3), values)
    assert not values["weight"][3].any()
    assert values["weight"][4:].mean() == pytest.approx(mean, abs=0.05)
    assert values["weight"][4:].std() == pytest.approx(deviation, abs=0.05)


def test_a_file_fills_a_table(tmp_path):
    want = np.random.default_rng(0).random((5000, 8), "float32")
    np.save(tmp_path / "rows.npy", want)
    assert_same_bits(first_values(3, file=tmp_path / "rows.npy"), {"weight": want})
    np.save(tmp_path / "short.npy", want[:10])
    with pytest.raises(blockmap.BadInput, match=r"short.npy' has float32 \[10, 8\]"):
        first_values(1, file=tmp_path / "short.npy")
    with pytest.raises(blockmap.BadInput, match=r"absent\.safetensors"):
        first_values(1, file=tmp_path / "absent.safetensors")


def test_a_table_from_the_meta_device_is_never_on_the_trainer():
    rows, width = 1_000_000, 128
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(rows, width), nn.Linear(width, 1))
    model = convert_embeddings(model, ("constant", 1)).to_empty(device="cpu")
    nn.init.ones_(model[1].weight)
    optimizer = wrapped(optim.SGD(model[0].parameters(), lr=0.25), model)
    ids = torch.tensor([5, rows - 1, 5])
    model(ids).sum().backward()
    optimizer.step()
    assert model[0](torch.tensor([5, 6, rows - 1]))[:, 0].tolist() == [0.5, 1, 0.75]
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before < rows * width
    assert sum(Session.current.client.traffic()) < 50_000


def test_a_sparse_embedding_that_the_trainer_holds_sends_only_its_rows():
    table = nn.Embedding(100_000, 16, sparse=True)
    optimizer = wrapped(optim.SparseAdam(table.parameters()), table)
    before = Session.current.client.traffic()[0]
    table(torch.arange(100)).sum().backward()
    optimizer.step()
    assert 100 * 64 < Session.current.client.traffic()[0] - before < 100 * 64 * 2


def test_a_bad_id_is_named_and_the_job_goes_on():
    table = Embedding(10, 2, initializer=("constant", 3))
    wrapped(optim.SGD(table.parameters()), table)
    for bad in (10, -1):
        with pytest.raises(blockmap.BadInput, match=f"{bad}"):
            table(torch.tensor([1, bad]))
    assert table(torch.tensor(9)).tolist() == [3, 3]


def test_a_table_is_never_left_out_in_silence():
    table = Embedding(10, 2)
    with pytest.raises(blockmap.BadInput, match="wrap the model's optimizer first"):
        table(torch.tensor(1)).sum().backward()
    optimizer = wrapped(optim.SGD(table.parameters()), table)
    assert table.state_dict()["weight"].shape == (10, 2)
    with pytest.raises(blockmap.BadInput, match="the pservers hold"):
        torch.save(table, io.BytesIO())
    optimizer.close()
    with pytest.raises(blockmap.BadInput, match="the job is over"):
        table.state_dict()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_norm": 1.0}, "max_norm"),
        ({"scale_grad_by_freq": True}, "scale_grad_by_freq"),
        ({"initializer": ("xavier",)}, "xavier"),
        ({"padding_idx": 10}, "padding_idx 10"),
    ],
)
def test_options_that_pservers_lack_are_refused(options, message):
    with pytest.raises(blockmap.BadInput, match=message):
        Embedding(10, 2, **options)


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda _, tensor: tensor * 2)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda table: setattr(table, "weight", nn.Parameter(torch.ones(10, 2))),
        lambda table: nn.init.normal_(table.weight),
        lambda table: nn.init.trunc_normal_(table.weight),
        lambda table: table.weight.data[3].zero_(),
        lambda table: table.weight[3].data.add_(1),
        lambda table: table.weight.detach().numpy(),
        lambda table: table.weight.detach().chunk(2),
        lambda table: torch.ones(10, 2, out=table.weight.detach()),
        lambda table: nn.functional.embedding(torch.tensor([1]), table.weight, max_norm=0.1),
        lambda table: Doubled.apply(table.weight).sum().backward(),
        lambda table: Doubled.apply(table.weight.T).sum().backward(),
        lambda table: torch.autograd.grad(table(torch.tensor(1)).sum(), [table.weight]),
    ],
)
def test_what_would_be_lost_on_a_table_is_refused(misuse):
    table = Embedding(10, 2)
    wrapped(optim.SGD(table.parameters()), table)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(blockmap.BadInput, match="pservers"):
        misuse(table)


@pytest.mark.parametrize(
    ("initialize", "mean", "deviation"),
    [
        (lambda weight: nn.init.normal_(weight, 1, std=0.5), 1, 0.5),
        (lambda weight: weight.data.normal_(mean=2, std=0.1), 2, 0.1),
        (lambda weight: nn.init.xavier_uniform_(weight, gain=50), 0, 50 * (2 / 5008) ** 0.5),
        (lambda weight: nn.init.constant_(weight, 3), 3, 0),
        (nn.init.zeros_, 0, 0),
        (lambda weight: weight.data.copy_(torch.full((5000, 8), 4.0)), 4, 0),
    ],
)
def test_a_models_own_initialisation_counts(initialize, mean, deviation):
    table = Embedding(5000, 8, padding_idx=0)
    initialize(table.weight)
    table.weight.data[0].zero_()
    table = copy.deepcopy(table)
    wrapped(optim.SGD(table.parameters()), table)
    values = values_of(table)["weight"][1:]
    assert (values.mean(), values.std()) == pytest.approx((mean, deviation), abs=0.02)


def initialize(model):
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            nn.init.trunc_normal_(module.weight, std=0.5, a=-0.5, b=0.5)
            module.weight.data[:3].mul_(2)


def test_other_code_takes_a_table_for_an_embedding():
    model = seeded(Net)
    seeded(initialize, model)
    want = train(model, optim.SGD(model.parameters(), lr=0.1))
    model = seeded(Net, sparse=True)
    held_elsewhere = model.table
    seeded(initialize, convert_embeddings(model))
    assert isinstance(held_elsewhere, Embedding)
    assert next(model.parameters()).device == torch.device("cpu")
    assert_close(train(model, wrapped(optim.SGD(model.parameters(), lr=0.1), model)), want)


def test_a_table_that_pservers_would_fill_can_be_edited_before_the_job():
    edited, padded = Embedding(500, 4, initializer=("uniform", 1, 2)), Embedding(5, 2, 1)
    edited.weight.data.neg_()
    padded.weight.data[1].fill_(7)
    wrapped(optim.SGD(edited.parameters()), nn.ModuleList([edited, padded]))
    values = values_of(edited)["weight"]
    assert -2 <= values.min() < -1.9 < -1.1 < values.max() <= -1
    assert padded(torch.tensor(1)).tolist() == [7, 7]


def look_up_without_the_module(wrap):
    table = converted(wrap, nn.Embedding(10, 2, sparse=wrap is wrapped))
    optimizer, ids = wrap(optim.SGD(table.parameters(), lr=0.1), table), torch.tensor([1, 4, 1])
    (table.weight[-ids] * nn.functional.embedding(ids, table.weight)).sum().backward()
    optimizer.step()
    return values_of(table)


def test_rows_can_be_looked_up_in_the_weight():
    assert_close(*(seeded(look_up_without_the_module, wrap) for wrap in (wrapped, plain)))


def train_with_hooks(wrap):
    model, calls = Net(sparse=wrap is wrapped), []
    model.table.register_forward_pre_hook(lambda _, given: given[0] % 10)
    model.table.register_forward_hook(lambda _, given, rows: rows * 2)
    model.table.weight.register_post_accumulate_grad_hook(lambda p: calls.append(p.grad.norm()))
    handle = model.table.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    optimizer = wrap(optim.SGD(converted(wrap, model).parameters(), lr=0.1), model)
    train(model, optimizer, range(2))
    handle.remove()
    return train(model, optimizer, range(2, 4)) | {"calls": torch.stack(calls).numpy()}


def test_conversion_keeps_hooks():
    assert_close(seeded(train_with_hooks, wrapped), seeded(train_with_hooks, plain))


def test_a_table_with_its_own_optimizer_moves_only_with_the_optimizer_that_has_it():
    table = Embedding(None, 1, optimizer="sgd", learning_rate=1, initializer=("constant", 0))
    head, key = nn.Linear(1, 1), torch.tensor(5)
    others, owner = optim.SGD(head.parameters()), optim.SGD(table.parameters())
    wrapped([others, owner], nn.ModuleList([table, head]))
    table(key).backward()
    others.step()
    assert table(key) == 0
    owner.step()
    assert table(key) == -1


def test_a_write_through_a_state_dict_and_a_hook_for_loading_count():
    table, key = nn.Embedding(3, 1, sparse=True), torch.tensor(1)
    table.register_load_state_dict_pre_hook(lambda _, given, *__: given.update(weight=given["old"]))
    wrapped(optim.SGD(convert_embeddings(table).parameters()), table)
    table.state_dict()["weight"].fill_(7)
    assert table(key) == 7
    table.load_state_dict({"old": torch.full((3, 1), 2.0)})
    assert table(key) == 2


def train_on_whole_weight(wrap, batches=batch):
    model = Net()
    model.table = nn.Embedding(ROWS, 8, padding_idx=7, sparse=wrap is wrapped)
    nn.init.ones_(model.table.weight[7])
    weight = converted(wrap, model).table.weight
    optimizer = wrap(optim.AdamW(model.parameters(), lr=0.01), model)
    kept_view, scores = weight[5:].T, []
    for step in range(4):
        optimizer.zero_grad()
        penalty = torch.sum(weight**2) + weight.abs().sum() + (torch.ones(8) @ kept_view).std()
        (loss_of(model, *batches(step)) + 0.01 * penalty).backward()
        weight[3, 1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        with torch.inference_mode():
            scores.append(nn.functional.linear(torch.ones(8), weight.detach()[:9]))
    return values_of(model) | {"scores": torch.stack(scores).numpy()}


def train_on_whole_weight_together():
    return seeded(train_on_whole_weight, wrapped, own_batch)


def test_a_read_of_the_whole_weight_equals_pytorchs(launcher):
    want = seeded(train_on_whole_weight, plain)
    for got in launcher.results(train_on_whole_weight_together, pservers=2):
        assert_close(got, want)


def two_tables_in_a_job():
    tables = nn.ModuleList([Embedding(4, 2), Embedding(4, 2)])
    wrapped(optim.SGD(tables.parameters()), tables)
    return *tables, tables[1].state_dict()["weight"]


@pytest.mark.parametrize(
    "give",
    [
        lambda table, weight: table.weight.data.copy_(weight.data),
        lambda table, weight: table.weight.data.copy_(weight.T.T),
        lambda table, weight: table.load_state_dict({"weight": weight}),
    ],
)
def test_a_table_takes_the_values_of_another(give):
    target, source, values = two_tables_in_a_job()
    give(target, source.weight)
    assert torch.equal(target(torch.arange(4)), values)


def test_a_detached_weight_is_saved_and_copied_as_its_values():
    _, table, values = two_tables_in_a_job()
    torch.save(table.weight.detach(), file := io.BytesIO())
    copied = copy.deepcopy(table.weight.data)
    table.weight.data.copy_(torch.zeros(4, 2))
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), values)
    assert torch.equal(copied, values)


def test_a_view_stays_on_its_rows_when_its_index_changes():
    _, table, values = two_tables_in_a_job()
    index = torch.tensor(1)
    row, rest = table.weight[index], table.weight[index:].T
    index += 1
    assert torch.equal(row, values[1])
    assert torch.equal(rest, values[1:].T)


def shrink_memory(monkeypatch):
    """To one page, of which a trainer may take a quarter."""
    sysconf = os.sysconf
    monkeypatch.setattr(os, "sysconf", lambda name: 1 if name == "SC_PHYS_PAGES" else sysconf(name))


def test_what_no_trainer_can_hold_is_refused_and_the_job_goes_on(monkeypatch):
    large, hashed = Embedding(100_000, 8, initializer=("constant", 3)), Embedding(None, 2)
    model = nn.ModuleList([large, hashed])
    shrink_memory(monkeypatch)
    with pytest.raises(blockmap.BadInput, match="wrap the optimizer before you use the table"):
        large(torch.tensor(1))
    optimizer = wrapped(optim.SGD(model.parameters(), lr=1), model)
    with pytest.raises(blockmap.BadInput, match=r"'0.weight', all of which square needs .* memory"):
        large.weight.square()
    with pytest.raises(blockmap.BadInput, match=r"square needs the values of '1\.weight'"):
        hashed.weight.square()
    with pytest.raises(blockmap.BadInput, match="keep the optimizer that is wrapped already"):
        wrapped(optim.SGD(model.parameters()), model)
    large(torch.tensor(1)).sum().backward()
    optimizer.step()
    assert large(torch.tensor(1))[0] == 2


def test_the_job_starts_from_the_rows_that_were_read_before_it(tmp_path):
    np.save(tmp_path / "rows.npy", np.random.default_rng(0).random((10, 2), "float32"))
    tables = nn.ModuleList([Embedding(10, 2, 3), Embedding(10, 2, file=tmp_path / "rows.npy")])
    ids = torch.tensor([9, 3, 0, 9])
    before = [table(ids) for table in tables]
    with pytest.raises(blockmap.BadInput, match="id -1"):
        tables[0](torch.tensor(-1))
    wrapped(optim.SGD(tables.parameters()), tables)
    for table, rows in zip(tables, before, strict=True):
        assert rows.any(1).tolist() == [True, table.padding_idx is None, True, True]
        assert torch.equal(table(ids), rows)


@pytest.mark.parametrize(
    ("options", "mean", "deviation"),
    [
        ({"initializer": ("normal", 1, 2)}, 1, 2),
        ({"initializer": ("truncated_normal", 0, 1)}, 0, 0.88),
        ({"initializer": ("uniform", 0, 6)}, 3, 3**0.5),
        ({"admit_after": 2}, 0, 0),
    ],
)
def test_before_its_job_a_hashed_table_has_its_keys_and_draws_others(options, mean, deviation):
    table, others = seeded(Embedding, None, 8, **options), torch.arange(5000) * -(2**40) - 10
    drawn = table(others).detach()
    assert (drawn.mean(), drawn.std()) == pytest.approx((mean, deviation), abs=0.05)
    assert torch.equal(table(others.flip(0)), drawn.flip(0))
    table.add_rows([7, -3], torch.tensor([[1.0], [2.0]]).expand(2, 8))
    assert table(torch.tensor([-3, 7, -3]))[:, 0].tolist() == [2, 1, 2]
    assert table.state_dict()["weight@keys"].tolist() == [7, -3]


def train_in_stages(wrap, batches=batch):
    model = converted(wrap, Net(sparse=wrap is wrapped))
    first = optim.Adam(model.parameters(), lr=0.01)
    train(model, wrap(first, model), range(3), batches)
    train(model, wrap(optim.SGD(model.out.parameters(), lr=0.1), model), range(3, 5), batches)
    other = converted(wrap, Net(sparse=wrap is wrapped))
    train(other, wrap(optim.SGD(other.parameters(), lr=0.1), other), range(2), batches)
    between = {"loss": loss_of(model, *batch(0)).detach().numpy()}
    return train(model, wrap(first, model), range(5, 8), batches) | between


def train_in_stages_together():
    return seeded(train_in_stages, wrapped, own_batch)


def test_wrapping_again_goes_on_from_the_trained_table(launcher):
    want = seeded(train_in_stages, plain)
    assert_close(seeded(train_in_stages, wrapped), want)
    for got in launcher.results(train_in_stages_together, pservers=2):
        assert_close(got, want)


def train_with_state_handed_on(wrap):
    model = converted(wrap, Net(sparse=wrap is wrapped))
    train(model, first := wrap(optim.Adam(model.parameters(), lr=0.01), model), range(3))
    second = wrap(optim.Adam(model.parameters()), model)
    second.load_state_dict(first.state_dict())
    return train(model, second, range(3, 5))


def test_the_earlier_optimizer_still_gives_its_state_dict():
    assert_close(*(seeded(train_with_state_handed_on, wrap) for wrap in (wrapped, plain)))


def train_with_own_optimizer(rows, kind, wraps_at):
    table = Embedding(rows, 4, optimizer=kind, learning_rate=0.1, initializer=("constant", 1))
    for step in range(4):
        if step in wraps_at:
            optimizer = wrapped(optim.SGD(table.parameters()), table)
        table(torch.tensor([1, 5, step])).square().sum().backward()
        optimizer.step()
    return {"rows": table(torch.arange(8)).detach().numpy()}


@pytest.mark.parametrize(("rows", "kind"), [(8, "adam"), (None, "adam"), (None, "rowwise_adagrad")])
def test_wrapping_again_keeps_the_state_of_a_tables_own_optimizer(rows, kind):
    assert_same_bits(*(train_with_own_optimizer(rows, kind, at) for at in ([0, 2], [0])))


def test_wrapping_again_does_not_go_back_to_the_checkpoint_that_is_continued(tmp_path):
    model = convert_embeddings(Net(sparse=True))
    blockmap.configure(checkpoints=tmp_path / "first")
    train(model, wrapped(optim.SGD(model.parameters()), model))
    blockmap.configure(continue_from=tmp_path / "first")
    model = convert_embeddings(Net(sparse=True))
    train(model, wrapped(optim.SGD(model.parameters()), model))
    with pytest.raises(blockmap.BadInput, match="would undo what the model has just learned"):
        wrapped(optim.SGD(model.parameters()), model)


def test_a_table_of_a_closed_job_needs_values_before_the_next():
    table = Embedding(3, 1)
    wrapped(optim.SGD(table.parameters()), table).close()
    with pytest.raises(blockmap.BadInput, match="load a state_dict"):
        wrapped(optim.SGD(table.parameters()), table)
    table.load_state_dict({"weight": torch.full((3, 1), 2.0)})
    wrapped(optim.SGD(table.parameters()), table)
    assert table(torch.tensor(1)) == 2


def test_an_optimizer_whose_state_went_with_its_job_cannot_be_wrapped_again():
    adam = optim.Adam((model := Net()).parameters())
    wrapped(adam, model).close()
    with pytest.raises(blockmap.BadInput, match=r"cannot be wrapped again.*make a new one"):
        wrapped(adam, model)


def wrap_two_optimizers_apart():
    model = Net()
    wrapped(optim.SGD(model.out.parameters()), model)
    with pytest.raises(blockmap.BadInput, match="give it all optimizers at once"):
        wrapped(optim.SGD(model.hidden.parameters()), model)


def test_a_second_optimizer_does_not_end_the_job_of_one_that_has_yet_to_step(launcher):
    launcher.results(wrap_two_optimizers_apart)
