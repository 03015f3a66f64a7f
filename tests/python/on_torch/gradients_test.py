"""What a loop sees of gradients between backward() and step(). differential_test.py has more."""

import pytest
import torch
from jobs import assert_close
from torch import nn, optim
from torch_cases import (
    STEPS,
    Net,
    batch,
    loss_of,
    own_batch,
    plain,
    seeded,
    train,
    values_of,
    wrapped,
)

import blockmap
from blockmap._job.session import Session


def start(wrap, **options):
    model = seeded(Net, sparse=wrap is wrapped).double()
    if wrap is wrapped:
        blockmap.torch.convert_embeddings(model)
    return model, wrap(optim.SGD(model.parameters(), lr=0.1), model, **options)


def project_two_tasks(wrap, batches):
    """The first task's gradients are kept unseen across a zero_grad."""
    model, optimizer = start(wrap)
    for step in range(STEPS):
        kept = []
        for task in range(2):
            optimizer.zero_grad()
            loss_of(model, *batches(2 * step + task)).backward()
            kept.append([p.grad for p in model.parameters()])
        for p, first, second in zip(model.parameters(), *kept, strict=True):
            p.grad = second - first * (first * second).sum() / (first.norm() ** 2 + 1)
        optimizer.step()
    return values_of(model)


def weigh_after_looking(wrap, _):
    model, optimizer = start(wrap)
    for step in range(STEPS):
        share = slice(None) if wrap is plain else [slice(3), slice(3, None)][blockmap.rank()]
        ids, target = (each[share] for each in batch(step))
        optimizer.zero_grad()
        loss_of(model, ids, target).backward()
        assert all(p.grad.isfinite().all() for p in model.parameters())
        optimizer.step(**({} if wrap is plain else {"samples": len(ids)}))
    return values_of(model)


def step_a_part_with_an_unwrapped_optimizer(wrap, batches):
    model = seeded(Net).double()
    optimizer = wrap(optim.SGD(model.out.parameters(), lr=0.1), model)
    other = optim.Adam(model.hidden.parameters(), lr=0.01)
    for step in range(STEPS):
        model.zero_grad()
        loss_of(model, *batches(step)).backward()
        optimizer.step()
        other.step()
    return values_of(model)


def as_trainer(name):
    return globals()[name](wrapped, own_batch)


@pytest.mark.parametrize(
    "function", [project_two_tasks, weigh_after_looking, step_a_part_with_an_unwrapped_optimizer]
)
def test_equals_one_process(launcher, function):
    want = function(plain, batch)
    for got in launcher.results(as_trainer, function.__name__, pservers=2):
        assert_close(got, want)


def misuse(way):
    model, optimizer = start(wrapped)
    loss_of(model, *own_batch(0)).backward()
    if way == "unequal" or blockmap.rank() == 0:
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step(samples=1 + blockmap.rank() if way == "unequal" else None)


@pytest.mark.parametrize(
    ("way", "remedy"), [("unequal", "set_samples"), ("alone", "the same change on all trainers")]
)
def test_an_edit_that_cannot_equal_one_process_is_refused(launcher, way, remedy):
    job = launcher.run(misuse, way)
    assert job.returncode != 0
    assert remedy in job.stderr


def bytes_of_steps():
    """Two models take turns, as in a GAN, so that each has gradients that nobody uses."""
    first, second = seeded(Net), seeded(Net)
    optimizers = [optim.SGD(each.parameters(), lr=0.1) for each in (first, second)]
    wrapped(optimizers, nn.ModuleList([first, second]))
    client = Session.current.client
    received = [client.traffic()[1]]
    for step in range(4):
        for model, optimizer in zip((first, second), optimizers, strict=True):
            model.zero_grad(set_to_none=step < 2)
            loss_of(model, *own_batch(step)).backward()
            if step == 3:
                float(model.out.bias.grad)
            optimizer.step()
        received.append(client.traffic()[1])
    return torch.tensor(received).diff().tolist()


def test_only_a_loop_that_looks_gets_the_combined_gradients(launcher):
    for *unseen, seen in launcher.results(bytes_of_steps):
        assert max(unseen) < 1.05 * min(unseen) < 0.7 * seen


@pytest.mark.parametrize("kind", [optim.SGD, optim.NAdam])
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_the_norm_of_max_grad_norm_can_be_read(kind, mode):
    model = seeded(Net)
    loss_of(model, *batch(0)).backward()
    want = float(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    blockmap.configure(pservers=3, min_block_size=16, mode=mode)
    model = blockmap.torch.convert_embeddings(seeded(Net, sparse=True))
    optimizer = wrapped(kind(model.parameters()), model, max_grad_norm=0.1)
    assert optimizer.grad_norm is None
    train(model, optimizer, [0])
    assert optimizer.grad_norm == pytest.approx(want)


def test_a_hashed_tables_gradient_is_clipped_by_its_rows_and_never_made_whole():
    table = blockmap.torch.Embedding(None, 2, initializer=("constant", 0))
    optimizer = wrapped(optim.SGD(table.parameters(), lr=1), table)
    keys = torch.tensor([2**60, -5])
    (table(keys[[0, 1, 0]]) * torch.tensor([[1.0, 0], [0, 4], [2, 0]])).sum().backward()
    assert nn.utils.clip_grad_norm_(table.parameters(), 1) == 5
    assert table.weight.grad.indices().tolist() == [[-5, 2**60]]
    with pytest.raises(blockmap.BadInput, match=r"weight\.grad\.values\(\)"):
        table.weight.grad.flatten()
    optimizer.step()
    torch.testing.assert_close(table(keys), torch.tensor([[-0.6, 0], [0, -0.8]]))
