"""A script as Fluid's users write it. Only its last import is blockmap's.

It trains in the role that `blockmap launch` gives it, or alone.
"""

import argparse
import os

import numpy as np
from paddle import fluid

from blockmap import DistributeTranspiler, DistributeTranspilerConfig

BATCH_SIZE = 12
WORDS = 3000

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, nargs=2, required=True, help="the first, and the end")
parser.add_argument("--load")
parser.add_argument("--save", required=True)
parser.add_argument("--reader", action="store_true", help="ops of the program read the data")
parser.add_argument("--no-sync", action="store_true")
parser.add_argument("--compiled", type=int, default=0, help="the number of places")
parser.add_argument("--reduce", action="store_true", help="each gradient to one place")
args = parser.parse_args()

words = fluid.data("words", [None, 1], "int64", lod_level=1)
x = fluid.data("x", [None, 64], "float32")
y = fluid.data("y", [None, 1], "float32")
if args.reader:
    loader = fluid.io.DataLoader.from_generator([words, x, y], capacity=2, iterable=False)
embedded = fluid.layers.embedding(words, [WORDS, 8], is_sparse=True)
hidden = fluid.layers.fc([x, fluid.layers.sequence_pool(embedded, "sum")], 320, act="tanh")
prediction = fluid.layers.fc(hidden, 1)
loss = fluid.layers.mean(fluid.layers.square_error_cost(prediction, y))
feeder = fluid.DataFeeder([words, x, y], fluid.CPUPlace())
rate = fluid.layers.exponential_decay(0.01, decay_steps=2, decay_rate=0.5, staircase=True)
fluid.optimizer.Adam(rate, epsilon=1e-3).minimize(loss)
executor = fluid.Executor(fluid.CPUPlace())


def batch(step):
    dice = np.random.RandomState(step)
    return [
        (dice.randint(WORDS, size=dice.randint(1, 4)), dice.randn(64), dice.randn(1))
        for _ in range(BATCH_SIZE)
    ]


def train(program, trainer_id=0, trainers=1):
    executor.run(fluid.default_startup_program())
    if args.load:
        fluid.io.load_persistables(executor, args.load, program)
    runnable = program
    if args.compiled:
        strategy = fluid.BuildStrategy()
        if args.reduce:
            strategy.reduce_strategy = fluid.BuildStrategy.ReduceStrategy.Reduce
        runnable = fluid.CompiledProgram(program).with_data_parallel(
            loss.name, strategy, places=fluid.cpu_places(args.compiled)
        )
    batches = [batch(step)[trainer_id::trainers] for step in range(*args.steps)]
    if args.reader:
        loader.set_sample_list_generator(lambda: batches)
        loader.start()
    for samples in batches:
        feed = None if args.reader else feeder.feed(samples)
        print("loss", executor.run(runnable, feed=feed, fetch_list=[loss])[0].mean())
    if args.reader:
        loader.reset()
    if trainer_id == 0:
        fluid.io.save_persistables(executor, args.save, program)
    executor.close()


role = os.getenv("TRAINING_ROLE")
if role is None:
    train(fluid.default_main_program())
else:
    trainer_id = int(os.getenv("PADDLE_TRAINER_ID", "0"))
    trainers = int(os.environ["PADDLE_TRAINERS_NUM"])
    pservers = os.environ["PADDLE_PSERVERS_IP_PORT_LIST"]
    endpoint = os.environ["POD_IP"] + ":" + os.environ["PADDLE_PORT"]
    config = DistributeTranspilerConfig()
    config.min_block_size = 4096
    t = DistributeTranspiler(config=config)
    t.transpile(trainer_id, pservers=pservers, trainers=trainers, sync_mode=not args.no_sync)
    if role == "PSERVER":
        pserver_program = t.get_pserver_program(endpoint)
        executor.run(t.get_startup_program(endpoint, pserver_program))
        if args.load:
            fluid.io.load_persistables(executor, args.load, pserver_program)
        executor.run(pserver_program)
    else:
        train(t.get_trainer_program(), trainer_id, trainers)
