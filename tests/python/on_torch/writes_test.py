"""Every write to a parameter counts, as it does in one process."""

import faulthandler
import io
import multiprocessing
import signal
import socket
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from jobs import assert_close, assert_same_bits
from torch import nn, optim
from torch_cases import plain, seeded, values_of, wrapped

import blockmap
from blockmap._command import executable
from blockmap._job.session import Session
from blockmap._native import map_tensors

SIDE = 130  # A square of it is mapped, over several pages. A vector is copied.


def square(side=SIDE):
    return torch.randn(side, side, dtype=torch.float64) / side


class Layouts(nn.Module):
    """Those that are not contiguous take the path that a GPU's parameters take."""

    def __init__(self):
        super().__init__()
        self.small = nn.Parameter(square(3))
        self.large = nn.Parameter(square())
        self.single = nn.Parameter(square().float())
        self.transposed = nn.Parameter(square().t())
        self.channels_last = nn.Parameter(
            square(6).view(2, 2, 3, 3).clone(memory_format=torch.channels_last)
        )
        self.frozen = nn.Parameter(square(), requires_grad=False)
        self.frozen_transposed = nn.Parameter(square(3).t(), requires_grad=False)
        self.half_sized = nn.Parameter(square(4).half(), requires_grad=False)

    def forward(self):
        return sum(each.double().sin().sum() for each in self.parameters()).square() / 1e3


def replace(p):
    p.data = p.data * 0.5


def replace_by_its_transpose(p):
    p.data = p.data.transpose(-1, -2)


def through_numpy(p):
    p.detach().numpy()[-1, -1] = 0.25


def in_place(p):
    with torch.no_grad():
        p[0].add_(0.125)


WRITES = {
    "data": lambda p: p.data.clamp_(-0.004, 0.1),
    "view": lambda p: p.detach()[1:, 0].mul_(0.5),
    "copy": lambda p: p.data.copy_(p.data.flip(0)),
    **{f.__name__: f for f in (replace, replace_by_its_transpose, through_numpy, in_place)},
}


def train(model, optimizer, write):
    """It writes before the first step, between backward and step, and after the last step."""
    write()
    for step in range(3):
        optimizer.zero_grad()
        model().backward()
        if step == 1:
            write()
        optimizer.step()
    write()
    return values_of(model)


def sgd(wrap, model):
    return wrap(optim.SGD(model.parameters(), 0.01, 0.5), model)


def train_with(wrap, *names):
    model = seeded(Layouts)
    optimizer = sgd(wrap, model)
    for name in names:
        train(model, optimizer, lambda name=name: [WRITES[name](p) for p in model.parameters()])
    if wrap is wrapped:
        optimizer.close()
    return values_of(model)


def assert_near(got, want):
    """One parameter is float32, and all take part in each gradient."""
    for name, wanted in want.items():
        np.testing.assert_allclose(got[name], wanted, 1e-5, 1e-7, equal_nan=False, err_msg=name)


def exported(folder):
    path = folder / "weights.safetensors"
    subprocess.run([executable(), "export", folder / "saved", "--out", path], check=True)
    return {
        k: data.view(dtype).reshape(shape) for k, (dtype, shape, data) in map_tensors(path).items()
    }


@pytest.mark.parametrize("name", WRITES)
def test_a_write_counts_and_reaches_the_last_checkpoint(name, tmp_path):
    blockmap.configure(pservers=2, min_block_size=16, checkpoints=tmp_path / "saved")
    got = train_with(wrapped, name)
    assert_near(got, train_with(plain, name))
    assert_same_bits(exported(tmp_path), got)


def train_with_all():
    return train_with(wrapped, *WRITES)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_writes_of_two_trainers_count(launcher, transport):
    first, second = launcher.results(train_with_all, pservers=2, flags=[f"--transport={transport}"])
    assert_near(first, train_with(plain, *WRITES))
    assert_same_bits(second, first)


def test_writes_of_a_lone_async_trainer_count():
    blockmap.configure(pservers=2, min_block_size=16, mode="async")
    assert_near(train_with_all(), train_with(plain, *WRITES))


def views_from_before_wrapping(wrap):
    model = Layouts()
    source, flat = square().numpy(), square(4)
    model.from_numpy = nn.Parameter(torch.from_numpy(source))
    model.first, model.second = nn.Parameter(flat[:2]), nn.Parameter(flat[2:])
    views = [model.large.data[0], model.small.detach().numpy(), model.frozen.data, source, flat]
    optimizer = sgd(wrap, model)

    def write():
        for view in views:
            view[...] *= 0.5

    return train(model, optimizer, write)


