"""Collections and prefetching, against plain Paddle and a layer for each table."""

import numpy as np
import paddle
import pytest
from jobs import Launcher, assert_close
from paddle import nn

import blockmap
from blockmap._job.session import Session

ROWS, BATCH, STEPS = 20, 6, 5
TABLES = {"sum": (16, "sum"), "mean": (5, "mean"), "max": (2, "max"), "weighed": (3, "sum")}
FEATURES = {**{name: name for name in TABLES}, "one id": "sum", "ragged": "mean"}
SIZES = np.array([1, 3, 0, 2, 4, 1])


def first_rows(name):
    return np.random.default_rng(len(name)).normal(size=(ROWS, TABLES[name][0])).astype("f")


def batch_of(seed):
    random = np.random.default_rng(seed)
    ids = {name: random.integers(ROWS, size=(BATCH, 3)) for name in TABLES}
    ids |= {"one id": random.integers(ROWS, size=BATCH), "ragged": random.integers(ROWS, size=11)}
    features = {name: paddle.to_tensor(each) for name, each in ids.items()}
    weights = paddle.to_tensor(random.random((BATCH, 3), "f"))
    offsets = paddle.to_tensor(np.cumsum(SIZES) - SIZES)
    return features | {
        "weighed": (features["weighed"], None, weights),
        "ragged": (features["ragged"], offsets),
    }


def by_hand(rows, features):
    def of(table, ids):
        return nn.functional.embedding(ids, rows[table])

    shares = np.repeat(np.eye(BATCH, dtype="f") / np.maximum(SIZES, 1).astype("f"), SIZES, 1)
    ids, _, weights = features["weighed"]
    parts = [
        of("sum", features["sum"]).sum(1),
        of("mean", features["mean"]).mean(1),
        paddle.amax(of("max", features["max"]), 1),  # It shares the gradient among equals.
        (of("weighed", ids) * weights.unsqueeze(2)).sum(1),
        of("sum", features["one id"]),
        paddle.to_tensor(shares) @ of("mean", features["ragged"][0]),
    ]
    return paddle.concat(parts, 1)


def by_layers(tables, features):
    given = features | {"one id": features["one id"].unsqueeze(1)}
    given = {name: each if isinstance(each, tuple) else (each,) for name, each in given.items()}
    return paddle.concat([tables.tables[t](*given[f]) for f, t in FEATURES.items()], 1)


def loss_of(pooled):
    return (pooled.sin().sum(1) - 1).square().mean()


def train(way):
    layers = {}
    for name, (width, mode) in TABLES.items():
        layers[name] = blockmap.paddle.EmbeddingBag(ROWS, width, mode=mode)
        layers[name].weight.set_value(first_rows(name))
    tables = blockmap.paddle.EmbeddingBagCollection(layers, FEATURES)
    inner = paddle.optimizer.SGD(0.001, parameters=tables.parameters())
    optimizer = blockmap.paddle.DistributedOptimizer(inner, tables)
    batches = [batch_of(2 * step + blockmap.rank()) for step in range(STEPS)]
    for features in blockmap.paddle.prefetch(batches) if way == "prefetched" else batches:
        before = Session.current.client.traffic()[1]
        pooled = by_layers(tables, features) if way == "layers" else tables.start(features).wait()
        received = Session.current.client.traffic()[1] - before
        loss_of(pooled).backward()
        optimizer.step()
        optimizer.clear_grad()
    state = {name: layer.weight.numpy() for name, layer in layers.items()}
    optimizer.close()
    return state, received


def train_every_way():
    blockmap.configure(min_block_size=8)
    return {way: train(way) for way in ("layers", "collection", "prefetched")}


@pytest.fixture(scope="module")
def ways(tmp_path_factory):
    return Launcher(tmp_path_factory.mktemp("jobs")).results(train_every_way, pservers=2)[0]


def test_two_trainers_equal_one_plain_process(ways):
    rows = {name: paddle.to_tensor(first_rows(name), stop_gradient=False) for name in TABLES}
    for step in range(STEPS):
        loss = sum(loss_of(by_hand(rows, batch_of(2 * step + rank))) for rank in range(2)) / 2
        gradients = paddle.grad(loss, list(rows.values()))
        for name, gradient in zip(rows, gradients, strict=True):
            rows[name] = paddle.to_tensor(
                (rows[name] - 0.001 * gradient).numpy(), stop_gradient=False
            )
    assert_close(ways["collection"][0], {name: each.numpy() for name, each in rows.items()})


def test_a_layer_for_each_table_gives_the_same(ways):
    assert_close(ways["layers"][0], ways["collection"][0])


def test_prefetching_changes_no_bit(ways):
    for name, expected in ways["collection"][0].items():
        np.testing.assert_array_equal(ways["prefetched"][0][name], expected, name)


def test_a_prefetched_batch_receives_no_rows(ways):
    assert ways["prefetched"][1] < 200 < ways["collection"][1]


def test_sequences_give_each_id_its_row():
    table = blockmap.paddle.Embedding(ROWS, 5, padding_idx=1)
    table.weight.set_value(first_rows("mean"))
    tables = blockmap.paddle.EmbeddingCollection({"item": table}, {"a": "item", "b": "item"})
    inner = paddle.optimizer.SGD(1.0, parameters=tables.parameters())
    optimizer = blockmap.paddle.DistributedOptimizer(inner, tables)
    rows = tables({"a": paddle.to_tensor([[2, 1], [2, 3]]), "b": paddle.to_tensor([4])})
    expected = first_rows("mean")
    np.testing.assert_array_equal(rows["a"][:, 0], expected[[2, 2]])
    assert not rows["a"][0, 1].numpy().any()
    (rows["a"][:, 0].sum() + 3 * rows["b"].sum()).backward()
    optimizer.step()
    expected[[2, 4]] -= [[2], [3]]
    np.testing.assert_allclose(table.weight.numpy(), expected, 1e-6)
    optimizer.close()


def test_a_hook_on_a_table_acts_in_a_collection():
    bag, table = blockmap.paddle.EmbeddingBag(ROWS, 2), blockmap.paddle.Embedding(ROWS, 2)
    bags = blockmap.paddle.EmbeddingBagCollection({"ids": bag})
    sequences = blockmap.paddle.EmbeddingCollection({"ids": table})
    model = nn.LayerList([bags, sequences])
    sgd = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    optimizer = blockmap.paddle.DistributedOptimizer(sgd, model)
    features = {"ids": paddle.to_tensor([1, 5])}
    before = bags(features).numpy(), sequences(features)["ids"].numpy()
    for layer in (bag, table):
        layer.register_forward_post_hook(lambda _, __, rows: 2 * rows)
    np.testing.assert_array_equal(bags(features).numpy(), 2 * before[0])
    np.testing.assert_array_equal(sequences(features)["ids"].numpy(), 2 * before[1])
    optimizer.close()
