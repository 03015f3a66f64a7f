"""Waits that end on a condition. The limit only turns a hang into a failure."""

import time
from typing import NamedTuple

LIMIT_SECONDS = 120


def wait_until(condition, what, interval=0.05, explain=str):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + LIMIT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {LIMIT_SECONDS} s for {what}\n{explain()}"
        time.sleep(interval)
    return value


class Result(NamedTuple):
    status: int
    output: str


class Running:
    """A command, or a job that an engine runs."""

    poll_seconds = 0.02

    def status(self):
        """As a shell gives it, or None until the end."""
        raise NotImplementedError

    def output(self):
        raise NotImplementedError

    def wait(self):
        wait_until(lambda: self.status() is not None, "the end", self.poll_seconds, self.output)
        return Result(self.status(), self.output())

    def wait_for(self, condition, what):
        """Fails at once if the end comes first."""

        def holds():
            ended = self.status() is not None
            value = condition()
            assert value or not ended, f"ended with {self.status()} before {what}:\n{self.output()}"
            return value

        return wait_until(holds, what, self.poll_seconds, self.output)
