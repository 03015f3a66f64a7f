"""Loops as people write them. Each takes 15 steps, and depends on every random generator."""

import itertools
import random

import numpy as np
import torch
from torch import nn, optim
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset
from torch_cases import ROWS, batch, loss_of, seeded, values_of, wrapped
from torchdata.stateful_dataloader import StatefulDataLoader

import blockmap

EPOCHS, BATCHES = 3, 5


class Samples(Dataset):
    def __init__(self, *, is_noisy=True):
        self._ids, self._targets = batch(0, 4 * BATCHES)
        self._is_noisy = is_noisy

    def __len__(self):
        return len(self._ids)

    def __getitem__(self, index):
        noise = torch.rand(()) + random.random() + np.random.rand() if self._is_noisy else 0
        return self._ids[index], self._targets[index] + noise


class Stream(IterableDataset):
    def __iter__(self):
        samples = Samples(is_noisy=False)
        return (samples[index] for index in random.sample(range(len(samples)), len(samples)))


class Model(nn.Module):
    def __init__(self, wide=0):
        """A `wide` one has weights that are cut into blocks, and that trainers map."""
        super().__init__()
        self.table = blockmap.torch.Embedding(None, 4, optimizer="adagrad", learning_rate=0.1)
        hidden = [nn.Linear(4, wide), nn.Linear(wide, wide), nn.Linear(wide, 4)] if wide else []
        self.layers = nn.Sequential(*hidden, nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 1))

    def forward(self, ids):
        return self.layers(self.table(ids).mean(1)).squeeze(1)


class Training:
    def __init__(self, after_step=lambda _: None, rate=0.1, wide=0):
        random.seed(0)
        np.random.seed(0)
        self.model = seeded(Model, wide)
        self.optimizer = wrapped(optim.Adam(self.model.layers.parameters(), rate), self.model)
        self.scheduler = optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self._after_step = after_step

    def resume(self, **state):
        return self.optimizer.resume(**state)

    def step(self, ids, target, between=lambda: None):
        self.optimizer.zero_grad()
        loss = loss_of(self.model, ids, target)
        loss.backward()
        between()
        self.optimizer.step()
        self.scheduler.step()
        self._after_step(self.optimizer)
        return loss.item()

    def evaluate(self):
        self.model.eval()
        with torch.no_grad():
            for ids, _ in DataLoader(Samples(), 10):
                self.model(ids)
        self.model.train()

    def end(self):
        values = values_of(self.model)
        self.optimizer.close()
        return values


def drawn_batch():
    return torch.randint(ROWS, (4, 5)), torch.tensor(np.random.rand(4) + random.random())


def epochs_only(job):
    state = job.resume(epoch=0, scheduler=job.scheduler, all_steps=0, losses=[], total=0.0)
    losses, loader = state["losses"], DataLoader(Samples(), 4, shuffle=True)
    while state["epoch"] < EPOCHS:
        for each in loader:
            state["all_steps"] += 1
            losses.append(job.step(*each))
            state["total"] += losses[-1]
        state["epoch"] += 1
        job.evaluate()


def epoch_set_at_its_start(job):
    state = job.resume(epoch=0)
    for epoch in range(state["epoch"] + 1, EPOCHS + 1):
        state["epoch"] = epoch
        for _ in range(BATCHES):
            job.step(*drawn_batch())


def step_counted_after(job):
    state = job.resume(step=0)
    while state["step"] < EPOCHS * BATCHES:
        job.step(*drawn_batch())
        job.evaluate()
        state["step"] += 1


def step_counted_before(job):
    state = job.resume(step=0)
    while state["step"] < EPOCHS * BATCHES:
        state["step"] += 1
        job.step(*batch(state["step"]))


def step_counted_within(job):
    state = job.resume(step=0)
    while state["step"] < EPOCHS * BATCHES:
        job.step(*batch(state["step"]), lambda: state.update(step=state["step"] + 1))


def optimizers_steps_and_own_generators(job):
    mine, torchs = np.random.default_rng(1), torch.Generator().manual_seed(1)
    job.resume(mine=mine, torchs=torchs)
    while job.optimizer.steps < EPOCHS * BATCHES:
        job.step(torch.tensor(mine.integers(ROWS, size=(4, 5))), torch.rand(4, generator=torchs))


def two_phases(job):
    state = job.resume(warm=0, main=0)
    for name, steps in (("warm", BATCHES), ("main", (EPOCHS - 1) * BATCHES)):
        while state[name] < steps:
            job.step(*drawn_batch())
            state[name] += 1


def shuffled_by_hand(job):
    ids, targets = batch(0, 4 * BATCHES)
    state = job.resume(epoch=0, index=0)
    weights = torch.rand(len(ids))
    while state["epoch"] < EPOCHS:
        order = torch.randperm(len(ids)).view(BATCHES, 4)
        while state["index"] < BATCHES:
            chosen = order[state["index"]]
            job.step(ids[chosen], (targets * weights)[chosen] + torch.rand(()))
            state["index"] += 1
        state.update(epoch=state["epoch"] + 1, index=0)
        job.evaluate()


def drawn_for_last_batch(job):
    """No check of the first step would notice other numbers."""
    state = job.resume(epoch=0, index=0)
    first = state["index"]
    for epoch in range(state["epoch"], EPOCHS):
        shift = np.random.rand() + torch.rand(())
        for index in range(first, BATCHES):
            ids, target = batch(index)
            job.step(ids, target + shift * (index == BATCHES - 1))
            state["index"] = index + 1
        state["epoch"], state["index"], first = epoch + 1, 0, 0


