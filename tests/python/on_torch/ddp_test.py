"""A model in DistributedDataParallel, as Trainer, accelerate and Lightning wrap it."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from jobs import assert_close
from torch import nn, optim
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch_cases import STEPS, Net, batch, loss_of, own_batch, seeded, values_of, wrapped

import blockmap

WAYS = ("wrapped first", "wrapped last", "tables alone", "nothing but tables", "group added")


def make(way, is_sparse):
    model = seeded(Net, sparse=is_sparse).double()
    if way == "nothing but tables":
        model.hidden.requires_grad_(False)
        model.out.requires_grad_(False)
    if is_sparse:
        blockmap.torch.convert_embeddings(model)
    dense = [*model.hidden.parameters(), *model.out.parameters()]
    return model, [optim.Adagrad(model.table.parameters(), 0.1), optim.Adagrad(dense, 0.1)]


def clip_and_step(module, optimizers, batches):
    for step in range(STEPS):
        module.zero_grad()
        loss_of(module, *batches(step)).backward()
        nn.utils.clip_grad_norm_(module.parameters(), 0.5)
        for optimizer in optimizers:
            optimizer.step()


def train_under_ddp(way):
    model, optimizers = make(way, is_sparse=True)
    ours, reductions = optimizers[:1] if way == "tables alone" else optimizers, []
    late = ours.pop().param_groups[0]["params"] if way == "group added" else None
    job = wrapped(ours, model) if way != "wrapped last" else None
    module = DistributedDataParallel(model)
    module.register_comm_hook(
        None, lambda _, bucket: reductions.append(1) or allreduce_hook(_, bucket)
    )
    job = job or wrapped(ours, model)
    if late:
        job.add_param_group({"params": late})
    clip_and_step(module, optimizers, own_batch)
    values = values_of(model)
    job.close()
    return values, len(reductions)


def train_in_every_way():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")
    results = {way: train_under_ddp(way) for way in WAYS}
    dist.destroy_process_group()
    return results


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_it_equals_one_process_and_each_gradient_travels_once(launcher, tmp_path):
    results = launcher.results(train_in_every_way, flags=[f"--checkpoints={tmp_path}/saved"])
    for way in WAYS:
        model, optimizers = make(way, is_sparse=False)
        clip_and_step(model, optimizers, batch)
        for values, reductions in (each[way] for each in results):
            assert_close(values, values_of(model))
            assert reductions == (STEPS if way in ("tables alone", "group added") else 0)

    # The checkpoint has what DistributedDataParallel has trained too.
    blockmap.configure(continue_from=tmp_path / "saved/job-3")
    model, optimizers = make("tables alone", is_sparse=True)
    wrapped(optimizers[0], model)
    assert_close(values_of(model), results[0]["tables alone"][0])


def step_with_parts_in_ddp(*, is_converted, is_seeded_alike, is_wrapped_first):
    torch.manual_seed(0 if is_seeded_alike else blockmap.rank())
    table = nn.Embedding(4, 1, sparse=True)
    torch.manual_seed(blockmap.rank())
    model = nn.Sequential(table, nn.Linear(1, 1), nn.Linear(1, 1))
    if is_converted:
        blockmap.torch.convert_embeddings(model)
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    job = wrapped(optimizer, model) if is_wrapped_first else None
    parts = nn.Sequential(table, *map(DistributedDataParallel, model[1:]))
    job = job or wrapped(optimizer, model)
    parts(torch.tensor([blockmap.rank()])).sum().backward()
    job.step()
    values = values_of(model)
    job.close()
    return values


def share_tables_then_own_one(is_converted):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")
    options = {"is_converted": is_converted, "is_wrapped_first": is_converted}
    got = step_with_parts_in_ddp(is_seeded_alike=True, **options)
    table = seeded(nn.Embedding, 4, 1)
    model = nn.Sequential(table, *seeded(lambda: [nn.Linear(1, 1), nn.Linear(1, 1)]))
    model(torch.arange(2)).mean().backward()
    optim.SGD(model.parameters(), lr=0.1).step()
    assert_close(got, values_of(model))
    Path("shared").touch()
    step_with_parts_in_ddp(is_seeded_alike=False, **options)


@pytest.mark.parametrize("is_converted", [False, True])
def test_a_table_that_each_rank_owns_is_refused(launcher, is_converted):
    done = launcher.run(share_tables_then_own_one, is_converted)
    assert done.returncode != 0
    assert (done.folder / "shared").exists(), done.stderr
    assert "'0.weight' is outside the model's DistributedDataParallel" in done.stderr
