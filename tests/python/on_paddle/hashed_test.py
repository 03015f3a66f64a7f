"""Hashed tables, and tables with optimizers of their own, in dynamic mode."""

import copy
import subprocess

import numpy as np
import paddle
import pytest
from jobs import assert_same_bits
from keyed_model import KEYS, assert_same_model
from paddle import nn
from paddle.optimizer import SGD, Adagrad, Adam, AdamW, Momentum
from paddle_cases import ROWS, WIDTH, Net, arrays, batch

import blockmap
from blockmap import multislot
from blockmap._command import executable
from blockmap.paddle import DistributedOptimizer, Embedding, EmbeddingBag, load_export

SORTED_KEYS = np.sort(KEYS[:ROWS])


def hashed_net(**settings):
    """With the values of the plain one."""
    model = Net("sparse")
    values, model.table = model.table.weight.numpy(), Embedding(None, WIDTH, **settings)
    assert model.table.set_state_dict({"weight": values, "weight@keys": SORTED_KEYS}) == ([], [])
    return model


def optimizers_of(model, make):
    rest = [*model.hidden.parameters(), *model.out.parameters()]
    return [make(model.table.parameters()), SGD(0.1, rest)]


def train(model, optimizers, keys=SORTED_KEYS):
    for step in range(4):
        x, ids, y = batch(step)
        model(x, paddle.to_tensor(keys[ids.numpy()]), y).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.clear_grad()
    return arrays(model)


@pytest.mark.parametrize(
    ("make", "own"),
    [
        (lambda p: SGD(0.05, p), None),
        (lambda p: SGD(0.05, p), "sgd"),
        (lambda p: Adagrad(0.05, parameters=p), None),
        (lambda p: Adagrad(0.05, parameters=p), "adagrad"),
        # A table's own Adam lacks the quirk of Paddle's sparse one, and is held to NumPy instead.
        (lambda p: Adam(0.05, parameters=p, lazy_mode=True), None),
    ],
)
def test_equals_a_table_with_a_row_for_each_key(make, own):
    blockmap.configure(pservers=3)
    model = hashed_net(optimizer=own, learning_rate=0.05) if own else hashed_net()
    inner = SGD(0.1, model.parameters()) if own else optimizers_of(model, make)
    got = train(model, [DistributedOptimizer(inner, model)])
    plain = Net("sparse")
    want = train(plain, optimizers_of(plain, make), np.arange(ROWS))
    assert_same_model(got, want | {"table.weight@keys": SORTED_KEYS}, "table.weight")


def test_an_own_optimizer_needs_no_place_in_the_scripts():
    table = Embedding(
        9, 2, initializer=("constant", 0), optimizer="sgd", learning_rate=0.5, bounds=(-1.25, 1)
    )
    model = nn.Sequential(table, nn.Linear(2, 1))
    optimizer = DistributedOptimizer(AdamW(parameters=model[1].parameters()), model)
    for _ in range(2):
        table(paddle.to_tensor([1, 2, 2])).sum().backward()
        optimizer.step()
    assert table.weight.numpy()[:3, 0].tolist() == [0, -1, -1.25]


def test_padding_and_evaluation_make_no_row():
    options = {"padding_idx": -7, "initializer": nn.initializer.Constant(1)}
    bag, table = EmbeddingBag(None, 2, mode="sum", **options), Embedding(None, 2, **options)
    model = nn.LayerList([bag, table])
    optimizer = DistributedOptimizer(SGD(0.25, model.parameters()), model)
    assert model.state_dict()["0.weight"].shape == [0, 2]
    for layer in model:
        layer(paddle.to_tensor([[-7, 2**62]])).sum().backward()
    optimizer.step()
    ids = paddle.to_tensor([[-7, 2**62, 5]])
    assert bag(ids).tolist() == [[1.75, 1.75]]
    assert table(ids)[0, :, 0].tolist() == [0, 0.75, 1]
    assert [layer.state_dict()["weight@keys"].tolist() for layer in model] == [[2**62]] * 2


def empty_net(file=None):
    model = Net()
    model.table = Embedding(None, WIDTH, file=file)
    DistributedOptimizer(SGD(0.1, model.parameters()), model)
    return model


def test_a_state_and_an_export_fill_a_new_table(tmp_path):
    blockmap.configure(checkpoints=tmp_path / "saved", pservers=2)
    model = hashed_net(optimizer="rowwise_adagrad", learning_rate=0.1)
    optimizer = DistributedOptimizer(SGD(0.1, model.parameters()), model)
    want = train(model, [optimizer])
    for use_hook in (True, False):
        paddle.save(model.state_dict(use_hook=use_hook), str(tmp_path / f"{use_hook}"))
    best = copy.deepcopy(model.state_dict())
    paddle.save({"model": model.state_dict(), "epoch": 1}, str(tmp_path / "nested"))
    optimizer.close()
    path = tmp_path / "model.safetensors"
    subprocess.run([executable(), "export", tmp_path / "saved", "--out", path], check=True)

    blockmap.configure()
    for load in (
        lambda model: model.set_state_dict(paddle.load(str(tmp_path / "True"))),
        lambda model: model.set_state_dict(paddle.load(str(tmp_path / "False"))),
        lambda model: model.set_state_dict(paddle.load(str(tmp_path / "nested"))["model"]),
        lambda model: model.set_state_dict(best),
        lambda model: load_export(model, path),
    ):
        load(model := empty_net())
        assert_same_bits(arrays(model), want)
    assert arrays(empty_net(path))["table.weight"].tobytes() == want["table.weight"].tobytes()
    with pytest.raises(blockmap.BadInput, match="a hashed table in just one"):
        load_export(Net("sparse"), path)


