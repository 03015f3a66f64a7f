"""One Paddle process's run of a program, in a file. Python 3.7 and Paddle 1.8.5 can write one."""

import numpy as np


def fed(paddle, batch):
    """A batch's pairs of rows and lengths become LoD tensors."""
    fluid = getattr(paddle, "base", None) or paddle.fluid
    return {
        name: fluid.create_lod_tensor(value[0], [list(map(int, value[1]))], fluid.CPUPlace())
        if isinstance(value, tuple)
        else value
        for name, value in batch.items()
    }


def record(paddle, main, startup, loss, batches, path):
    fluid = getattr(paddle, "base", None) or paddle.fluid
    executor, scope = fluid.Executor(fluid.CPUPlace()), fluid.Scope()
    names = [each.name for each in startup.list_vars() if each.persistable]

    def state(prefix):
        return {prefix + name: np.array(scope.find_var(name).get_tensor()) for name in names}

    executor.run(startup, scope=scope)
    arrays, losses = state("init/"), []
    for step, batch in enumerate(batches):
        losses.append(executor.run(main, fed(paddle, batch), [loss], scope=scope)[0].item())
        for name, value in batch.items():
            if isinstance(value, tuple):
                arrays[f"feed{step}/{name}"], arrays[f"lengths{step}/{name}"] = value
            else:
                arrays[f"feed{step}/{name}"] = value
    np.savez_compressed(path, loss=np.float32(losses), loss_name=loss, **arrays, **state("final/"))


def part(arrays, prefix):
    return {key[len(prefix) :]: arrays[key] for key in arrays if key.startswith(prefix)}


def batches_of(arrays):
    for step in range(len(arrays["loss"])):
        batch = part(arrays, f"feed{step}/")
        yield {**batch, **{k: (batch[k], v) for k, v in part(arrays, f"lengths{step}/").items()}}
