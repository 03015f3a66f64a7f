"""Starts the processes of a job on the digits one by one, as a user does."""

import contextlib
import os
import shutil
import socket
import subprocess
import time

from samples import DIGITS

from blockmap._command import executable

SECONDS = 60


def eventually(condition):
    """Whether it came true within a deadline that only a hang should miss."""
    deadline = time.monotonic() + SECONDS
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


class Process:
    def __init__(self, words, log, **options):
        self._log = log
        with log.open("wb") as stream:
            self.popen = subprocess.Popen(words, stdout=stream, stderr=stream, **options)

    @property
    def log(self):
        return self._log.read_text()

    def logs(self, text):
        eventually(lambda: text in self.log or self.popen.poll() is not None)
        return text in self.log

    def wait(self):
        return self.popen.wait(SECONDS)


class Job(contextlib.ExitStack):
    """Its processes run in `folder`, and are killed at the end of the `with`."""

    def __init__(self, folder, host="127.0.0.1", pservers=1, trainers=1):
        super().__init__()
        self.folder = folder
        self.executable = executable()
        self._count = 0
        shutil.copyfile(DIGITS / "train.safetensors", folder / "data")
        self.endpoints = [f"{host}:{self._reserve_port()}" for _ in range(pservers)]
        self.layout = [f"--pservers={','.join(self.endpoints)}", f"--trainers={trainers}"]
        programs = [DIGITS / "main.pb", "--startup", DIGITS / "startup.pb"]
        assert self.start("transpile", *programs, *self.layout, "--out=plan").wait() == 0

    def _reserve_port(self):
        port = self.enter_context(socket.socket())
        port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        port.bind(("127.0.0.1", 0))
        return port.getsockname()[1]

    def start(self, *words, ulimit=None, user=None):
        """No process has a home folder."""
        self._count += 1
        shell = ["sh", "-c", f'ulimit {ulimit} && exec "$@"', "sh"] if ulimit else []
        process = Process(
            [*shell, self.executable, *words],
            self.folder / f"log{self._count}",
            cwd=self.folder,
            env={**os.environ, "HOME": "/nonexistent", "TMPDIR": str(self.folder)},
            user=user,
        )
        self.callback(process.wait)
        self.callback(process.popen.kill)
        return process

    def pserver(self, *flags, index=0, **options):
        return self.start("pserver", "plan", f"--index={index}", *flags, **options)

    def trainer(self, *flags, rank=0, **options):
        data = ["--data=data", "--batch-size=64", "--steps=2"]
        return self.start("trainer", "plan", f"--rank={rank}", *data, *flags, **options)
