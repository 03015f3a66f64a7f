"""An optimizer on the trainers goes on with its state when the model has changed.

Each parameter's gradient depends on that parameter alone. So the plain run has every parameter and
row from the start, and gives the later ones no gradient until the model changes.
"""

import collections
import types

import pytest
import torch
from jobs import assert_close
from torch import nn, optim
from torch_cases import values_of, wrapped

import blockmap
from blockmap import BadInput

FIRST = {"a": 4, "b": 3, "c": 2}
CHANGES = {
    "gained": ({"d": 5, **FIRST}, {}),
    "lost": ({"b": 3, "c": 2}, {}),
    "grown": (FIRST | {"a": 6}, {}),
    "renamed": ({"c": 2, "e": 4, "b": 3}, {"rename": {"a": "e"}}),
}


def model_of(rows):
    """A row's first values depend only on its number."""
    first = {name: torch.arange(2.0 * n).double().cos().view(n, 2) for name, n in rows.items()}
    return nn.ParameterDict(list(first.items()))


def train(model, optimizer, steps, rows):
    for step in steps:

        def closure(step=step):
            optimizer.zero_grad()
            loss = sum((model[k][:n] - step / n).cosh().sum() for k, n in rows.items())
            loss.backward()
            return loss

        optimizer.step(closure)
    return values_of(model)


def job(make, rows, steps, **settings):
    blockmap.configure(**settings)
    model = model_of(rows)
    optimizer = wrapped(make(model.parameters()), model)
    values = train(model, optimizer, steps, rows)
    optimizer.close()
    return values


class Lookahead(optim.Optimizer):
    """Its `state_dict()` has the forms that public optimizers use, side by side."""

    def __init__(self, parameters):
        self.fast = optim.Adagrad(parameters, 0.1, initial_accumulator_value=0.5)
        self.param_groups, self.defaults, self.state = self.fast.param_groups, {}, {}
        self.slow = [each.detach().clone() for each in self.param_groups[0]["params"]]
        self.totals, self.count = {}, 0

    @torch.no_grad()
    def step(self, closure=None):
        self.fast.step(closure)
        self.count += 1
        for n, each in enumerate(self.param_groups[0]["params"]):
            if each.grad is not None:
                total = self.totals.setdefault((0, n), torch.full_like(each, 2))
                each.sub_(each.grad / total.add_(each.grad.abs()) / self.count)
                each.copy_(self.slow[n].lerp_(each, 0.5))

    def zero_grad(self):
        self.fast.zero_grad()

    def state_dict(self):
        own = {"slow": self.slow, "totals": self.totals, "count": self.count}
        return own | {"base": self.fast.state_dict()}

    def load_state_dict(self, state):
        self.slow, self.totals, self.count = state["slow"], state["totals"], state["count"]
        self.fast.load_state_dict(state["base"])
        self.param_groups = self.fast.param_groups


class CountingInGroups(optim.Adagrad):
    def __init__(self, parameters):
        super().__init__(parameters, 0.1)

    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            group["eps"] = group["count"] / 4
        return super().step(closure)


