"""What a script in dynamic mode may do around its steps."""

import copy
import shutil
import subprocess

import numpy as np
import paddle
import pytest
from jobs import assert_close, assert_same_bits
from paddle import nn
from paddle.optimizer import SGD, Adam, AdamW, Momentum, RMSProp, lr
from paddle_cases import Net, arrays, batch, train, wrapped

import blockmap
from blockmap._command import executable
from blockmap.paddle import DistributedOptimizer, load_export


def adam(parameters):
    return Adam(0.05, parameters=parameters)


def assert_as_alone(script, make_model=Net, make_optimizer=adam):
    pairs = wrapped(make_model, make_optimizer)
    for pair in pairs:
        with paddle.utils.unique_name.guard():
            script(*pair)
    assert_close(*(arrays(model) for model, _ in pairs))
    assert pairs[0][1].steps > 0
    return pairs


def test_accumulation_minimize_and_a_changed_rate():
    def script(model, optimizer):
        for step, passes in enumerate((2, 2, 1, 3)):
            model.clear_gradients()
            for n in range(passes):
                (loss := model(*batch(step + n))).backward()
            optimizer.set_lr(optimizer.get_lr() / 2)
            optimizer.minimize(loss, parameters=model.out.parameters() if step == 2 else None)

    assert_as_alone(script, lambda: Net("sparse"))


@pytest.mark.parametrize("set_to_zero", [True, False])
def test_unused_frozen_and_thawed_parameters(set_to_zero):
    def script(nets, optimizer):
        for step in range(6):
            nets[0].hidden.weight.stop_gradient = step in (0, 4)
            sum(net(*batch(step)) for net in list(nets)[: 1 + step % 2]).backward()
            optimizer.step()
            optimizer.clear_grad(set_to_zero)

    def make():
        nets = nn.LayerList([Net(), Net("sparse")])
        nets[0].hidden.weight.stop_gradient = True
        return nets

    assert_as_alone(script, make)


class Deep(nn.Layer):
    """Tied weights, a 0-d parameter, statistics, and a layer that names each weight twice."""

    def __init__(self):
        super().__init__()
        paddle.seed(0)
        self.table, self.twin = nn.Embedding(24, 4, sparse=True), nn.Embedding(24, 4)
        self.twin.weight = self.table.weight
        self.lstm, self.norm = nn.LSTM(4, 4), nn.BatchNorm1D(4)
        self.gain = self.create_parameter([], default_initializer=nn.initializer.Constant(0.5))

    def forward(self, x, ids, y):
        hidden = self.norm(self.lstm(self.table(ids))[0][:, -1] + x)
        return (self.gain * hidden @ self.twin.weight.T - y).square().mean()


def momentum(parameters):
    return Momentum(lr.ExponentialDecay(0.1, 0.7), parameters=parameters)


def test_parameters_and_gradients_are_the_clients_memory():
    (model, optimizer), _ = assert_as_alone(train, Deep, momentum)
    model(*batch(0)).backward()
    client, weight = optimizer._replica.client, model.lstm.weight_hh_l0
    index = client.find("lstm.weight_hh_l0")
    assert weight.data_ptr() == client.parameter(index).ctypes.data
    assert weight.grad.data_ptr() == client.gradient(index).ctypes.data


def test_parameters_that_are_handed_one_gradient_keep_their_own():
    def make():
        paddle.seed(0)
        return nn.ParameterList([paddle.create_parameter([4, 4], "float32") for _ in range(3)])

    def script(model, optimizer):
        a, b, c = model.parameters()
        for step in range(3):
            (batch(step)[0] @ (a + b + c.T)).square().mean().backward()
            a.square().sum().backward()
            optimizer.step()
            optimizer.clear_grad()

    assert_as_alone(script, make, momentum)


