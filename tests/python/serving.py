"""Runs `blockmap export` and `blockmap serve` for a test."""

import contextlib
import socket
import subprocess
import time

from blockmap._command import executable


def export(checkpoint, out, *flags):
    subprocess.run([executable(), "export", checkpoint, "--out", out, *flags], check=True)
    return out


def free_ports(count):
    """The first of so many in a row, below those that the kernel gives to callers."""
    for first in range(24_000 + time.time_ns() % 4000, 32_000, count):
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            for port in range(first, first + count):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first
    raise AssertionError("no port is free")


@contextlib.contextmanager
def running(*words, **options):
    with subprocess.Popen([*map(str, words)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def serving(checkpoints, log, *flags, pservers=2):
    """Gives the pservers' addresses."""
    first = free_ports(pservers)
    addresses = [f"127.0.0.1:{first + index}" for index in range(pservers)]
    words = ["serve", checkpoints, "--pservers", ",".join(addresses), *flags]
    with log.open("w") as file, running(executable(), *words, stderr=file):
        yield addresses


def wait_until(is_done, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := is_done()):
        assert time.monotonic() < deadline, "it did not come about"
        time.sleep(0.02)
    return result
