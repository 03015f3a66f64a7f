"""A job that loses a process, or is resized, ends with the bits of one that is left alone."""

import contextlib
import random
import subprocess

import numpy as np
import pytest
import torch
from jobs import Launcher, assert_same_bits, die, kill_pserver, once
from resumable_loops import BATCHES, EPOCHS, Samples, Training, drawn_batch
from torch import nn
from torch.utils.data import DataLoader
from torch_cases import loss_of, seeded, values_of, wrapped

import blockmap
from blockmap._command import executable

RESTARTS = "--max-restarts=9"
SAVES = ("--checkpoints=saved", "--checkpoint-every=4", "--resume")


RESIZES = []


def resize(pservers):
    RESIZES.append(subprocess.Popen([executable(), "resize", "log", f"--pservers={pservers}"]))


def give_resizes_time():
    """One ends only with a step, so the loop cannot just wait for it."""
    for each in RESIZES:
        with contextlib.suppress(subprocess.TimeoutExpired):
            assert each.wait(2) == 0


ACTIONS = {"die": die, "kill pserver": kill_pserver, "resize": resize}


def train(events):
    """`events` has an action for some places: a rank, the steps before the batch, and a word."""

    def come_to(place):
        if (action := events.get(key := (blockmap.rank(), step, place))) and once(key):
            ACTIONS[action[0]](*action[1:])

    blockmap.configure(min_block_size=1024)
    job = Training(wide=600)
    model, optimizer = job.model, job.optimizer
    torch.manual_seed(blockmap.rank())
    loader = DataLoader(Samples(), 4, shuffle=True)
    state = job.resume(epoch=0, loader=loader, total=0.0)
    blockmap.barrier()
    first_step = optimizer.steps
    while state["epoch"] < EPOCHS:
        for index, (ids, target) in enumerate(loader):
            step = state["epoch"] * BATCHES + index
            come_to("batch")
            give_resizes_time()
            optimizer.zero_grad()
            loss = loss_of(model, ids, target)
            loss.backward()
            nn.utils.clip_grad_norm_(model.layers.parameters(), 1.0)
            come_to("gradient")
            optimizer.step()
            come_to("update")
            job.scheduler.step()
            state["total"] += loss.item()
        job.evaluate()
        # So the weights depend on every loss that any trainer has seen.
        state["total"] = blockmap.all_reduce(state["total"], "mean")
        optimizer.param_groups[0]["lr"] /= 1 + state["total"] / 100
        state["epoch"] += 1
    values = values_of(model) | {"total": np.array(state["total"])}
    return values, first_step, len(optimizer.plan.block_map.pservers)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return [each[0] for each in Launcher(tmp_path_factory.mktemp("unbroken")).results(train, {})]


def left_alone(launcher, loop):
    """Launched too, since PyTorch's last bits depend on its number of threads."""
    return [each[0] for each in launcher.results(loop, None, trainers=1)]


def assert_ends_as(want, job):
    assert job.returncode == 0, job.stdout + job.stderr
    for (got, *_), wanted in zip(job.results, want, strict=True):
        assert_same_bits(got, wanted)


def test_pservers_with_replicas_are_killed_and_no_trainer_starts_again(launcher, unbroken):
    events = {(0, 3, "gradient"): ("kill pserver", 0)}
    job = launcher.run(train, events, pservers=3, flags=["--replicas=2"])
    assert_ends_as(unbroken, job)
    assert [each[1] for each in job.results] == [0, 0]


@pytest.mark.parametrize(
    ("events", "flags", "first_steps"),
    [
        ([(1, 7, "gradient")], (), [0, 7]),
        # From the update to the next pass, the new process goes through the last step again.
        ([(0, 3, "update"), (0, 4, "gradient")], SAVES, [4, 0]),
        ([(1, 5, "batch"), (1, 14, "update")], SAVES, [0, 14]),
    ],
)
def test_a_trainer_is_replaced_alone(launcher, unbroken, events, flags, first_steps):
    job = launcher.run(train, dict.fromkeys(events, ("die",)), pservers=2, flags=[RESTARTS, *flags])
    assert_ends_as(unbroken, job)
    assert [each[1] for each in job.results] == first_steps


