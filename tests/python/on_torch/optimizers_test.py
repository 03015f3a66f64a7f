"""Each optimizer against PyTorch's own, in launched jobs of two trainers."""

import copy
import functools
import shutil

import numpy as np
import pytest
import torch
from jobs import Launcher, assert_close, assert_same_bits
from torch import nn, optim
from torch_cases import (
    STEPS,
    Net,
    batch,
    loss_of,
    own_batch,
    plain,
    run_in_turn,
    seeded,
    train,
    values_of,
    wrapped,
)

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
    def __init__(self, params):
        super().__init__(params, lr=0.01, betas=(0.8, 0.9))


class Lookahead(optim.Optimizer):
    """It has no state by parameter, and shares its groups with the optimizer inside."""

    def __init__(self, params):
        self.fast = optim.Adam(params, lr=0.01)
        self.param_groups, self.defaults, self.state = self.fast.param_groups, {}, {}
        self.slow = [p.detach().clone() for p in self.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self, closure=None):
        self.fast.step()
        for p, slow in zip(self.param_groups[0]["params"], self.slow, strict=True):
            p.copy_(slow.lerp_(p, 0.7))

    def zero_grad(self):
        self.fast.zero_grad()

    def state_dict(self):
        return self.fast.state_dict() | {"slow": self.slow}

    def load_state_dict(self, state_dict):
        self.slow = state_dict["slow"]
        self.fast.load_state_dict(state_dict)


class Slowing(optim.SGD):
    """It counts in its group, and its step goes by the name of PyTorch's."""

    @functools.wraps(optim.SGD.step)
    def step(self, closure=None):
        (group,) = self.param_groups
        group["count"] = group.get("count", 0) + 1
        group["lr"] = 0.1 / group["count"]
        return super().step(closure)


def reasons(optimizer):
    return {k: v.trainer_update_reason for k, v in optimizer.plan.block_map.variables.items()}


def test_the_block_map_says_what_the_trainers_update_and_why():
    model = Net()
    model.out.bfloat16()
    inner = [optim.NAdam(model.table.parameters()), MyAdam([model.hidden.bias, model.out.bias])]
    optimizer = wrapped(inner, model)
    assert {name: reason for name, reason in reasons(optimizer).items() if reason} == {
        "table.weight": "pservers do not have the maths of NAdam",
        "out.bias": "pservers do not compute in bfloat16",
    }
    assert "maths of NAdam" in optimizer.plan.files["block_map.txt"].decode()


def train_with_lbfgs(wrap, batches):
    model = seeded(Net).double()
    inner = optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
    optimizer = wrap(inner, model)

    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model, *batches(0))).backward()
        return loss

    optimizer.step(closure)
    return values_of(model) | {"loss": optimizer.step(closure).detach().numpy()}


def train_in_bfloat16(wrap, _):
    """All have the same batch, since the sum of bfloat16 gradients is rounded once more."""
    model = seeded(Net).bfloat16()
    optimizer = wrap(optim.AdamW(model.parameters(), lr=0.01), model)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, *batch(step)).backward()
        optimizer.step()
    return values_of(model.float() if wrap is plain else copy.deepcopy(model).float())


def train_with_lookahead(wrap, batches):
    model = seeded(Net).double()
    return train(model, wrap(Lookahead(model.parameters()), model), batches=batches)


def train_epochs_of_unequal_length(wrap, _):
    """Trainer 0 sits the last steps of each epoch out, and its optimizer must catch up."""
    model = seeded(Net).double()
    optimizer = wrap(Slowing(model.parameters(), momentum=0.5), model)
    for epoch in range(2):
        steps = range(4 * epoch, 4 * epoch + (2 if wrap is wrapped and not blockmap.rank() else 4))
        train(model, optimizer, steps)
        blockmap.barrier()
    return values_of(model)


def train_a_table_with_foreach(wrap, batches):
    model = seeded(Net, sparse=wrap is wrapped).double()
    optimizer = optim.NAdam(blockmap.torch.convert_embeddings(model).parameters(), foreach=True)
    return train(model, wrap(optimizer, model), batches=batches)


ON_TRAINERS = [
    train_a_table_with_foreach,
    train_with_lbfgs,
    train_in_bfloat16,
    train_with_lookahead,
    train_epochs_of_unequal_length,
]


def run_all_on_trainers():
    return run_in_turn(ON_TRAINERS)


@pytest.fixture(scope="module")
def on_trainers(tmp_path_factory):
    return Launcher(tmp_path_factory.mktemp("jobs")).results(run_all_on_trainers, pservers=2)


@pytest.mark.parametrize("function", ON_TRAINERS)
def test_an_optimizer_on_the_trainers_equals_one_process(function, on_trainers):
    want = function(plain, batch)
    for got in on_trainers:
        assert_close(got[function.__name__], want)


