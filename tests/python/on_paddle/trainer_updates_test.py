"""Optimizers that run on the trainers, against one plain process on the whole batch."""

import collections
import os
import shutil
import signal
import subprocess
import types

import numpy as np
import paddle
import pytest
from jobs import Launcher, assert_close, assert_same_bits
from paddle import nn
from paddle.amp.auto_cast import amp_initialize
from paddle.incubate import LookAhead
from paddle.optimizer import LBFGS, SGD, Adam, Adamax, Momentum, Optimizer, lr
from paddle_cases import Net, arrays, batch

import blockmap
from blockmap._command import executable
from blockmap.paddle import DistributedOptimizer, Embedding, load_export

STEPS = 6


class Own(Optimizer):
    """It keeps its state in plain attributes, by id, and knows nothing of master weights."""

    def __init__(self, parameters):
        super().__init__(0.05, parameters)
        self.count, self.recent = 0, collections.defaultdict(lambda: collections.deque(maxlen=2))

    @paddle.no_grad()
    def step(self):
        self.count += 1
        for tensor in self._parameter_list:
            recent = self.recent[id(tensor)]
            recent.append(tensor.grad.astype("float32") * 1)
            change = sum(recent) * self.get_lr() / self.count
            tensor.set_value((tensor.astype("float32") - change).astype(tensor.dtype))


class Shrinking(Adam):
    @paddle.no_grad()
    def step(self):
        super().step()
        for tensor in self._parameter_list:
            tensor.scale_(0.99)


class Preset(Adam):
    def __init__(self, parameters):
        super().__init__(0.05, beta1=0.5, parameters=parameters)


class Several(Optimizer):
    """It keeps other optimizers in a dict of lists."""

    def __init__(self, net):
        parts = [Adam(0.05, parameters=net.hidden.parameters()), Own(net.out.parameters())]
        super().__init__(0.05, [*net.hidden.parameters(), *net.out.parameters()])
        self.parts = {"all": parts}

    def step(self):
        for each in self.parts["all"]:
            each.step()


class Slowing(SGD):
    """Its state has no tensor, and is in an object that only its `state_dict` can save."""

    def __init__(self, parameters):
        super().__init__(0.05, parameters)
        self.clock = types.SimpleNamespace(steps=0)

    def step(self):
        self.clock.steps += 1
        self.set_lr(0.05 / self.clock.steps)
        super().step()

    def state_dict(self):
        return {"steps": paddle.to_tensor([self.clock.steps])}

    def set_state_dict(self, state):
        self.clock.steps = state["steps"].item()


class TighteningClip(nn.ClipGradByValue):
    calls = 0

    def _dygraph_clip(self, params_grads):
        self.calls += 1
        return [(tensor, gradient / self.calls) for tensor, gradient in params_grads]


class CubicDecay(paddle.regularizer.L2Decay):
    def __call__(self, param, grad, block):
        return param**3 * self._coeff


def in_groups(kind, **options):
    def make(net):
        return kind(0.05, parameters=[{"params": net.hidden.parameters()}], **options)

    return make


def add_a_group(net, optimizer, step):
    if step == 2:
        net.clear_gradients()
        rest = [*net.out.parameters(), net.table.weight]
        optimizer._add_param_group(
            {"params": rest, "learning_rate": 0.5, "weight_decay": None, "grad_clip": None}
        )


def append_a_parameter(net, optimizer, step):
    if step == 2:
        net.clear_gradients()
        optimizer._parameter_list.append(net.out.bias)


def change_beta(_, optimizer, step):
    if step == 2:
        optimizer._beta1 = 0.5


def change_a_factor(net, _, step):
    if step == 2:
        net.out.weight.optimize_attr["learning_rate"] = 0.25


def plain(kind, *arguments, **options):
    return lambda net: kind(*arguments, parameters=net.parameters(), **options)


Case = collections.namedtuple("Case", "make table edit net", defaults=[None, None, {}])
"""`table` is the plain run's kind of layer, which a job converts. `edit` precedes each pass."""

