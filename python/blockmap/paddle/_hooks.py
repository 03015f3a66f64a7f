"""Python code of ours that Paddle calls from within a backward pass."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable

from .._native import call_putting_off_errors


def as_hook(function: Callable[..., object]) -> Callable[..., None]:
    """Paddle turns what a hook raises into SystemError or OSError, Ctrl-C included.

    So on the main thread the next Python code that is no such hook raises it. That is the caller of
    `backward()`, unless the model has Python hooks or layers of its own.
    """
    main_thread = threading.main_thread().ident or 0
    return functools.partial(call_putting_off_errors, function, main_thread)
