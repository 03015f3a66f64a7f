"""The pservers of a script that runs alone."""

from __future__ import annotations

import contextlib
import resource
import socket
import subprocess
import sys
import threading
from pathlib import Path

from .._command import executable
from .._errors import BadInput, Error, JobFailed
from .._lifeline import lifeline
from .place import Settings

_BAD_INPUT_STATUS = 2


class _Pserver:
    def __init__(self, words: list[str]) -> None:
        # In a session of its own, so that a Ctrl-C which the script survives spares it too. When
        # the script ends it exits, after the last save if the script had finished training.
        self.process = subprocess.Popen(
            [executable(), "pserver", "--end-with-script", *words],
            stdin=lifeline().reader,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self.is_up_or_over = threading.Event()
        self._complaint = ""
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def _read_log(self) -> None:
        assert self.process.stderr is not None
        with self.process.stderr as log:
            for raw in log:
                line = raw.decode(errors="backslashreplace").rstrip()
                message = line.partition(": ")[2]
                if line.startswith("blockmap: "):
                    self._complaint = message
                elif message.startswith("listening on"):
                    self.is_up_or_over.set()
                elif message.startswith(("warning", "saved", "resuming")):
                    print(line, file=sys.stderr, flush=True)
        self.process.wait()
        self.is_up_or_over.set()

    def failure(self) -> Error | None:
        status = self.process.poll()
        if not status:
            return None
        self._reader.join()
        kind = BadInput if status == _BAD_INPUT_STATUS else JobFailed
        return kind(self._complaint or f"the script's pserver ended with status {status}")

    def wait(self) -> None:
        self._reader.join()


class OwnPservers:
    def __init__(self, settings: Settings, folder: Path) -> None:
        """Only reserves their ports."""
        self._settings = settings
        self._pservers: list[_Pserver] = []
        self._is_saving_last = False
        self.credentials = folder / "credentials.pem"
        # Each pserver takes a few files here, and the usual soft limit is 1,024.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        self._ports = [socket.socket() for _ in range(settings.pservers)]
        for port in self._ports:
            port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            port.bind(("127.0.0.1", 0))
        self.endpoints = tuple(f"127.0.0.1:{port.getsockname()[1]}" for port in self._ports)

    def start(self, plan: Path) -> None:
        """Returns once all listen."""
        settings = self._settings
        made = subprocess.run(
            [executable(), "credentials", self.credentials],
            stdin=lifeline().writer,
            capture_output=True,
            check=False,
        )
        if made.returncode != 0:
            raise JobFailed(made.stderr.decode(errors="backslashreplace").strip())
        words = [
            str(plan),
            f"--pservers={','.join(self.endpoints)}",
            "--trainers=1",
            f"--credentials={self.credentials}",
            f"--failure-timeout={settings.failure_timeout}",
            f"--log-every={1 << 40}",
        ]
        if settings.checkpoints is not None:
            words += [f"--checkpoints={settings.checkpoints}", "--resume"]
        if settings.checkpoint_every is not None:
            words.append(f"--checkpoint-every={settings.checkpoint_every}")
        for index in range(settings.pservers):
            self._pservers.append(_Pserver([*words, f"--index={index}"]))
        for pserver in self._pservers:
            pserver.is_up_or_over.wait()
            self.raise_failure()

    def has_failed(self) -> bool:
        return any(pserver.process.poll() for pserver in self._pservers)

    def raise_failure(self) -> None:
        for pserver in self._pservers:
            if (failure := pserver.failure()) is not None:
                raise failure

    def finish(self) -> None:
        """Waits for their last checkpoint."""
        self._is_saving_last = True
        for pserver in self._pservers:
            pserver.wait()
        self.raise_failure()

    def kill(self) -> None:
        """Spares those that `finish` was waiting for, which exit once the training is saved."""
        for port in self._ports:
            port.close()
        if self._is_saving_last:
            return
        for pserver in self._pservers:
            pserver.process.kill()
            pserver.wait()