OWN_DECAY = {"attr": paddle.ParamAttr(regularizer=CubicDecay(0.3))}
CASES = {
    "adamax": Case(plain(Adamax, 0.05), "dense"),
    "lamb": Case(plain(paddle.optimizer.Lamb, 0.05), "dense"),
    "own": Case(plain(Own), "dense"),
    "subclass": Case(plain(Shrinking, 0.05, lazy_mode=True), "sparse"),
    "preset": Case(plain(Preset)),
    "several": Case(Several),
    "slowing": Case(plain(Slowing)),
    "empty_group": Case(
        lambda net: Adam(0.05, parameters=[{"params": net.hidden.parameters()}, {"params": []}]),
        "sparse",
        add_a_group,
    ),
    "look_ahead": Case(
        lambda net: LookAhead(Adam(lr.StepDecay(0.1, 2), parameters=net.parameters()), k=2),
        "sparse",
        lambda _, optimizer, __: optimizer.inner_optimizer._learning_rate.step(),
    ),
    "lbfgs": Case(plain(LBFGS, 0.1, max_iter=3), "dense", net={"dtype": "float64"}),
    "own_clip": Case(
        lambda net: Momentum(0.05, 0.9, net.parameters(), grad_clip=TighteningClip(1.0)), "dense"
    ),
    "own_decay": Case(plain(Adam, 0.05), "sparse", net=OWN_DECAY),
    "clipped_together": Case(
        plain(SGD, 0.1, grad_clip=nn.ClipGradByGlobalNorm(0.2)), net=OWN_DECAY
    ),
    "rescaled": Case(plain(Momentum, 0.05, rescale_grad=0.5)),
    "added_group": Case(in_groups(Adam), "sparse", add_a_group),
    "appended": Case(
        lambda net: Momentum(0.05, 0.9, net.hidden.parameters()), None, append_a_parameter
    ),
    "changed_beta": Case(plain(Adam, 0.05), "sparse", change_beta),
    "changed_factor": Case(plain(Adam, 0.05, use_multi_tensor=True), None, change_a_factor),
}
if not paddle.__version__.startswith("2."):
    for kind in ("NAdam", "RAdam", "Rprop", "ASGD"):
        CASES[kind] = Case(plain(getattr(paddle.optimizer, kind), 0.05), "dense")
CASES["held_rows"] = Case(plain(Shrinking, 0.05), net={"table": "sparse"})


def start(name, is_job):
    case = CASES[name]
    table = {"table": "remote" if is_job else case.table} if case.table else {}
    net = Net(**table, **case.net)
    return net, DistributedOptimizer(case.make(net), net) if is_job else case.make(net)


def take_step(name, net, optimizer, step, part=slice(None)):
    def closure():
        optimizer.clear_grad()
        (loss := net(*batch(step, part))).backward()
        return loss

    if CASES[name].edit:
        CASES[name].edit(net, optimizer, step)
    if name == "lbfgs":
        optimizer.step(closure)
    elif name in ("adamax", "look_ahead") and step % 2:
        optimizer.minimize(closure())
    else:
        closure()
        optimizer.step()


def train(name, is_job):
    with paddle.utils.unique_name.guard():
        net, optimizer = start(name, is_job)
        part = slice(blockmap.rank(), None, 2) if is_job else slice(None)
        for step in range(STEPS):
            take_step(name, net, optimizer, step, part)
    result = arrays(net), arrays(optimizer)
    if is_job:
        optimizer.close()
    return result


def train_with_unequal_batches(is_job):
    """Trainer 0 sits a step out, and its state counts again afterwards."""
    net, optimizer = start("own", is_job)
    for step in range(4):
        if not is_job:
            take_step("own", net, optimizer, step, slice(1, None, 2) if step == 1 else slice(None))
        elif step != 1 or blockmap.rank() == 1:
            take_step("own", net, optimizer, step, slice(blockmap.rank(), None, 2))
        if is_job and step == 1:
            blockmap.barrier()
    weights = arrays(net)
    if is_job:
        optimizer.close()
    return weights


def halves(dtype):
    """The CPU has few kernels for these types, so the layer computes in float32."""
    model = nn.ParameterList([paddle.create_parameter([4, 4], "float32") for _ in range(2)])
    for tensor in model.parameters():
        tensor.set_value(np.linspace(-1, 1, 16, dtype="f").reshape(4, 4))
    model.to(dtype=dtype)
    optimizer = Own(model.parameters()) if dtype == "float16" else SGD(0.5, model.parameters())
    optimizer._multi_precision = True  # As amp.decorate sets it.
    return model, optimizer


