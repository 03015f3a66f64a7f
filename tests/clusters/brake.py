"""Holds a job in the middle of its training, so that no test races against its end."""

import contextlib
import fcntl
import os
import time

PAGE_BYTES = 4096
# At this pace a job of a few hundred steps outlasts any wait for a signal.
CREEP_SECONDS = 2


class Brake:
    """A pipe for the trainers' --metrics. While it is full they cannot take another step."""

    def __init__(self, path):
        os.mkfifo(path)
        self.flags = ["--metrics", path, "--log-every", 1]
        self.pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        fcntl.fcntl(self.pipe, fcntl.F_SETPIPE_SZ, PAGE_BYTES)

    def allow_a_few_steps(self):
        with contextlib.suppress(BlockingIOError):
            os.read(self.pipe, PAGE_BYTES)

    def advance_until(self, condition, pause=0):
        """Returns `condition`, changed to let the job go on while it is false."""
        last = 0

        def holds():
            nonlocal last
            if not (value := condition()) and time.monotonic() >= last + pause:
                last = time.monotonic()
                self.allow_a_few_steps()
            return value

        return holds

    def creep_until(self, condition):
        """For a signal, which a job acts on only when its step ends."""
        return self.advance_until(condition, CREEP_SECONDS)

    def release(self):
        fcntl.fcntl(self.pipe, fcntl.F_SETPIPE_SZ, 1 << 20)

    def close(self):
        os.close(self.pipe)
