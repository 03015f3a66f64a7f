"""A job goes on with the state in the layers and other objects that its optimizer holds."""

import argparse
import collections
import copy
import dataclasses
import enum

import pytest
import torch
from jobs import assert_close, assert_same_bits, die, once
from torch import nn, optim
from torch_cases import loss_of, own_batch, seeded, train, values_of, wrapped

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


class Phase(enum.Enum):
    EARLY = 0.5
    LATE = 1.0


@dataclasses.dataclass(frozen=True)
class Stage:
    scale: float


FIRST_STAGE = Stage(0.2)


class WithSwaps(WithNumbers):
    def __init__(self, model):
        super().__init__(model)
        self.phase, self.stage = Phase.EARLY, FIRST_STAGE

    def factor(self):
        if self.warmup.count == 2:
            self.phase, self.stage = Phase.LATE, Stage(self.stage.scale * 2)
        assert (Phase.EARLY.value, FIRST_STAGE.scale) == (0.5, 0.2)
        return self.phase.value * self.stage.scale


class WithSharedTensors(WithNumbers):
    """Its tensors begin as one, and as views of the weights."""

    def __init__(self, model):
        super().__init__(model)
        self.moments = Average(model)
        self.moments.first = self.moments.second = torch.zeros(())

    def factor(self):
        it = self.moments
        it.first, it.second = it.first + 0.01, it.second + it.views[0].abs().mean() / 20
        it.views = [each.detach().clone() for each in self.param_groups[0]["params"]]
        return it.first / it.second


class WithSnapshots(WithLayer):
    """It replaces its layer, as SVRG does."""

    def __init__(self, model):
        Pulled.__init__(self, model)
        self.slow, self.count = copy.deepcopy(model), 0

    def step(self):
        self.count += 1
        if self.count % 2 == 0:
            self.slow = copy.deepcopy(self.model)
        super().step()


class WithOwnLayer(WithNumbers):
    def __init__(self, model):
        super().__init__(model)
        self.norm = nn.BatchNorm1d(1)

    def factor(self):
        self.norm(torch.tensor([[1.0], [2.0]]))
        return self.norm.running_mean.item()


class WithLateCounter(WithNumbers):
    def factor(self):
        late = vars(self).setdefault("late", Counter())
        late.count += 1
        return late.count / 6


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


@pytest.mark.parametrize(
    "make",
    [
        *WITH_COPIES,
        WithNumbers,
        WithHistory,
        WithSwaps,
        WithSharedTensors,
        WithSnapshots,
        WithOwnLayer,
    ],
)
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


@pytest.mark.parametrize("make", [WithLayer, WithOwnLayer, WithHistory])
def test_it_goes_on_with_new_data(tmp_path, make):
    job(make, range(3), checkpoints=tmp_path / "a")
    got = job(make, range(3, 6), 1, continue_from=tmp_path / "a", checkpoints=tmp_path / "b")
    assert_same_bits(got, unbroken(make))


class HoldingTheScripts(optim.SGD):
    def __init__(self, model, day):
        super().__init__(model.parameters(), 0.1)
        self.options = argparse.Namespace(log={"day": day, "steps": 0, "closures": 0})
        self.second, self.teacher = nn.BatchNorm1d(2), nn.Linear(1, 1)
        self.second.running_mean.fill_(day)
        nn.init.constant_(self.teacher.weight, day)

    def step(self, closure):
        self.options.log["steps"] += 1
        return super().step(closure)


def seen_by_the_script(day, **settings):
    blockmap.configure(**settings)
    model = Net()
    optimizer = wrapped(inner := HoldingTheScripts(model, day), model)
    log, mean = inner.options.log, inner.second.running_mean
    seen = log | {"second": mean[0].item(), "teacher": inner.teacher.weight.item()}

    def closure():
        log["closures"] += 1
        (loss := loss_of(model, *own_batch(0))).backward()
        return loss

    log["day"] += 10
    mean.add_(10)
    optimizer.step(closure)
    optimizer.close()
    return seen


def test_what_the_script_sets_stays_the_scripts(tmp_path):
    seen_by_the_script(1, checkpoints=tmp_path / "a")
    want = {"day": 2, "steps": 1, "closures": 0, "second": 2, "teacher": 2}
    assert seen_by_the_script(2, continue_from=tmp_path / "a", checkpoints=tmp_path / "b") == want
    resumed = seen_by_the_script(2, checkpoints=tmp_path / "a", exact_resume=False)
    assert resumed == want | {"second": 11}


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("make", [WithLateLayer, WithLateCounter])
def test_state_in_what_only_a_step_makes_is_refused_at_a_resume(tmp_path, make, steps):
    resuming = {"checkpoints": tmp_path, "exact_resume": False}
    job(make, range(steps), **resuming)
    with pytest.raises(BadInput, match=r"keeps in self\.(slow|late).* a step has made that"):
        job(make, range(steps, 6), **resuming)
    job(make, range(steps, 6), **resuming, fresh_optimizers=make.__name__)


def test_a_layer_of_another_shape_is_refused(tmp_path):
    def make_with(width):
        def make(model):
            optimizer = WithNumbers(model)
            optimizer.layer = nn.Linear(1, width)
            optimizer.factor = lambda: optimizer.layer.weight.data.add_(1).mean()
            return optimizer

        return make

    job(make_with(1), range(1), checkpoints=tmp_path / "a")
    with pytest.raises(BadInput, match=r"self\.layer.* has another form now"):
        job(make_with(2), range(1), continue_from=tmp_path / "a", checkpoints=tmp_path / "b")


def test_a_norm_of_its_own_is_not_taken_for_a_copy_of_the_models(tmp_path):
    def make(model):
        optimizer = WithNumbers(model)
        optimizer.norm = nn.LayerNorm(4)
        return optimizer

    job(lambda model: optim.Adam(model.parameters(), 0.1), range(3), checkpoints=tmp_path / "a")
    with pytest.raises(BadInput, match="its 'norm' may be a copy"):
        job(make, range(1), continue_from=tmp_path / "a", checkpoints=tmp_path / "b")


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


def train_with_a_kill():
    torch.manual_seed(blockmap.rank())
    model = Net()
    optimizer = wrapped(WithLayer(model), model)
    state = optimizer.resume(step=0)
    while state["step"] < 6:
        optimizer.zero_grad()
        loss = loss_of(model, *own_batch(state["step"]))
        if (state["step"], blockmap.rank()) == (3, 1) and once("kill"):
            die()
        loss.backward()
        optimizer.step()
        state["step"] += 1
    return values_of(model)


def test_trainers_with_other_seeds_agree_also_when_one_is_replaced(launcher):
    done = launcher.run(train_with_a_kill, flags=["--max-restarts=1"])
    assert done.returncode == 0, done.stderr
    assert "trainer 1 was killed by SIGKILL; starting it again" in done.stderr
    assert "cannot be started again alone" not in done.stderr
    for got in done.results:
        assert_close(got, unbroken(WithLayer))