def train_halves(model, optimizer, steps, part=slice(None)):
    for step in steps:
        x = batch(step, part)[0]
        sum((x @ p.astype("float32")).square().mean() for p in model.parameters()).backward()
        optimizer.step()
        optimizer.clear_grad()
    return {name: p.astype("float32").numpy() for name, p in model.named_parameters()}


def all_jobs():
    """In turn, since Paddle takes long to import."""
    blockmap.configure(min_block_size=4)
    results = {name: train(name, True) for name in CASES}
    for dtype in ("float16", "bfloat16"):
        model, optimizer = halves(dtype)
        optimizer = DistributedOptimizer(optimizer, model)
        results[dtype] = train_halves(model, optimizer, range(4), slice(blockmap.rank(), None, 2))
        optimizer.close()
    return results | {"unequal": train_with_unequal_batches(True)}


@pytest.fixture(scope="module")
def by_trainers(tmp_path_factory):
    return Launcher(tmp_path_factory.mktemp("jobs")).results(all_jobs, pservers=2)


@pytest.mark.parametrize("name", CASES)
def test_two_trainers_equal_one_process(by_trainers, name):
    weights, state = train(name, False)
    assert_close(by_trainers[0][name][0], weights)
    assert_close(by_trainers[0][name][1], state)
    assert_same_bits(by_trainers[1][name][0], by_trainers[0][name][0])


def test_a_trainer_that_sat_out_catches_up(by_trainers):
    assert_close(by_trainers[0]["unequal"], train_with_unequal_batches(False))


@pytest.mark.parametrize(("dtype", "spacing"), [("float16", 2**-10), ("bfloat16", 2**-7)])
def test_parameters_of_16_bits_differ_only_by_their_rounding(by_trainers, dtype, spacing):
    for name, want in train_halves(*halves(dtype), range(4)).items():
        np.testing.assert_allclose(by_trainers[0][dtype][name], want, 0, spacing)
    assert_same_bits(by_trainers[1][dtype], by_trainers[0][dtype])


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"appended", "preset"}))
def test_a_job_resumes_to_the_same_bits(tmp_path, name):
    def run():
        net, optimizer = start(name, True)
        state = optimizer.resume(step=0)
        first = state["step"]
        while state["step"] < STEPS:
            take_step(name, net, optimizer, state["step"])
            state["step"] += 1
            if state["step"] == 3:
                optimizer.save_checkpoint()
        weights = arrays(net)
        optimizer.close()
        return first, weights

    blockmap.configure(checkpoints=tmp_path)
    _, want = run()
    shutil.rmtree(tmp_path / f"step-{STEPS}")
    first, got = run()
    assert first == 3
    assert_same_bits(got, want)


def train_across_a_kill(marker):
    net, optimizer = start("look_ahead", True)
    state = optimizer.resume(step=0)
    first = state["step"]
    while state["step"] < STEPS:
        take_step("look_ahead", net, optimizer, state["step"], slice(blockmap.rank(), None, 2))
        state["step"] += 1
        if state["step"] == 3:
            optimizer.save_checkpoint()
        if state["step"] == 5 and blockmap.rank() == 1 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
    return first, arrays(net)


def test_two_trainers_end_with_the_same_bits_after_a_kill(by_trainers, launcher, tmp_path):
    flags = [f"--checkpoints={tmp_path / 'saved'}", "--max-restarts=1"]
    for first, weights in launcher.results(train_across_a_kill, tmp_path / "killed", flags=flags):
        assert first >= 3
        assert_same_bits(weights, by_trainers[0]["look_ahead"][0])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_lone_trainer_of_16_bits_equals_paddle_across_a_restart_and_an_export(tmp_path, dtype):
    blockmap.configure(checkpoints=tmp_path / "saved")
    for end in (2, 4):
        model, optimizer = halves(dtype)
        optimizer = DistributedOptimizer(optimizer, model)
        state = optimizer.resume(step=0)
        got = train_halves(model, optimizer, range(state["step"], end))
        state["step"] = end
        optimizer.close()
    assert_same_bits(got, train_halves(*halves(dtype), range(4)))
    export = tmp_path / "weights.safetensors"
    subprocess.run([executable(), "export", tmp_path / "saved", "--out", export], check=True)
    load_export(loaded := halves(dtype)[0], export)
    assert_same_bits(arrays(loaded), arrays(model))


