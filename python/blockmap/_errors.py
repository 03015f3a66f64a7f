"""The exceptions. Their messages are those that the command prints."""


class Error(Exception):
    """Any of blockmap's."""


class BadInput(Error, ValueError):
    """A program, a file or an argument is refused. The command would exit with 2."""


class JobFailed(Error, RuntimeError):
    """The job has ended early. The message names the process that caused it."""
