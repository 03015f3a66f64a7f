"""What a script that runs alone has started ends with it, however it ends."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch
from by_hand import SECONDS, eventually
from torch_cases import Net, train, wrapped

import blockmap
from blockmap._command import executable
from blockmap._job import own_pservers

# Each script is forked from a process that has imported PyTorch, which takes seconds.
SCRIPTS = multiprocessing.get_context("forkserver")
SCRIPTS.set_forkserver_preload(["torch", "torch._dynamo"])


def be_a_script(folder, function, arguments):
    os.chdir(folder)
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder / "tmp")
    function(*arguments)


class Scripts:
    def __init__(self, folder):
        self.folder = folder
        (folder / "tmp").mkdir()

    def run(self, function, *arguments):
        script = SCRIPTS.Process(target=be_a_script, args=(self.folder, function, arguments))
        script.start()
        script.join(SECONDS)
        status = script.exitcode
        script.kill()
        return status

    def commands(self):
        """The processes that the scripts have started, other than by a fork."""
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if f"TMPDIR={self.folder}/tmp\0".encode() in (process / "environ").read_bytes():
                    found[int(process.name)] = (process / "cmdline").read_bytes()
        return found

    def assert_nothing_is_left(self):
        def left():
            return [*self.commands().values(), *(self.folder / "tmp").glob("blockmap*")]

        assert eventually(lambda: not left()), left()

    def has_saved(self):
        export = [executable(), "export", "saved", "--out=export"]
        return subprocess.run(export, cwd=self.folder, check=False).returncode == 0


@pytest.fixture
def scripts(tmp_path):
    made = Scripts(tmp_path)
    yield made
    (tmp_path / "over").touch()
    for process in made.commands():
        os.kill(process, signal.SIGKILL)


def die(number=signal.SIGKILL):
    os.kill(os.getpid(), number)


def trained(model=None, **settings):
    """Its pservers would wait for longer than any test does."""
    blockmap.configure(pservers=2, connect_timeout=3600, failure_timeout=3600, **settings)
    model = model or Net()
    optimizer = wrapped(torch.optim.Adam(model.parameters()), model)
    train(model, optimizer, [0])
    return model, optimizer


def fork_a_worker():
    """It holds the script's descriptors until the test is over."""
    if os.fork() == 0:
        while not Path("over").exists():
            time.sleep(0.05)
        os._exit(0)


def dies_before_it_connects(number):
    start = own_pservers.OwnPservers.start

    def start_and_die(*arguments, **options):
        start(*arguments, **options)
        fork_a_worker()
        die(number)

    own_pservers.OwnPservers.start = start_and_die
    trained(checkpoints="saved")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_script_that_is_killed_before_it_connects(scripts, number):
    assert scripts.run(dies_before_it_connects, number) == -number
    scripts.assert_nothing_is_left()


def ends_while_training(mode, ending):
    trained(mode=mode)
    fork_a_worker()
    if ending == "exec":
        os.execve(sys.executable, [sys.executable, "-c", "pass"], {})
    die() if ending == "kill" else os._exit(0)


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("ending", ["kill", "_exit", "exec"])
def test_a_script_that_ends_before_its_worker(scripts, mode, ending):
    assert scripts.run(ends_while_training, mode, ending) == (-9 if ending == "kill" else 0)
    scripts.assert_nothing_is_left()


def outlives_its_thread_and_workers():
    made = []
    thread = threading.Thread(target=lambda: made.extend(trained(checkpoints="saved")))
    thread.start()
    thread.join()
    model, optimizer = made
    loader = torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork")
    train(model, optimizer, [int(step) for step in loader])
    optimizer.close()


def test_the_end_of_a_thread_or_a_worker_is_not_the_scripts(scripts):
    assert scripts.run(outlives_its_thread_and_workers) == 0
    scripts.assert_nothing_is_left()
    assert scripts.has_saved()


def ends_in_the_last_save(is_killed):
    """close() waits for a pserver by joining the thread that reads its log."""
    join = threading.Thread.join

    def end(_):
        threading.Thread.join = join
        if is_killed:
            die()
        raise KeyboardInterrupt

    model = Net()
    model.ballast = torch.nn.Parameter(torch.zeros(1 << 22))
    _, optimizer = trained(model, checkpoints="saved")
    threading.Thread.join = end
    with contextlib.suppress(KeyboardInterrupt):
        optimizer.close()


@pytest.mark.parametrize("is_killed", [True, False])
def test_the_last_save_outlives_a_script_that_has_finished(scripts, is_killed):
    assert scripts.run(ends_in_the_last_save, is_killed) == (-9 if is_killed else 0)
    scripts.assert_nothing_is_left()
    assert scripts.has_saved()


def dies_after_starting(count):
    class Popen(subprocess.Popen):
        def __init__(self, *arguments, **options):
            nonlocal count
            super().__init__(*arguments, **options)
            if (count := count - 1) == 0:
                die()

    subprocess.Popen = Popen
    trained(checkpoints="saved")[1].close()


def test_a_script_that_is_killed_after_any_command_of_its_start(scripts):
    count = 1
    while (status := scripts.run(dies_after_starting, count)) == -signal.SIGKILL:
        scripts.assert_nothing_is_left()
        count += 1
    assert (status, count > 4) == (0, True)