def train_in_sessions(make, folder, stops):
    """It adds a group in its third step, and each session after the first resumes."""
    for stop in stops:
        blockmap.configure(checkpoints=folder)
        model = blockmap.torch.convert_embeddings(seeded(Net, sparse=True))
        optimizer = wrapped(make([*model.hidden.parameters(), *model.out.parameters()]), model)
        state = optimizer.resume(step=0)
        while state["step"] < stop:
            if state["step"] == 2 and make is not Lookahead:
                optimizer.add_param_group({"params": model.table.weight, "lr": 0.05})
            model.zero_grad()
            train(model, optimizer, [state["step"]])
            state["step"] += 1
        values = values_of(model)
        optimizer.close()
    return values


@pytest.mark.parametrize("make", [MyAdam, optim.NAdam, Lookahead])
def test_checkpoints_hold_the_state_and_the_groups_of_the_trainers(make, tmp_path):
    want = train_in_sessions(make, tmp_path / "unbroken", [6])
    assert_same_bits(train_in_sessions(make, tmp_path / "resumed", [2, 4, 6]), want)


def train_unseen(folder, stop):
    """No module tells of its training passes, so a checkpoint is taken within a step."""
    blockmap.configure(checkpoints=folder, checkpoint_every=3)
    model = seeded(Net).eval()
    optimizer = wrapped(optim.NAdam(model.parameters(), lr=0.01), model)
    state = optimizer.resume(step=0)
    while state["step"] < stop:
        train(model, optimizer, [state["step"]])
        state["step"] += 1
    optimizer.close()
    return values_of(model)


def test_a_checkpoint_has_the_trainers_state_from_before_their_update(tmp_path):
    want = train_unseen(tmp_path, 5)
    shutil.rmtree(tmp_path / "step-5")
    assert_same_bits(train_unseen(tmp_path, 5), want)


def test_a_rate_that_is_no_number_is_refused_and_the_job_goes_on():
    model = seeded(Net)
    want = train(model, optim.Adam(model.parameters()))
    model = seeded(Net)
    optimizer = wrapped(optim.Adam(model.parameters()), model)
    first, optimizer.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"], float("nan")
    with pytest.raises(blockmap.BadInput, match="lr"):
        train(model, optimizer)
    optimizer.param_groups[0]["lr"] = first
    assert_close(train(model, optimizer), want)


def test_an_update_on_the_trainer_that_is_not_finite_ends_the_job():
    model = nn.Linear(1, 1)
    optimizer = wrapped(optim.NAdam(model.parameters()), model)
    model(torch.tensor([torch.nan])).backward()
    with pytest.raises(blockmap.JobFailed, match="made 'weight' NaN or infinite in step 1"):
        optimizer.step()


def test_a_hashed_table_cannot_be_updated_on_the_trainers():
    table = blockmap.torch.Embedding(None, 2)
    with pytest.raises(blockmap.BadInput, match=r"only pservers can update .* maths of NAdam"):
        wrapped(optim.NAdam(table.parameters()), table)


def look_at_state(wrap):
    model = seeded(Net).double()
    optimizer = wrap(optim.Adam(model.parameters(), lr=0.01), model)
    state, seen = optimizer.state, {"at first": np.array(float(len(optimizer.state)))}
    train(model, optimizer, range(2))
    entry, moment = state[model.out.weight], state[model.out.bias]["exp_avg"]
    entry["own"] = torch.ones(1)
    del state[model.hidden.bias]
    state[model.hidden.weight] = {k: 2 * v for k, v in state[model.hidden.weight].items()}
    train(model, optimizer, range(2, 4))
    moment.zero_()
    train(model, optimizer, range(4, 6))
    seen |= {"count": np.array(float(len(state))), "moment": moment.numpy()}
    return values_of(model) | seen | {name: each.numpy() for name, each in entry.items()}


def test_state_can_be_read_held_edited_and_replaced():
    assert_close(look_at_state(wrapped), look_at_state(plain))


@pytest.mark.parametrize("own", [None, "rowwise_adagrad", "adam"])
def test_a_state_dict_rolls_a_hashed_table_back(own):
    settings = {"optimizer": own, "learning_rate": 0.1} if own else {}
    model = Net()
    model.table = blockmap.torch.Embedding(None, 8, **settings)
    optimizer = wrapped(optim.Adagrad(model.parameters(), lr=0.1), model)
    optimizer.load_state_dict(optimizer.state_dict())  # As accelerate does at first.
    train(model, optimizer, range(2))
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    want = train(model, optimizer, range(2, 5))
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    assert_same_bits(train(model, optimizer, range(2, 5)), want)


def test_hooks_of_state_dicts_run():
    model, calls = Net(), []
    optimizer = wrapped(inner := optim.Adam(model.parameters()), model)
    for name, each in (("inner", inner), ("outer", optimizer)):
        each.register_state_dict_pre_hook(lambda _, name=name: calls.append(f"{name} reads"))
        each.register_load_state_dict_post_hook(lambda _, name=name: calls.append(f"{name} loaded"))
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == ["outer reads", "inner reads", "inner loaded", "outer loaded"]
