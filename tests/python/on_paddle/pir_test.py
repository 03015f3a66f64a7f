"""Paddle 3's programs, live and saved, against plain Paddle on the whole batch."""

import json
from contextlib import closing

import numpy as np
import paddle
import pytest
from jobs import Launcher, assert_close
from paddle import nn, optimizer, static
from static_cases import (
    IS_PADDLE_2,
    ROWS,
    build,
    classifier_of,
    feed_of,
    train_in_job,
    train_plainly,
)

import blockmap

pytestmark = pytest.mark.skipif(IS_PADDLE_2, reason="PIR came with Paddle 3")


def tables(given):
    table = nn.Embedding(ROWS, 4, padding_idx=2, sparse=True)
    return nn.Linear(4, 4)(given.x + table(given.ids).sum(1) + table(given.ids[:, 0] // 2))


def tied_table(given):
    table = nn.Embedding(ROWS, 4, sparse=True)
    return paddle.matmul(table(given.ids).mean(1), table.weight, transpose_y=True)


def control_flow(given):
    layer, steps = nn.Linear(4, 4), paddle.zeros([1], "int64")
    start = tables(given)
    chosen = static.nn.cond(layer.weight.sum() > 0, lambda: layer(start), lambda: start * 2)
    return static.nn.while_loop(
        lambda step, _: step < 3,
        lambda step, state: (step + 1, layer(state).tanh()),
        [steps, chosen],
    )[1]


def recurrent(given):
    sequence = nn.Embedding(ROWS, 4, sparse=True)(given.ids)
    return sum(kind(4, 4)(sequence)[0].mean(1) for kind in (nn.LSTM, nn.GRU, nn.SimpleRNN))


def odd_parameters(given):
    """Paddle goes on counting the names of these across programs, so they are named."""
    one = paddle.ParamAttr("number", nn.initializer.Constant(1))
    number = paddle.create_parameter([], "float32", attr=one)
    parts = [paddle.create_parameter([2, 4], "float32", name) for name in ("upper", "lower")]
    square = nn.Linear(4, 4, weight_attr=nn.initializer.Orthogonal())
    return square(paddle.matmul(given.x, paddle.concat(parts).t() * 2)) * number


def sgd():
    return optimizer.SGD(0.1)


def lars():
    return paddle.incubate.optimizer.LarsMomentumOptimizer(0.1, 0.9)


def clipped(kind, **options):
    return lambda: kind(0.05, grad_clip=nn.ClipGradByGlobalNorm(0.3), **options)


CASES = {
    "tied_table": (tied_table, sgd),
    "control_flow": (control_flow, sgd),
    "recurrent": (recurrent, clipped(optimizer.Momentum)),
    "odd_parameters": (odd_parameters, clipped(optimizer.SGD, weight_decay=0.1)),
    "scheduler": (tables, lambda: optimizer.AdamW(optimizer.lr.StepDecay(0.1, 1, 0.5))),
    "clipped_sgd": (tables, clipped(optimizer.SGD)),
    "lars": (tables, lars),
    "look_ahead": (tables, lambda: paddle.incubate.optimizer.LookAhead(sgd(), k=2)),
    "lazy_adam": (tables, lambda: optimizer.Adam(0.05, lazy_mode=True, amsgrad=True)),
    # Its variance counts from the sixth step, unless it decays faster.
    "RAdam": (tables, lambda: optimizer.RAdam(0.05, beta2=0.9)),
    **{
        name: (tables, lambda name=name: getattr(optimizer, name)(0.05))
        for name in ("Adagrad", "RMSProp", "Adadelta", "Adamax", "Lamb", "NAdam", "Rprop")
    },
}
STEPS = 8


def train_all():
    blockmap.configure(min_block_size=4)
    return {name: train_in_job(classifier_of(*case), STEPS) for name, case in CASES.items()}


@pytest.fixture(scope="module")
def by_trainers(tmp_path_factory):
    return Launcher(tmp_path_factory.mktemp("jobs")).results(train_all, pservers=2)


@pytest.fixture
def own_scope():
    with static.scope_guard(static.Scope()):
        yield
    paddle.disable_static()


@pytest.mark.parametrize("name", CASES)
def test_two_trainers_equal_one_process(by_trainers, name):
    for state, block_map in (each[name] for each in by_trainers):
        assert block_map.variables.keys() <= state.keys()
        assert_close(state, train_plainly(classifier_of(*CASES[name]), state, STEPS))


@pytest.mark.usefixtures("own_scope")
def test_asgd_has_the_weights_that_paddle_gives_it_and_the_map_says_that_it_is_sgd():
    make = classifier_of(tables, lambda: optimizer.ASGD(0.1, batch_num=3, weight_decay=0.1))
    main, startup, _ = build(make)
    static.Executor().run(startup)
    with closing(blockmap.paddle.DistributedExecutor(main, startup)) as executor:
        for step in range(STEPS):
            executor.run(feed_of(step))
        block_map, state = executor.plan.block_map, executor.state_dict()
    weights = {name: state[name] for name in block_map.variables}
    assert_close(weights, train_plainly(make, weights, STEPS))
    assert any("is SGD" in each for each in block_map.warnings)


def test_a_sparse_table_stays_on_the_pservers_unless_it_is_tied(by_trainers):
    maps = {name: block_map for name, (_, block_map) in by_trainers[0].items()}
    for name in ("control_flow", "recurrent", "clipped_sgd", "lazy_adam", "tied_table"):
        assert maps[name].variables["embedding_0.w_0"].pull_rows == (name != "tied_table")


@pytest.mark.usefixtures("own_scope")
@pytest.mark.parametrize(
    "make_optimizer", [clipped(optimizer.SGD), lambda: optimizer.Adam(0.1, lazy_mode=True)]
)
def test_a_hashed_table_takes_any_key_and_moves_only_those_of_a_step(make_optimizer):
    main, startup, loss = build(classifier_of(tables, make_optimizer))
    executor = blockmap.paddle.DistributedExecutor(main, startup, hashed="embedding_0.w_0")

    def rows_after(key):
        executor.run(feed_of(0) | {"ids": np.full((12, 3), key)}, [loss])
        state = executor.state_dict()
        return dict(zip(state["embedding_0.w_0@keys"], state["embedding_0.w_0"], strict=True))

    first, second, third = rows_after(2**50), rows_after(2**40), rows_after(2**50)
    assert {2**50, 2**49} <= first.keys()
    assert (first[2**50] == second[2**50]).all()
    assert (second[2**50] != third[2**50]).all()


@pytest.mark.usefixtures("own_scope")
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_saved_programs_train_and_evaluate_as_the_live_ones_do(tmp_path, mode):
    def model(given):
        return nn.BatchNorm1D(4)(tables(given))

    make = classifier_of(model, clipped(optimizer.Momentum))
    main, startup, _ = build(make)
    paths = [str(tmp_path / name) for name in ("main.json", "startup.json")]
    for program, path in zip((main, startup), paths, strict=True):
        paddle.save(program, path)
    static.Executor().run(startup)
    blockmap.configure(mode=mode, pservers=2, min_block_size=4)
    executor = blockmap.paddle.DistributedExecutor(*paths)
    name = json.loads(executor.plan.files["block_map.json"])["loss"]
    for step in range(3):
        (in_training,) = executor.run(feed_of(step), [name])
        (evaluated,) = executor.evaluate(feed_of(step), [name])
        assert np.isfinite(evaluated)
        assert evaluated != in_training
    state = executor.state_dict()
    executor.close()
    assert "batch_norm1d_0.w_1" in state
    assert_close(state, train_plainly(make, state, 3))


@pytest.mark.usefixtures("own_scope")
def test_transpiling_leaves_a_program_with_control_flow_as_it_is(tmp_path):
    main, startup, _ = build(classifier_of(control_flow, sgd))
    before = str(main)
    blockmap.transpile(main, startup, pservers=2, trainers=2, out=tmp_path / "plan")
    assert str(main) == before
    loaded = paddle.load(str(tmp_path / "plan/trainer.json"))
    ops = [op.name() for op in loaded.global_block().ops]
    assert ops.count("pd_op.while") == 2
    assert not {"", "pd_op.sgd_"} & set(ops)


@pytest.mark.usefixtures("own_scope")
def test_an_initializer_that_pservers_lack_is_refused_by_name():
    main, startup, _ = build(classifier_of(odd_parameters, sgd))
    with pytest.raises(blockmap.BadInput, match=r"'pd_op.qr'.*'linear_0.w_0'.*run the startup"):
        blockmap.transpile(main, startup, pservers=1, trainers=1)
