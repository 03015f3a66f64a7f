"""What a loop sees of gradients between backward() and step(). differential_test.py has more."""

import pytest
import torch
from jobs import Launcher, assert_close
from torch import nn, optim
from torch_cases import (
    STEPS,
    Net,
    batch,
    loss_of,
    own_batch,
    plain,
    run_in_turn,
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


def clamp_through_a_kept_list(wrap, batches):
    model = seeded(Net).double()
    optimizer, kept = wrap(optim.SGD(model.parameters(), lr=0.1), model), []
    for step in range(STEPS):
        optimizer.zero_grad(set_to_none=False)
        loss_of(model, *batches(step)).backward()
        kept = kept or [p.grad for p in model.parameters()]
        for gradient in kept:
            gradient.clamp_(-0.01, 0.01)
        optimizer.step()
    return values_of(model)


def clamp_through_a_flat_buffer(wrap, batches):
    model = seeded(Net).double()
    optimizer = wrap(optim.SGD(model.parameters(), lr=0.1), model)
    sizes = [p.numel() for p in model.parameters()]
    flat = torch.zeros(sum(sizes), dtype=torch.float64)
    for p, part in zip(model.parameters(), flat.split(sizes), strict=True):
        p.grad = part.view_as(p)
    for step in range(STEPS):
        flat.zero_()
        for part in range(2):
            loss_of(model, *batches(2 * step + part)).backward()
        flat.clamp_(-0.01, 0.01)
        optimizer.step()
    return values_of(model)


def skip_a_step_and_weigh_two_optimizers(wrap, _):
    model = seeded(Net).double()
    inner = [optim.SGD(each.parameters(), lr=0.1) for each in (model.hidden, model.out)]
    wrapper = wrap(inner, model)
    for step in range(STEPS):
        share = slice(None) if wrap is plain else [slice(3), slice(3, None)][blockmap.rank()]
        ids, target = (each[share] for each in batch(step))
        if wrap is wrapped and step != 1:
            wrapper.set_samples(len(ids))
        model.zero_grad()
        (loss_of(model, ids, target) * (torch.nan if step == 1 else 1)).backward()
        for optimizer in inner if model.out.bias.grad.isfinite() else ():
            optimizer.step()
    return values_of(model)


def log_on_one_rank_before_a_collective(wrap, batches):
    model, optimizer = start(wrap)
    norms = []
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, *batches(step)).backward()
        norm = model.out.weight.grad.norm() if blockmap.rank() == 0 else 0
        norms.append(blockmap.all_reduce(norm))
        optimizer.step()
    assert wrap is plain or optimizer.steps == STEPS
    return values_of(model) | {"norms": torch.tensor(norms, dtype=torch.float64).numpy()}


def log_on_one_rank_after_an_edit(wrap, batches):
    model, optimizer = start(wrap)
    for step in range(STEPS):
        model.out.weight.data.mul_(0.9)
        optimizer.zero_grad()
        loss_of(model, *batches(step)).backward()
        assert blockmap.rank() != 0 or model.out.weight.grad.any()
        optimizer.step()
    return values_of(model)


LOOPS = [
    log_on_one_rank_after_an_edit,
    project_two_tasks,
    weigh_after_looking,
    step_a_part_with_an_unwrapped_optimizer,
    clamp_through_a_kept_list,
    clamp_through_a_flat_buffer,
    skip_a_step_and_weigh_two_optimizers,
    log_on_one_rank_before_a_collective,
]


def run_all_loops():
    return run_in_turn(LOOPS)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return Launcher(tmp_path_factory.mktemp("jobs")).results(run_all_loops, pservers=2)


@pytest.mark.parametrize("function", LOOPS)
def test_equals_one_process(function, results):
    want = function(plain, batch)
    for got in results:
        assert_close(got[function.__name__], want)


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


def train_lazily(compares):
    model = blockmap.torch.convert_embeddings(seeded(Net, sparse=True))
    optimizer, earlier = wrapped(optim.SparseAdam(model.table.parameters()), model), None
    for step in range(3):
        optimizer.zero_grad()
        loss_of(model, *batch(step)).backward()
        if compares and earlier is not None:
            (model.table.weight.grad * earlier).sum()
        earlier = model.table.weight.grad.clone()
        optimizer.step()
    return values_of(model)


def test_comparing_two_gradients_of_a_table_moves_no_other_rows():
    assert_close(train_lazily(compares=True), train_lazily(compares=False))
