"""Saving, resuming and exporting a live model."""

import signal
import subprocess
import time

import numpy as np
import pytest
import torch
from jobs import assert_close, assert_same_bits, kill_pserver
from torch import nn, optim
from torch_cases import Net, loss_of, own_batch, seeded, train, values_of, wrapped

import blockmap
from blockmap._command import executable
from blockmap.torch import convert_embeddings, load_export


def noisy_net():
    model = Net(sparse=True)
    model.hidden = nn.Sequential(model.hidden, nn.BatchNorm1d(40), nn.Dropout(0.3))
    return model


def resumable(last_step, after_step=lambda _: None):
    """Depends on a table, buffers, a scheduler, the random generator and a state of its own."""
    model = convert_embeddings(seeded(noisy_net))
    optimizer = wrapped(optim.Adagrad(model.parameters(), lr=0.1), model)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    state = optimizer.resume(step=0, losses=[], scheduler=scheduler)
    first = state["step"]
    while state["step"] < last_step:
        optimizer.zero_grad()
        loss = loss_of(model, *own_batch(state["step"]))
        loss.backward()
        optimizer.step()
        blockmap.all_reduce(loss)
        scheduler.step()
        state["step"] += 1
        state["losses"].append(loss.item())
        after_step(optimizer)
    values = values_of(model) | {"losses": np.array(state["losses"])}
    optimizer.close()
    return first, values


def test_a_script_alone_resumes_with_the_same_bits_on_another_layout(tmp_path):
    _, want = resumable(7)
    blockmap.configure(checkpoints=tmp_path)
    resumable(3)
    blockmap.configure(checkpoints=tmp_path, pservers=3, min_block_size=16)
    first, got = resumable(7)
    assert first == 3
    assert_same_bits(got, want)


def has_checkpoint(folder):
    verify = [executable(), "verify", folder]
    return subprocess.run(verify, capture_output=True, check=False).returncode == 0


def killed_once(folder):
    def after_step(optimizer):
        if optimizer.steps == 3:
            optimizer.save_checkpoint()
        if optimizer.steps == 5 and blockmap.rank() == 1 and not (folder / "killed").exists():
            (folder / "killed").touch()
            while not has_checkpoint(folder / "checkpoints"):
                time.sleep(0.01)
            kill_pserver(0)

    return resumable(7, after_step)


def test_a_launched_job_that_is_killed_ends_with_the_same_bits(launcher, tmp_path):
    flags = [f"--checkpoints={tmp_path}/checkpoints", "--max-restarts=1"]
    restarted = launcher.results(killed_once, tmp_path, pservers=2, flags=flags)
    for (first, got), (_, want) in zip(restarted, launcher.results(resumable, 7), strict=True):
        assert first == 3
        assert_same_bits(got, want)


def test_a_periodic_checkpoint_has_the_state_of_its_own_step(tmp_path):
    def fail_late(optimizer):
        if optimizer.steps == 6:
            while not has_checkpoint(tmp_path):
                time.sleep(0.01)
            optimizer._replica.abort("a test")

    _, want = resumable(7)
    blockmap.configure(checkpoints=tmp_path, checkpoint_every=4)
    with pytest.raises(blockmap.BadInput, match="the job is over"):
        resumable(7, fail_late)
    first, got = resumable(7)
    assert first == 4
    assert_same_bits(got, want)


def test_sigterm_saves_a_script_that_runs_alone(tmp_path):
    _, want = resumable(7)
    blockmap.configure(checkpoints=tmp_path)
    with pytest.raises(blockmap.JobFailed, match="has saved step 3"):
        resumable(7, lambda optimizer: optimizer.steps == 2 and signal.raise_signal(signal.SIGTERM))
    with pytest.warns(match="the earlier job has ended"):
        first, got = resumable(7)
    assert first == 3
    assert_same_bits(got, want)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