class InAttributes(optim.Optimizer):
    """Its `state_dict()` is PyTorch's, which has none of its state."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.tensors = list(self.param_groups[0]["params"])
        self.fast = optim.Adagrad(self.tensors, 0.1, initial_accumulator_value=0.5)
        self.slow = [each.detach().clone() for each in self.tensors]
        self.totals, self.count = collections.defaultdict(lambda: 2), 0
        # These are no state.
        self.ones = torch.ones(sum(each.numel() for each in self.tensors))
        self.options, self.cache = types.SimpleNamespace(share=torch.tensor(0.5)), None

    def step(self, closure=None):
        self.fast.step(closure)
        self.count += 1
        self.cache = self.cache or list(self.tensors)
        for each, slow in zip(self.cache, self.slow, strict=True):
            if each.grad is not None:
                self.totals[id(each)] += each.grad.abs()
                each.data -= each.grad / self.totals[id(each)] / self.count
                each.data.copy_(slow.data.lerp_(each.data, self.options.share.item()))


class WithPartialStateDict(InAttributes):
    def state_dict(self):
        return self.fast.state_dict()

    def load_state_dict(self, state):
        self.fast.load_state_dict(state)


class FlatMaster(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.master = torch.cat([each.detach().view(-1) for each in self.param_groups[0]["params"]])
        self.inner = optim.Adam([self.master], 0.1)

    def step(self, closure=None):
        closure()
        tensors = self.param_groups[0]["params"]
        self.master.grad = torch.cat([each.grad.view(-1) for each in tensors])
        self.inner.step()
        for each, part in zip(
            tensors, self.master.split([p.numel() for p in tensors]), strict=True
        ):
            each.data.copy_(part.view_as(each))


class FlatMasterWithStateDict(FlatMaster):
    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


def lbfgs(parameters):
    return optim.LBFGS(parameters, 0.3, max_iter=3)


def continued(tmp_path, make, change, **settings):
    rows, flags = CHANGES[change]
    if not (tmp_path / "first").exists():
        job(make, FIRST, range(3), checkpoints=tmp_path / "first")
    folders = {"continue_from": tmp_path / "first", "checkpoints": tmp_path / change}
    return job(make, rows, range(3, 6), **folders, **flags, **settings)


def in_one_process(make, change, *, starts_afresh=False):
    rows = {"a" if name == "e" else name: n for name, n in CHANGES[change][0].items()}
    model = model_of(FIRST | rows)
    optimizer = make(model.parameters())
    train(model, optimizer, range(3), FIRST)
    if starts_afresh:
        optimizer = make([model[name] for name in rows])
    values = train(model, optimizer, range(3, 6), rows)
    return {name: values["a" if name == "e" else name] for name in CHANGES[change][0]}


@pytest.mark.parametrize(
    "make", [Lookahead, InAttributes, WithPartialStateDict, CountingInGroups, lbfgs]
)
def test_it_equals_one_process_that_had_all_parameters(tmp_path, make):
    for change in CHANGES:
        if (make, change) != (lbfgs, "lost"):
            assert_close(continued(tmp_path, make, change), in_one_process(make, change))


@pytest.mark.parametrize(
    "make", [InAttributes, WithPartialStateDict, FlatMaster, FlatMasterWithStateDict]
)
def test_state_outside_a_state_dict_survives_a_resume_and_a_rename(tmp_path, make):
    model = model_of(FIRST)
    want = train(model, make(model.parameters()), range(6), FIRST)
    job(make, FIRST, range(3), checkpoints=tmp_path / "first")
    folders = {"continue_from": tmp_path / "first", "checkpoints": tmp_path / "second"}
    got = job(make, {"a": 4, "b": 3, "e": 2}, range(3, 6), rename={"c": "e"}, **folders)
    assert_close(got, {"a": want["a"], "b": want["b"], "e": want["c"]})
    resuming = {"checkpoints": tmp_path / "first", "exact_resume": False}
    job(make, FIRST, range(3, 4), **resuming)
    assert_close(job(make, FIRST, range(4, 6), **resuming), want)


@pytest.mark.parametrize("make", [Lookahead, InAttributes, FlatMaster])
def test_copies_of_weights_follow_the_checkpoint_when_the_optimizer_is_another(tmp_path, make):
    model = model_of(FIRST)
    model.load_state_dict(as_tensors(job(optim.Adam, FIRST, range(3), checkpoints=tmp_path / "a")))
    got = job(make, FIRST, range(3, 6), continue_from=tmp_path / "a", checkpoints=tmp_path / "b")
    assert_close(got, train(model, make(model.parameters()), range(3, 6), FIRST))


def as_tensors(arrays):
    return {name: torch.tensor(each) for name, each in arrays.items()}


class WithZeros(Lookahead):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.zeros = list(map(torch.zeros_like, self.slow))


def wrapped_afresh(tmp_path, names_of_zeros):
    job(optim.Adam, FIRST, range(3), checkpoints=tmp_path / "a")
    blockmap.configure(continue_from=tmp_path / "a", checkpoints=tmp_path / "b")
    model = model_of(FIRST)
    for name in names_of_zeros:
        model[name].data.zero_()
    inner = WithZeros(model.parameters())
    wrapped(inner, model).close()
    return model, inner


def test_a_copy_of_a_bias_of_zero_is_told_from_a_momentum_of_zero(tmp_path):
    model, inner = wrapped_afresh(tmp_path, "bc")
    assert all(map(torch.equal, inner.slow, model.parameters()))
    assert not any(each.any() for each in inner.zeros)


def test_a_copy_that_cannot_be_told_is_refused(tmp_path):
    with pytest.raises(BadInput, match=r"WithZeros starts afresh, and its 'slow' may be a copy"):
        wrapped_afresh(tmp_path, "abc")


def test_the_slow_weights_of_a_table_follow_the_checkpoint(tmp_path):
    def start(make, **settings):
        blockmap.configure(**settings)
        model = blockmap.torch.Embedding(5, 2)
        inner = make(model.parameters())
        return model, inner, wrapped(inner, model)

    model, _, optimizer = start(optim.SGD, checkpoints=tmp_path / "a")
    model(torch.arange(5)).sum().backward()
    optimizer.step()
    want = model.state_dict()["weight"]
    optimizer.close()
    _, inner, optimizer = start(
        InAttributes, continue_from=tmp_path / "a", checkpoints=tmp_path / "b"
    )
    assert torch.equal(inner.slow[0], want)
    optimizer.close()


class InAnObject(optim.Adagrad):
    def __init__(self, parameters):
        super().__init__(parameters, 0.1)
        self.held = types.SimpleNamespace(total=torch.zeros(()))

    def step(self, closure=None):
        self.held.total += 1
        return super().step(closure)


def test_tensors_that_no_checkpoint_holds_are_refused_only_at_a_resume(tmp_path):
    resuming = {"checkpoints": tmp_path, "exact_resume": False}
    job(InAnObject, FIRST, range(3), **resuming)
    with pytest.raises(BadInput, match=r"lacks the tensors that InAnObject keeps in 'held'"):
        job(InAnObject, FIRST, range(3, 6), **resuming)
    job(InAnObject, FIRST, range(3, 6), **resuming, fresh_optimizers="InAnObject")


def test_state_in_groups_goes_on_with_the_same_model_and_the_rate_is_the_scripts(tmp_path):
    def faster(parameters):
        optimizer = CountingInGroups(parameters)
        optimizer.param_groups[0]["lr"] = 0.3
        return optimizer

    job(CountingInGroups, FIRST, range(3), checkpoints=tmp_path / "first")
    folders = {"continue_from": tmp_path / "first", "checkpoints": tmp_path / "second"}
    got = job(faster, FIRST, range(3, 6), **folders)
    model = model_of(FIRST)
    optimizer = CountingInGroups(model.parameters())
    train(model, optimizer, range(3), FIRST)
    optimizer.param_groups[0]["lr"] = 0.3
    assert_close(got, train(model, optimizer, range(3, 6), FIRST))


def test_the_state_of_an_added_group_goes_on_where_the_group_is_there_from_the_start(tmp_path):
    def start(model, wrap):
        optimizer = wrap(optim.Adam([model["a"], model["b"]], 0.1), model)
        optimizer.add_param_group({"params": [model["c"]]})
        train(model, optimizer, range(3), FIRST)
        return optimizer

    blockmap.configure(checkpoints=tmp_path / "first")
    start(model_of(FIRST), wrapped).close()
    got = continued(tmp_path, lambda parameters: optim.Adam(parameters, 0.1), "gained")
    model = model_of(rows := CHANGES["gained"][0])
    optimizer = start(model, lambda each, _: each)
    optimizer.add_param_group({"params": [model["d"]]})
    assert_close(got, train(model, optimizer, range(3, 6), rows))


class Joined(optim.Optimizer):
    """It keeps one vector for all parameters."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.total = torch.ones(sum(each.numel() for each in self.param_groups[0]["params"]))

    def step(self, closure=None):
        closure()
        tensors = self.param_groups[0]["params"]
        self.total = self.total + torch.cat([each.grad.abs().view(-1) for each in tensors])
        for each, total in zip(
            tensors, self.total.split([p.numel() for p in tensors]), strict=True
        ):
            each.data -= each.grad / total.view_as(each)

    def state_dict(self):
        return super().state_dict() | {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("make", "change", "cause"),
    [
        (lbfgs, "lost", "LBFGS .* one history for all parameters, and 'a' is gone"),
        (Joined, "renamed", r"Joined .*\['total'\] is not kept by parameter.* 'e' has another"),
        (FlatMaster, "renamed", "FlatMaster .* is not kept by parameter.* 'e' has another"),
        (FlatMasterWithStateDict, "lost", r"FlatMasterWithStateDict .*\['inner'\] is not kept"),
    ],
)
def test_what_cannot_follow_is_refused_until_it_is_to_start_afresh(tmp_path, make, change, cause):
    job(make, FIRST, range(3), checkpoints=tmp_path / "first")
    name, files = cause.split()[0], files_in(tmp_path / "first")
    with pytest.raises(BadInput, match=rf"{cause}.*fresh_optimizers=\['{name}'\]"):
        continued(tmp_path, make, change)
    assert files_in(tmp_path / "first") == files
    assert list(tmp_path.glob(f"{change}/step-*")) == []

    got = continued(tmp_path, make, change, fresh_optimizers=name)
    rows = CHANGES[change][0]
    earlier, later = model_of(FIRST), model_of(rows)
    train(earlier, make(earlier.parameters()), range(3), FIRST)
    later.load_state_dict({each: earlier["a" if each == "e" else each] for each in rows})
    assert_close(got, train(later, make(later.parameters()), range(3, 6), rows))


def test_fresh_optimizers_takes_only_names():
    with pytest.raises(BadInput, match="names such as 'LBFGS'"):
        blockmap.configure(fresh_optimizers=optim.LBFGS)


def train_under_launch(rows, steps, fresh):
    return job(lbfgs, rows, steps, fresh_optimizers=fresh)


def test_a_refusal_ends_a_launched_job_and_the_script_has_the_way_out(launcher, tmp_path):
    first = [f"--checkpoints={tmp_path}/first"]
    launcher.results(train_under_launch, FIRST, range(3), (), flags=first)
    flags = [f"--continue-from={tmp_path}/first", f"--checkpoints={tmp_path}/second"]
    later = train_under_launch, CHANGES["lost"][0], range(3, 6)
    refused = launcher.run(*later, (), flags=flags)
    assert (refused.returncode != 0, refused.results) == (True, [])
    assert "fresh_optimizers=['LBFGS']" in refused.stdout + refused.stderr
    for got in launcher.results(*later, ["LBFGS"], flags=flags):
        assert_close(got, in_one_process(lbfgs, "lost", starts_afresh=True))
