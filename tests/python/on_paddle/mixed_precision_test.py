"""Static programs with loss scaling, and with 16-bit parameters that have float32 masters."""

from contextlib import closing

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from jobs import Launcher, assert_close
from paddle import nn, optimizer, static
from static_cases import IS_PADDLE_2, ROWS, build, feed_of, train_in_job, train_plainly

import blockmap

STEPS = 8
SCALING = {
    "init_loss_scaling": 1024.0,
    "incr_every_n_steps": 2,
    "decr_every_n_nan_or_inf": 1,
    "incr_ratio": 3.0,
    "decr_ratio": 0.7,
}
UNLUCKY_ID = 17


def minimize_scaled(loss, inner):
    """A CPU has few 16-bit kernels, so all ops stay in float32."""
    if IS_PADDLE_2:
        static.amp.decorate(inner, level="O1", dtype="float16", **SCALING).minimize(loss)
        return
    _, decorated = paddle.amp.decorate(nn.Identity(), inner, level="O1", dtype="float16")
    with paddle.amp.auto_cast(level="O1", dtype="float16"):
        scaler = paddle.amp.GradScaler(**SCALING)
    scaler.minimize(decorated, scaler.scale(loss))


def overflowing(make_optimizer, *, averages=False):
    def make(given):
        table = nn.Embedding(ROWS, 4, sparse=not IS_PADDLE_2)
        out = nn.Linear(4, 4)(given.x + table(given.ids).sum(1))
        # The root's gradient is infinite for a sample with that id, and its value is not.
        is_lucky = (given.ids[:, :1] != UNLUCKY_ID).astype("float32")
        root = ((out.square() + 1) * is_lucky).sqrt().mean()
        loss = F.cross_entropy(out, given.label, ignore_index=0) + root
        minimize_scaled(loss, make_optimizer())
        if averages:
            static.ExponentialMovingAverage(0.5).update()
        return loss

    return make


CLIP = nn.ClipGradByGlobalNorm
SCALED = {
    "adam": overflowing(lambda: optimizer.Adam(0.05)),
    "adamw": overflowing(lambda: optimizer.AdamW(0.05, weight_decay=0.5, grad_clip=CLIP(0.1))),
    "lamb": overflowing(lambda: optimizer.Lamb(0.05)),
    "momentum": overflowing(lambda: optimizer.Momentum(0.05, weight_decay=0.1)),
}
if IS_PADDLE_2:
    SCALED["averaged"] = overflowing(lambda: optimizer.Adam(0.05), averages=True)


def train_scaled():
    return {name: train_in_job(make, STEPS)[0] for name, make in SCALED.items()}


@pytest.fixture(scope="module")
def scaled(tmp_path_factory):
    return Launcher(tmp_path_factory.mktemp("jobs")).results(train_scaled, pservers=2)


def test_the_data_overflows_on_each_trainer_alone_and_not_in_every_step():
    rows = [np.flatnonzero(feed_of(step)["ids"][:, 0] == UNLUCKY_ID) for step in range(STEPS - 1)]
    assert {(min(each) < 4, max(each) < 4) for each in rows if len(each)} >= {
        (True, True),
        (False, False),
    }
    assert sum(len(each) == 0 for each in rows) >= 2


@pytest.mark.parametrize("name", SCALED)
def test_an_overflow_on_one_trainer_counts_for_all_as_in_one_process(scaled, name):
    state = scaled[1][name]
    assert_close(state, train_plainly(SCALED[name], state, STEPS))
    (scale,) = (state[each] for each in state if "scal" in each)
    assert scale != SCALING["init_loss_scaling"]


class Factors(nn.Layer):
    """It has only ops that a CPU can run in bfloat16."""

    def __init__(self):
        super().__init__()
        start = nn.initializer.Assign(np.array([0.5, -1, 2, 0.25], "f"))
        self.weight = self.create_parameter([4], "w", default_initializer=start)

    def forward(self, x):
        return (x.astype("bfloat16") * self.weight.astype("bfloat16")).astype("float32")


class FactorsToDecorate(Factors):
    def forward(self, x):
        return x * self.weight if IS_PADDLE_2 else super().forward(x)


def decorated(given, layer, inner, **options):
    if not IS_PADDLE_2:
        layer, inner = paddle.amp.decorate(layer, inner, "O2", "bfloat16", **options)
        return F.cross_entropy(layer(given.x), given.label), inner
    loss = F.cross_entropy(layer(given.x), given.label)
    lists = static.amp.CustomOpLists(dtype="bfloat16")
    lists.unsupported_list = {"softmax_with_cross_entropy", "reduce_mean"}
    return loss, static.amp.decorate(inner, lists, "O2", "bfloat16", **options)


def with_factors(**options):
    """With `options` Paddle keeps masters. Without, the program spells out what that means."""

    def make(given):
        layer = FactorsToDecorate() if options else Factors()
        if IS_PADDLE_2:
            inner = optimizer.Adam(0.001, parameters=layer.parameters(), grad_clip=CLIP(0.01))
        else:  # On a CPU, Paddle 3 builds no other update of 16-bit parameters.
            inner = optimizer.SGD(0.01, parameters=layer.parameters())
        if options:
            loss, inner = decorated(given, layer, inner, **options)
        else:
            loss = F.cross_entropy(layer(given.x), given.label)
        inner.minimize(loss)
        return loss

    return make


@pytest.fixture
def in_a_new_scope():
    with static.scope_guard(static.Scope()):
        yield
    paddle.disable_static()


def master_in(state):
    (name,) = (each for each in state if each.endswith(("master_0", "master")))
    return name


@pytest.mark.parametrize("master_grad", [False, True])
@pytest.mark.parametrize("runs_startup", [False, True])
def test_pservers_train_the_masters_and_trainers_round_them(
    in_a_new_scope, master_grad, runs_startup
):
    expected = train_plainly(with_factors(), ["w"], STEPS)["w"]
    main, startup, loss = build(with_factors(master_grad=master_grad))
    if runs_startup:
        static.Executor().run(startup)
    with closing(blockmap.paddle.DistributedExecutor(main, startup)) as executor:
        for step in range(STEPS):
            executor.run(feed_of(step), [loss])
        state = executor.state_dict()
        (served,) = executor.plan.block_map.variables
    assert served == master_in(state)
    # On a CPU, Paddle 2's cast drops the last bits, where its GPU kernels and we round.
    np.testing.assert_allclose(state[served], expected, 1e-4 if IS_PADDLE_2 else 1e-6)
    rounded = (state["w"].astype("u4") << 16).view("f4")
    np.testing.assert_allclose(rounded, expected, 2**-8)
    assert not np.allclose(rounded, expected, 2e-4)


def test_setting_a_parameter_alone_sets_its_master(in_a_new_scope):
    main, startup, _ = build(with_factors(master_grad=False))
    with closing(blockmap.paddle.DistributedExecutor(main, startup)) as executor:
        executor.set_state_dict({"w": np.full(4, 0x4040, "u2")})
        state = executor.state_dict()
    assert state[master_in(state)].tolist() == [3] * 4
    assert state["w"].tolist() == [0x4040] * 4


def test_without_masters_it_is_refused_by_transpile(in_a_new_scope):
    main, startup, _ = build(with_factors(master_weight=False))
    with pytest.raises(blockmap.BadInput, match=r"'w' is bfloat16; .* multi_precision=True"):
        blockmap.transpile(main, startup, pservers=2, trainers=2)
