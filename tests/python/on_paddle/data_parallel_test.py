"""Scripts that were written for paddle.DataParallel, against one process on the whole batch."""

from unittest import mock

import paddle
import pytest
from jobs import Launcher, assert_close
from paddle import io, nn
from paddle.optimizer import SGD, Adam, Adamax
from paddle_cases import BATCH, ROWS, WIDTH, Net, arrays, batch

import blockmap
from blockmap.paddle import DistributedOptimizer, convert_embeddings


def samples():
    return io.TensorDataset(
        [paddle.concat(each) for each in zip(*map(batch, range(3)), strict=True)]
    )


def loader():
    size = BATCH // blockmap.trainers()
    return io.DataLoader(samples(), batch_sampler=io.DistributedBatchSampler(samples(), size))


def finish(net, optimizer, is_job):
    weights = arrays(net)
    if is_job:
        optimizer.close()
    return weights


def wrap_the_model_first(is_job, kind=SGD):
    net = Net("remote" if is_job else "dense")
    model = paddle.DataParallel(net) if is_job else net
    optimizer = kind(0.05, parameters=model.parameters())
    optimizer = DistributedOptimizer(optimizer, model) if is_job else optimizer
    if is_job:
        model._reducer = mock.Mock(wraps=model._reducer)
    for data in loader():
        model(*data).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.clear_grad()
    assert not is_job or model._reducer.mock_calls == []
    return finish(model, optimizer, is_job)


def run_the_optimizer_on_trainers(is_job):
    return wrap_the_model_first(is_job, Adamax)


def wrap_the_model_last_and_accumulate(is_job):
    model = net = Net("dense")
    optimizer = Adam(0.05, parameters=net.parameters())
    if is_job:
        optimizer = DistributedOptimizer(optimizer, net)
        model = paddle.DataParallel(net)
    for data in loader():
        with model.no_sync() if is_job else paddle.enable_grad():
            model(*data).backward()
        model(data[0] * 2, *data[1:]).backward()
        optimizer.step()
        optimizer.clear_grad()
    return finish(net, optimizer, is_job)


def hold_a_sparse_table_on_each_trainer(is_job):
    model = net = Net("sparse")
    optimizer = Adam(0.05, parameters=net.parameters())
    if is_job:
        model = paddle.DataParallel(net)
        optimizer = DistributedOptimizer(optimizer, model)
    for data in loader():
        model(*data).backward()
        optimizer.step()
        optimizer.clear_grad()
    if is_job:
        with pytest.raises(blockmap.BadInput, match="DataParallel has averaged"):
            optimizer.step(samples=1 + blockmap.rank())
    return finish(net, optimizer, is_job)


def leave_the_dense_part_to_paddle(is_job):
    model = net = Net("remote" if is_job else "dense")
    tables = SGD(0.5, net.table.parameters())
    dense = Adam(0.05, parameters=[*net.hidden.parameters(), *net.out.parameters()])
    if is_job:
        tables, model = DistributedOptimizer(tables, net), paddle.DataParallel(net)
    for data in loader():
        model(*data).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for optimizer in (dense, tables):
            optimizer.step()
            optimizer.clear_grad()
    return finish(net, tables, is_job)


def train_nothing_but_a_table(is_job):
    model = net = nn.Sequential(Net("sparse").table)
    if is_job:
        model = paddle.DataParallel(convert_embeddings(net))
    optimizer = SGD(0.5, model.parameters())
    optimizer = DistributedOptimizer(optimizer, model) if is_job else optimizer
    for _, ids, _ in loader():
        model(ids).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
    return finish(net, optimizer, is_job)


def fit_save_and_load_a_high_level_model(is_job):
    paddle.seed(0)
    net = nn.Sequential(nn.Embedding(ROWS, WIDTH, sparse=True), nn.Flatten(), nn.Linear(16, 1))
    model = paddle.Model(convert_embeddings(net) if is_job else net)
    optimizer = Adam(paddle.optimizer.lr.StepDecay(0.05, 2), parameters=net.parameters())
    optimizer = DistributedOptimizer(optimizer, net) if is_job else optimizer
    model.prepare(optimizer, nn.MSELoss())
    data = io.TensorDataset(samples().tensors[1:])
    options = {"batch_size": BATCH // blockmap.trainers(), "shuffle": False, "verbose": 0}
    model.fit(data, data, save_dir="fitted", **options)
    model.fit(data, **options)
    if is_job:
        blockmap.barrier()
    model.load("fitted/final")
    model.fit(data, **options)
    return finish(net, optimizer, is_job)


SCRIPTS = [
    wrap_the_model_first,
    run_the_optimizer_on_trainers,
    wrap_the_model_last_and_accumulate,
    hold_a_sparse_table_on_each_trainer,
    leave_the_dense_part_to_paddle,
    train_nothing_but_a_table,
    fit_save_and_load_a_high_level_model,
]


def all_scripts():
    """In turn, since Paddle takes long to import."""
    paddle.distributed.init_parallel_env()
    blockmap.configure(checkpoints=False)
    return {script.__name__: script(True) for script in SCRIPTS}


@pytest.fixture(scope="module", params=["blockmap", "paddle"])
def by_trainers(request, tmp_path_factory):
    launcher = Launcher(tmp_path_factory.mktemp("jobs"))
    if request.param == "blockmap":
        return launcher.results(all_scripts)
    words = ["-m", "paddle.distributed.launch", "--nproc_per_node=2", "--host=127.0.0.1"]
    return launcher.results_under([({}, words)], all_scripts)


@pytest.mark.parametrize("script", SCRIPTS)
def test_two_trainers_equal_one_process(by_trainers, script):
    want = script(False)
    assert len(by_trainers) == 2
    for results in by_trainers:
        assert_close(results[script.__name__], want)
