"""Every optimizer against Paddle's own, in one model that has a part for each."""

import paddle
import pytest
from jobs import Launcher, assert_close, assert_same_bits
from paddle import nn
from paddle.optimizer import SGD, Adagrad, Adam, AdamW, Momentum, RMSProp, lr
from paddle.regularizer import L1Decay, L2Decay
from paddle_cases import Net, arrays, batch

import blockmap
import blockmap.paddle

STEPS = 6


def plain(kind, rate=0.05, **options):
    return lambda net: kind(rate, parameters=net.parameters(), **options)


def grouped(kind, second, **options):
    def make(net):
        groups = [{"params": net.hidden.parameters()}, {"params": net.out.parameters(), **second}]
        return kind(0.05, parameters=groups, **options)

    return make


def by_norm():
    return nn.ClipGradByGlobalNorm(0.2)


# For each: the arguments of the net, and its optimizer.
CASES = {
    "sgd_l1": ({}, plain(SGD, weight_decay=L1Decay(0.1))),
    "momentum_l1": ({}, plain(Momentum, weight_decay=L1Decay(0.1))),
    "nesterov_l2": ({}, plain(Momentum, use_nesterov=True, weight_decay=0.1)),
    "adam_l2": ({}, plain(Adam, weight_decay=0.1, epsilon=1e-3)),
    "adam_multi_tensor": ({}, plain(Adam, use_multi_tensor=True)),
    "adamw": ({"table": "dense", "padding_idx": 3}, plain(AdamW, weight_decay=0.3)),
    "adamw_not_biases": (
        {},
        plain(AdamW, weight_decay=0.3, apply_decay_param_fun=lambda name: ".b_" not in name),
    ),
    "adagrad_started": ({}, plain(Adagrad, initial_accumulator_value=0.5, weight_decay=0.1)),
    "rmsprop_centered": ({}, plain(RMSProp, 0.01, centered=True, momentum=0.5, rho=0.8)),
    "clip_by_value": ({}, plain(SGD, grad_clip=nn.ClipGradByValue(0.1, -0.05))),
    "clip_by_norm": ({"table": "remote"}, plain(SGD, grad_clip=nn.ClipGradByNorm(0.1))),
    "clip_then_decay": ({"table": "sparse"}, plain(SGD, grad_clip=by_norm(), weight_decay=0.1)),
    "clip_with_padding": ({"table": "remote", "padding_idx": -2}, plain(SGD, grad_clip=by_norm())),
    "not_clipped": ({"attr": paddle.ParamAttr(need_clip=False)}, plain(SGD, grad_clip=by_norm())),
    "own_rate": ({"attr": paddle.ParamAttr(learning_rate=0.3)}, plain(AdamW, weight_decay=0.3)),
    "own_l1": (
        {"attr": paddle.ParamAttr(regularizer=L1Decay(0.2))},
        plain(Momentum, weight_decay=0.1),
    ),
    "own_l2": (
        {"attr": paddle.ParamAttr(regularizer=L2Decay(0.2))},
        plain(Momentum, weight_decay=L1Decay(0.1)),
    ),
    "frozen": ({"attr": paddle.ParamAttr(trainable=False)}, plain(AdamW, weight_decay=0.3)),
    "sgd_groups": ({}, grouped(SGD, {"learning_rate": 0.2}, grad_clip=by_norm())),
    "momentum_groups": (
        {},
        grouped(Momentum, {"momentum": 0.5, "weight_decay": 0.3}, weight_decay=0.1),
    ),
    "adam_groups": ({}, grouped(Adam, {"beta1": 0.5, "weight_decay": 0.3, "grad_clip": by_norm()})),
    "adamw_groups": ({}, grouped(AdamW, {"weight_decay": 0.5, "learning_rate": 2.0, "beta2": 0.9})),
    "adagrad_groups": ({}, grouped(Adagrad, {"initial_accumulator_value": 1.0, "epsilon": 0.1})),
    "rmsprop_groups": ({}, grouped(RMSProp, {"rho": 0.5, "centered": True}, epsilon=1e-2)),
    "scheduler": ({}, lambda net: Adam(lr.StepDecay(0.1, 2, 0.3), parameters=net.parameters())),
}
for table in (None, "sparse", "remote"):
    for kind in (SGD, Momentum, Adam, Adagrad, RMSProp):
        CASES[f"{kind.__name__}_{table}"] = ({"table": table}, plain(kind, 0.02))
    CASES[f"lazy_adam_{table}"] = ({"table": table}, plain(Adam, lazy_mode=True))
for kind in (SGD, Momentum, Adam, AdamW, Adagrad, RMSProp):
    CASES[f"{kind.__name__}_float64"] = ({"dtype": "float64"}, plain(kind, 0.02, weight_decay=0.3))
if not paddle.__version__.startswith("2."):
    CASES["amsgrad"] = ({}, plain(Adam, beta2=0.5, amsgrad=True))
    CASES["amsgrad_adamw"] = ({}, plain(AdamW, beta2=0.5, amsgrad=True))


def train_all(is_job):
    nets, optimizers = {}, {}
    for name, (arguments, make) in CASES.items():
        is_local = arguments.get("table") == "remote" and not is_job
        nets[name] = Net(**(arguments | {"table": "sparse"} if is_local else arguments))
        optimizers[name] = make(nets[name])
    steppers, part = list(optimizers.values()), slice(None)
    if is_job:
        blockmap.configure(min_block_size=4)
        steppers = [blockmap.paddle.DistributedOptimizer(steppers, nn.LayerDict(nets))]
        part = slice(blockmap.rank(), None, blockmap.trainers())
    for step in range(STEPS):
        data = batch(step, part)
        for net in nets.values():
            net(*data).backward()
        for each in steppers:
            each.step()
            each.clear_grad()
        optimizers["scheduler"]._learning_rate.step()
    return {name: (arrays(nets[name]), arrays(optimizers[name])) for name in CASES}


@pytest.fixture(scope="module")
def alone():
    with paddle.utils.unique_name.guard():  # As in a new process.
        return train_all(False)


@pytest.fixture(scope="module")
def by_pservers(tmp_path_factory):
    launcher = Launcher(tmp_path_factory.mktemp("jobs"))
    return {count: launcher.results(train_all, True, pservers=count) for count in (1, 3)}


@pytest.mark.parametrize("name", CASES)
def test_two_trainers_end_as_paddle_does_alone(name, alone, by_pservers):
    weights, state = by_pservers[1][0][name]
    assert_close(weights, alone[name][0])
    # Paddle makes no state for a frozen parameter.
    assert_close({key: state[key] for key in alone[name][1]}, alone[name][1])
    for other in (by_pservers[1][1], *by_pservers[3]):
        assert_same_bits(other[name][0], weights)
        assert_same_bits(other[name][1], state)
