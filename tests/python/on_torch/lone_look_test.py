"""One rank looks at gradients, while the others wait for it in a collective of PyTorch's."""

import functools
import os
import time

import pytest
import torch
import torch.distributed as dist
from jobs import Launcher, assert_close
from torch import nn, optim
from torch_cases import Net, batch, loss_of, plain, run_in_turn, seeded, values_of, wrapped

import blockmap
from blockmap._job.deadlock import DeadlockBreaker

STEPS = 3


def make_model(wrap):
    model = seeded(Net, sparse=wrap is wrapped).double()
    return blockmap.torch.convert_embeddings(model) if wrap is wrapped else model


def start(wrap):
    model = make_model(wrap)
    return model, wrap(optim.SGD(model.parameters(), lr=0.1), model)


def log(model, norms, group=None):
    norm = torch.zeros((), dtype=torch.float64)
    if blockmap.rank() == 0:
        norm += model.table.weight.grad.norm() + model.out.weight.grad.norm()
    if dist.is_initialized():
        dist.all_reduce(norm, group=group)
    norms.append(norm)


def pass_and_log(model, data, norms, group=None):
    loss_of(model, *data).backward()
    log(model, norms, group)


def log_between_the_steps_of_two_optimizers(wrap, batches):
    model, norms = make_model(wrap), []
    first = optim.SGD(model.hidden.parameters(), lr=0.1)
    second = optim.SGD([model.table.weight, *model.out.parameters()], lr=0.1)
    wrap([first, second], model)
    for step in range(STEPS):
        model.zero_grad()
        loss_of(model, *batches(step)).backward()
        first.step()
        log(model, norms)
        second.step()
    return values_of(model) | {"norms": torch.stack(norms).numpy()}


def log_after_each_of_two_passes(wrap, batches):
    (model, optimizer), norms = start(wrap), []
    for step in range(STEPS):
        optimizer.zero_grad()
        for part in range(2):
            pass_and_log(model, batches(2 * step + part), norms)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return values_of(model) | {"norms": torch.stack(norms).numpy()}


def log_in_a_closure_through_another_group(wrap, batches):
    (model, optimizer), norms = start(wrap), []
    group = dist.new_group() if dist.is_initialized() else None
    for step in range(STEPS):
        optimizer.zero_grad()
        optimizer.step(functools.partial(pass_and_log, model, batches(step), norms, group))
    return values_of(model) | {"norms": torch.stack(norms).numpy()}


def wait_for_a_slow_trainers_last_pass(wrap, batches):
    """It must not be made to give its gradients early, though the other waits for them."""
    (model, optimizer), norms = start(wrap), []
    for step in range(STEPS):
        optimizer.zero_grad()
        pass_and_log(model, batches(2 * step), norms)
        time.sleep(0.05 * blockmap.rank())
        loss_of(model, *batches(2 * step + 1)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return values_of(model)


LOOPS = [
    log_between_the_steps_of_two_optimizers,
    log_after_each_of_two_passes,
    log_in_a_closure_through_another_group,
    wait_for_a_slow_trainers_last_pass,
]


def run_all_loops():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")
    results = run_in_turn(LOOPS)
    dist.destroy_process_group()
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    launcher = Launcher(tmp_path_factory.mktemp("jobs"))
    return launcher.results(run_all_loops, pservers=2, trainers=3)


@pytest.mark.parametrize("function", LOOPS)
def test_equals_one_process(function, results):
    want = function(plain, batch)
    for got in results:
        assert_close(got[function.__name__], want)


def wait_with_a_failing_watch():
    start(wrapped)
    DeadlockBreaker._is_awaited = lambda _: 1 / 0
    for _ in range(600):
        blockmap.barrier()
        time.sleep(0.05)


def test_any_failure_of_the_watching_thread_ends_the_job(launcher):
    done = launcher.run(wait_with_a_failing_watch)
    assert done.returncode != 0
    assert "ZeroDivisionError" in done.stderr
