"""fluid_script.py as a job on stock Paddle's pservers, against the same script alone."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from paddle import fluid

from blockmap._command import executable

SCRIPT = [sys.executable, str(Path(__file__).with_name("fluid_script.py"))]


def train(load, steps, save, *flags, layout=None):
    words = [*SCRIPT, "--steps", *map(str, steps), f"--save={save}", *flags]
    words += [f"--load={load}"] if load else []
    if layout:
        job = [f"--pservers={layout[0]}", f"--trainers={layout[1]}", f"--log-dir={save}.log"]
        job += ["--pserver-command", " ".join(map(shlex.quote, words))]
        words = [executable(), "launch", *job, "--", *words]
    subprocess.run(words, env={**os.environ, "OMP_NUM_THREADS": "1"}, timeout=120, check=True)
    return save


def saved(folder):
    names = [path.name for path in folder.iterdir()]
    program = fluid.Program()
    for name in names:
        variable = program.global_block().create_var(name=name, persistable=True)
        attributes = {"file_path": str(folder / name)}
        program.global_block().append_op(type="load", outputs={"Out": variable}, attrs=attributes)
    scope = fluid.Scope()
    fluid.Executor(fluid.CPUPlace()).run(program, scope=scope)
    return {name: np.array(scope.find_var(name).get_tensor()) for name in names}


def assert_same(folder, reference):
    got, want = saved(folder), saved(reference)
    assert got.keys() == want.keys()
    for name, wanted in want.items():
        assert (got[name].dtype, got[name].shape) == (wanted.dtype, wanted.shape), name
        # A step moves a weight by up to 0.01.
        np.testing.assert_allclose(got[name], wanted, 1e-4, 1e-5, equal_nan=False, err_msg=name)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return train(None, (0, 0), tmp_path_factory.mktemp("start"))


@pytest.fixture(scope="module")
def alone(start, tmp_path_factory):
    end = train(start, (0, 6), tmp_path_factory.mktemp("alone"))
    assert np.abs(saved(end)["fc_0.w_0"] - saved(start)["fc_0.w_0"]).max() > 0.01
    return end


def test_a_job_that_is_saved_and_resumed_on_other_pservers_equals_one_process(
    start, alone, tmp_path
):
    half = train(start, (0, 3), tmp_path / "half", layout=(2, 2))
    assert_same(train(half, (3, 6), tmp_path / "end", layout=(3, 1)), alone)


@pytest.mark.parametrize("flags", ["--no-sync --reader", "--compiled=2", "--compiled=2 --reduce"])
def test_one_trainer_equals_one_process(flags, start, alone, tmp_path):
    assert_same(train(start, (0, 6), tmp_path / "end", *flags.split(), layout=(2, 1)), alone)
