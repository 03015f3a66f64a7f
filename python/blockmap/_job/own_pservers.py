"""The pservers that a script starts itself: alone, or under a launcher that starts none."""

from __future__ import annotations

import contextlib
import itertools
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
from . import machines
from .own_checkpoints import OwnCheckpoints, choose
from .place import Place, Settings
from .rendezvous import Gather, meet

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


def _make_credentials(path: Path) -> str:
    made = subprocess.run(
        [executable(), "credentials", path],
        stdin=lifeline().writer,
        capture_output=True,
        check=False,
    )
    if made.returncode != 0:
        raise JobFailed(made.stderr.decode(errors="backslashreplace").strip())
    return path.read_text()


def _job_flags(settings: Settings, checkpoints: OwnCheckpoints, seed: int | None) -> list[str]:
    named = {
        "connect-timeout": settings.connect_timeout,
        "failure-timeout": settings.failure_timeout,
        "log-every": 1 << 40,
        "checkpoint-every": settings.checkpoint_every,
        "seed": settings.seed,
        "default-seed": seed,
        "prometheus": settings.prometheus,
    }
    flags = [f"--{name}={value}" for name, value in named.items() if value is not None]
    flags += [f"--rename={old}={new}" for old, new in settings.rename]
    flags += [f"--leave-out={name}" for name in settings.leave_out]
    return flags + checkpoints.flags()


class OwnPservers:
    """Every trainer has one. The first trainer of a machine starts the pservers there."""

    def __init__(self, settings: Settings, place: Place, folder: Path, seed: int | None) -> None:
        """Agrees with the other trainers on the pservers, as trainer 0 wants them. Starts none."""
        self._place = place
        self._pservers: list[_Pserver] = []
        self._ports: dict[int, socket.socket] = {}  # By the index of a pserver that is to start.
        self._is_saving_last = False
        self.credentials = folder / "credentials.pem"
        self.checkpoints = OwnCheckpoints()
        """Only trainer 0 looks after them."""
        # Each pserver takes a few files here, and the usual soft limit is 1,024.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        try:
            with meet(place.task, settings.connect_timeout) as gather:
                is_on_one_machine = self._agree_on_endpoints(gather, settings.pservers)
                self._agree_on_job(gather, settings, folder if is_on_one_machine else None, seed)
        except BaseException:
            self.kill()
            raise

    def _agree_on_endpoints(self, gather: Gather, count: int | None) -> bool:
        """Reserves this trainer's ports. Returns whether all trainers share a machine."""
        wishes = gather([machines.this_machine(), count])
        everyones = [machines.Machine(*machine) for machine, _ in wishes]
        starters = machines.first_ranks(everyones)
        count = wishes[0][1] or len(starters)
        own = [j for j in range(count) if starters[j % len(starters)] == self._place.rank]
        endpoints = []
        if own:
            address = machines.address_among(everyones)
            family = socket.AF_INET6 if ":" in address.listened_on else socket.AF_INET
            for index in own:
                port = self._ports[index] = socket.socket(family)
                port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                port.bind((address.listened_on, 0))
                endpoints.append([index, machines.endpoint(address.called, port.getsockname()[1])])
        self.endpoints = tuple(each for _, each in sorted(itertools.chain(*gather(endpoints))))
        return len(starters) == 1

    def _agree_on_job(
        self, gather: Gather, settings: Settings, scratch: Path | None, seed: int | None
    ) -> None:
        decided = None
        if self._place.rank == 0:
            self.checkpoints = choose(settings, scratch, is_launched=self._place.trainers > 1)
            flags = _job_flags(settings, self.checkpoints, seed)
            decided = flags, self.checkpoints.is_read_only, _make_credentials(self.credentials)
        self._flags, self.only_reads, credentials = gather(decided)[0]
        if self._place.rank != 0:
            self.credentials.touch(0o600)
            self.credentials.write_text(credentials)

    def start(self, plan: Path) -> None:
        """Returns once this trainer's listen."""
        words = [
            str(plan),
            f"--pservers={','.join(self.endpoints)}",
            f"--trainers={self._place.trainers}",
            f"--credentials={self.credentials}",
            *self._flags,
        ]
        for index, port in self._ports.items():
            listen = machines.endpoint(*port.getsockname()[:2])
            self._pservers.append(_Pserver([*words, f"--index={index}", f"--listen={listen}"]))
        for pserver in self._pservers:
            pserver.is_up_or_over.wait()
            self.raise_failure()

    def has_failed(self) -> bool:
        return any(pserver.process.poll() for pserver in self._pservers)

    def await_exit(self) -> None:
        """Pserver 0 tells trainers why it ends, but only its exit status tells bad input."""
        for pserver in self._pservers[:1]:
            with contextlib.suppress(subprocess.TimeoutExpired):
                pserver.process.wait(2)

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
        for port in self._ports.values():
            port.close()
        if self._is_saving_last:
            return
        for pserver in self._pservers:
            pserver.process.kill()
            pserver.close()