def memory_that_the_script_gives_and_keeps(wrap):
    model = Layouts()
    optimizer = wrap(optim.SGD([model.large], 0.01), model)
    earlier, model.large.data = model.large.data, (given := square())
    model.frozen.data = model.large.data
    values = train(model, optimizer, lambda: given.mul_(0.5))
    return {**values, "earlier": earlier.numpy().copy()}


def a_view_that_outlives_the_job(wrap):
    model = Layouts()
    optimizer = sgd(wrap, model)
    view = model.large.data[3]
    train(model, optimizer, lambda: view.mul_(0.5))
    if wrap is wrapped:
        optimizer.close()
    view.zero_()
    return values_of(model)


def system_calls(wrap):
    model = Layouts()
    optimizer = sgd(wrap, model)

    def write():
        sender, receiver = socket.socketpair()
        with sender, receiver:
            for p in (model.large, model.small):
                sender.sendall(np.full(3, 0.01).tobytes())
                receiver.recv_into(p.detach().numpy()[-1], 24, socket.MSG_WAITALL)

    return train(model, optimizer, write)


@pytest.mark.parametrize(
    "script",
    [
        views_from_before_wrapping,
        memory_that_the_script_gives_and_keeps,
        a_view_that_outlives_the_job,
        system_calls,
    ],
)
def test_whoever_shares_its_memory_can_write_it(script):
    assert_near(seeded(script, wrapped), seeded(script, plain))


def test_a_parameter_is_the_clients_memory_whenever_nothing_else_shares_it():
    model = Layouts()
    kept = model.state_dict()
    optimizer = sgd(wrapped, model)
    del kept
    replace(model.single)
    optimizer.step()
    client = Session.current.client
    for name in ("large", "single"):
        assert getattr(model, name).data_ptr() == client.parameter(client.find(name)).ctypes.data


def test_two_trained_parameters_cannot_be_tied_later():
    model = Layouts()
    optimizer = sgd(wrapped, model)
    model.transposed.data = model.large.data
    with pytest.raises(blockmap.BadInput, match="'transposed' now shares its memory with 'large'"):
        optimizer.step()


def handlers_of_faults():
    def is_caught():
        with Path("/proc/self/status").open() as status:
            caught = next(line for line in status if line.startswith("SigCgt"))
        return bool(int(caught.split()[1], 16) >> (signal.SIGSEGV - 1) & 1)

    model = Layouts()
    optimizer, seen = sgd(wrapped, model), []
    train(model, optimizer, lambda: seen.append(is_caught()))
    faulthandler.enable()
    model.large.data.zero_()
    return seen


def test_no_signal_handler_is_involved(launcher):
    assert launcher.results(handlers_of_faults, trainers=1) == [[False] * 3]


def test_another_threads_writes_take_back_no_step_and_all_reach_a_frozen_parameter():
    blockmap.configure(pservers=2)
    model = nn.ParameterDict({name: torch.zeros(1024, 1024) for name in ("trained", "frozen")})
    model.frozen.requires_grad_(False)
    optimizer = wrapped(optim.SGD(model.parameters(), 1), model)
    trained, frozen = model.trained.detach().numpy(), model.frozen.detach().numpy()
    is_over, rounds = threading.Event(), []

    def write():
        while not is_over.wait(0.0002):
            trained[:, 0] = 7
            frozen[:, 0] += 1
            rounds.append(None)

    (writer := threading.Thread(target=write)).start()
    try:
        for _ in range(10):
            model.trained.grad = torch.ones(1024, 1024)
            optimizer.step()
    finally:
        is_over.set()
        writer.join()
    optimizer.close()
    assert np.unique(trained[:, 1:]).tolist() == [-10]
    assert np.unique(frozen[:, 0]).tolist() == [len(rounds)]


def test_a_forked_process_has_the_values_of_its_fork_and_its_writes_are_its_own():
    model, alone = seeded(Layouts), seeded(Layouts)
    optimizer, before = sgd(wrapped, model), values_of(alone)
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def look_later():
        model.frozen.detach().numpy()[...] = 9
        theirs.recv()
        theirs.send(model.large.detach().numpy())

    (child := context.Process(target=look_later, daemon=True)).start()
    got = train(model, optimizer, lambda: None)
    ours.send(None)
    np.testing.assert_array_equal(ours.recv(), before["large"])
    child.join()
    assert_near(got, train(alone, sgd(plain, alone), lambda: None))