class Halves(nn.Module):
    """Its results are views, and the graph of the last one outlives the step."""

    def __init__(self):
        super().__init__()
        self.hidden, self.out, self.unused = nn.Linear(4, 6), nn.Linear(6, 2), nn.Linear(6, 1)

    def forward(self, values):
        hidden = self.hidden(values).tanh()
        return *self.out(hidden).chunk(2, -1), self.unused(hidden.exp())


def train_halves(is_killed, prepare=lambda _: None):
    random.seed(0)
    model = seeded(Halves)
    prepare(model)
    optimizer = wrapped(torch.optim.SGD(model.parameters(), 0.05), model)
    state = optimizer.resume(step=0)
    first_step = optimizer.steps
    while state["step"] < 10:
        optimizer.zero_grad()
        results = model(torch.randn(8, 4) * random.gauss(1, 0.1))
        (results[0] - results[1]).square().mean().backward()
        optimizer.step()
        if is_killed and state["step"] == 6 and once("death"):
            die()
        state["step"] += 1
    return values_of(model), first_step


def test_a_step_is_repeated_whose_results_keep_other_values_alive(launcher):
    job = launcher.run(train_halves, True, trainers=1, flags=[RESTARTS])
    assert_ends_as(left_alone(launcher, train_halves), job)
    assert job.results[0][1] == 6


def change_large_buffer_once(is_killed):
    model = seeded(nn.Linear, 4, 1)
    model.register_buffer("centres", torch.zeros(100_000))
    optimizer = wrapped(torch.optim.SGD(model.parameters(), 0.05), model)
    state = optimizer.resume(step=0)
    first_step = optimizer.steps
    while state["step"] < 8:
        optimizer.zero_grad()
        (model(torch.ones(4)) - model.centres[0]).square().backward()
        if is_killed and (blockmap.rank(), state["step"]) == (0, 4) and once("death"):
            die()
        optimizer.step()
        state["step"] += 1
        if state["step"] == 4:
            model.centres += 1 + blockmap.rank()
    return values_of(model), first_step


def test_a_new_trainer_0_sends_the_large_buffer_that_the_lost_one_had_changed(launcher):
    job = launcher.run(change_large_buffer_once, True, flags=[RESTARTS])
    assert_ends_as([each[0] for each in launcher.results(change_large_buffer_once, False)], job)
    assert [each[1] for each in job.results] == [4, 0]


def test_a_job_grows_and_shrinks(launcher, unbroken):
    events = {(0, 1, "batch"): ("resize", 3), (0, 8, "batch"): ("resize", 1)}
    job = launcher.run(train, events, pservers=2)
    assert_ends_as(unbroken, job)
    assert [each[1:] for each in job.results] == [(0, 1), (0, 1)]


def count_only_epochs(is_killed):
    job = Training()
    state = job.resume(epoch=0)
    while state["epoch"] < EPOCHS:
        for _ in range(BATCHES):
            job.step(*drawn_batch())
        state["epoch"] += 1
        if is_killed and state["epoch"] == 2 and once("death"):
            die()
    return [job.end()]


def scale_loss_by_weights(is_killed):
    job = Training()
    state = job.resume(step=0)
    while state["step"] < EPOCHS * BATCHES:
        job.optimizer.zero_grad()
        norm = job.model.layers[-1].weight.detach().norm()
        (loss_of(job.model, *drawn_batch()) / norm).backward()
        job.optimizer.step()
        state["step"] += 1
        if is_killed and state["step"] == 7 and once("death"):
            die()
    return [job.end()]


def set_rate_after_step(is_killed, measure, prepare=lambda _: None):
    job = Training()
    prepare(job.model)
    state = job.resume(step=0)
    while state["step"] < EPOCHS * BATCHES:
        job.optimizer.zero_grad()
        loss_of(job.model, *drawn_batch()).backward()
        measured = measure(job.model.layers[-1].weight)
        job.optimizer.step()
        if is_killed and state["step"] == 6 and once("death"):
            die()
        job.optimizer.param_groups[0]["lr"] = 0.1 / (
            1 + float(torch.as_tensor(measured[-1]).norm())
        )
        state["step"] += 1
    return [job.end()]


