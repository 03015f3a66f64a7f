"""An optimizer may keep objects in its `state`, as GaLore and Shampoo do."""

import collections
import enum
import random

import pytest
import torch
from jobs import assert_same_bits
from torch import optim
from torch_cases import Net, seeded, train, wrapped

import blockmap
from blockmap import BadInput
from blockmap.torch._state_objects import StateObjects


class Side(enum.Enum):
    UP = 1
    DOWN = -1


class Scaler:
    def __init__(self, tensor):
        self.shape, self.dtype, self.side = tensor.shape, tensor.dtype, Side.DOWN
        self.total, self.recent = torch.ones(tensor.numel()), collections.deque(maxlen=2)

    def scaled(self, gradient):
        self.recent.append(gradient.clone())
        self.total += gradient.abs().view(self.shape.numel()).to(self.dtype)
        return self.side.value * sum(self.recent) / self.total.view(self.shape)


class Special:
    def __del__(self):
        pass


class Scaling(optim.Optimizer):
    def __init__(self, parameters, make=Scaler):
        super().__init__(parameters, {})
        self.make = make

    def step(self):
        for each in self.param_groups[0]["params"]:
            if "scaler" not in self.state[each]:
                self.state[each]["scaler"] = self.make(each)
            each.data += 0.1 * self.state[each]["scaler"].scaled(each.grad)


class WithStateDict(Scaling):
    def state_dict(self):
        return super().state_dict() | {"version": 1}


def job(make, steps, **settings):
    blockmap.configure(**settings)
    model = seeded(Net)
    optimizer = wrapped(make(model.parameters()), model)
    values = train(model, optimizer, steps)
    optimizer.close()
    return values


@pytest.mark.parametrize("make", [Scaling, WithStateDict])
def test_they_survive_two_resumes(tmp_path, make):
    for steps in (range(3), range(3, 4), range(4, 6)):
        got = job(make, steps, checkpoints=tmp_path, exact_resume=False)
    model = seeded(Net)
    assert_same_bits(got, train(model, make(model.parameters())))


@pytest.mark.parametrize("part", ["parameter", "view", "counts", "generator", "shared", "special"])
def test_what_a_copy_would_spoil_is_refused_by_name(tmp_path, part):
    shared = Scaler(torch.ones(1))

    def make(tensor):
        scaler = Scaler(tensor)
        scaler.part = {
            "parameter": tensor,
            "view": tensor.detach().view(-1),
            "counts": collections.defaultdict(int),
            "generator": random.Random(0),
            "shared": shared,
            "special": Special(),
        }[part]
        return scaler

    with pytest.raises(
        BadInput, match=r"'scaler'.* is a (Scaler|Random|Special), which a checkpoint"
    ):
        job(lambda parameters: Scaling(parameters, make), range(2), checkpoints=tmp_path)


@pytest.mark.parametrize(
    "name", ["subprocess:Popen", f"{__name__}:random.Random", "gone:Scaler", f"{__name__}:Special"]
)
def test_a_checkpoint_cannot_name_another_packages_class(name):
    objects = StateObjects(Scaling(Net().parameters()))
    with pytest.raises(BadInput, match="which its package lacks"):
        objects.rebuilt({"blockmap.kind": name, "content": {}})
