"""A job goes on with the state in the layers and other objects that its optimizer holds."""

import argparse
import collections
import copy

import pytest
import torch
from jobs import assert_close, assert_same_bits, die, once
from torch import nn, optim
from torch_cases import own_batch, seeded, train, values_of, wrapped

import blockmap
from blockmap import BadInput


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(5, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 1))

    def forward(self, ids):
        return super().forward(ids.float().cos()).squeeze(1)


class Pulled(optim.SGD):
    """After each step it meets its `slow` weights half way."""

    def __init__(self, model):
        super().__init__(model.parameters(), 0.1)
        self.model = model

    @torch.no_grad()
    def step(self):
        super().step()
        for fast, slow in self.pairs():
            fast.copy_(slow.data.copy_((slow + fast) / 2))


class WithLayer(Pulled):
    def __init__(self, model):
        super().__init__(model)
        self.slow = optim.swa_utils.AveragedModel(model)

    def pairs(self):
        return zip(self.model.parameters(), self.slow.parameters(), strict=True)


class WithPartOfLayer(Pulled):
    def __init__(self, model):
        super().__init__(model)
        self.slow = [copy.deepcopy(model[3])]

    def pairs(self):
        return zip(self.model[3].parameters(), self.slow[0].parameters(), strict=True)


class WithHalfCopies(Pulled):
    def __init__(self, model):
        super().__init__(model)
        self.slow = [each.detach().bfloat16() for each in model.parameters()]

    def pairs(self):
        return zip(self.model.parameters(), self.slow, strict=True)


class Average:
    def __init__(self, model):
        self.shadows = {id(each): each.detach().clone() for each in model.parameters()}
        self.views = [each.detach() for each in model.parameters()]

    def state_dict(self):
        raise AssertionError("nobody asks for it")


class WithSavableObject(Pulled):
    def __init__(self, model):
        super().__init__(model)
        self.average = Average(model)

    def pairs(self):
        return ((each, self.average.shadows[id(each)]) for each in self.model.parameters())


class WithLateLayer(WithLayer):
    def __init__(self, model):
        Pulled.__init__(self, model)

    def pairs(self):
        vars(self).setdefault("slow", copy.deepcopy(self.model))
        return super().pairs()


class Counter:
    count = 0


class WithNumbers(optim.SGD):
    def __init__(self, model):
        super().__init__(model.parameters(), 0.1)
        self.warmup, self.options = Counter(), argparse.Namespace(scale=1.0)

    def step(self):
        self.warmup.count += 1
        for each in self.param_groups[0]["params"]:
            each.grad *= self.factor()
        super().step()

    def factor(self):
        return self.options.scale * self.warmup.count / 6


class WithHistory(WithNumbers):
    def __init__(self, model):
        super().__init__(model)
        self.histories = [argparse.Namespace(last=collections.deque([1.0], 3))]

    def factor(self):
        last = self.histories[0].last
        last.append(sum(last) / 2.5)
        return last[-1]


def job(make, steps, seed=0, change=lambda _: None, **settings):
    blockmap.configure(**settings)
    torch.manual_seed(seed)
    model = Net()
    change(model)
    optimizer = wrapped(make(model), model)
    values = train(model, optimizer, steps)
    optimizer.close()
    return values


def unbroken(make):
    model = seeded(Net)
    return train(model, make(model))


WITH_COPIES = [WithLayer, WithPartOfLayer, WithHalfCopies, WithSavableObject]


@pytest.mark.parametrize("make", [*WITH_COPIES, WithNumbers, WithHistory])
def test_it_survives_two_resumes(tmp_path, make):
    for seed, steps in enumerate((range(3), range(3, 4), range(4, 6))):
        got = job(make, steps, seed, checkpoints=tmp_path, exact_resume=False)
    assert_same_bits(got, unbroken(make))


@pytest.mark.parametrize("make", WITH_COPIES)
def test_copies_follow_the_checkpoint_when_the_optimizer_is_another(tmp_path, make):
    first = job(lambda model: optim.Adam(model.parameters(), 0.1), range(3), checkpoints=tmp_path)
    got = job(make, range(3, 6), continue_from=tmp_path, checkpoints=tmp_path / "second")
    model = Net()
    model.load_state_dict({name: torch.tensor(each) for name, each in first.items()})
    assert_close(got, train(model, make(model), range(3, 6)))


def test_what_the_script_sets_stays_the_scripts(tmp_path):
    for scale, steps in ((0.5, range(3)), (1.0, range(3, 4))):
        blockmap.configure(checkpoints=tmp_path, exact_resume=False)
        model = Net()
        optimizer = wrapped(inner := WithNumbers(model), model)
        assert (inner.options.scale, inner.warmup.count) == (1.0, steps.start)
        inner.options.scale = scale
        train(model, optimizer, steps)
        optimizer.close()


def test_a_layer_that_only_a_step_makes_is_refused_at_a_resume(tmp_path):
    resuming = {"checkpoints": tmp_path, "exact_resume": False}
    job(WithLateLayer, range(3), **resuming)
    with pytest.raises(BadInput, match=r"self\.slow.* of WithLateLayer, which is missing"):
        job(WithLateLayer, range(3, 6), **resuming)
    job(WithLateLayer, range(3, 6), **resuming, fresh_optimizers="WithLateLayer")


def gain_a_parameter(model):
    model.unused = nn.Parameter(torch.ones(2), requires_grad=True)
    model.register_forward_hook(lambda _, __, output: output + 0 * model.unused.sum())


def test_a_changed_model_keeps_single_numbers_and_is_refused_for_the_rest(tmp_path):
    def continued(make, **settings):
        first, second = (tmp_path / f"{make.__name__}{n}" for n in range(2))
        if not first.exists():
            job(make, range(3), checkpoints=first)
        folders = {"continue_from": first, "checkpoints": second}
        return job(make, range(3, 6), change=gain_a_parameter, **folders, **settings)

    got = continued(WithNumbers)
    del got["unused"]
    assert_close(got, unbroken(WithNumbers))
    for make in (WithLayer, WithHistory):
        with pytest.raises(BadInput, match=r"not kept by parameter .* 'unused' is new"):
            continued(make)
        continued(make, fresh_optimizers=make.__name__)


def train_with_a_kill(killed_at):
    torch.manual_seed(blockmap.rank())
    model = Net()
    optimizer = wrapped(WithLayer(model), model)
    state = optimizer.resume(step=0)
    while state["step"] < 6:
        if (state["step"], blockmap.rank()) == (killed_at, 1) and once("kill"):
            die()
        train(model, optimizer, [state["step"]], own_batch)
        state["step"] += 1
    return values_of(model)


def test_trainers_with_other_seeds_agree_also_after_a_kill(launcher):
    flags = ["--max-restarts=1", "--checkpoints=saved", "--checkpoint-every=2"]
    for got in launcher.results(train_with_a_kill, 3, flags=flags):
        assert_close(got, unbroken(WithLayer))
