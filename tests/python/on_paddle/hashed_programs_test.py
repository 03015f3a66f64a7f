"""Static programs with hashed tables. One Paddle process cannot run them, so NumPy is the judge."""

import json

import numpy as np
import paddle
import pytest
from jobs import assert_same_bits
from keyed_model import KEYS, KeyedTable, assert_same_model
from paddle import static

import blockmap
from blockmap import multislot
from blockmap.paddle import DistributedExecutor
from blockmap.paddle._desc_program import _old_ir

PADDING, WIDTH, BATCH = 7, 3, 6
ADAGRAD = {"optimizer": "adagrad", "learning_rate": 0.1, "initializer": ["constant", 0.25]}
CONFIG = {"tables": {"table": ADAGRAD}}
WEIGHT = np.linspace(-1, 1, 2 * WIDTH, dtype="f").reshape(-1, 1)


@pytest.fixture(autouse=True)
def static_mode():
    paddle.enable_static()
    with _old_ir(), static.scope_guard(static.Scope()):
        yield
    paddle.disable_static()


def programs(look_up=static.nn.sparse_embedding, **options):
    """Two lookups of one table, side by side under a linear layer."""
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup), paddle.utils.unique_name.guard():
        ids = [static.data(name, [-1, 1], "int64") for name in ("a", "b")]
        rows = [look_up(each, [10, WIDTH], param_attr="table", **options) for each in ids]
        joined = paddle.concat([each.reshape([-1, WIDTH]) for each in rows], 1)
        prediction = static.nn.fc(joined, 1, weight_attr="w", bias_attr=False)
        loss = paddle.mean(paddle.square(prediction - static.data("y", [-1, 1])))
        paddle.optimizer.SGD(0.1).minimize(loss)
    return main, startup, loss


def batch(step):
    dice = np.random.default_rng(step)
    a, b = dice.choice([*KEYS[:12], PADDING], (2, BATCH, 1))
    a[0] = PADDING
    return {"a": a, "b": b, "y": dice.random((BATCH, 1), "f")}


def train(executor, loss):
    executor.set_state_dict({"w": WEIGHT})
    losses = [executor.run(batch(step), loss) for step in range(6)]
    values = {k: v for k, v in executor.state_dict().items() if k != "table@blockmap.Moment"}
    return values | {"loss": np.ravel(losses)}


def in_numpy(settings, padding=None):
    table, weight, losses = KeyedTable(WIDTH, settings), WEIGHT, []
    for feed in map(batch, range(6)):
        keys = np.hstack([feed["a"], feed["b"]]).reshape(-1)
        rows = (table.look_up(keys) * (keys != padding)[:, None]).reshape(BATCH, -1)
        error = rows @ weight - feed["y"]
        losses.append(np.mean(error**2))
        # As in any sparse gradient of Paddle's, the padding has its part.
        table.step(keys, (2 * error / BATCH @ weight.T).reshape(-1, WIDTH))
        weight = weight - 0.1 * rows.T @ (2 * error / BATCH)
    return table.tensors("table") | {"w": weight, "loss": np.array(losses)}


def test_a_sparse_embedding_follows_numpy_with_the_same_bits_on_every_layout(tmp_path):
    (tmp_path / "tables.json").write_text(json.dumps(CONFIG))
    entry, results = paddle.distributed.CountFilterEntry(3), []
    main, startup, loss = programs(padding_idx=PADDING, entry=entry)
    for pservers, config in ((1, CONFIG), (3, tmp_path / "tables.json")):
        blockmap.configure(pservers=pservers)
        with static.scope_guard(static.Scope()):
            if pservers == 3:  # As a script for fleet does.
                static.Executor().run(startup)
            results.append(train(DistributedExecutor(main, startup, table_config=config), loss))
    want = in_numpy(ADAGRAD | {"admit_after": 3}, PADDING)
    assert 4 < len(want["table"]) < 13
    assert_same_model(results[0], want, "table")
    assert_same_bits(*results)


def test_an_ordinary_embedding_is_hashed_by_name():
    main, startup, loss = programs(static.nn.embedding, is_sparse=True)
    static.Executor().run(startup)
    with pytest.warns(UserWarning, match="'table' is hashed, so its rows in the scope are dropped"):
        executor = DistributedExecutor(main, startup, table_config=CONFIG, hashed="table")
    assert_same_model(train(executor, loss), in_numpy(ADAGRAD), "table")


