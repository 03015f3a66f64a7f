"""`transpile` leaves the plan of a running job alone."""

import socket
import subprocess

import pytest
from samples import programs

import blockmap
from blockmap._command import executable


def test_another_plan_is_refused_until_the_pserver_is_gone(tmp_path):
    with socket.socket() as port:
        port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        port.bind(("127.0.0.1", 0))
        endpoint = f"127.0.0.1:{port.getsockname()[1]}"

        def transpile(mode):
            layout = {"pservers": [endpoint], "trainers": 1, "mode": mode}
            return blockmap.transpile(*programs("sgd_v1"), **layout, out=tmp_path)

        transpile("sync")
        words = [executable(), "pserver", tmp_path]
        with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as pserver:
            try:
                assert any("listening on" in line for line in pserver.stderr)
                transpile("sync")
                with pytest.raises(blockmap.BadInput, match="a job is running on the plan"):
                    transpile("async")
            finally:
                pserver.kill()
        transpile("async")
