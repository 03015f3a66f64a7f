"""A model on each device, against plain PyTorch on that device.

"staged" is the CPU, with parameters and gradients sent down the path that a GPU's take.
"""

import collections
import contextlib
import functools
from unittest import mock

import pytest
import torch
from jobs import Launcher, assert_close, assert_same_bits
from torch import nn
from torch_cases import CUDA, needs_gpu, values_of

import blockmap
from blockmap.torch import DistributedOptimizer, _random, _staging

ROWS, WIDTH, BATCH, STEPS, MAX_NORM = 50, 8, 12, 6, 0.05

CASES = {
    "dense": {"kind": "dense", "optimizer": "AdamW"},
    "sparse gradients": {"kind": "sparse"},
    "tables": {"kind": "tables"},
    "bags": {"kind": "bags"},
    "collection": {"kind": "collection"},
    "prefetch": {"kind": "collection", "prefetches": True},
    "clipping by the script": {"kind": "dense", "clips": "script"},
    "clipping a table": {"kind": "bags", "clips": "script"},
    "clipping by pservers": {"kind": "dense", "clips": "pservers"},
    "optimizer on the trainers": {"kind": "dense", "optimizer": "OwnOptimizer"},
    "writes": {"kind": "dense", "writes": True},
    "moved after wrapping": {"kind": "collection", "moves_at": 0},
    "moved between steps": {"kind": "bags", "moves_at": 2},
}


class OwnOptimizer(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for each in group["params"]:
                if each.grad is not None:
                    each.sub_(each.grad.tanh(), alpha=group["lr"])


class Model(nn.Module):
    def __init__(self, kind, is_plain, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.frozen = nn.Linear(2 * WIDTH, 16).requires_grad_(False)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Tanh(), nn.Linear(16, 1))
        source = nn if is_plain or kind in ("dense", "sparse") else blockmap.torch
        module = source.EmbeddingBag if kind in ("bags", "collection") else source.Embedding
        options = {"freeze": False, "sparse": kind == "sparse"}
        tables = {k: module.from_pretrained(torch.randn(ROWS, WIDTH), **options) for k in "ab"}
        if kind == "collection" and not is_plain:
            self.all = blockmap.torch.EmbeddingBagCollection(tables)
        else:
            self.all = nn.ModuleDict({"tables": nn.ModuleDict(tables)})

    def forward(self, batch):
        if isinstance(self.all, nn.ModuleDict):
            rows = [table(batch[name]) for name, table in self.all.tables.items()]
            pooled = torch.cat([each.mean(1) if each.dim() == 3 else each for each in rows], 1)
        else:
            pooled = self.all(batch)
        return (self.head(self.frozen(pooled)).squeeze(1) - batch["target"]).square().mean()


def batch_of(step, device, part=slice(None)):
    drawn = {"generator": torch.Generator().manual_seed(step), "device": "cpu"}
    batch = {name: torch.randint(ROWS, (BATCH, 3), **drawn) for name in "ab"}
    batch["target"] = torch.randn(BATCH, **drawn)
    return {name: each[part].to(device) for name, each in batch.items()}


@contextlib.contextmanager
def place_for(device):
    """Gives the device as PyTorch knows it."""
    if device != "staged":
        yield device
        return
    with mock.patch.object(_staging, "is_on_host", lambda _: False):
        yield "cpu"


def write_unseen(model, step):
    """Through `data`, which no version counter notices. Step 3 undoes step 2's first write."""
    if step in (2, 3):
        model.frozen.weight.data.neg_()
        model.head[2].weight.data.mul_(0.5)
    model.head[2].bias.grad.data.mul_(3)


def train(place, is_plain, kind, optimizer="SGD", clips=None, moves_at=None, **options):
    model = Model(kind, is_plain).to(place if moves_at is None else "cpu")
    make = OwnOptimizer if optimizer == "OwnOptimizer" else getattr(torch.optim, optimizer)
    optimizer, part = make(model.parameters(), lr=0.05), slice(None)
    if not is_plain:
        limit = MAX_NORM if clips == "pservers" else None
        optimizer = DistributedOptimizer(optimizer, model, max_grad_norm=limit)
        part = slice(blockmap.rank(), None, blockmap.trainers())
    places = ["cpu" if step < (moves_at or 0) else place for step in range(STEPS)]
    batches = [batch_of(step, each, part) for step, each in enumerate(places)]
    if options.get("prefetches") and not is_plain:
        batches = blockmap.torch.prefetch(batches)
    for step, batch in enumerate(batches):
        if step == moves_at:
            model.to(place)
        optimizer.zero_grad(set_to_none=step % 2 == 1)
        model(batch).backward()
        if clips == "script" or (clips and is_plain):
            assert nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM) > MAX_NORM
        if options.get("writes"):
            write_unseen(model, step)
        optimizer.step()
    assert model.head[2].weight.device.type == place
    values = values_of(model)
    if not is_plain:
        optimizer.close()
    return values


def train_all(device):
    blockmap.configure(min_block_size=8)
    with place_for(device) as place:
        return {name: train(place, False, **case) for name, case in CASES.items()}


@functools.cache
def plainly(device, name):
    with place_for(device) as place:
        return train(place, True, **CASES[name])


@pytest.fixture(scope="module", params=["cpu", "staged", CUDA])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def two_trainers(device, tmp_path_factory):
    return Launcher(tmp_path_factory.mktemp("jobs")).results(train_all, device, pservers=2)


