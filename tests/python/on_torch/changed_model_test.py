"""A job continues from the checkpoint of a model that differs from its own."""

import warnings

import pytest
import torch
from jobs import assert_close
from torch import nn, optim
from torch_cases import seeded, values_of, wrapped

import blockmap
from blockmap import BadInput
from blockmap.torch import Embedding

IDS = torch.tensor([1, 2, 2, 7])


def model_of(seed, **modules):
    torch.manual_seed(seed)
    return nn.ModuleDict({name: make() for name, make in modules.items()})


def table(rows):
    return lambda: nn.Embedding(rows, 3, sparse=True)


def layer():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh())


def optimizer_of(model):
    return optim.Adagrad(model.parameters(), 0.1, initial_accumulator_value=0.5)


def train(model, optimizer):
    for step in range(3):
        optimizer.zero_grad()
        first, *others = model.values()
        x = first((IDS * (step + 1)) % len(first.weight))
        for each in others:
            x = each(x)
        (x - step).square().mean().backward()
        optimizer.step()
    return values_of(model)


def job(model, **settings):
    blockmap.configure(**settings)
    optimizer = wrapped(optimizer_of(model), model)
    values = train(model, optimizer)
    optimizer.close()
    return values


def carry_over(earlier, earlier_optimizer, later, later_optimizer, names):
    """What a user would do by hand. `names` are the later model's modules, by the earlier one's."""
    for old, new in names.items():
        targets = later[new].state_dict()
        for name, value in earlier[old].state_dict().items():
            (targets[name][: len(value)] if value.dim() else targets[name]).copy_(value)
        for source, target in zip(earlier[old].parameters(), later[new].parameters(), strict=True):
            state = later_optimizer.state[target]
            state["sum"][: len(source)] = earlier_optimizer.state[source]["sum"]


@pytest.mark.parametrize(
    ("modules", "settings", "kept"),
    [
        ({"t": table(20), "a": layer, "b": layer}, {}, {"t": "t", "a": "a", "b": "b"}),
        ({"t": table(9), "a": layer}, {}, {"t": "t", "a": "a"}),
        ({"t": table(9), "c": layer, "b": layer}, {}, {"t": "t", "b": "b"}),
        ({"t": table(9), "a": layer, "b": layer}, {"leave_out": "a"}, {"t": "t", "b": "b"}),
        (
            {"u": table(9), "a": layer, "b": layer},
            {"rename": {"t": "u", "a": "b", "b": "a"}},
            {"t": "u", "a": "b", "b": "a"},
        ),
    ],
    ids=["grown", "lost", "gained", "left out", "renamed"],
)
def test_it_equals_one_process_that_copies_what_is_common(tmp_path, modules, settings, kept):
    first = {"t": table(9), "a": layer, "b": layer}
    job(model_of(0, **first), checkpoints=tmp_path / "first", pservers=2)
    settings = {"checkpoints": tmp_path / "second", "continue_from": tmp_path / "first", **settings}
    got = job(model_of(1, **modules), pservers=3, min_block_size=1, **settings)

    earlier, later = model_of(0, **first), model_of(1, **modules)
    optimizers = optimizer_of(earlier), optimizer_of(later)
    train(earlier, optimizers[0])
    carry_over(earlier, optimizers[0], later, optimizers[1], kept)
    assert_close(got, train(later, optimizers[1]))


def test_a_renamed_hashed_table_keeps_its_keys_beside_a_new_one(tmp_path):
    blockmap.configure(checkpoints=tmp_path / "first")
    old = nn.ModuleDict({"users": Embedding(None, 2)})
    optimizer = wrapped(optim.Adagrad(old.parameters(), 0.1), old)
    old["users"](IDS).sum().backward()
    optimizer.step()
    want = values_of(old)
    optimizer.close()
    blockmap.configure(
        checkpoints=tmp_path / "second",
        continue_from=tmp_path / "first",
        rename={"users": "people"},
        pservers=2,
    )
    new = nn.ModuleDict({"people": Embedding(None, 2), "users": Embedding(None, 2)})
    wrapped(optim.Adagrad(new.parameters(), 0.1), new)
    got = values_of(new)
    assert got["people.weight@keys"].tolist() == want["users.weight@keys"].tolist()
    assert got["people.weight"].tolist() == want["users.weight"].tolist()
    assert len(got["users.weight@keys"]) == 0


