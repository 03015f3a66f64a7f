"""A small layer and its data, for the tests of dynamic mode."""

import numpy as np
import paddle
from paddle import nn

import blockmap.paddle

ROWS, WIDTH, BATCH = 24, 4, 8


class Net(nn.Layer):
    """`table` is None, "dense", "sparse" or "remote"."""

    def __init__(self, table=None, padding_idx=None, attr=None, dtype="float32"):
        super().__init__()
        self.hidden = nn.Linear(WIDTH, 6, weight_attr=attr)
        self.out = nn.Linear(6, 1)
        self.table = None
        if table is not None:
            self.table = nn.Embedding(ROWS, WIDTH, padding_idx, sparse=table != "dense")
        self.to(dtype=dtype)
        dice = np.random.default_rng(0)
        for tensor in self.parameters():
            tensor.set_value(dice.normal(0, 0.5, tensor.shape).astype(dtype))
        if table == "remote":
            blockmap.paddle.convert_embeddings(self)

    def forward(self, x, ids, y):
        dtype = self.out.weight.dtype
        x = x.astype(dtype)
        if self.table is not None:
            x = x + self.table(ids).sum(1)
        return (self.out(paddle.tanh(self.hidden(x))) - y.astype(dtype)).square().mean()


def batch(step, part=slice(None)):
    dice = np.random.default_rng(step)
    x, y = dice.normal(size=(BATCH, WIDTH)), dice.normal(size=(BATCH, 1))
    # Paddle's sparse momentum needs some id to repeat, which 32 of these must.
    ids = dice.integers(ROWS, size=(BATCH, 4))
    ids[0, 0] = ROWS - 1  # Its sparse Adam reads past the ids if rows follow the last of them.
    return [paddle.to_tensor(each[part]) for each in (x.astype("f"), ids, y.astype("f"))]


def train(model, optimizer, steps=range(4), part=slice(None)):
    for step in steps:
        model(*batch(step, part)).backward()
        optimizer.step()
        optimizer.clear_grad()


def arrays(holder):
    state = holder.state_dict()
    return {name: np.array(value) for name, value in state.items() if not isinstance(value, dict)}


def wrapped(make_model, make_optimizer):
    """A model and its optimizer in a job, and the same pair alone, with the same names."""
    pairs = []
    for _ in range(2):
        with paddle.utils.unique_name.guard():
            model = make_model()
            pairs.append((model, make_optimizer(model.parameters())))
    (model, optimizer), alone = pairs
    return (model, blockmap.paddle.DistributedOptimizer(optimizer, model)), alone
