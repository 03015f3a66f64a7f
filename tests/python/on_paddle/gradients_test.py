"""What a loop sees of gradients between backward() and step(), against one process."""

import contextlib
from unittest import mock

import numpy as np
import paddle
import pytest
from jobs import Launcher, assert_close
from paddle import nn
from paddle.base.framework import EagerParamBase
from paddle.optimizer import SGD, Adam
from paddle_cases import BATCH, ROWS, WIDTH, Net, arrays, batch

import blockmap
from blockmap.paddle import DistributedOptimizer, Embedding

STEPS = 4


class Run:
    """One process takes the whole batch, and has a dense table for one on pservers."""

    def __init__(self, is_job, table="remote", reduction="mean", kind=SGD):
        self.is_job, self._is_mean = is_job, reduction == "mean"
        self.model = Net("dense" if table == "remote" and not is_job else table)
        self.optimizer = self.inner = kind(0.05, parameters=self.model.parameters())
        if is_job:
            self.optimizer = DistributedOptimizer(self.inner, self.model, loss_reduction=reduction)
        self.seen = {}

    def loss(self, step, cut=BATCH // 2):
        part = [slice(cut), slice(cut, None)][blockmap.rank()] if self.is_job else slice(None)
        self.data = batch(step, part)
        return self.model(*self.data) * (1 if self._is_mean else len(self.data[0]))

    def note(self, value):
        self.seen[f"seen {len(self.seen)}"] = np.array(value, "f")

    def clip(self):
        self.note(nn.utils.clip_grad_norm_(self.model.parameters(), 0.3))

    def step(self, **options):
        self.optimizer.step(**options if self.is_job else {})
        self.optimizer.clear_grad()

    def end(self):
        result = arrays(self.model) | self.seen
        if self.is_job:
            self.optimizer.close()
        return result


def whole(gradient):
    if not isinstance(gradient, tuple):
        return gradient
    np.add.at(values := np.zeros((ROWS, WIDTH), "f"), gradient[1], gradient[0])
    return values


def clip_between_passes(is_job, reduction="mean"):
    run = Run(is_job, reduction=reduction)
    for step in range(STEPS):
        for n in range(1 + step % 2):
            run.loss(step + n).backward()
            if step < 2 or n == 0:
                run.clip()
        run.step()
    return run.end()


def clip_a_sum(is_job):
    return clip_between_passes(is_job, "sum")


def clip_by_value_and_edit(is_job):
    run = Run(is_job)
    for step in range(STEPS):
        run.loss(step).backward()
        run.model.out.weight.grad = run.model.out.weight.grad.square()
        nn.utils.clip_grad_value_(run.model.parameters(), 0.05)
        run.step()
    return run.end()


def read_on_one_trainer_and_weigh_later(is_job):
    run = Run(is_job, "sparse", kind=Adam)
    for step in range(STEPS):
        run.loss(step, cut=3).backward()
        if step % 2 or blockmap.rank() == 0:
            assert all(np.isfinite(whole(p.gradient())).all() for p in run.model.parameters())
        run.step(samples=len(run.data[0]))
    return run.end()


def clip_with_set_samples(is_job):
    run = Run(is_job)
    for step in range(STEPS):
        loss = run.loss(step, cut=3)
        if is_job:
            run.optimizer.set_samples(len(run.data[0]))
        loss.backward()
        run.clip()
        run.step()
    return run.end()


def set_samples_for_two_optimizers(is_job):
    run = Run(False, "dense")
    run.is_job = is_job
    first, *rest = run.model.parameters()
    inner = [SGD(0.05, [first]), SGD(0.05, rest)]
    if is_job:
        run.optimizer = DistributedOptimizer(inner, run.model)
    for step in range(STEPS):
        is_unequal = step % 2 == 0  # The counts must not outlast their batch either.
        loss = run.loss(step, cut=3 if is_unequal else BATCH // 2)
        if is_job and is_unequal:
            run.optimizer.set_samples(len(run.data[0]))
        loss.backward()
        for optimizer in inner:
            optimizer.step()
            optimizer.clear_grad()
    return run.end()


def read_what_only_another_trainer_has(is_job, table="sparse"):
    run = Run(is_job, table, "sum")
    for step in range(STEPS):
        for rank in [blockmap.rank()] if is_job else [0, 1]:
            x, ids, y = batch(step + rank)
            loss = run.model(x, ids, y) if rank == step % 2 else run.model.hidden(x).mean()
            loss.backward()
        for tensor in run.model.parameters():
            run.note(whole(tensor.gradient()))
        run.optimizer.step()
        run.optimizer.clear_grad(False)
    return run.end()


def read_a_table_that_only_another_trainer_has(is_job):
    return read_what_only_another_trainer_has(is_job, "remote")


@contextlib.contextmanager
def enabled_scaler():
    """Paddle turns one off on a CPU and without float16, though its kernels run there."""
    with mock.patch("paddle.amp.grad_scaler._dygraph_tracer"):
        scaler = paddle.amp.GradScaler(init_loss_scaling=1024.0, decr_every_n_nan_or_inf=1)
    with (
        mock.patch("paddle.amp.grad_scaler.amp_global_state") as state,
        # Paddle 2.6 prints its scale in a way that newer NumPy refuses.
        mock.patch("paddle.amp.grad_scaler.float", lambda x: np.array(x).item(), create=True),
    ):
        state().amp_dtype = "float16"
        yield scaler


def skip_an_overflow_of_one_trainer(is_job):
    with enabled_scaler() as scaler:
        return train_with(scaler, is_job)


def skip_an_overflow_with_an_optimizer_on_the_trainers(is_job):
    with enabled_scaler() as scaler:
        return train_with(scaler, is_job, paddle.optimizer.Adamax)


def train_with(scaler, is_job, kind=SGD):
    run = Run(is_job, kind=kind)
    for step in range(6):
        loss = run.loss(step)
        if step in (1, 3) and (not is_job or blockmap.rank() == 1):
            culprit = run.model.table(run.data[1]) if step == 1 else run.model.out.bias
            loss = loss + culprit.sum() * 1e38
        scaler.scale(loss).backward()
        if step == 2:
            scaler.unscale_(run.optimizer)
            run.clip()
        if step < 4:
            scaler.step(run.inner if step == 3 else run.optimizer)
            scaler.update()
        else:
            scaler.minimize(run.optimizer, loss)
        run.optimizer.clear_grad()
        run.note(scaler._scale)
    assert scaler._scale.item() == 256
    return run.end()


def use_a_sparse_weight_in_some_steps(is_job):
    """Its gradient is then dense, which changes Adam's maths."""
    run = Run(is_job, "sparse", kind=Adam)
    for step in range(6):
        loss = run.loss(step)
        if step in (0, 3, 4):
            loss = loss + (run.data[0] @ run.model.table.weight.T).square().mean()
        if step == 2:
            loss = run.model.hidden(run.data[0]).mean()
        loss.backward()
        if step == 3:
            run.clip()
        run.optimizer.step()
        run.optimizer.clear_grad(False)
    return run.end()


def log_on_one_rank_before_a_collective(is_job):
    run = Run(is_job)
    for step in range(STEPS):
        run.loss(step).backward()
        norm = float(run.model.out.weight.grad.norm()) if blockmap.rank() == 0 else 0
        run.note(blockmap.all_reduce(norm) if is_job else norm)
        run.step()
    assert not is_job or run.optimizer.steps == STEPS
    return run.end()


LOOPS = [
    log_on_one_rank_before_a_collective,
    clip_between_passes,
    clip_a_sum,
    clip_by_value_and_edit,
    read_on_one_trainer_and_weigh_later,
    clip_with_set_samples,
    set_samples_for_two_optimizers,
    read_what_only_another_trainer_has,
    read_a_table_that_only_another_trainer_has,
    skip_an_overflow_of_one_trainer,
    skip_an_overflow_with_an_optimizer_on_the_trainers,
    use_a_sparse_weight_in_some_steps,
]


def count_previews():
    run = Run(True)
    previews = run.optimizer._replica.previews
    with mock.patch.object(previews, "_take", wraps=previews._take) as take:
        counts, seen_by_hook = [], []
        run.model.hidden.bias.register_hook(lambda _: seen_by_hook.append(run.model.out.bias.grad))
        for step in range(3):
            (loss := run.loss(step)).backward()
            if step == 2:
                run.clip()
            run.optimizer.minimize(loss)
            for tensor in run.model.parameters():
                if tensor.grad is not None:
                    tensor.clear_gradient()
            counts.append(take.call_count)
    run.end()
    assert "grad" not in vars(EagerParamBase)
    return counts


def all_loops():
    """In turn, since Paddle takes long to import."""
    blockmap.configure(min_block_size=4)
    return {loop.__name__: loop(True) for loop in LOOPS} | {"previews": count_previews()}


@pytest.fixture(scope="module")
def by_trainers(tmp_path_factory):
    return Launcher(tmp_path_factory.mktemp("jobs")).results(all_loops, pservers=2)


@pytest.mark.parametrize("loop", LOOPS)
def test_two_trainers_equal_one_process(by_trainers, loop):
    want = loop(False)
    for results in by_trainers:
        assert_close(results[loop.__name__], want)


def test_only_a_loop_that_looks_sends_a_preview(by_trainers):
    assert [results["previews"] for results in by_trainers] == [[0, 0, 1]] * 2


def misuse(way):
    run = Run(True, "sparse", kind=Adam) if way == "tied" else Run(True)
    run.loss(0).backward()
    if way == "tied":
        if blockmap.rank() == 0:
            run.model.table.weight.sum().backward()
        run.step()
        return
    if way == "unequal" or blockmap.rank() == 0:
        run.clip()
    run.step(samples=1 + blockmap.rank() if way == "unequal" else None)


@pytest.mark.parametrize(
    ("way", "remedy"),
    [
        ("unequal", "set_samples"),
        ("alone", "the same change on all trainers"),
        ("tied", "give sparse=False"),
    ],
)
def test_what_cannot_equal_one_process_is_refused(launcher, way, remedy):
    job = launcher.run(misuse, way)
    assert job.returncode != 0
    # The launcher shows the end of a log, which Paddle fills when it is terminated.
    assert any(remedy in log.read_text() for log in job.folder.glob("log/workerlog.*"))


@pytest.fixture
def scaler():
    with enabled_scaler() as enabled:
        yield enabled


def test_a_lone_trainer_clips_and_unscales_a_hashed_table_by_its_rows(scaler):
    table = Embedding(None, 2, initializer=("constant", 0))
    optimizer = DistributedOptimizer(SGD(1.0, table.parameters()), table)
    keys = paddle.to_tensor([2**60, -5, 2**60])
    scaler.scale((table(keys) * paddle.to_tensor([[1.0, 0], [0, 4], [2, 0]])).sum()).backward()
    scaler.unscale_(optimizer)
    assert nn.utils.clip_grad_norm_(table.parameters(), 1) == 5
    assert table.weight.grad.rows() == [-5, 2**60]
    with pytest.raises(blockmap.BadInput, match="an id is no index"):
        table.weight.grad[0]
    with pytest.raises(blockmap.BadInput, match="a tensor of its own shape"):
        table.weight.grad = paddle.ones([3, 2])
    scaler.step(optimizer)
    np.testing.assert_allclose(table(keys[:2]), [[-0.6, 0], [0, -0.8]], 1e-5)
    table(keys).sum().backward()
    with pytest.raises(blockmap.BadInput, match="has not unscaled the gradient of the table"):
        optimizer.step()
