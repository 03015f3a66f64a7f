"""Usage: import_order.py MODULE MODULE

Imports the extension and a framework in that order, and has each use the libraries of which the
other has a copy: Protobuf, glog and C++ exceptions. The exit must be clean too.
"""

import ctypes
import importlib
import os
import sys

# Paddle 3.3.1 frees a value of over 15 characters twice when it exits, with or without blockmap.
os.environ["GLOG_vmodule"] = "conn*=2,node=2"  # noqa: SIM112

for name in sys.argv[1:]:
    importlib.import_module(name)

import pytest  # noqa: E402

import blockmap  # noqa: E402


def step_of_torch():
    import torch

    model = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    optimizer = blockmap.torch.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.5), model)
    with pytest.raises(RuntimeError, match="shapes"):
        model(torch.ones(3))
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return model.weight.flatten().tolist()


def step_of_paddle():
    import paddle

    ones = paddle.nn.initializer.Constant(1)
    model = paddle.nn.Linear(2, 1, weight_attr=ones, bias_attr=False)
    sgd = paddle.optimizer.SGD(0.5, parameters=model.parameters())
    optimizer = blockmap.paddle.DistributedOptimizer(sgd, model)
    with pytest.raises(ValueError, match="dim"):
        model(paddle.ones([1, 3]))
    model(paddle.ones([1, 2])).sum().backward()
    optimizer.step()
    description = paddle.base.core.ProgramDesc().serialize_to_string()
    assert paddle.base.core.ProgramDesc(description).num_blocks() == 1
    return model.weight.flatten().tolist()


with pytest.raises(blockmap.BadInput, match="nowhere"):
    blockmap._native.map_tensors("/nowhere")
print(step_of_torch() if "torch" in sys.argv else step_of_paddle())
if "torch" not in sys.argv:  # Some builds of PyTorch share our glog, and initialise it.
    assert not ctypes.CDLL(blockmap._native.__file__)._ZN6google26IsGoogleLoggingInitializedEv() & 1