def epochs_from_one_counter(job):
    state = job.resume(step=0)
    while state["step"] < EPOCHS * BATCHES:
        order = random.sample(range(BATCHES), BATCHES)
        for index in order[state["step"] % BATCHES :]:
            job.step(*batch(index))
            state["step"] += 1


def drawn_ahead(job):
    state = job.resume(step=0)
    ahead = drawn_batch()
    for step in range(state["step"], EPOCHS * BATCHES):
        job.step(*ahead)
        state["step"] = step + 1
        ahead = drawn_batch()


def looking_at_a_batch_first(job):
    loader = shuffling()()
    state = job.resume(epoch=0, loader=loader)
    while state["epoch"] < EPOCHS:
        next(iter(loader))
        for each in loader:
            job.step(*each)
        state["epoch"] += 1


def saving_after_validation(job):
    state, loader = job.resume(epoch=0), DataLoader(Samples(), 4, shuffle=True)
    for epoch in range(state["epoch"], EPOCHS):
        for each in loader:
            job.step(*each)
        state["epoch"] = epoch + 1
        job.evaluate()
        job.optimizer.save_checkpoint()


def over(make_loader, *, saves=False, limit=None):
    def loop(job):
        loader = make_loader()
        state = job.resume(epoch=0, loader=loader)
        for epoch in range(state["epoch"], EPOCHS):
            if isinstance(loader.sampler, DistributedSampler):
                loader.sampler.set_epoch(epoch)
            for each in loader:
                job.step(*each)
                if limit and job.optimizer.steps % limit == 0:
                    break
                if saves and job.optimizer.steps % 2:
                    job.optimizer.save_checkpoint()
            job.evaluate()
            state["epoch"] = epoch + 1
            if saves:
                job.optimizer.save_checkpoint()

    return loop


def shuffling(kind=DataLoader, **options):
    # Workers that go on from an earlier epoch or from a saved state draw other noise.
    is_noisy = not options.get("persistent_workers") and (kind is DataLoader or not options)
    return lambda: kind(Samples(is_noisy=is_noisy), 4, shuffle=True, **options)


def loader_until_a_step(job):
    loader = shuffling()()
    state = job.resume(step=0, loader=loader)
    while state["step"] < EPOCHS * BATCHES:
        for each in loader:
            job.step(*each)
            state["step"] += 1


def with_progress_bar(batches):
    for each in batches:  # noqa: UP028
        yield each


def weighted_by_index(job):
    loader, others = shuffling()(), shuffling()()
    state = job.resume(epoch=0, loader=loader, others=others)
    job.evaluate()
    while state["epoch"] < EPOCHS:
        state["epoch"] += 1
        job.optimizer.param_groups[0]["lr"] *= 0.5
        pairs = zip(loader, others, strict=True)
        for index, ((ids, target), (_, other)) in enumerate(with_progress_bar(pairs), 1):
            job.step(ids, target * index + other)


def sliced(job):
    loader = DataLoader(Samples(), 2, shuffle=True)
    state = job.resume(epoch=0, loader=loader)
    while state["epoch"] < EPOCHS:
        for each in itertools.islice(loader, BATCHES):
            job.step(*each)
        job.model(each[0])  # A validation that is not marked as one.
        state["epoch"] += 1


def saving_before_its_bookkeeping(job):
    loader = shuffling()()
    state = job.resume(epoch=0, loader=loader)
    while state["epoch"] < EPOCHS:
        for each in loader:
            job.step(*each)
        job.optimizer.save_checkpoint()
        job.evaluate()
        job.scheduler.step()
        state["epoch"] += 1


# With the steps that each can resume after.
EVERY, EPOCH_ENDS = range(1, EPOCHS * BATCHES), range(BATCHES, EPOCHS * BATCHES, BATCHES)
LOOPS = {
    "epochs only": (epochs_only, EPOCH_ENDS),
    "epoch set at its start": (epoch_set_at_its_start, EPOCH_ENDS),
    "step counted after": (step_counted_after, EVERY),
    "step counted before": (step_counted_before, EVERY),
    "step counted within": (step_counted_within, EVERY),
    "own generators": (optimizers_steps_and_own_generators, EVERY),
    "weighted by index": (weighted_by_index, EVERY),
    "sliced": (sliced, EPOCH_ENDS),
    "two phases": (two_phases, EVERY),
    "shuffled by hand": (shuffled_by_hand, EVERY),
    "drawn for the last batch": (drawn_for_last_batch, EVERY),
    "epochs from one counter": (epochs_from_one_counter, EVERY),
    "drawn ahead": (drawn_ahead, EVERY),
    "loader until a step": (loader_until_a_step, EVERY),
    "loader": (over(shuffling()), EVERY),
    "workers": (over(shuffling(num_workers=2)), EVERY),
    "persistent workers": (over(shuffling(num_workers=1, persistent_workers=True)), EVERY),
    "loader's generator": (
        over(lambda: DataLoader(Samples(), 4, True, generator=torch.Generator().manual_seed(1))),
        EVERY,
    ),
    "distributed sampler": (
        over(lambda: DataLoader(Samples(), 4, sampler=DistributedSampler(Samples(), 1, 0))),
        EVERY,
    ),
    "stream": (over(lambda: DataLoader(Stream(), 4)), EVERY),
    "short epochs": (over(lambda: DataLoader(Samples(), 2, shuffle=True), limit=BATCHES), EVERY),
    "stateful": (over(shuffling(StatefulDataLoader)), EVERY),
    "stateful workers": (over(shuffling(StatefulDataLoader, num_workers=2)), EVERY),
    "stateful persistent workers": (
        over(shuffling(StatefulDataLoader, num_workers=1, persistent_workers=True)),
        EVERY,
    ),
}