class Counting(Net):
    def __init__(self):
        super().__init__(sparse=True)
        self.register_buffer("seen", torch.zeros(1))
        self.register_buffer("last", None)
        self.calls = 0

    def forward(self, ids):
        self.seen.resize_(len(self.seen) + 1).fill_(1)
        self.calls += 1
        self.last = ids
        return super().forward(ids)

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


def test_extra_state_and_buffers_that_grow_are_saved(tmp_path):
    blockmap.configure(checkpoints=tmp_path)
    for calls in (0, 2):
        model = Counting()
        optimizer = wrapped(optim.SGD(model.parameters()), nn.ModuleDict({"inner": model}))
        state = optimizer.resume(step=0)
        assert (model.calls, len(model.seen)) == (calls, calls + 1)
        assert (model.last is None) == (calls == 0)
        for step in range(state["step"], calls + 2):
            loss_of(model, *own_batch(step)).backward()
            optimizer.step()
            state["step"] += 1


def test_a_compiled_model_with_a_table_is_saved_under_its_own_names(tmp_path):
    model = seeded(Net, sparse=True)
    want = train(model, optim.SGD(model.parameters(), lr=0.1))
    blockmap.configure(checkpoints=tmp_path, checkpoint_every=2)
    model = convert_embeddings(seeded(Net, sparse=True))
    compiled = torch.compile(model, backend="eager")
    optimizer = wrapped(optim.SGD(model.parameters(), lr=0.1), compiled)
    train(compiled, optimizer)
    assert_close(values_of(model), want)
    assert optimizer.plan.block_map.variables.keys() == want.keys()


def test_a_state_that_has_become_unsavable_does_not_cost_the_weights(tmp_path):
    blockmap.configure(checkpoints=tmp_path)
    model = Net()
    optimizer = wrapped(optim.SGD(model.parameters(), lr=0.1), model)
    state = optimizer.resume()
    want = train(model, optimizer)
    state["log"] = tmp_path
    with pytest.raises(blockmap.BadInput, match="is a PosixPath"):
        optimizer.close()
    model = Net()
    wrapped(optim.SGD(model.parameters(), lr=0.1), model)
    assert_same_bits(values_of(model), want)


def test_an_export_loads_into_the_plain_model(tmp_path):
    blockmap.configure(checkpoints=tmp_path / "checkpoints", pservers=2)
    _, want = resumable(3)
    del want["losses"]
    path = tmp_path / "model.safetensors"
    subprocess.run([executable(), "export", tmp_path / "checkpoints", "--out", path], check=True)
    model = noisy_net()
    load_export(model, path)
    assert_same_bits(values_of(model), want)
    assert blockmap._native.map_tensors(path).keys() == want.keys()
    with pytest.raises(blockmap.BadInput, match="is of another model"):
        load_export(Net(), path)


def test_a_checkpoint_of_another_model_is_refused_and_kept(tmp_path):
    blockmap.configure(checkpoints=tmp_path)
    resumable(2)
    model = Net()
    with pytest.raises(blockmap.BadInput, match="checkpoint"):
        wrapped(optim.SGD(model.parameters()), model)
    assert resumable(2)[0] == 2


def test_a_state_that_cannot_be_saved_is_refused_at_once(tmp_path):
    blockmap.configure(checkpoints=tmp_path)
    model = Net()
    optimizer = wrapped(optim.SGD(model.parameters()), model)
    with pytest.raises(blockmap.BadInput, match=r"\['log'\] is a PosixPath"):
        optimizer.resume(log=tmp_path)


def test_torch_save_and_load_work_as_ever(tmp_path):
    def start():
        model = convert_embeddings(seeded(Net, sparse=True))
        return model, wrapped(optim.Adagrad(model.parameters(), lr=0.1), model)

    want = train(*start(), range(6))
    model, optimizer = start()
    train(model, optimizer, range(3))
    torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "saved.pt")
    model, optimizer = start()
    for each, state in zip((model, optimizer), torch.load(tmp_path / "saved.pt"), strict=True):
        each.load_state_dict(state)
    assert_close(train(model, optimizer, range(3, 6)), want)
