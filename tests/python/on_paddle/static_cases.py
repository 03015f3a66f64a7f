"""Runs a live static program as a job, and in plain Paddle on the whole batch."""

from dataclasses import dataclass, field

import numpy as np
import paddle
from paddle import static

import blockmap

IS_PADDLE_2 = paddle.__version__ < "3"
STEPS, BATCH, ROWS = 4, 12, 30


def feed_of(step):
    random = np.random.default_rng(step)
    return {
        "x": random.normal(size=(BATCH, 4)).astype("f"),
        "ids": random.integers(0, ROWS, (BATCH, 3)),
        # In the first step, the first trainer has no label that counts.
        "label": random.integers(1, 4, (BATCH, 1)) * (np.arange(BATCH) > 5 - 2 * step)[:, None],
    }


@dataclass
class Inputs:
    x: object = field(default_factory=lambda: static.data("x", [-1, 4]))
    ids: object = field(default_factory=lambda: static.data("ids", [-1, 3], "int64"))
    label: object = field(default_factory=lambda: static.data("label", [-1, 1], "int64"))


def build(make):
    """`make` gets the inputs, calls `minimize`, and returns the loss."""
    paddle.enable_static()
    paddle.seed(1)
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup), paddle.utils.unique_name.guard():
        return main, startup, make(Inputs())


def classifier_of(model, make_optimizer):
    """For `build`."""

    def make(given):
        loss = paddle.nn.functional.cross_entropy(model(given), given.label)
        make_optimizer().minimize(loss)
        return loss

    return make


def _after_step(main):
    if hasattr(main, "lr_scheduler"):
        main.lr_scheduler.step()


def train_in_job(make, steps=STEPS, **options):
    """The first of two trainers has a third of each batch, and none of the last."""
    main, startup, loss = build(make)
    with static.scope_guard(static.Scope()):
        static.Executor().run(startup)
        executor = blockmap.paddle.DistributedExecutor(main, startup, **options)
        for step in range(steps):
            cut = BATCH // 3 if step < steps - 1 else 0
            part = [slice(cut), slice(cut, None)][blockmap.rank()]
            feed = {name: rows[part] for name, rows in feed_of(step).items()}
            if len(feed["x"]):
                (value,) = executor.run(feed, [loss], samples=len(feed["x"]))
                assert np.isfinite(value)
            _after_step(main)
        blockmap.barrier()
        state, block_map = executor.state_dict(), executor.plan.block_map
        executor.close()
    paddle.disable_static()
    return state, block_map


def train_plainly(make, names, steps=STEPS):
    """The values with those names. Paddle 3 sets a scheduler's rate in the global scope alone."""
    main, startup, _ = build(make)
    with static.scope_guard(scope := static.Scope()):
        executor = static.Executor()
        executor.run(startup)
        for step in range(steps):
            executor.run(main, feed_of(step))
            _after_step(main)
        state = {name: np.array(scope.find_var(name).get_tensor()) for name in names}
    paddle.disable_static()
    return state