@pytest.mark.parametrize("name", ["adamax", "own_decay"])
def test_a_state_dict_goes_to_and_from_the_plain_optimizer(name):
    saved = None
    for steps, is_job in [([0, 1], False), ([2, 3], True), ([4, 5], False)]:
        with paddle.utils.unique_name.guard():
            net, optimizer = start(name, is_job)
            if saved is not None:
                net.set_state_dict(saved[0])
                optimizer.set_state_dict(saved[1])
            for step in steps:
                take_step(name, net, optimizer, step)
            saved = arrays(net), arrays(optimizer)
    assert_close(saved[0], train(name, False)[0])


@pytest.mark.parametrize(
    ("name", "hidden", "out"),
    [
        ("preset", "", ""),
        ("adamax", "pservers do not have Adamax", "pservers do not have Adamax"),
        ("own_decay", "pservers do not have its regularizer, CubicDecay", ""),
    ],
)
def test_the_block_map_says_why(name, hidden, out):
    variables = start(name, True)[1].plan.block_map.variables
    assert variables["hidden.weight"].trainer_update_reason == hidden
    assert variables["out.weight"].trainer_update_reason == out


def test_a_model_that_amp_has_cast_has_just_its_dense_part_on_the_trainers():
    net = Net("remote")
    amp_initialize([net], "bfloat16", None)  # What amp.decorate does at O2, though not on a CPU.
    optimizer = DistributedOptimizer(SGD(0.5, net.parameters()), net)
    variables = optimizer.plan.block_map.variables
    assert variables["out.bias"].trainer_update_reason == "pservers do not compute in bfloat16"
    assert variables["table.weight"].trainer_update_reason == ""
    rows, bias = net.table.weight.numpy(), net.out.bias.astype("float32").numpy()
    looked_up = net.table(paddle.to_tensor([2]))
    assert looked_up.dtype == paddle.bfloat16
    (looked_up.astype("float32").sum() + net.out.bias.astype("float32").sum()).backward()
    optimizer.step()
    np.testing.assert_allclose(net.table.weight.numpy()[2], rows[2] - 0.5)
    np.testing.assert_allclose(net.out.bias.astype("float32"), bias - 0.5, 2**-7)


def test_a_hashed_table_needs_an_optimizer_that_pservers_run():
    table = Embedding(None, 2)
    with pytest.raises(blockmap.BadInput, match="give the table an optimizer of its own"):
        DistributedOptimizer(Adamax(parameters=table.parameters()), table)


def test_a_table_with_its_own_optimizer_is_kept_from_the_scripts():
    table = Embedding(None, 2, optimizer="sgd", learning_rate=0.5, initializer=("constant", 0))
    model, keys = nn.Sequential(table, nn.LayerNorm(2)), paddle.to_tensor([2**40])
    optimizer = DistributedOptimizer(Own(model.parameters()), model)
    (table(keys).sum() + model[1](paddle.ones([1, 2])).sum()).backward()
    optimizer.step()
    np.testing.assert_allclose(table(keys), [[-0.5, -0.5]])
    np.testing.assert_allclose(model[1].bias, [-0.05, -0.05])


def test_state_that_a_checkpoint_cannot_hold_is_refused_at_once(tmp_path):
    blockmap.configure(checkpoints=tmp_path)
    inner = Own((net := Net()).parameters())
    inner.average = types.SimpleNamespace(values=paddle.zeros([3]))
    with pytest.raises(blockmap.BadInput, match="cannot hold the attribute 'average'"):
        DistributedOptimizer(inner, net).resume(step=0)


def test_a_resumed_script_must_append_its_parameter_again(tmp_path):
    def run(end):
        net, optimizer = start("appended", True)
        state = optimizer.resume(step=0)
        while state["step"] < end:
            take_step("appended", net, optimizer, state["step"])
            state["step"] += 1
        optimizer.close()

    blockmap.configure(checkpoints=tmp_path)
    run(3)
    with pytest.raises(blockmap.BadInput, match=r"gained 'out\.bias' .* add it again"):
        run(4)
