"""Brings the client's lines to `logging`. python/native/log_queue.cc says why they are queued."""

from __future__ import annotations

import os
import select
import threading

from .. import _native
from .._events import decode
from .._log import log


class ClientLog:
    """Before it is made and after `stop`, the client writes to standard error by itself."""

    def __init__(self) -> None:
        self._process = os.getpid()
        self._lock = threading.RLock()  # Keeps the lines in order.
        self._is_stopped = False
        self._wake_up = os.eventfd(0)
        self._thread = threading.Thread(target=self._forward, name="blockmap log", daemon=True)
        self._thread.start()
        _native.start_log_queue(self._wake_up)

    def _forward(self) -> None:
        waiting = select.poll()
        waiting.register(self._wake_up, select.POLLIN)
        while not self._is_stopped:
            waiting.poll()
            os.eventfd_read(self._wake_up)
            self.flush()

    def flush(self) -> None:
        with self._lock:
            for line in _native.take_log_queue().splitlines():
                if (event := decode(line)) is not None:
                    log(event)

    def stop(self) -> None:
        """It must come before the interpreter ends, which could freeze the thread within a line."""
        if self._is_stopped or os.getpid() != self._process:
            return
        _native.stop_log_queue()
        self._is_stopped = True
        os.eventfd_write(self._wake_up, 1)
        self._thread.join()
        os.close(self._wake_up)
        self.flush()
