"""What takes several trainers, or a process of its own."""

import resource

import numpy as np
import pytest
import torch
from jobs import assert_close, assert_same_bits
from torch import nn, optim
from torch.utils.data import DataLoader
from torch_cases import Net, batch, loss_of, own_batch, seeded, train, values_of, wrapped

import blockmap
from blockmap._job.session import Session


def uneven_share(step, rank):
    """Trainer 1 has fewer samples, and none after its third step."""
    return [part[:8] if rank == 0 else part[8:] for part in batch(step)]


def uneven_epochs():
    rank = blockmap.rank()
    torch.manual_seed(rank)
    model = Net()
    optimizer = wrapped(optim.SGD(model.parameters(), 0.5, 0.9), model, max_grad_norm=0.8)
    totals = []
    for _ in range(2):
        shares = [uneven_share(step, rank) for step in range(3 if rank else 5)]
        seen = 0
        for ids, target in DataLoader(shares, batch_size=None, num_workers=2):
            optimizer.zero_grad()
            loss_of(model, ids, target).backward()
            optimizer.step(samples=len(ids))
            seen += len(ids)
        totals.append(blockmap.all_reduce({"seen": seen, "ranks": torch.tensor([rank, 1])}))
        model.out.weight.data.mul_(0.5)
    extremes = [blockmap.all_reduce(rank + 1, op) for op in ("min", "max", "mean")]
    blockmap.barrier()
    return values_of(model), totals, extremes


def test_uneven_data_from_workers_equals_one_process(launcher):
    model = seeded(Net)
    optimizer = optim.SGD(model.parameters(), 0.5, 0.9)

    def clip(*_):
        nn.utils.clip_grad_norm_(model.parameters(), 0.8)

    optimizer.register_step_pre_hook(clip)
    for _ in range(2):
        train(model, optimizer, range(5), lambda s: batch(s) if s < 3 else uneven_share(s, 0))
        model.out.weight.data.mul_(0.5)
    for values, totals, extremes in launcher.results(uneven_epochs, pservers=2):
        assert_close(values, values_of(model))
        assert [(total["seen"], total["ranks"].tolist()) for total in totals] == [(52, [1, 2])] * 2
        assert extremes == [1, 2, 1.5]


def sent_by_phase():
    model = nn.Linear(256, 256, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = wrapped(optim.SGD(model.parameters(), lr=1), model)
    client, sent = Session.current.client, []
    for passes in (1, 1, 2):
        optimizer.zero_grad()
        marks = [client.traffic()[0]]
        for _ in range(passes):
            model(torch.ones(256)).sum().backward()
        marks.append(client.traffic()[0])
        optimizer.step()
        sent.append((np.diff([*marks, client.traffic()[0]]) // (256 * 256 * 4)).tolist())
    return sent, model.weight.unique().tolist()


def test_over_tcp_a_gradient_leaves_during_backward_and_again_only_if_it_changed(launcher):
    results = launcher.results(sent_by_phase, trainers=1, flags=["--transport=tcp"])
    assert results == [([[1, 0], [1, 0], [1, 1]], [-4])]


def test_on_one_host_tensors_are_the_shared_buffers():
    model = Net()
    train(model, wrapped(optim.SGD(model.parameters()), model), [0])
    client = Session.current.client
    index = client.find("hidden.weight")
    assert model.hidden.weight.data_ptr() == client.parameter(index).ctypes.data
    assert model.hidden.weight.grad.data_ptr() == client.gradient(index).ctypes.data


def drawn_buffers():
    torch.manual_seed(blockmap.rank())
    model = nn.Linear(1, 1)
    model.register_buffer("projection", torch.randn(70_000))
    model.register_buffer("mask", torch.randn(7) > 0)
    wrapped(optim.SGD(model.parameters()), model)
    return values_of(model)


def test_buffers_start_as_the_first_trainers(launcher):
    results = launcher.results(drawn_buffers)
    assert_same_bits(results[1], results[0])
    assert_same_bits(results[0], drawn_buffers())


def asynchronously():
    blockmap.configure(mode="async")
    model = blockmap.torch.convert_embeddings(seeded(Net, sparse=True))
    optimizer = wrapped(optim.Adagrad(model.parameters(), lr=0.02), model)
    before = loss_of(model, *batch(0)).item()
    train(model, optimizer, [0] * 60, own_batch)
    blockmap.barrier()
    return values_of(model), loss_of(model, *batch(0)).item() / before


def test_async_trainers_learn_and_agree_after_a_barrier(launcher):
    (first, ratio), (second, _) = launcher.results(asynchronously, pservers=2)
    assert ratio < 0.2
    assert_same_bits(first, second)


def test_a_worker_process_cannot_look_rows_up():
    table = blockmap.torch.Embedding(4, 2)
    wrapped(optim.SGD(table.parameters()), table)
    loader = DataLoader([1], num_workers=1, collate_fn=lambda ids: table(torch.tensor(ids)))
    with pytest.raises(blockmap.BadInput, match="a forked process"):
        list(loader)
    assert table(torch.tensor([1])).shape == (1, 2)


def test_another_launchers_processes_do_not_each_train_alone(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    model = Net()
    with pytest.raises(blockmap.BadInput, match="blockmap launch"):
        wrapped(optim.SGD(model.parameters()), model)


def count_faults_of_large_blocks():
    model = Net()
    wrapped(optim.SGD(model.parameters(), 0.5), model)
    counts = []
    for _ in range(6):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        blocks = [b"x" * (7 << 20) for _ in range(5)]
        del blocks
        counts.append(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)
    return counts


def test_memory_that_a_step_frees_serves_the_next_one(launcher):
    (counts,) = launcher.results(count_faults_of_large_blocks, trainers=1)
    assert min(counts) < 10
