"""The lines of the client and of a script's own pservers."""

import os
import re
import subprocess
import sys

TRAIN = """
import logging, os, sys, threading, torch, blockmap

def train(name="w"):
    model = torch.nn.ParameterDict({name: torch.nn.Parameter(torch.ones(2))})
    optimizer = blockmap.torch.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.5), model)
    model[name].sum().backward()
    optimizer.step()
    return optimizer
"""


def run(code, **variables):
    done = subprocess.run(
        [sys.executable, "-c", TRAIN + code],
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-1000:]
    return done


def test_the_lines_reach_a_handler_and_no_thread_is_left():
    done = run("""
handler = logging.StreamHandler(sys.stdout)
handler.setFormatter(logging.Formatter("%(role)s %(message).5s"))
logging.getLogger("blockmap").handlers = [handler]
blockmap.configure(checkpoints="saved")
train().close()
assert threading.active_count() == 1
""")
    assert {"transpile plan ", "trainer 0 plan ", "pserver 0 saved"} <= set(done.stdout.split("\n"))
    assert done.stderr == ""


def test_a_megabyte_of_block_map_is_logged_before_the_script_goes_on():
    done = run("train('w' * 2**20); os._exit(0)", GLOG_minloglevel="3")
    (line,) = [line for line in done.stderr.splitlines() if "Z trainer 0: " in line]
    assert line.endswith("w" * 2**20 + "': [(0, 2)]}")


def test_a_forked_child_neither_waits_for_the_log_nor_repeats_it():
    done = run("""
optimizer = train("first")
if os.fork() == 0:
    sys.exit()
assert os.wait()[1] == 0
train("second")
""")
    assert re.findall(r"Z trainer 0: .* block map: \{'(\w+)'", done.stderr) == ["first", "second"]