def set_rate_by_gradient(is_killed):
    return set_rate_after_step(is_killed, lambda weight: [nn.utils.clip_grad_norm_(weight, 1.0)])


def set_rate_by_weight(is_killed):
    return set_rate_after_step(is_killed, lambda weight: [weight.detach().norm()])


def set_rate_by_forward_hook(is_killed):
    def keep(_layer, _inputs, rows):
        kept[:] = [rows.detach()]

    kept = []
    return set_rate_after_step(
        is_killed, lambda _: kept, lambda model: model.table.register_forward_hook(keep)
    )


def set_rate_by_number_from_hook(is_killed):
    def add_hook(model):
        model.layers[0].register_forward_hook(
            lambda *given: kept.append(given[2].abs().max().item())
        )

    kept = []
    return set_rate_after_step(is_killed, lambda _: kept, add_hook)


def hook_gradient_before_wrapping(is_killed):
    return train_halves(is_killed, lambda model: model.out.weight.register_hook([].append))


def set_rate_by_gradient_hook(is_killed):
    kept = []
    return set_rate_after_step(
        is_killed, lambda _: kept, lambda model: model.layers[-1].weight.register_hook(kept.append)
    )


@pytest.mark.parametrize(
    ("loop", "reason"),
    [
        (count_only_epochs, "does not tell each step from the one before"),
        (scale_loss_by_weights, "its loss is another when it repeats the last step"),
        (set_rate_by_gradient, "it reads weights or gradients in the last step"),
        (set_rate_by_weight, "it reads weights or gradients in the last step"),
        (set_rate_by_forward_hook, "it keeps values from inside the model"),
        (set_rate_by_number_from_hook, "it reads weights or gradients in the last step"),
        (set_rate_by_gradient_hook, "it reads weights or gradients in the last step"),
        (hook_gradient_before_wrapping, "it reads weights or gradients in the last step"),
    ],
)
def test_another_script_goes_back_to_its_checkpoint_and_says_why(launcher, loop, reason):
    job = launcher.run(loop, True, trainers=1, flags=[RESTARTS, *SAVES])
    assert_ends_as(left_alone(launcher, loop), job)
    assert reason in job.stdout + job.stderr


def draw_targets_for_each_epoch(victim):
    job = Training()
    loader = DataLoader(Samples(), 4)
    state = job.resume(epoch=0, loader=loader)
    for epoch in range(state["epoch"], EPOCHS):
        # Only the last batch depends on it, so no check of the first step would notice.
        shift = np.random.rand()
        for index, (ids, target) in enumerate(loader):
            job.optimizer.zero_grad()
            loss_of(job.model, ids, target + shift * (index == BATCHES - 1)).backward()
            if victim and (epoch, index) == (1, 3) and once("death"):
                die() if victim == "trainer" else kill_pserver(0)
            job.optimizer.step()
        state["epoch"] = epoch + 1
    return [job.end()]


@pytest.mark.parametrize("victim", ["trainer", "pserver"])
def test_what_an_epoch_draws_at_its_top_is_drawn_again(launcher, victim):
    flags = [RESTARTS, "--checkpoints=saved", "--checkpoint-every=7"]
    job = launcher.run(draw_targets_for_each_epoch, victim, trainers=1, flags=flags)
    assert_ends_as(left_alone(launcher, draw_targets_for_each_epoch), job)


def test_replicas_are_refused_in_async_mode(monkeypatch):
    monkeypatch.setenv("PADDLE_PSERVERS_IP_PORT_LIST", "127.0.0.1:1,127.0.0.1:2")
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "1")
    monkeypatch.setenv("PADDLE_TRAINER_ID", "0")
    monkeypatch.setenv("BLOCKMAP_REPLICAS", "2")
    blockmap.configure(mode="async")
    with pytest.raises(blockmap.BadInput, match="--replicas is for sync mode"):
        Training()