def edit(model, optimizer):
    train(model, optimizer, [0])
    model.out.weight.set_value(np.full((6, 1), 0.25, "f"))
    train(model, optimizer, [1])
    with paddle.no_grad():
        model.hidden.weight.clip_(-0.1, 0.1)
    model(*batch(2)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
    model.set_state_dict(model.state_dict() | {"out.bias": np.ones(1, "f")})
    train(model, optimizer, [3])


def test_writes_to_parameters_and_gradients_count():
    assert_as_alone(edit)


def test_they_count_too_where_parameters_are_copies(monkeypatch):
    # As on a GPU, whose place is not that one object.
    monkeypatch.setattr("blockmap.paddle._held.place_of", lambda _: paddle.CPUPlace())
    (model, optimizer), _ = assert_as_alone(edit)
    client = optimizer._replica.client
    assert model.out.bias.data_ptr() != client.parameter(client.find("out.bias")).ctypes.data


def replace(tensor, values):
    tensor.data = values


WRITES = {
    "data": lambda p: p.data.clip_(-0.004, 0.1),
    "detach": lambda p: p.detach().scale_(0.5),
    "view": lambda p: p.reshape([-1])[1:].scale_(0.5),
    "item": lambda p: p.__setitem__(0, 0.25),
    "replace": lambda p: replace(p, p * 0.5),
    "transpose": lambda p: replace(p, p.detach().T),
    "vector": lambda p: nn.utils.vector_to_parameters(p.flatten() * 0.5, [p]),
}


def squares():
    """The large ones are mapped, and the small one is copied."""
    paddle.seed(0)
    model = nn.ParameterList([paddle.create_parameter([n, n], "float32") for n in (3, 130, 130)])
    model[2].stop_gradient = True
    return model


def write_and_train(model, optimizer, write):
    """It writes before the first step, between backward and step, and after the last step."""
    write = paddle.no_grad()(write)
    write()
    for step in range(3):
        (sum(each.sin().mean() for each in model.parameters()) + 1).square().backward()
        if step == 1:
            write()
        optimizer.step()
        optimizer.clear_grad()
    write()


@pytest.mark.parametrize("is_copy", [False, True])
@pytest.mark.parametrize("name", WRITES)
def test_every_kind_of_write_reaches_the_last_checkpoint(name, is_copy, monkeypatch, tmp_path):
    if is_copy:
        monkeypatch.setattr("blockmap.paddle._held.place_of", lambda _: paddle.CPUPlace())
    blockmap.configure(checkpoints=tmp_path / "saved")

    def script(model, optimizer):
        write_and_train(model, optimizer, lambda: [WRITES[name](p) for p in model.parameters()])

    (model, optimizer), _ = assert_as_alone(script, squares, lambda p: SGD(1.0, p))
    want = arrays(model)
    optimizer.close()
    export = tmp_path / "weights.safetensors"
    subprocess.run([executable(), "export", tmp_path / "saved", "--out", export], check=True)
    load_export(loaded := squares(), export)
    assert_same_bits(arrays(loaded), want)


def test_a_tensor_that_shares_a_parameters_memory_goes_on_writing_to_it():
    def script(model, optimizer):
        given = paddle.full([130, 130], 0.5)
        replace(model[1], given)
        write_and_train(model, optimizer, lambda: given.scale_(0.5))

    assert_as_alone(script, squares, lambda p: SGD(1.0, p))


def test_a_step_that_overflowed_changes_nothing():
    def script(model, optimizer):
        for step in range(3):
            optimizer._set_auxiliary_var("found_inf", paddle.to_tensor(step == 1))
            train(model, optimizer, [step])

    assert_as_alone(script)


def test_an_async_trainer_clips_by_its_own_norm():
    blockmap.configure(mode="async", pservers=2, min_block_size=4)
    clip = nn.ClipGradByGlobalNorm(0.1)
    assert_as_alone(train, lambda: Net("sparse"), lambda p: SGD(0.5, p, grad_clip=clip))


@pytest.mark.parametrize(
    ("ours", "table", "theirs"),
    [
        (lambda p: AdamW(0.05, parameters=p, weight_decay=0.0), "sparse", adam),
        (lambda p: Adam(0.05, parameters=p, weight_decay=0.1), "dense", None),
        (lambda p: SGD(0.5, p, grad_clip=nn.ClipGradByValue(0.02)), "dense", None),
    ],
)
def test_what_paddle_cannot_do_to_a_sparse_gradient_matches_what_it_can(ours, table, theirs):
    model, plain = Net("remote"), Net(table)
    train(model, DistributedOptimizer(ours(model.parameters()), model))
    train(plain, (theirs or ours)(plain.parameters()))
    assert_close(arrays(model), arrays(plain))


def test_the_high_level_model_fits():
    def script(net, optimizer):
        model = paddle.Model(net)
        model.prepare(optimizer, nn.MSELoss())
        x, _, y = batch(0)
        model.fit(paddle.io.TensorDataset([x, y]), batch_size=4, shuffle=False, verbose=0)

    def make():
        paddle.seed(0)
        return nn.Linear(4, 1)

    assert_as_alone(script, make, momentum)


@pytest.mark.parametrize("kind", [AdamW, RMSProp])
def test_state_moves_between_the_plain_optimizer_and_the_pservers(kind, tmp_path):
    def stage(steps, wrap):
        with paddle.utils.unique_name.guard():
            model = Net("dense")
            optimizer = kind(schedule := lr.StepDecay(0.02, 2), parameters=model.parameters())
            if wrap == "before loading":
                optimizer = DistributedOptimizer(optimizer, model)
            if steps[0] > 0:
                model.set_state_dict(paddle.load(str(tmp_path / "model")))
                optimizer.set_state_dict(paddle.load(str(tmp_path / "optimizer")))
            for step in steps:
                if wrap == step:
                    optimizer = DistributedOptimizer(optimizer, model)
                train(model, optimizer, [step])
                schedule.step()
        paddle.save(model.state_dict(), str(tmp_path / "model"))
        paddle.save(optimizer.state_dict(), str(tmp_path / "optimizer"))
        return arrays(model)

    want = stage(range(5), None)
    for steps, wrap in [([0, 1], 1), ([2], None), ([3], "before loading"), ([4], 4)]:
        got = stage(steps, wrap)
    assert_close(got, want)


def train_until(end, folder):
    blockmap.configure(checkpoints=folder)
    model = nn.LayerDict({"deep": Deep(), "remote": Net("remote")})
    plain = momentum(model.parameters())
    optimizer = DistributedOptimizer(plain, model)
    state = optimizer.resume(step=0, seen=paddle.zeros([1]))
    first = state["step"]
    for step in range(first, end):
        # Paddle 2.6 does not give out its generator's state.
        noise = 1 if paddle.__version__.startswith("2.") else paddle.rand([])
        (noise * sum(each(*batch(step)) for each in model.values())).backward()
        optimizer.step()
        optimizer.clear_grad()
        plain._learning_rate.step()
        state.update(step=step + 1, seen=state["seen"] + 1)
    weights = arrays(model)
    optimizer.close()
    return first, state["seen"].item(), weights


def test_a_job_resumes_to_the_same_bits_and_its_export_loads(tmp_path):
    want = train_until(4, None)[2]
    train_until(2, tmp_path / "saved")
    first, seen, got = train_until(4, tmp_path / "saved")
    assert (first, seen) == (2, 4)
    assert_same_bits(got, want)

    export = tmp_path / "weights.safetensors"
    subprocess.run([executable(), "export", tmp_path / "saved", "--out", export], check=True)
    plain = nn.LayerDict({"deep": Deep(), "remote": Net("sparse")})
    load_export(plain, export)
    assert_same_bits(arrays(plain), want)
    with pytest.raises(blockmap.BadInput, match=r"has no 'hidden\.weight'"):
        load_export(Net(), export)


def test_a_periodic_save_takes_the_scripts_state_at_the_next_training_pass(tmp_path):
    blockmap.configure(checkpoints=tmp_path, checkpoint_every=1)
    (model, optimizer), _ = wrapped(Net, adam)
    train(model, optimizer, [0])
    with paddle.no_grad():
        model(*batch(1))
    assert optimizer._replica.saving.awaits_forward
    model(*batch(1))
    assert not optimizer._replica.saving.awaits_forward


def test_a_model_can_be_copied_and_saved_in_a_job_and_outlives_it(tmp_path):
    blockmap.configure(checkpoints=tmp_path / "saved")
    model = nn.Sequential(nn.Linear(4, 1))
    optimizer = DistributedOptimizer(adam(model.parameters()), model)
    x, twin = batch(0)[0], copy.deepcopy(model)
    before = model(x).numpy()
    paddle.jit.save(model, str(tmp_path / "graph"), [paddle.static.InputSpec([None, 4])])
    model(x).sum().backward()
    optimizer.step()
    after = model(x).numpy()
    optimizer.close()
    model(x).sum().backward()
    assert not np.allclose(after, before)
    np.testing.assert_array_equal(model(x), after)
    np.testing.assert_array_equal(twin(x), before)
    np.testing.assert_allclose(paddle.jit.load(str(tmp_path / "graph"))(x), before, 1e-5)
    with pytest.raises(blockmap.BadInput, match="the job is over"):
        optimizer.state_dict()


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda p: [adam(p), adam(p)], r"'hidden\.weight' is given to optimizers twice"),
        (lambda p: adam(Net().parameters()), "a parameter that the model lacks"),
        (lambda p: p, "give an optimizer"),
    ],
)
def test_wrong_arguments_are_refused_by_name(make, complaint):
    model = Net()
    with pytest.raises(blockmap.BadInput, match=complaint):
        DistributedOptimizer(make(model.parameters()), model)


