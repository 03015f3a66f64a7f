"""Runs a test's own functions as the trainers of a job, and compares what they end with."""

import contextlib
import inspect
import os
import pickle
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import blockmap
from blockmap._command import executable
from blockmap._job.session import Session
from blockmap._native import Reduction

_SECONDS = 120
_PACKAGES = str(Path(blockmap.__file__).absolute().parents[1])


def _results_in(folder):
    return [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("result*"))]


class Launcher:
    def __init__(self, folder):
        self._folder = folder
        self._count = 0

    def _prepare(self, function, arguments):
        self._count += 1
        folder = self._folder / f"job{self._count}"
        folder.mkdir()
        call = (inspect.getfile(function), function.__name__, arguments)
        (folder / "call").write_bytes(pickle.dumps(call))
        return folder

    def results_under(self, launchers, function, *arguments):
        """Without `blockmap launch`. Each of `launchers` is the variables of a process, and the
        words that come before the script."""
        folder = self._prepare(function, arguments)
        (temporary := folder / "tmp").mkdir()
        common = {"OMP_NUM_THREADS": "1", "PYTHONPATH": _PACKAGES, "TMPDIR": temporary}
        with contextlib.ExitStack() as stack:
            processes = []
            for variables, words in launchers:
                own = {name: str(value) for name, value in (common | variables).items()}
                command = [sys.executable, *words, __file__, folder]
                processes.append(subprocess.Popen(command, cwd=folder, env=os.environ | own))
                stack.callback(processes[-1].wait)
                stack.callback(processes[-1].terminate)
            statuses = [process.wait(_SECONDS) for process in processes]
        assert not any(statuses), f"the launchers ended with {statuses}"
        assert list(folder.rglob("blockmap-script-*")) == []
        return _results_in(folder)

    def run(self, function, *arguments, pservers=1, trainers=2, flags=(), saves_by_default=False):
        """The finished `blockmap launch`, with each trainer's return value in `results`."""
        folder = self._prepare(function, arguments)
        layout = [f"--pservers={pservers}", f"--trainers={trainers}", f"--log-dir={folder}/log"]
        asks_to_save = any(str(f).startswith(("--checkpoints", "--continue-from")) for f in flags)
        if not saves_by_default and not asks_to_save:
            layout.append("--no-checkpoints")
        job = subprocess.run(
            [executable(), "launch", *layout, *flags, "--", sys.executable, __file__, folder],
            cwd=folder,  # Where a job saves by default.
            env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": _PACKAGES},
            capture_output=True,
            text=True,
            timeout=_SECONDS,
            check=False,
        )
        job.folder = folder
        job.results = _results_in(folder)
        return job

    def results(self, function, *arguments, **options):
        job = self.run(function, *arguments, **options)
        assert job.returncode == 0, job.stdout + job.stderr
        return job.results


def fail_on_trainer_one(folder):
    """Trainer 0 returns once its client knows of that failure, and its script does not."""
    # Else the failure could overtake the answer to trainer 0's call before this one.
    has_arrived = folder / "arrived"
    if blockmap.rank() == 1:
        while not has_arrived.exists():
            time.sleep(0.01)
        raise ValueError("no more data")
    has_arrived.touch()
    with contextlib.suppress(blockmap.JobFailed):
        Session.current.client.all_reduce("nothing", Reduction.sum, np.empty(0))
        raise AssertionError("the job has not failed")


def once(key):
    """True for the first of a job's processes that asks with this key."""
    path = Path(f"once {key}")
    is_first = not path.exists()
    path.touch()
    return is_first


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_pserver(index):
    """One of this job's, whose processes all work in a folder of their own."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            words = (process / "cmdline").read_text().replace("=", "\0")
            if f"\0--index\0{index}\0" in words and (process / "cwd").samefile("."):
                os.kill(int(process.name), signal.SIGKILL)
                return
    raise AssertionError(f"the job has no pserver {index}")


def assert_close(got, want):
    """Two dicts of arrays, within the tolerance that docs/frameworks.md states."""
    assert got.keys() == want.keys()
    for name, wanted in want.items():
        atol, rtol = (1e-10, 1e-9) if wanted.dtype == np.float64 else (1e-5, 1e-4)
        np.testing.assert_allclose(got[name], wanted, rtol, atol, equal_nan=False, err_msg=name)


def assert_same_bits(got, want):
    assert got.keys() == want.keys()
    assert [name for name in want if got[name].tobytes() != want[name].tobytes()] == []


def _be_a_trainer(folder):
    path, name, arguments = pickle.loads((folder / "call").read_bytes())
    sys.path.insert(0, str(Path(path).parent))
    result = runpy.run_path(path)[name](*arguments)
    (folder / f"result{blockmap.rank()}").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _be_a_trainer(Path(sys.argv[1]))
