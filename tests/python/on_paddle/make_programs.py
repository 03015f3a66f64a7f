"""Writes programs/. From the top of the checkout, once with Paddle 1.8.5 and once with 2.6.2:

PYTHONPATH=. python tests/python/on_paddle/make_programs.py
"""

from pathlib import Path

import numpy as np
import paddle
from recording import record

from examples.export import save

IS_FLUID = paddle.__version__.startswith("1.")
fluid = paddle.fluid if IS_FLUID else paddle.base
dice = np.random.RandomState(0)


def floats(*shape):
    return dice.randn(*shape).astype("float32")


def sentences():
    lengths = dice.randint(1, 5, size=4)
    return {"words": (dice.randint(40, size=(lengths.sum(), 1)), lengths), "y": floats(4, 1)}


def fit(features, optimizer):
    layers = fluid.layers
    error = layers.square_error_cost(layers.fc(features, 1), fluid.data("y", [None, 1]))
    loss = layers.mean(error)
    optimizer.minimize(loss)
    return loss


def embedded_words(**options):
    words = fluid.data("words", [None, 1], "int64", lod_level=1)
    return fluid.layers.embedding(words, [40, 4], is_sparse=True, **options)


def convolution():
    layers = fluid.layers
    filtered = layers.conv2d(fluid.data("image", [None, 1, 6, 6]), 3, 3, bias_attr=False)
    pooled = layers.pool2d(layers.batch_norm(filtered, act="relu"), 2, pool_stride=2)
    loss = fit(pooled, fluid.optimizer.Momentum(0.02, 0.9))
    return loss, lambda: {"image": floats(4, 1, 6, 6), "y": floats(4, 1)}


def sequence_pool():
    pooled = fluid.layers.sequence_pool(embedded_words(padding_idx=7), "sum")
    return fit(pooled, fluid.optimizer.Adam(0.02)), sentences


def dynamic_rnn():
    embedded, rnn = embedded_words(), fluid.layers.DynamicRNN()
    with rnn.block():
        word, memory = rnn.step_input(embedded), rnn.memory(shape=[5])
        hidden = fluid.layers.fc([word, memory], 5, act="tanh")
        rnn.update_memory(memory, hidden)
        rnn.output(hidden)
    return fit(fluid.layers.sequence_last_step(rnn()), fluid.optimizer.Adagrad(0.05)), sentences


def static_rnn():
    projected = fluid.layers.fc(fluid.data("x", [3, None, 4]), 4, num_flatten_dims=2)
    rnn = fluid.layers.StaticRNN()
    with rnn.step():
        now = rnn.step_input(projected)
        memory = rnn.memory(shape=[-1, 5], batch_ref=now)
        hidden = fluid.layers.fc([now, memory], 5, act="tanh")
        rnn.update_memory(memory, hidden)
        rnn.step_output(hidden)
    loss = fit(fluid.layers.reduce_mean(rnn(), 0), fluid.optimizer.SGD(0.1))
    return loss, lambda: {"x": floats(3, 4, 4), "y": floats(4, 1)}


def lstm_transformer():
    nn, data = paddle.nn, paddle.static.data
    # The ids are computed, so that ops run on both sides of the remote lookup.
    hidden = nn.Embedding(40, 4, sparse=True)(data("words", [None, 3], "int64") % 40)
    hidden = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)(nn.LSTM(4, 4)(hidden)[0])
    loss = nn.functional.mse_loss(nn.Linear(4, 1)(hidden.mean(1)), data("y", [None, 1]))
    paddle.optimizer.Adam(0.01, epsilon=1e-3, grad_clip=nn.ClipGradByGlobalNorm(0.5)).minimize(loss)
    return loss, lambda: {"words": dice.randint(1000, size=(4, 3)), "y": floats(4, 1)}


if not IS_FLUID:
    paddle.enable_static()
MAKERS = [convolution, sequence_pool, dynamic_rnn, static_rnn] if IS_FLUID else [lstm_transformer]
for make in MAKERS:
    main, startup = fluid.Program(), fluid.Program()
    startup.random_seed = 1
    with fluid.program_guard(main, startup), fluid.unique_name.guard():
        loss, next_batch = make()
    folder = Path(__file__).parent / "programs" / make.__name__
    save(main, startup, folder)
    record(paddle, main, startup, loss.name, [next_batch() for _ in range(5)], folder / "run.npz")
