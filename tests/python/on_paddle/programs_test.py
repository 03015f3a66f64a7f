"""Static programs, against the runs of the Paddle that wrote them."""

from pathlib import Path

import numpy as np
import paddle
import pytest
from jobs import assert_close, assert_same_bits
from recording import batches_of, fed, part

import blockmap
from blockmap import _native
from blockmap.paddle import DistributedExecutor
from blockmap.paddle._scope import Scope

PROGRAMS = Path(__file__).parent / "programs"
FIXTURES = Path(__file__).parents[2] / "fixtures"
IS_PADDLE_2 = paddle.__version__.startswith("2.")
LACKED_BY_PADDLE_3 = {"dynamic_rnn": "lod_rank_table", "static_rnn": "recurrent"}


@pytest.fixture(autouse=True)
def static_mode():
    paddle.enable_static()
    with paddle.static.scope_guard(paddle.static.Scope()):
        yield
    paddle.disable_static()


def executor_of(folder, **options):
    paddle.enable_static()
    return DistributedExecutor(folder / "main.pb", folder / "startup.pb", **options)


def replay(name, pservers=3):
    blockmap.configure(pservers=pservers, min_block_size=4)
    run = np.load(PROGRAMS / name / "run.npz")
    executor = executor_of(PROGRAMS / name)
    executor.set_state_dict(part(run, "init/"))
    losses = [executor.run(fed(paddle, each), str(run["loss_name"])) for each in batches_of(run)]
    return {**executor.state_dict(), "loss": np.ravel(losses)}


def recorded(name):
    run = np.load(PROGRAMS / name / "run.npz")
    return {**part(run, "final/"), "loss": run["loss"]}


@pytest.mark.parametrize("name", sorted(path.name for path in PROGRAMS.iterdir()))
def test_a_program_trains_as_in_one_process(name):
    if name in LACKED_BY_PADDLE_3 and not IS_PADDLE_2:
        with pytest.raises(blockmap.BadInput, match=f"lacks ops .*{LACKED_BY_PADDLE_3[name]}"):
            replay(name)
    else:
        # An LSTM's flat weight is the others' memory in one process, and unused in a job.
        ignored = {"lstm_0.w_0": np.zeros(1)}
        assert_close(replay(name) | ignored, recorded(name) | ignored)


def test_the_layout_changes_no_bit():
    assert_same_bits(replay("lstm_transformer", 1), replay("lstm_transformer", 3))


def tensors_in(path):
    return {k: v[2].view(v[0]).reshape(v[1]) for k, v in _native.map_tensors(path).items()}


def follow_reference(name, mode="sync"):
    """Rank 0 takes 5 of each batch's 8 samples, if there are two."""
    blockmap.configure(mode=mode, min_block_size=4)
    folder = FIXTURES / "references" / name
    executor = executor_of(folder)
    executor.set_state_dict(tensors_in(folder / "initial.safetensors"))
    feed = tensors_in(folder / "feed.safetensors")
    first, end = [(0, 5), (5, 8)][blockmap.rank()] if blockmap.trainers() == 2 else (0, 8)
    for start in range(0, len(feed["y"]), 8):
        batch = {k: np.array(v[start + first : start + end]) for k, v in feed.items()}
        executor.run(batch, samples=end - first)
    state = executor.state_dict()
    return {key: state[key] for key in tensors_in(folder / "final.safetensors")}


def reference(name):
    return tensors_in(FIXTURES / "references" / name / "final.safetensors")


def test_two_trainers_with_unequal_shares(launcher):
    name = "distributed_tables_v2"
    first, second = launcher.results(follow_reference, name, pservers=3)
    assert_close(first, reference(name))
    assert_same_bits(second, first)


@pytest.mark.parametrize("name", ["global_norm_v2", "clips_and_decays"])
def test_an_async_trainer_takes_the_norms_itself(name):
    assert_close(follow_reference(name, "async"), reference(name))


def batch(step):
    dice = np.random.default_rng(step)
    x, y = (dice.normal(size=(5, width)).astype("f") for width in (4, 1))
    ids = dice.integers(12, size=(5, 1))
    ids[0] = 11  # Paddle's sparse Adam reads past the ids if rows follow the last of them.
    return {"x": x, "ids": ids, "y": y}


def unseeded_frozen_weight():
    paddle.seed(blockmap.rank() + 1)
    executor = executor_of(FIXTURES / "programs/frozen_and_unused")
    drawn = executor.state_dict()
    if blockmap.rank() == 0:  # The other has no data, and takes part with no samples.
        executor.run({"x": np.ones((2, 64), "f"), "y": np.ones((2, 1), "f")})
    blockmap.barrier()
    return drawn, executor.state_dict()


