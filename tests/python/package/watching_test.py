"""`blockmap status` on a running job, and on read-only pservers."""

import json
import os
import re
import signal
import socket
import subprocess
import time

import pytest
from samples import ROOT, train_digits
from serving import running, serving, wait_until
from watched_job import KEYS, watched_job

from blockmap._command import executable


def status_of(job):
    words = [executable(), "status", job, "--json"]
    done = subprocess.run(words, capture_output=True, check=False)
    return json.loads(done.stdout) if done.returncode == 0 else {"step": -1}


def trainer_one_of(run):
    pattern = f" trainer {re.escape(str(run))} .*--rank[= ]1( |$)"
    return int(subprocess.check_output(["pgrep", "--full", pattern]))


def test_it_names_the_slowest_trainer_and_the_fullest_table(tmp_path):
    with watched_job(tmp_path) as run:
        wait_until(lambda: status_of(run)["step"] > 5)
        slow = trainer_one_of(run)
        os.kill(slow, signal.SIGSTOP)
        time.sleep(1)
        os.kill(slow, signal.SIGCONT)
        stopped_at = status_of(run)["step"]
        wait_until(lambda: status_of(run)["step"] > stopped_at + 1)
        status = status_of(run)
        words = [executable(), "status", run, "--watch", "--interval=50ms"]
        with running(*words, stdout=subprocess.PIPE, text=True) as watch:
            shown = "".join(watch.stdout.readline() for _ in range(24))
    assert (status["slowest_trainer"], status["fullest_table"]) == (1, "table")
    (table,) = status["tables"]
    assert (table["keys"], table["admissions"], table["evictions"]) == (KEYS, KEYS, 0)
    assert table["share_of_cap"] == pytest.approx(table["memory_bytes"] / 2**30, rel=0.01)
    assert re.search(r"step \d+, [\d.]+ steps/s\nslowest: trainer \d", shown), shown
    assert "fullest: table, with 0.0% of its max_memory" in shown


def test_a_read_only_pserver_says_what_it_serves(tmp_path):
    with serving(ROOT / "tests/fixtures/formats/checkpoint_v1", tmp_path / "log") as addresses:
        wait_until(lambda: status_of(",".join(addresses))["step"] == 6)


def test_a_port_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        words = [executable(), *train_digits(tmp_path / "run"), f"--prometheus={port}"]
        done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert done.returncode != 0
    assert f"--prometheus: cannot listen on 127.0.0.1:{port}" in done.stderr
