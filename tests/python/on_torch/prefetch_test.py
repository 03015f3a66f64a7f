"""A prefetched batch's rows come with the step before, and nothing else changes."""

import itertools
import os
import signal
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from jobs import Launcher
from torch import nn

import blockmap
from blockmap._job.session import Session
from blockmap.torch import DistributedOptimizer, Embedding, EmbeddingBag

ROWS, BATCH, BATCHES = 30, 8, 10


class Model(nn.Module):
    """Its ids are columns, shifted columns, columns of floats and an entry of a dict."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        evicting = EmbeddingBag(None, 4, optimizer="adagrad", learning_rate=0.3, evict_after=2)
        bags = {"rows": EmbeddingBag(ROWS, 4), "hashed": evicting}
        self.bags = blockmap.torch.EmbeddingBagCollection(bags)
        self.fields, self.history = Embedding(3 * ROWS, 4), Embedding(ROWS, 4)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(20, 1))

    def forward(self, batch):
        x, others = batch
        parts = [
            self.bags({"rows": x[:, 0], "hashed": x[:, 1:3]}),
            self.fields(x + torch.arange(3) * ROWS).sum(1),
            self.history(others["history"]).mean(1),
            self.history(others["mixed"][:, 1].long()),
        ]
        return self.head(torch.cat(parts, 1)).square().mean()


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return BATCH * BATCHES

    def __getitem__(self, index):
        ids = np.random.default_rng([index, blockmap.rank()]).integers(ROWS, size=9)
        mixed = np.array([torch.rand(()), ids[3]], "f")  # From the generator that dropout uses.
        return ids[:3], {"history": ids[4:], "mixed": mixed}


def received():
    return Session.current.client.traffic()[1]


def train(prefetches, *, steps_a_batch=1, edits=False, dies_at=None):
    """Returns the weights, and for each batch whether its forward pass received rows."""
    model = Model()
    # Momentum moves every row in every step, and not only those that were looked up.
    trained = [each for name, each in model.named_parameters() if "hashed" not in name]
    optimizer = DistributedOptimizer(torch.optim.SGD(trained, 0.1, momentum=0.9), model)
    loader = torch.utils.data.DataLoader(Samples(), BATCH, shuffle=True)
    state = optimizer.resume(epoch=0, loader=loader)
    has_fetched = []
    while state["epoch"] < 2:
        for index, batch in enumerate(blockmap.torch.prefetch(loader) if prefetches else loader):
            if edits and index == 5:
                with torch.no_grad():
                    model.history.weight.copy_(torch.ones(ROWS, 4))
            for step in range(steps_a_batch):
                before = received()
                loss = model(batch) * (1 + index)
                if step == 0:
                    has_fetched.append(received() - before >= 16 * BATCH)
                optimizer.zero_grad()
                (loss / 10).backward()
                optimizer.step()
            if optimizer.steps == dies_at and not Path("died").exists():
                blockmap.barrier()
                Path("died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
        state["epoch"] += 1
    weights = {name: value.numpy().copy() for name, value in model.state_dict().items()}
    optimizer.close()
    return weights, has_fetched


def assert_same_bits(got, expected):
    assert got.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(got[name], expected[name], name)


def with_and_without(options):
    return train(True, **options), train(False, **options)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_it_changes_no_bit_and_spares_all_lookups_from_an_epochs_third_batch(tmp_path, transport):
    flags = [f"--transport={transport}"]
    for ahead, plain in Launcher(tmp_path).results(with_and_without, {}, pservers=2, flags=flags):
        assert_same_bits(ahead[0], plain[0])
        assert ahead[1] == 2 * [True, True, *[False] * (BATCHES - 2)]
        assert all(plain[1])


def test_a_write_to_a_table_drops_what_was_prefetched():
    ahead, plain = with_and_without({"edits": True})
    assert_same_bits(ahead[0], plain[0])
    assert ahead[1][4:7] == [False, True, False]


def test_it_looks_ahead_in_the_last_of_a_batchs_steps():
    ahead, plain = with_and_without({"steps_a_batch": 2})
    assert_same_bits(ahead[0], plain[0])
    assert not any(ahead[1][2:BATCHES])


def train_and_die():
    return train(True, dies_at=15)[0]


def test_a_killed_job_resumes_at_the_right_batch(tmp_path):
    flags = [f"--checkpoints={tmp_path / 'saved'}", "--checkpoint-every=4", "--max-restarts=1"]
    launcher = Launcher(tmp_path)
    job = launcher.run(train_and_die, flags=flags)
    assert job.returncode == 0, job.stderr
    assert (job.folder / "died").exists()
    assert_same_bits(job.results[0], launcher.results(train, False)[0][0])


@pytest.fixture
def job():
    table = Embedding(ROWS, 4)
    optimizer = DistributedOptimizer(torch.optim.SGD(table.parameters(), 0.1), table)

    def take_step(ids):
        before = received()
        loss = table(ids).sum()
        has_fetched = received() - before >= 16
        loss.backward()
        optimizer.step()
        return has_fetched

    take_step.table = table
    yield take_step
    optimizer.close()


def test_a_function_gives_ids_that_the_model_computes(job):
    batches = torch.randint(1000, (6, BATCH), generator=torch.Generator().manual_seed(0))
    assert all(job(each % ROWS) for each in blockmap.torch.prefetch(batches))
    ahead = blockmap.torch.prefetch(batches, ids=lambda batch: batch % ROWS)
    assert [job(each % ROWS) for each in ahead] == [True, True, False, False, False, False]


def test_a_fault_of_the_next_batch_waits_for_its_turn(job):
    def batches():
        yield from torch.tensor([[1, 7], [2, 9], [3, 5], [4, ROWS]])
        raise OSError("the disk is gone")

    ahead = iter(blockmap.torch.prefetch(batches()))
    for _ in range(3):
        job(next(ahead))
    with pytest.raises(blockmap.BadInput, match="id 30 is out of range"):
        job(next(ahead))
    job(torch.tensor([0]))
    with pytest.raises(OSError, match="the disk is gone"):
        next(ahead)


@pytest.mark.parametrize("stream", [iter, itertools.cycle, lambda all: (each for each in all)])
def test_the_next_loop_over_a_stream_gets_the_batch_that_the_last_one_left(job, stream):
    batches, seen = stream([torch.tensor([each]) for each in range(12)]), []
    for _ in range(3):
        for ids in itertools.islice(blockmap.torch.prefetch(batches), 4):
            job(ids)
            seen.append(int(ids))
    assert seen == list(range(12))


def test_a_stream_that_the_script_has_dropped_is_not_kept(job):
    batches = (torch.tensor([each]) for each in range(12))
    for ids in itertools.islice(blockmap.torch.prefetch(batches), 4):
        job(ids)
    held = weakref.ref(batches)
    del batches
    job(ids)
    assert held() is None


def test_a_loader_that_reads_a_table_sees_each_steps_result(job):
    def batches():
        for _ in range(5):
            yield torch.tensor([3]), job.table(torch.tensor([3])).detach()

    for ids, row in blockmap.torch.prefetch(batches()):
        assert torch.equal(row, job.table(ids))
        job(ids)


def test_tensors_that_cannot_be_ids_are_passed_over(job):
    odd = torch.zeros(2, device="meta"), torch.zeros(2, dtype=torch.cfloat).conj()
    batches = [(*odd, torch.tensor([each, 2 * each])) for each in range(4)]
    assert [job(each[2]) for each in blockmap.torch.prefetch(batches)] == [True, True, False, False]


class Counting(torch.utils.data.DataLoader):
    """It keeps its own place, as torchdata's StatefulDataLoader does."""

    given = first = 0

    def __iter__(self):
        first, self.first = self.first, 0
        for index in range(first, len(self)):
            self.given = index + 1
            yield self.dataset[4 * index : 4 * index + 4]

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.first = self.given = state["given"]