def test_trainers_share_a_frozen_weight_and_wait_for_each_other(launcher):
    (drawn, trained), (others_drawn, others_trained) = launcher.results(unseeded_frozen_weight)
    assert drawn["frozen"].std() > 0
    assert_same_bits(others_drawn, drawn)
    assert_same_bits(others_trained, trained)
    assert not np.array_equal(trained["out_b"], drawn["out_b"])


def test_a_write_to_a_frozen_weight_reaches_the_next_checkpoint(tmp_path):
    blockmap.configure(checkpoints=tmp_path)
    for value in (1, 2, 3):
        executor = executor_of(FIXTURES / "programs/frozen_and_unused", scope=paddle.static.Scope())
        state = executor.resume(step=0)
        assert state["step"] == value - 1
        frozen = executor.state_dict()["frozen"]
        assert value == 1 or (frozen == value - 1).all()
        executor.run({"x": np.ones((2, 64), "f"), "y": np.ones((2, 1), "f")})
        state["step"] += 1
        executor.set_state_dict({"frozen": np.full_like(frozen, value)})
        executor.close()


def test_a_job_resumes_with_its_statistics_and_the_scripts_state(tmp_path):
    run = np.load(PROGRAMS / "convolution/run.npz")
    for end in (2, 5):
        blockmap.configure(checkpoints=tmp_path)
        executor = executor_of(PROGRAMS / "convolution", scope=paddle.static.Scope())
        state = executor.resume(step=0)
        assert state["step"] == executor.steps == (0 if end == 2 else 2)
        if state["step"] == 0:
            executor.set_state_dict(part(run, "init/"))
        for each in list(batches_of(run))[state["step"] : end]:
            executor.run(each)
            state["step"] += 1
        final = executor.state_dict()
        executor.close()
    assert_close(final, part(run, "final/"))


def test_evaluation_is_in_test_mode_needs_no_label_and_is_no_step():
    executor = executor_of(PROGRAMS / "convolution")
    before, images = executor.state_dict(), np.random.default_rng(0).random((4, 1, 6, 6), "f")
    (all_four,) = executor.evaluate({"image": images}, ["fc_0.tmp_1"])
    (first,) = executor.evaluate({"image": images[:1]}, ["fc_0.tmp_1"])
    np.testing.assert_allclose(first, all_four[:1], 1e-5)
    assert executor.steps == 0
    assert_same_bits(executor.state_dict(), before)


def test_a_table_is_looked_up_remotely_and_keeps_the_lod_of_its_ids():
    executor = executor_of(PROGRAMS / "sequence_pool")
    feed = fed(paddle, {"words": (np.array([[9], [7], [2], [9]]), [3, 1])})
    (rows,) = executor.evaluate(feed, ["embedding_0.tmp_0"], return_numpy=False)
    assert paddle.static.global_scope().find_var("embedding_0.w_0") is None
    assert rows.lod() == [[0, 3, 4]]
    table = executor.state_dict()["embedding_0.w_0"]
    np.testing.assert_array_equal(np.array(rows), [table[9], np.zeros(4), table[2], table[9]])


def test_a_bad_call_is_named_and_the_job_goes_on():
    executor = executor_of(FIXTURES / "programs/every_state")
    good = batch(0)
    for feed, fetch, complaint in [
        ({"x": good["x"], "ids": good["ids"]}, None, "the feed has no 'y'"),
        ({"x": good["x"], "y": good["y"]}, None, "the feed has no 'ids'"),
        (good | {"ids": good["ids"] + 12}, None, r"id [12]\d"),
        (good | {"ids": good["x"]}, None, "'ids' holds ids"),
        (good, "table@GRAD", "cannot fetch 'table@GRAD'"),
        ("program", None, "must be a dict"),
    ]:
        with pytest.raises(blockmap.BadInput, match=complaint):
            executor.run(feed, fetch)
    with pytest.raises(blockmap.BadInput, match=r"'table' has the shape \[3\]"):
        executor.set_state_dict({"table": np.zeros(3)})
    (table,) = executor.run(good, "table")
    assert executor.steps == 1
    np.testing.assert_array_equal(table, executor.state_dict()["table"])


