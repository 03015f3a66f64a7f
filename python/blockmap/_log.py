"""The logger "blockmap", which writes the commands' line format to standard error by default."""

from __future__ import annotations

import logging
import sys
import time

from ._events import Event

_LEVELS = {"debug": logging.DEBUG, "warning": logging.WARNING, "error": logging.ERROR}
_LABELS = {logging.WARNING: "warning: ", logging.ERROR: "error: "}


class _StandardError(logging.Handler):
    """It looks `sys.stderr` up for each line, since notebooks and tests replace that."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            seconds = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
            role, label = getattr(record, "role", record.name), _LABELS.get(record.levelno, "")
            text = self.format(record)
            # One write, so that processes which share the stream do not mix their lines.
            sys.stderr.write(f"{seconds}.{int(record.msecs):03}Z {role}: {label}{text}\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)


_default_handler = _StandardError()
_logger = logging.getLogger("blockmap")
# A script may have set the logger up before it imported us. The root logger is left out, since its
# handlers would print each line again, or take the block map away from the process's log.
if not _logger.handlers:
    _logger.addHandler(_default_handler)
    _logger.propagate = False
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.DEBUG)  # There are no such lines unless GLOG_v asks for them.


def log(event: Event) -> None:
    level, is_block_map = _LEVELS.get(event.kind, logging.INFO), event.kind == "block_map"
    if not is_block_map and not _logger.isEnabledFor(level):
        return
    record = _logger.makeRecord(
        _logger.name, level, "", 0, event.message, (), None, extra={"role": event.role}
    )
    record.created = event.unix_microseconds / 1e6
    record.msecs = event.unix_microseconds // 1000 % 1000
    # `logging.config` disables all existing loggers unless it is told not to.
    if is_block_map and (_logger.disabled or not _logger.hasHandlers()):
        _default_handler.handle(record)
    else:
        _logger.handle(record)