def test_an_empty_state_and_an_unexpected_sparse_gradient_are_refused_by_name():
    model = Net("sparse")
    optimizer = DistributedOptimizer(adam(model.parameters()), model)
    with pytest.raises(blockmap.BadInput, match=r"the state has no '.*_moment1_0'"):
        optimizer.set_state_dict({})
    nn.functional.embedding(paddle.to_tensor([0]), model.hidden.weight, sparse=True).backward()
    with pytest.raises(blockmap.BadInput, match=r"'hidden\.weight' has a sparse gradient"):
        optimizer.step()
    assert optimizer.steps == 0


def test_a_tables_gradient_is_cleared_by_asking_and_untouched_by_paddle_grad():
    models = Net("remote"), Net("dense")
    for model in models:
        optimizer = SGD(0.1, model.parameters())
        if model is models[0]:
            optimizer = DistributedOptimizer(optimizer, model)
        for step in range(3):
            paddle.grad(model(*batch(9)), model.parameters(), allow_unused=True)
            model(*batch(step)).backward()
            optimizer.step()
            for tensor in model.parameters():
                if tensor.grad is not None:
                    tensor.clear_gradient()
    assert_close(*map(arrays, models))


def test_wrapping_again_keeps_the_state():
    model, alone = Net(), Net()
    inner = adam(model.parameters())
    for steps in (range(2), range(2, 4)):
        train(model, DistributedOptimizer(inner, model), steps)
    train(alone, adam(alone.parameters()))
    assert_close(arrays(model), arrays(alone))


class Remembering(Net):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1D(4)
        self.register_buffer("seen", None)

    def forward(self, x, ids, y):
        if self.training:
            self.seen = x[0] if self.seen is None else paddle.concat([self.seen, x[0]])
        return super().forward(self.norm(x), ids, y)


def test_a_periodic_checkpoint_waits_for_a_training_pass_of_any_layer(tmp_path):
    def run(end):
        model = Remembering()
        optimizer = DistributedOptimizer(SGD(0.1, model.parameters()), nn.LayerList([model]))
        for tensor in model.parameters():
            tensor.trainable = True
        state = optimizer.resume(step=0)
        while state["step"] < end:
            train(model, optimizer, [state["step"]])
            kept = model.out.bias.numpy()
            model.out.bias.set_value(kept + 1)
            model.eval()
            model(*batch(9))
            model.train()
            model.out.bias.set_value(kept)
            state["step"] += 1
        optimizer.close()
        return arrays(model)

    blockmap.configure(checkpoints=tmp_path, checkpoint_every=2)
    want = run(3)
    shutil.rmtree(tmp_path / "step-3")
    assert_same_bits(run(3), want)