@pytest.mark.parametrize("rows", [ROWS, None])
def test_a_paddle_model_loads_into_the_pservers(rows, tmp_path):
    table = Embedding(rows, 2, initializer=("constant", 1))
    optimizer = DistributedOptimizer(SGD(1.0, table.parameters()), table)
    ids, seen = paddle.to_tensor([3]), []
    for action in (paddle.Model(table).save, paddle.Model(table).load):
        table(ids).sum().backward()
        optimizer.step()
        optimizer.clear_grad()
        action(str(tmp_path / "model"))
        seen.append(table(ids).tolist())
    assert seen == [[[0, 0]]] * 2


@pytest.mark.filterwarnings("ignore:Skip loading")
@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize(
    ("rows", "own"), [(None, None), (None, "rowwise_adagrad"), (None, "adam"), (9, "adagrad")]
)
def test_an_optimizers_state_dict_has_every_kind_of_table(tmp_path, rows, own, is_wrapped):
    def run(steps):
        with paddle.utils.unique_name.guard():
            paddle.seed(0)
            settings = {"optimizer": own, "learning_rate": 0.1} if own else {}
            model = nn.Sequential(Embedding(rows, 2, **settings), nn.Linear(2, 1))
            optimizer = Adam(0.1, parameters=model.parameters(), lazy_mode=True)
        optimizer = DistributedOptimizer(optimizer, model) if is_wrapped else optimizer
        if steps[0] > 0:
            model.set_state_dict(paddle.load(str(tmp_path / "model")))
            optimizer.set_state_dict(paddle.load(str(tmp_path / "optimizer")))
        optimizer = optimizer if is_wrapped else DistributedOptimizer(optimizer, model)
        for step in steps:
            (model(paddle.to_tensor([7, step])) - step).square().sum().backward()
            optimizer.step()
            optimizer.clear_grad()
        paddle.save(model.state_dict(), str(tmp_path / "model"))
        paddle.save(optimizer.state_dict(), str(tmp_path / "optimizer"))
        return arrays(model)

    blockmap.configure(checkpoints=False)
    want = run(range(4))
    run(range(2))
    assert_same_bits(run(range(2, 4)), want)


def test_what_cannot_be_loaded_is_refused():
    table, keys, rows = Embedding(None, 2), np.arange(3), np.ones((3, 2), "f")
    for state, complaint in [
        ({"weight": rows}, "lacks the keys"),
        ({"weight": rows, "weight@keys": keys[:2]}, r"\[3, 2\], but the table is float32 \[2, 2\]"),
        ({"weight": rows[:, :1], "weight@keys": keys}, r"has float32 \[3, 1\]"),
        ({"weight": rows, "weight@keys": keys / 2}, "int64"),
    ]:
        with pytest.raises(blockmap.BadInput, match=complaint):
            table.set_state_dict(state)


@pytest.mark.parametrize(
    ("settings", "make", "message"),
    [
        ({}, Adam, "Adam without lazy_mode would touch every key of the hashed table 'weight'"),
        ({}, Momentum, "Momentum would touch"),
        ({}, lambda **p: AdamW(lazy_mode=True, **p), "AdamW would touch"),
        ({}, lambda **p: SGD(weight_decay=0.1, **p), "SGD with L2Decay would touch"),
        ({"evict_after": 0}, SGD, "evict_after is 0"),
        ({"evict": 5}, SGD, "cannot have evict=5"),
        ({"initializer": nn.initializer.XavierNormal()}, SGD, "needs fan_in"),
        (
            {
                "optimizer": "sgd",
                "learning_rate": 1,
                "weight_attr": paddle.ParamAttr(learning_rate=2),
            },
            SGD,
            "has no use for",
        ),
    ],
)
def test_refusals(settings, make, message):
    with pytest.raises(blockmap.BadInput, match=message):
        table = Embedding(None, 2, **settings)
        DistributedOptimizer(make(parameters=table.parameters()), table)


def test_a_multislot_batch_feeds_a_bag(tmp_path):
    (tmp_path / "part").write_text(f"2 {2**64 - 1} 4\n0\n1 4\n")
    bag = EmbeddingBag(None, 1, mode="sum")
    bag.set_state_dict({"weight@keys": np.array([-1, 4]), "weight": np.array([[1.0], [10.0]])})
    DistributedOptimizer(SGD(1.0, bag.parameters()), bag)
    (feed,) = multislot.read(tmp_path / "part", {"words": "int64"}, 8)
    assert bag(*feed["words"]).tolist() == [[11], [0], [10]]
