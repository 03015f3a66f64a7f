"""Usage: train_on_paddle.py --data FEED --weights FILE --steps K [--alone EXAMPLE]

Trains the digits on Paddle 1.8.5, in the role and on the plan that `launch` names, or alone.
"""

import argparse
import json
import os
import zlib
from pathlib import Path

import numpy as np
from paddle import fluid

BATCH_SIZE = 48


def load(path):
    return fluid.Program.parse_from_string(path.read_bytes())


def tensor(name):
    return fluid.global_scope().find_var(name).get_tensor()


def set_initial_values(name, variable, offset=0):
    """Paddle's own would differ from run to run."""
    shape = tensor(name).shape()
    dice = np.random.RandomState(zlib.crc32(variable.encode()))
    values = dice.uniform(-0.1, 0.1, offset + int(np.prod(shape)))[offset:]
    tensor(name).set(values.astype("float32").reshape(shape), fluid.CPUPlace())


def read_feed(path):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    feed = {}
    for name, dtype in (("image", "float32"), ("label", "int64")):
        begin, end = (start + offset for offset in header[name]["data_offsets"])
        feed[name] = np.frombuffer(data[begin:end], dtype).reshape(header[name]["shape"])
    return feed


def train(executor, program, args, variables, rank=0, trainers=1):
    feed = read_feed(args.data)
    for step in range(args.steps):
        rows = slice(step * BATCH_SIZE + rank, (step + 1) * BATCH_SIZE, trainers)
        executor.run(program, feed={name: values[rows] for name, values in feed.items()})
    if rank == 0:
        weights = [np.array(tensor(variable["name"])).ravel() for variable in variables]
        args.weights.write_bytes(np.concatenate(weights).tobytes())
    executor.close()


def main():
    parser = argparse.ArgumentParser()
    for flag in ("--data", "--weights", "--alone"):
        parser.add_argument(flag, type=Path)
    parser.add_argument("--steps", type=int)
    args = parser.parse_args()
    plan = Path(os.environ["BLOCKMAP_PLAN"])
    block_map = json.loads((plan / "block_map.json").read_text())
    variables = block_map["variables"]
    executor = fluid.Executor(fluid.CPUPlace())
    if args.alone:
        executor.run(load(args.alone / "startup.pb"))
        for variable in variables:
            set_initial_values(variable["name"], variable["name"])
        train(executor, load(args.alone / "main.pb"), args, variables)
    elif os.environ["TRAINING_ROLE"] == "PSERVER":
        # As Paddle's Fleet finds its place.
        endpoint = f"{os.environ['POD_IP']}:{os.environ['PADDLE_PORT']}"
        index = os.environ["PADDLE_PSERVERS_IP_PORT_LIST"].split(",").index(endpoint)
        executor.run(load(plan / f"pserver_{index}_startup.pb"))
        for variable in variables:
            for block in variable["blocks"]:
                if block["pserver"] == index:
                    set_initial_values(block["name"], variable["name"], block["offset"])
        executor.run(load(plan / f"pserver_{index}.pb"))
    else:
        rank, trainers = (int(os.environ[f"PADDLE_{n}"]) for n in ("TRAINER_ID", "TRAINERS_NUM"))
        executor.run(load(plan / f"trainer_{rank}_startup.pb"))
        train(executor, load(plan / f"trainer_{rank}.pb"), args, variables, rank, trainers)


if __name__ == "__main__":
    main()
