"""What the adapters of all frameworks share."""

import sys

if sys.version_info < (3, 10):  # noqa: UP036
    raise ImportError("training from Python needs Python 3.10 or later, for blockmap's extension")
