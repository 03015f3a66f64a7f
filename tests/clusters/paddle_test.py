#!/usr/bin/env python3
"""Stock Paddle 1.8.5 in both roles, on a plan that was made for a count of pservers."""

import array
import json
import shlex

from cluster_case import ClusterCase
from network import words
from prerequisites import CACHE, DIGITS, run_tests
from sshd import SSH_PROGRAMS, start_sshd

PYTHON = CACHE / "paddle18/bin/python"


class StockPaddle(ClusterCase):
    shares_home = False

    @classmethod
    def start_cluster(cls, network):
        head, *servers = map(network.add_host, ("head", "first", "second"))
        cls.ssh = start_sshd(head, dict.fromkeys(servers, 22))
        (head.disk / "hosts.txt").write_text("first\nsecond\n")
        return head

    def setUp(self):
        super().setUp()
        self.script = words(PYTHON, self.shared / "train_on_paddle.py")
        self.data = self.shared / "train.safetensors"

    def launch(self, *flags):
        job = ["--pservers", 2, "--trainers", 2, "--plan", "plan", "--env", "OMP_NUM_THREADS=1"]
        job += ["--trainer-params", f"data:{self.data},weights:{self.weights},steps:10"]
        job += ["--pserver-command", shlex.join(self.script), "--", *self.script]
        return self.head.start("blockmap", "launch", *flags, *job, folder=self.home)

    def take_weights(self):
        weights = array.array("f", self.weights.read_bytes())
        self.weights.unlink()
        return weights

    def read_at_home(self, file):
        return json.loads((self.head.disk / file).read_text())

    def test_trains_here_and_over_ssh_to_the_same_bits_and_like_one_process(self):
        self.transpile("--pservers", 2, "--trainers", 2, "--target", "fluid-1.8")
        self.finish(self.launch())
        here = self.take_weights()

        self.finish(self.launch("--hosts", "hosts.txt", "--ssh", self.ssh))
        self.assertTrue(self.take_weights().tobytes() == here.tobytes(), "the weights differ")
        made, bound = (self.read_at_home(f"{p}/block_map.json") for p in ("plan", "log/bound_plan"))
        self.assertEqual(bound["fingerprint"], made["fingerprint"])
        addresses = [endpoint.split(":")[0] for endpoint in bound["pservers"]]
        self.assertEqual(addresses, [host.address for host in self.network.hosts[1:]])

        flags = ["--data", self.data, "--weights", self.weights, "--steps", 10, "--alone", DIGITS]
        self.at_home("env", "BLOCKMAP_PLAN=plan", "OMP_NUM_THREADS=1", *self.script, *flags)
        # One step of Adam moves a weight by 0.003.
        pairs = zip(here, self.take_weights(), strict=True)
        self.assertEqual([pair for pair in pairs if not abs(pair[0] - pair[1]) < 1e-4], [])


if __name__ == "__main__":
    run_tests([PYTHON, *SSH_PROGRAMS])