@pytest.mark.parametrize(
    ("modules", "settings", "cause"),
    [
        ({"t": table(8)}, {}, r"\[9, 3\] there and float32 \[8, 3\].*--leave-out t.weight"),
        ({"t": lambda: Embedding(None, 3)}, {}, "a hashed table of float32"),
        ({"u": table(9)}, {}, "no parameter in common.*'t.weight'.*'u.weight'"),
        ({"t": table(9)}, {"leave_out": "x"}, "has no variable 'x'"),
        ({"t": table(9)}, {"rename": {"t": "x"}}, "the model has no variable 'x'"),
    ],
)
def test_what_cannot_be_matched_is_refused(tmp_path, modules, settings, cause):
    job(model_of(0, t=table(9)), checkpoints=tmp_path / "first")
    settings = {"checkpoints": tmp_path / "second", "continue_from": tmp_path / "first", **settings}
    with pytest.raises(BadInput, match=cause):
        job(model_of(1, **modules), **settings)


class Noted(nn.Sequential):
    note = "fresh"

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        self.note = note


def test_extra_state_follows_its_module(tmp_path):
    modules = {"t": table(9), **dict.fromkeys("abc", lambda: Noted(nn.Linear(3, 3)))}
    earlier, later = model_of(0, **modules), model_of(0, **modules)
    for name in "abc":
        earlier[name].note = name
    for model, settings in (
        (earlier, {"checkpoints": tmp_path / "first"}),
        (later, {"continue_from": tmp_path / "first", "rename": {"a": "b"}, "leave_out": "c"}),
    ):
        blockmap.configure(**{"checkpoints": tmp_path / "second"} | settings)
        optimizer = wrapped(optimizer_of(model), model)
        model["t"](IDS).sum().backward()
        optimizer.step()
        optimizer.close()
    assert [later[name].note for name in "abc"] == ["fresh", "a", "fresh"]


class Damped(optim.Optimizer):
    """Its state starts at 2."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for each in group["params"]:
                total = self.state[each].setdefault("total", torch.full_like(each, 2))
                each.sub_(group["lr"] * each.grad / total.add_(each.grad.abs()))


@pytest.mark.parametrize("name", ["Rprop", "Adafactor", "Damped"])
def test_old_rows_keep_any_optimizers_state_and_new_rows_get_its_first(tmp_path, name):
    if (kind := Damped if name == "Damped" else getattr(optim, name, None)) is None:
        pytest.skip(f"this PyTorch has no {name}")

    def steps(model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.tensor([1.0, -2.0])).sum().backward()
            optimizer.step()
        return values_of(model)

    results = []
    for rows, settings in ((2, {}), (3, {"continue_from": tmp_path / "2"})):
        blockmap.configure(checkpoints=tmp_path / str(rows), **settings)
        model = seeded(nn.Linear, 2, rows)
        with warnings.catch_warnings(action="error"):
            optimizer = wrapped(kind(model.parameters(), 0.25), model)
        results.append(steps(model, optimizer))
        optimizer.close()

    earlier, later = seeded(nn.Linear, 2, 2), seeded(nn.Linear, 2, 3)
    first, second = kind(earlier.parameters(), 0.25), kind(later.parameters(), 0.25)
    steps(earlier, first)
    for old, new in zip(earlier.parameters(), later.parameters(), strict=True):
        new.data[:2] = old.data
        for key, value in first.state[old].items():
            rest = {"step_size": 0.25, "total": 2.0}.get(key, 0.0)
            has_rows = torch.as_tensor(value).shape[:1] == (2,)
            second.state[new][key] = torch.cat([value, value[:1] * 0 + rest]) if has_rows else value
    assert_close(results[1], steps(later, second))


def test_a_frozen_part_of_sixteen_bits_is_enough_in_common(tmp_path):
    weights = []
    for head, settings in (("a", {}), ("b", {"continue_from": tmp_path / "a"})):
        blockmap.configure(checkpoints=tmp_path / head, **settings)
        model = nn.ModuleDict({"body": nn.Linear(2, 2), head: nn.Linear(2, 1)})
        model["body"].requires_grad_(False).bfloat16()
        wrapped(optim.SGD(model[head].parameters()), model).close()
        weights.append(model["body"].weight)
    assert torch.equal(*weights)


def train_under_launch(names):
    model = model_of(0, t=table(9), **dict.fromkeys(names, layer))
    return train(model, wrapped(optimizer_of(model), model))


def test_launch_says_what_has_changed(launcher, tmp_path):
    launcher.results(train_under_launch, "ab", flags=[f"--checkpoints={tmp_path}/first"])
    flags = [f"--continue-from={tmp_path}/first", f"--checkpoints={tmp_path}/second"]
    second = launcher.run(train_under_launch, "cd", flags=[*flags, "--rename", "a=c"], pservers=2)
    assert second.returncode == 0, second.stderr
    for line in ("'c.0.bias', once 'a.0.bias', is kept", "'d.0.bias' is new", "'b.0.bias' is not"):
        assert line in second.stdout + second.stderr
    assert "'t.weight' is kept" in (second.folder / "log/serverlog.0").read_text()