def test_state_is_keys_and_rows_and_evaluation_adds_none():
    main, startup, loss = programs()
    executor = DistributedExecutor(main, startup, table_config=CONFIG)
    given = {"table@keys": KEYS[2:3], "table": np.ones((1, WIDTH), "f")}
    executor.set_state_dict(given | {"w": np.ones_like(WEIGHT)})
    feed = {"a": KEYS[2:3, None], "b": KEYS[3:4, None], "y": np.zeros((1, 1), "f")}
    assert executor.evaluate(feed, loss) == [(WIDTH * 1.25) ** 2]
    state = executor.state_dict()
    assert_same_bits({name: state[name] for name in given}, given)
    for action, complaint in [
        (lambda: executor.set_state_dict({"table": given["table"]}), "give both 'table@keys'"),
        (lambda: executor.set_state_dict({"table@keys": KEYS}), "give both"),
        (lambda: executor.set_state_dict({"table@blockmap.Moment": 0}), "stored by key"),
        (lambda: executor.run(feed, "table"), "cannot fetch 'table', which is stored by key"),
        (lambda: DistributedExecutor(table_config="a.json", hashed="table"), "must be a dict"),
    ]:
        with pytest.raises(blockmap.BadInput, match=complaint):
            action()


@pytest.mark.parametrize("optimizer", ["adagrad", "rowwise_adagrad", "adam"])
def test_a_state_dict_takes_a_table_back_with_its_optimizers_state(optimizer):
    blockmap.configure(pservers=2)
    main, startup, _ = programs()
    config = {"tables": {"table": {"optimizer": optimizer}}}
    executor = DistributedExecutor(main, startup, table_config=config)
    executor.run(batch(0))
    earlier = executor.state_dict()
    executor.run(batch(1))
    want = executor.state_dict()
    executor.add_rows("table", np.array([12345]), np.ones((1, WIDTH), "f"))
    assert len(executor.state_dict()["table"]) == len(want["table"]) + 1
    executor.set_state_dict(earlier)
    executor.run(batch(1))
    assert_same_bits(executor.state_dict(), want)


SLOTS = {"y": ("float32", 1), "words": "int64"}


@pytest.fixture
def slot_file(tmp_path):
    (tmp_path / "part").write_text(f"1 0.5 3 {2**64 - 1} 0 {2**63}\n1 -2e0 1 -5\t\n1 0 2 0 0\n")
    return tmp_path / "part"


def test_multislot_batches_feed_a_lod_input(slot_file):
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup):
        words = static.data("words", [-1, 1], "int64", lod_level=1)
        rows = static.nn.sparse_embedding(words, [10, 1], param_attr="table")
        sums = static.nn.sequence_pool(rows, "sum")
        paddle.optimizer.SGD(3.0).minimize(paddle.mean(sums * static.data("y", [-1, 1])))
    config = {"tables": {"table": {"optimizer": "sgd", "initializer": ["constant", 1]}}}
    executor = DistributedExecutor(main, startup, table_config=config)
    (feed,) = multislot.read(slot_file, SLOTS, 8)
    assert executor.run(feed, sums)[0].tolist() == [[3], [1], [2]]
    np.testing.assert_allclose(executor.evaluate(feed, sums)[0], [[1.5], [3], [1]], 1e-6)


def test_multislot_batches_are_those_of_paddles_dataset(slot_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with static.program_guard(main := static.Program(), static.Program()):
        inputs = [static.data("y", [-1, 1]), static.data("words", [-1, 1], "int64", lod_level=1)]
        seen = {}
        for each in inputs:
            copy = main.global_block().create_var(dtype=each.dtype, persistable=True)
            seen[each.name] = static.global_scope().var(paddle.assign(each, copy).name).get_tensor()
    dataset = paddle.distributed.QueueDataset()
    dataset.init(batch_size=8, use_var=inputs)
    dataset.set_filelist([str(slot_file)])
    static.Executor().train_from_dataset(main, dataset)
    (feed,) = multislot.read(slot_file, SLOTS, 8)
    assert np.array(seen["y"]).tolist() == feed["y"].tolist()
    assert np.ravel(seen["words"]).tolist() == feed["words"].values.tolist()
    assert seen["words"].lod() == [[*feed["words"].offsets, 6]]