def test_the_rate_may_be_fed_or_set():
    data = {"x": np.ones((2, 64), "f"), "y": np.ones((2, 1), "f")}
    for name in ("fed_rate", "sgd_v2"):
        executor = executor_of(FIXTURES / "programs" / name)
        for rate in (0.25, 0.0):
            before = executor.state_dict()["out_b"]
            if name != "fed_rate":
                executor.set_lr(rate)
            after, gradient = executor.run(
                data | {"rate": np.float32([rate])}, ["out_b", "out_b@GRAD"]
            )
            assert gradient != 0
            np.testing.assert_allclose(after, before - rate * gradient, 1e-6)
        executor.close()


def test_values_in_the_scope_stand_in_for_an_initializer_that_pservers_lack():
    folder = FIXTURES / "programs/orthogonal_v2"
    with pytest.raises(blockmap.BadInput, match="'qr'"):
        executor_of(folder)
    values = np.eye(64, 320, dtype="f")
    paddle.static.global_scope().var("w").get_tensor().set(values, paddle.CPUPlace())
    np.testing.assert_array_equal(executor_of(folder).state_dict()["w"], values)


def build():
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
        data = paddle.static.data
        rows = paddle.nn.Embedding(12, 4, sparse=True)(data("ids", [None, 1], "int64"))
        hidden = paddle.nn.Linear(4, 1)(data("x", [None, 4]) + paddle.reshape(rows, [-1, 4]))
        error = hidden - data("y", [None, 1])
        loss = paddle.mean(error * error)
        schedule = paddle.optimizer.lr.ExponentialDecay(0.1, 0.5)
        paddle.optimizer.Adam(schedule).minimize(loss)
        # It needs the updated bias, and a value of the forward pass.
        late = loss + paddle.mean(main.global_block().var("linear_0.b_0"))
    return main, startup, [loss, late], schedule


def test_a_script_that_has_run_its_startup_program_and_has_a_scheduler(tmp_path):
    with blockmap.paddle._desc_program._old_ir():
        losses, plain = [], paddle.static.Executor(paddle.CPUPlace())
        for is_job in (False, True):
            paddle.seed(1)
            main, startup, both, schedule = build()
            plain.run(startup)
            executor = DistributedExecutor(main, startup) if is_job else None
            for step in range(4):
                feed = batch(step)
                losses += executor.run(feed, both) if is_job else plain.run(main, feed, both)
                schedule.step()
        np.testing.assert_allclose(losses[8:], losses[:8], 1e-4)
        paddle.static.save(main, str(tmp_path / "saved"))
        state = executor.state_dict()
        saved = paddle.static.load_program_state(str(tmp_path / "saved"))
        for name in ("embedding_0.w_0", "linear_0.w_0_moment1_0"):
            np.testing.assert_array_equal(saved[name], state[name])
        want = executor.evaluate(batch(9), both[:1])
        with paddle.static.scope_guard(paddle.static.Scope()):
            plain.run(startup)
            paddle.static.set_program_state(main, state)
            np.testing.assert_allclose(plain.run(main, batch(9), both[:1]), want, 1e-6)


def test_a_load_into_the_scope_reaches_the_pservers_and_evaluation_is_not_stale():
    if not IS_PADDLE_2:
        pytest.skip("it builds a ProgramDesc")
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup):
        ids = paddle.static.data("ids", [-1], "int64")
        loss = paddle.static.nn.embedding(ids, [9, 2], is_sparse=True, param_attr="table").mean()
        paddle.optimizer.SGD(1.0).minimize(loss)
    loss.persistable = True
    executor = DistributedExecutor(main, startup)
    rows = np.arange(18, dtype="float32").reshape(9, 2)
    paddle.static.global_scope().var("table").get_tensor().set(rows, paddle.CPUPlace())
    assert executor.run({"ids": np.array([1])}, [loss]) == [2.5]
    assert executor.evaluate({"ids": np.array([4])}, [loss]) == [8.5]
    state = executor.state_dict()
    executor = DistributedExecutor(main, startup)
    with pytest.raises(blockmap.BadInput, match="was on the pservers of an earlier executor"):
        executor.run({"ids": np.array([4])}, [loss])
    executor.set_state_dict(state)
    assert executor.run({"ids": np.array([4])}, [loss]) == [8.5]


def test_the_default_place_is_that_of_paddles_executor(monkeypatch):
    # A build for CPUs can make no other place, so this one is told from ours by identity.
    place, given = paddle.CPUPlace(), []
    monkeypatch.setattr(paddle.base.framework, "_global_expected_place_", place)
    monkeypatch.setattr(
        "blockmap.paddle._executor.Scope",
        lambda *arguments: given.append(arguments[1]) or Scope(*arguments),
    )
    executor_of(min(PROGRAMS.iterdir()))
    assert given[0] is place is paddle.static.Executor().place