def batches_trained_on(folder, kind, twice, stop=None):
    """It takes two steps on the batch `twice`, and is killed after a save that follows `stop`."""
    blockmap.configure(checkpoints=folder)
    table = Embedding(ROWS, 4)
    optimizer = DistributedOptimizer(torch.optim.SGD(table.parameters(), 0.1), table)
    loader = blockmap.torch.prefetch(kind(torch.arange(24), 4))
    assert loader.batch_size == 4
    state, seen = optimizer.resume(epoch=0, loader=loader), []
    while state["epoch"] < 2:
        for ids in loader:
            seen.append(int(ids[0]) // 4)
            for _ in range(1 + (seen[-1] == twice)):
                optimizer.zero_grad()
                table(ids).sum().backward()
                optimizer.step()
            if len(seen) == stop:
                optimizer.save_checkpoint()
                Session.current.abort("killed")
                return seen
        state["epoch"] += 1
    optimizer.close()
    return seen


@pytest.mark.parametrize("kind", [torch.utils.data.DataLoader, Counting])
@pytest.mark.parametrize(("twice", "stop"), [(None, 4), (None, 6), (3, 4)])
def test_a_checkpoint_does_not_count_the_batch_that_was_taken_early(tmp_path, kind, twice, stop):
    try:
        first = batches_trained_on(tmp_path, kind, twice, stop)
        assert first + batches_trained_on(tmp_path, kind, twice) == 2 * list(range(6))
    finally:
        blockmap.configure()
