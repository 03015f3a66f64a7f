import re
import signal
import subprocess
import sys

import pytest

from blockmap._command import executable

MODULE = [sys.executable, "-m", "blockmap"]


def outcome(*words):
    done = subprocess.run(words, capture_output=True, text=True, timeout=60, check=False)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize(
    ("words", "status"), [(["--version"], 0), (["verify", "no such\udcff"], 2)]
)
def test_the_module_is_the_command(words, status):
    result = outcome(*MODULE, *words)
    assert result == outcome(executable(), *words)
    assert result[0] == status


def test_a_job_does_not_inherit_the_signals_that_python_ignores(tmp_path):
    job = ["launch", "--pservers=1", "--trainers=1", f"--log-dir={tmp_path}"]
    job += ["--pserver-command=sleep 60", "--", "grep", "SigIgn", "/proc/self/status"]
    status, output, errors = outcome(*MODULE, *job)
    assert status == 0, errors
    ignored = int(re.search(r"SigIgn:\s*(\w+)", output)[1], 16)
    assert [s for s in (signal.SIGPIPE, signal.SIGXFSZ) if ignored >> (s - 1) & 1] == []
