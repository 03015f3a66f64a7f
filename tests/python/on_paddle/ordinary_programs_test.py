"""ProgramDescs with forms that tie parameters together, and Paddle's own ways of saving."""

import numpy as np
import paddle
import paddle.nn.functional as F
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

needs_paddle_2 = pytest.mark.skipif(not IS_PADDLE_2, reason="Paddle 3 builds PIR")


def dense(given):
    return nn.Linear(4, 4)(nn.Linear(4, 4)(given.x).tanh())


def recurrent(given):
    sequence = nn.Embedding(ROWS, 4)(given.ids)
    return sum(kind(4, 4)(sequence)[0].mean(1) for kind in (nn.LSTM, nn.GRU, nn.SimpleRNN))


def with_a_number(given):
    number = paddle.create_parameter([], "float32", default_initializer=nn.initializer.Constant(1))
    return dense(given) * (nn.Linear(4, 1)(given.x) + number)


def normalised(given):
    return static.nn.fc(static.nn.data_norm(dense(given), name="norm"), 4)


def clipped():
    return optimizer.Momentum(0.05, grad_clip=nn.ClipGradByGlobalNorm(0.3))


CASES = {
    "recurrent": (recurrent, clipped),
    "with_a_number": (with_a_number, clipped),
    "data_norm": (normalised, lambda: optimizer.SGD(0.1)),
    "merged_adam": (dense, lambda: optimizer.Adam(0.05, use_multi_tensor=True)),
    "merged_momentum": (
        dense,
        lambda: optimizer.Momentum(0.05, use_multi_tensor=True, weight_decay=0.1),
    ),
    "gradient_merge": (
        dense,
        lambda: paddle.incubate.optimizer.GradientMergeOptimizer(optimizer.Adam(0.05), k_steps=3),
    ),
}
STEPS = 7


def train_all():
    blockmap.configure(min_block_size=4)
    return {name: train_in_job(classifier_of(*case), STEPS) for name, case in CASES.items()}


@pytest.fixture(scope="module")
def by_trainers(tmp_path_factory):
    return Launcher(tmp_path_factory.mktemp("jobs")).results(train_all, pservers=2)


@pytest.fixture
def static_mode():
    yield
    paddle.disable_static()


@needs_paddle_2
@pytest.mark.parametrize("name", CASES)
def test_two_trainers_equal_one_process_on_both_pservers(by_trainers, name):
    for state, block_map in (each[name] for each in by_trainers):
        assert {b.pserver for each in block_map.variables.values() for b in each.blocks} == {0, 1}
        # Paddle leaves the state of an RNN's dropout unwritten on a CPU.
        weights = {name: each for name, each in state.items() if each.size}
        assert_close(weights, train_plainly(classifier_of(*CASES[name]), weights, STEPS))


def save_and_load(model, folder, *, is_job):
    """What a scope has after loading what `static.save` wrote between two steps."""
    main, startup, _ = build(classifier_of(model, lambda: optimizer.Adam(0.05)))
    plain = static.Executor()
    with static.scope_guard(static.Scope()):
        plain.run(startup)
        job = blockmap.paddle.DistributedExecutor(main, startup) if is_job else None
        for step in range(4):
            job.run(feed_of(step)) if job else plain.run(main, feed_of(step))
            static.save(main, str(folder / "model"))
        if job:
            job.close()
    with static.scope_guard(scope := static.Scope()):
        plain.run(startup)
        static.load(main, str(folder / "model"), plain)
        names = [each.name for each in main.list_vars() if each.persistable]
        return {n: np.array(scope.find_var(n).get_tensor()) for n in names if "dropout" not in n}


def with_a_table(given):
    return nn.Linear(4, 4)(nn.Embedding(ROWS, 4, sparse=True)(given.ids).sum(1))


@pytest.mark.usefixtures("static_mode")
@pytest.mark.parametrize("model", [with_a_table, pytest.param(recurrent, marks=needs_paddle_2)])
def test_paddles_own_save_has_the_trained_weights_and_state(model, tmp_path):
    got = save_and_load(model, tmp_path / "job", is_job=True)
    assert any("moment1" in name for name in got)
    assert_close(got, save_and_load(model, tmp_path / "plain", is_job=False))


@pytest.mark.usefixtures("static_mode")
def test_a_programs_state_dict_can_be_saved_with_the_trained_table(tmp_path):
    main, startup, _ = build(classifier_of(with_a_table, lambda: optimizer.Adam(0.1)))
    with static.scope_guard(static.Scope()):
        job = blockmap.paddle.DistributedExecutor(main, startup)
        job.run(feed_of(0))
        paddle.save(main.state_dict(), str(tmp_path / "state"))
        trained = job.state_dict()
        job.close()
    saved = paddle.load(str(tmp_path / "state"), return_numpy=True)
    assert "embedding_0.w_0" in saved
    assert_close(saved, {name: trained[name] for name in saved})


@pytest.mark.usefixtures("static_mode")
def test_paddles_own_state_loads_although_it_has_the_schedulers_rate():
    schedule = optimizer.lr.StepDecay(0.1, 1)
    main, startup, _ = build(classifier_of(with_a_table, lambda: optimizer.SGD(schedule)))
    with static.scope_guard(static.Scope()):
        static.Executor().run(startup)
        state = {name: np.array(value) + 1 for name, value in main.state_dict().items()}
        job = blockmap.paddle.DistributedExecutor(main, startup)
        job.set_state_dict(state)
        loaded = job.state_dict()
        job.close()
    assert state.keys() - loaded.keys() == {schedule._var_name}
    assert_close(loaded, {name: state[name] for name in loaded})


@pytest.mark.usefixtures("static_mode")
def test_an_inference_model_has_the_trained_table(tmp_path):
    def make(given):
        out = with_a_table(given)
        optimizer.SGD(0.5).minimize(F.cross_entropy(out, given.label))
        return given.ids, out

    main, startup, (ids, out) = build(make)
    plain, path = static.Executor(), str(tmp_path / "model")
    with static.scope_guard(static.Scope()):
        job = blockmap.paddle.DistributedExecutor(main, startup)
        job.run(feed_of(0))
        static.save_inference_model(path, [ids], [out], plain, program=main)
        (want,) = job.evaluate(feed_of(0), [out])
        job.close()
    with static.scope_guard(static.Scope()):
        model, _, results = static.load_inference_model(path, plain)
        (got,) = plain.run(model, {"ids": feed_of(0)["ids"]}, results)
    np.testing.assert_allclose(got, want, atol=1e-6)


@needs_paddle_2
@pytest.mark.usefixtures("static_mode")
def test_a_moving_average_can_be_applied_between_steps():
    def losses(*, is_job):
        def make(given):
            loss = F.cross_entropy(dense(given), given.label)
            test = static.default_main_program().clone(for_test=True)
            optimizer.Adam(0.05).minimize(loss)
            average = static.ExponentialMovingAverage(0.8)
            average.update()
            return loss, test, average

        main, startup, (loss, test, average) = build(make)
        plain, seen = static.Executor(), []
        with static.scope_guard(static.Scope()):
            plain.run(startup)
            compiled = static.CompiledProgram(main)
            job = blockmap.paddle.DistributedExecutor(compiled, startup) if is_job else None
            for feed in map(feed_of, range(4)):
                seen += job.run(feed, [loss]) if job else plain.run(main, feed, [loss])
                with average.apply(plain):
                    seen += plain.run(test, feed, [loss])
        return {"losses": np.array(seen)}

    assert_close(losses(is_job=True), losses(is_job=False))
