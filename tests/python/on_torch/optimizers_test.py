"""Each optimizer against PyTorch's own, in launched jobs of two trainers."""

import pytest
import torch
from jobs import Launcher, assert_close, assert_same_bits
from torch import nn, optim
from torch_cases import STEPS, Net, batch, loss_of, own_batch, seeded, train, values_of, wrapped

import blockmap

DENSE = {
    "sgd": (optim.SGD, {"lr": 0.1}),
    "sgd_decay_maximize": (optim.SGD, {"lr": 0.01, "weight_decay": 0.1, "maximize": True}),
    "momentum": (optim.SGD, {"lr": 0.05, "momentum": 0.9}),
    "dampening": (optim.SGD, {"lr": 0.05, "momentum": 0.9, "dampening": 0.3}),
    "nesterov": (optim.SGD, {"lr": 0.05, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
    "adam": (optim.Adam, {"lr": 0.01}),
    "adam_decay": (optim.Adam, {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-3}),
    "amsgrad": (optim.Adam, {"lr": 0.01, "amsgrad": True, "betas": (0.5, 0.6)}),
    "adam_long_memory": (optim.Adam, {"lr": 0.01, "betas": (0.9, 0.99999), "eps": 1e-6}),
    "adamw": (optim.AdamW, {"lr": 0.01, "weight_decay": 0.2}),
    "adagrad": (optim.Adagrad, {"lr": 0.05}),
    "adagrad_options": (
        optim.Adagrad,
        {"lr": 0.05, "lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.2},
    ),
    "rmsprop": (optim.RMSprop, {"lr": 0.003}),
    "rmsprop_options": (
        optim.RMSprop,
        {"lr": 0.003, "alpha": 0.8, "momentum": 0.5, "centered": True, "weight_decay": 0.1},
    ),
}
SPARSE = {
    "sgd": DENSE["sgd"],
    "momentum": DENSE["momentum"],
    "adagrad": (optim.Adagrad, {"lr": 0.05, "lr_decay": 0.1}),
    "sparse_adam": (optim.SparseAdam, {"lr": 0.01, "eps": 1e-3}),
}
CASES = [
    f"{travel}-{name}-{dtype}"
    for travel, table in (("dense", DENSE), ("rows", SPARSE), ("remote", SPARSE))
    for name in table
    for dtype in ("float32", "float64")
]


def make(case, is_served):
    travel, name, dtype = case.split("-")
    model = seeded(Net, sparse=travel != "dense").to(getattr(torch, dtype))
    if travel == "remote" and is_served:
        blockmap.torch.convert_embeddings(model)
    kind, options = (DENSE if travel == "dense" else SPARSE)[name]
    if travel == "dense":
        return model, [kind(model.parameters(), **options)]
    rest = [*model.hidden.parameters(), *model.out.parameters()]
    return model, [kind(model.table.parameters(), **options), optim.SGD(rest, lr=0.1)]


def train_all_cases():
    blockmap.configure(min_block_size=16)
    made = {case: make(case, is_served=True) for case in CASES}
    models = nn.ModuleDict({case: model for case, (model, _) in made.items()})
    optimizer = wrapped([each for _, own in made.values() for each in own], models)
    for step in range(STEPS):
        optimizer.zero_grad()
        sum(loss_of(model, *own_batch(step)) for model in models.values()).backward()
        optimizer.step()
    return {case: values_of(model) for case, model in models.items()}


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    launcher = Launcher(tmp_path_factory.mktemp("jobs"))
    return [
        *launcher.results(train_all_cases, pservers=1),
        *launcher.results(train_all_cases, pservers=3),
        *launcher.results(train_all_cases, pservers=3, flags=["--transport=tcp"]),
    ]


@pytest.mark.parametrize("case", CASES)
def test_equals_pytorch_and_has_the_same_bits_on_every_layout(case, layouts):
    model, optimizers = make(case, is_served=False)
    for step in range(STEPS):
        model.zero_grad()
        loss_of(model, *batch(step)).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert len(layouts) == 6
    assert_close(layouts[0][case], values_of(model))
    for other in layouts[1:]:
        assert_same_bits(other[case], layouts[0][case])


@pytest.mark.parametrize("name", DENSE)
def test_state_goes_to_and_from_the_plain_optimizer(name):
    case = f"dense-{name}-float64"
    model, (optimizer,) = make(case, is_served=False)
    want = train(model, optimizer, range(9))

    state = None
    for first, is_served in ((0, False), (3, True), (6, False)):
        model, (optimizer,) = make(case, is_served)
        if is_served:
            optimizer = wrapped(optimizer, model)
        if state is not None:
            model.load_state_dict(state[0])
            optimizer.load_state_dict(state[1])
        got = train(model, optimizer, range(first, first + 3))
        state = model.state_dict(), optimizer.state_dict()
    assert_close(got, want)


class MyAdam(optim.Adam):
    pass


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (optim.NAdam, {}, "cannot reproduce torch.optim.nadam.NAdam"),
        (optim.LBFGS, {}, "LBFGS"),
        (MyAdam, {}, "MyAdam"),
        (optim.Adam, {"differentiable": True}, "differentiable=True"),
    ],
)
def test_what_pservers_cannot_reproduce_is_refused_by_name(kind, options, message):
    model = Net()
    with pytest.raises(blockmap.BadInput, match=message):
        wrapped(kind(model.parameters(), **options), model)


@pytest.mark.parametrize(
    ("name", "value"), [("eps", 0.5), ("weight_decay", 0.1), ("lr", float("nan"))]
)
def test_a_setting_that_pservers_cannot_follow_is_refused_and_the_job_goes_on(name, value):
    model = seeded(Net)
    want = train(model, optim.Adam(model.parameters()))
    model = seeded(Net)
    optimizer = wrapped(optim.Adam(model.parameters()), model)
    first, optimizer.param_groups[0][name] = optimizer.param_groups[0][name], value
    with pytest.raises(blockmap.BadInput, match=name):
        train(model, optimizer)
    optimizer.param_groups[0][name] = first
    assert_close(train(model, optimizer), want)
