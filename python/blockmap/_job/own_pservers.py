"""The pservers of a script that runs alone."""

from __future__ import annotations

import contextlib
import os
import resource
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from .._command import executable
from .._errors import BadInput, Error, JobFailed
from .._events import decode, environment_for
from .._lifeline import lifeline
from .._log import log
from .own_checkpoints import OwnCheckpoints
from .place import Settings

_BAD_INPUT_STATUS = 2
# The script logs the same block map, and a pserver's wait for it is no news to it.
_SHOWN = ("debug", "notice", "warning", "error", "saved")


class _Pserver:
    def __init__(self, words: list[str]) -> None:
        reader, writer = os.pipe()
        self._log = os.fdopen(reader, "rb")
        try:
            # In a session of its own, so that a Ctrl-C which the script survives spares it too.
            # When the script ends it exits, after the last save if the script had finished.
            self.process = subprocess.Popen(
                [executable(), "pserver", "--end-with-script", *words],
                stdin=lifeline().reader,
                stdout=subprocess.DEVNULL,
                stderr=writer,
                env=environment_for(writer),
                start_new_session=True,
            )
        finally:
            os.close(writer)
        self.is_up_or_over = threading.Event()
        self._complaint = ""
        self._stop_reading = os.eventfd(0)
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def _lines(self) -> Iterator[bytes]:
        events, rest = select.poll(), b""
        for descriptor in (self._log, self._stop_reading):
            events.register(descriptor, select.POLLIN)
        while self._log.fileno() in dict(events.poll()):
            if not (piece := os.read(self._log.fileno(), 1 << 16)):
                self.process.wait()
                return
            *lines, rest = (rest + piece).split(b"\n")
            yield from lines

    def _read_log(self) -> None:
        for line in self._lines():
            event = decode(line)
            if event is None:
                print(line.decode(errors="backslashreplace"), file=sys.stderr, flush=True)
            elif event.kind == "exit":
                self._complaint = event.message
            elif event.kind == "listening":
                self.is_up_or_over.set()
            elif event.kind in _SHOWN:
                log(event)
        self.is_up_or_over.set()

    def hand_over(self) -> tuple[int, int]:
        """Its process id and its log, for whoever waits for it once the interpreter is gone."""
        os.eventfd_write(self._stop_reading, 1)
        self._reader.join()
        self.process.returncode = 0  # Else Python warns that it is still running.
        return self.process.pid, os.dup(self._log.fileno())

    def close(self) -> None:
        self._reader.join()
        if not self._log.closed:
            self._log.close()
            os.close(self._stop_reading)

    def failure(self) -> Error | None:
        status = self.process.poll()
        if not status:
            return None
        self._reader.join()
        kind = BadInput if status == _BAD_INPUT_STATUS else JobFailed
        return kind(self._complaint or f"the script's pserver ended with status {status}")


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

    def start(self, plan: Path, checkpoints: OwnCheckpoints) -> None:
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
            *checkpoints.flags(),
        ]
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
            pserver.close()
        self.raise_failure()

    def hand_over(self) -> list[tuple[int, int]]:
        return [pserver.hand_over() for pserver in self._pservers]

    def kill(self) -> None:
        """Spares those that `finish` was waiting for, which exit once the training is saved."""
        for port in self._ports:
            port.close()
        if self._is_saving_last:
            return
        for pserver in self._pservers:
            pserver.process.kill()
            pserver.close()
