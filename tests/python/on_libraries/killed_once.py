"""Usage: killed_once.py PASSES SCRIPT [ARGUMENT...]

Runs the script. The first time, trainer 1 gets SIGKILL after so many backward passes, unless that
is 0. Each of its passes adds a character to the file `passes`, and the kill adds a `!`.
"""

import os
import runpy
import signal
import sys
from pathlib import Path

import torch
from process_group import end_process_group


def count_passes(last):
    log, backward = Path("passes"), torch.autograd.backward

    def counted(*arguments, **options):
        backward(*arguments, **options)
        marks = (log.read_text() if log.exists() else "") + "."
        log.write_text(marks + "!" * (len(marks) == last))
        if len(marks) == last:
            os.kill(os.getpid(), signal.SIGKILL)

    torch.autograd.backward = counted


if __name__ == "__main__":
    if os.environ["RANK"] == "1":
        count_passes(int(sys.argv[1]))
    sys.argv = sys.argv[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")
    end_process_group()