def test_an_interruption_after_a_step_does_not_pass_old_values_off_as_a_write(monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    model, alone = seeded(Layouts), seeded(Layouts)
    optimizer = sgd(wrapped, model)
    model().backward()
    with monkeypatch.context() as patch:
        patch.setattr(Session.current, "note_new_values", interrupt)
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
    optimizer.close()
    alone().backward()
    sgd(plain, alone).step()
    assert_near(values_of(model), values_of(alone))


def write_asynchronously(moment):
    blockmap.configure(mode="async")
    model = seeded(Layouts)
    optimizer, best = sgd(wrapped, model), io.BytesIO()
    torch.save(model.state_dict(), best)
    train(model, optimizer, lambda: model.large.data.clamp_(-1e9, 1e9))
    if moment == "after a barrier":
        blockmap.barrier()
    best.seek(0)
    model.load_state_dict(torch.load(best))
    optimizer.close()
    return values_of(model)


def test_async_trainers_write_together_after_a_barrier(launcher):
    for values in launcher.results(write_asynchronously, "after a barrier"):
        assert_close(values, values_of(seeded(Layouts)))


def test_an_async_write_that_could_undo_anothers_step_is_refused(launcher):
    job = launcher.run(write_asynchronously, "after a step")
    assert job.returncode != 0
    assert "would undo other trainers' steps" in job.stderr


def write_on_one_async_trainer():
    blockmap.configure(mode="async")
    model = seeded(Layouts)
    optimizer = sgd(wrapped, model)
    if blockmap.rank() == 0:
        model.large.data[0, 0] = 1
    train(model, optimizer, lambda: None)


def test_a_lone_async_write_does_not_wait_to_replace_what_the_others_have_trained(launcher):
    assert "would undo other trainers' steps" in launcher.run(write_on_one_async_trainer).stderr


@pytest.mark.parametrize(
    ("name", "place", "value", "complaint"),
    [
        ("large", 0, np.nan, "wrote a NaN to 'large' after step 3"),
        ("frozen_transposed", 0, np.nan, "wrote a NaN to 'frozen_transposed'"),
        ("small", 0, np.inf, "made 'small' infinite after step 3"),
        ("small", ..., -np.inf, "made 'small' infinite after step 3"),
    ],
)
def test_a_write_that_is_not_finite_is_refused_and_not_saved(
    name, place, value, complaint, tmp_path
):
    blockmap.configure(checkpoints=tmp_path / "saved")
    model = Layouts()
    optimizer = sgd(wrapped, model)
    good = train(model, optimizer, lambda: None)
    getattr(model, name).data[place] = value
    with pytest.raises(blockmap.BadInput, match=complaint):
        optimizer.close()
    assert_same_bits(exported(tmp_path), good)


def test_optimizer_state_that_is_not_finite_is_not_loaded():
    model = Layouts()
    optimizer = sgd(wrapped, model)
    state = optimizer.state_dict()
    state["state"][0] = {"momentum_buffer": torch.full_like(model.small, np.nan)}
    with pytest.raises(blockmap.BadInput, match="a NaN to 'small@momentum_buffer'"):
        optimizer.load_state_dict(state)


def test_infinities_that_the_model_holds_on_purpose_train_on():
    def script(wrap):
        model = nn.ParameterDict({"transitions": square(4), "costs": square(4)})
        model.register_buffer("mask", torch.full((4, 4), -torch.inf).triu(1))
        model.transitions.data[0, 1] = -torch.inf
        optimizer = wrap(optim.AdamW(model.parameters(), 0.1), model)
        model.costs.data[3, 0] = torch.inf
        for step in range(3):
            optimizer.zero_grad()
            (model.transitions - model.costs + model.mask).logsumexp(1).sum().backward()
            optimizer.step()
            model.transitions.data[step + 1, 1] = -torch.inf
            model.costs.data.mul_(0.5)
        if wrap is wrapped:
            optimizer.close()
        return values_of(model)

    assert_close(seeded(script, wrapped), seeded(script, plain))


@pytest.mark.parametrize("rows", [4, None])
def test_a_table_on_the_pservers_that_overflows_ends_the_job(rows):
    table = blockmap.torch.Embedding(rows, 2)
    optimizer = wrapped(optim.SGD(table.parameters(), 1e30), table)
    (table(torch.tensor([3])).sum() * 1e30).backward()
    with pytest.raises(blockmap.JobFailed, match="made 'weight' NaN or infinite in step 1"):
        optimizer.step()