@pytest.mark.parametrize("name", CASES)
def test_one_trainer_equals_a_plain_run(device, name):
    with place_for(device) as place:
        assert_close(train(place, False, **CASES[name]), plainly(device, name))


@pytest.mark.parametrize("name", CASES)
def test_two_trainers_equal_a_plain_run(device, two_trainers, name):
    assert_close(two_trainers[0][name], plainly(device, name))
    assert_same_bits(two_trainers[1][name], two_trainers[0][name])


def test_prefetching_changes_no_bit(two_trainers):
    assert_same_bits(two_trainers[0]["prefetch"], two_trainers[0]["collection"])


@needs_gpu
def test_trainers_and_pservers_may_share_a_gpu(launcher):
    results = launcher.results(train_all, "cuda", pservers=2, flags=["--device=cuda"])[0]
    for name in CASES:
        assert_close(results[name], plainly("cuda", name))


def train_with_dropout(place, last_step, checkpoints=None, default_device="cpu"):
    """Without `checkpoints` it is plain PyTorch."""
    model = Model("collection", checkpoints is None, dropout=0.5).to(place)
    optimizer, state = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), {"step": 0}
    with torch.device(default_device):
        if checkpoints is not None:
            blockmap.configure(checkpoints=checkpoints)
            optimizer = DistributedOptimizer(optimizer, model)
            state = optimizer.resume(step=0)
        steps = range(state["step"], last_step)
        for step in steps:
            optimizer.zero_grad()
            model(batch_of(step, place)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            state["step"] += 1
        values = values_of(model)
        if checkpoints is not None:
            optimizer.close()
    return values, len(steps)


@pytest.mark.parametrize("sets_default_device", [False, True])
def test_a_resumed_job_draws_the_dropout_of_a_plain_run(device, sets_default_device, tmp_path):
    with place_for(device) as place:
        # Without a GPU, "meta" shows up any tensor of ours that follows the default.
        default = "cpu" if not sets_default_device else "cuda" if place == "cuda" else "meta"
        train_with_dropout(place, 2, tmp_path, default)
        resumed, steps = train_with_dropout(place, STEPS, tmp_path, default)
        assert steps == STEPS - 2
        assert_close(resumed, train_with_dropout(place, STEPS)[0])


def test_a_tables_gradient_stays_on_the_host_whatever_the_default_device():
    def clipped_on_the_trainer(default_device):
        model = Model("bags", False)
        with torch.device(default_device):
            own = OwnOptimizer(model.parameters(), 0.05)
            optimizer = DistributedOptimizer(own, model, max_grad_norm=MAX_NORM)
            model(batch_of(0, "cpu")).backward()
            optimizer.step()
            values = values_of(model)
            optimizer.close()
        return values

    assert_same_bits(clipped_on_the_trainer("meta"), clipped_on_the_trainer("cpu"))


def count_copies_of_a_step(device):
    """The elements that the third step moves, and how often it reads a weight back to compare."""
    with place_for(device) as place:
        model = Model("dense", True).to(place)
        optimizer = DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
        counts, upload, download = collections.Counter(), _staging.upload, _staging.download
        kind = blockmap.torch._parameter.Parameter
        values = kind.values

        def counting(name, function, size):
            return lambda *given: counts.update({name: size(given[0])}) or function(*given)

        with (
            mock.patch.object(_staging, "upload", counting("up", upload, torch.numel)),
            mock.patch.object(
                _staging, "download", counting("down", download, lambda t: sum(map(torch.numel, t)))
            ),
            mock.patch.object(kind, "values", counting("compared", values, lambda _: 1)),
        ):
            for step in range(3):
                counts.clear()
                optimizer.zero_grad()
                model(batch_of(step, place)).backward()
                optimizer.step()
    return dict(counts)


@pytest.mark.parametrize("copied", ["staged", CUDA])
def test_a_step_copies_each_gradient_and_weight_once_and_no_frozen_one(copied, launcher):
    trained = sum(each.numel() for each in Model("dense", True).parameters() if each.requires_grad)
    assert launcher.results(count_copies_of_a_step, copied) == 2 * [
        {"up": trained, "down": trained}
    ]


def test_a_weight_that_only_another_trainer_trains_is_kept_up_to_date(launcher):
    first, second = launcher.results(thaw_on_trainer_one)
    assert_same_bits(first, second)
    assert (first["frozen.weight"] != values_of(Model("dense", True))["frozen.weight"]).any()


def thaw_on_trainer_one():
    with place_for("staged") as place:
        model = Model("dense", True)
        optimizer = DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
        for step in range(4):
            model.frozen.requires_grad_(step >= 2 and blockmap.rank() == 1)
            optimizer.zero_grad()
            model(batch_of(step, place)).backward()
            optimizer.step()
        return values_of(model)


def test_the_generators_of_the_models_gpus_are_restored_to_the_gpus_that_it_has_then():
    states, devices = {0: "current", 1: "unused", 2: "model's", 3: "unused"}, [2]
    generator = _random.generator(lambda: [torch.device("cuda", each) for each in devices])
    with mock.patch.multiple(
        torch.cuda,
        init=lambda: None,
        is_available=lambda: True,
        is_initialized=lambda: True,
        current_device=lambda: 0,
        get_rng_state=states.get,
        set_rng_state=lambda state, gpu: states.update({gpu: state}),
    ):
        saved = generator.get_state()
        states.update({0: "lost", 2: "lost"})
        devices[:] = [3]
        generator.set_state(saved)
    assert states == {0: "current", 1: "unused", 2: "lost", 3: "model's"}
