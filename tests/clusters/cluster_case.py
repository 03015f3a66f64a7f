"""What the tests of a back end start from: its cluster, a folder, a plan and the local result."""

import functools
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path
from typing import NamedTuple

from brake import Brake
from network import Network, words
from prerequisites import BLOCKMAP, DIGITS
from waiting import wait_until

PSERVERS, TRAINERS = 2, 3
PROGRAMS = [DIGITS / "main.pb", "--startup", DIGITS / "startup.pb"]
TRAINING = ["--batch-size", 48, "--steps", 200, "--shuffle"]
JOB = ["--pservers", PSERVERS, "--trainers", TRAINERS, "--plan", "plan"]


@functools.cache
def local_weights():
    """By `train`, which shares no placing or binding with `launch`."""
    with tempfile.TemporaryDirectory() as out:
        layout = ["--pservers", 1, "--trainers", TRAINERS, "--out", out]
        data = ["--data", DIGITS / "train.safetensors"]
        command = words(BLOCKMAP, "train", *PROGRAMS, *layout, *data, *TRAINING)
        subprocess.run(command, check=True, capture_output=True)
        return Path(out, "weights.safetensors").read_bytes()


class Record(NamedTuple):
    """What commands/record wrote down."""

    arguments: list
    variables: dict
    host: str
    cores: int

    @classmethod
    def read(cls, stem):
        def part(name):
            return os.fsdecode(Path(f"{stem}.{name}").read_bytes())

        variables = dict(each.split("=", 1) for each in part("variables").split("\0")[:-1])
        arguments = part("arguments").split("\0")[:-1]
        return cls(arguments, variables, part("host").strip(), int(part("cores")))


class ClusterCase(unittest.TestCase):
    """The tests of a class share a cluster. The user sits at its `head`, in the folder `home`.

    All hosts see `shared`, which is also `home` unless the back end needs no shared folder.
    """

    shares_home = True
    maxDiff = None

    @classmethod
    def start_cluster(cls, network):
        """Returns the head."""
        raise NotImplementedError

    def launch(self, *flags):
        """Starts `blockmap launch` with these flags through the back end, and returns the job."""
        raise NotImplementedError

    @classmethod
    def setUpClass(cls):
        cls.network = cls.enterClassContext(Network())
        cls.head = cls.start_cluster(cls.network)
        cls.network.mark_daemons()

    def setUp(self):
        self.shared = Path(tempfile.mkdtemp(prefix="a job's folder ", dir=self.network.shared))
        shutil.copytree(Path(__file__).with_name("commands"), self.shared, dirs_exist_ok=True)
        shutil.copy(DIGITS / "train.safetensors", self.shared)
        self.home = self.shared if self.shares_home else self.network.local
        self.weights, self.checkpoints = self.shared / "weights", self.shared / "checkpoints"
        self.trainer = ["blockmap", "trainer", "--data", self.shared / "train.safetensors"]
        self.trainer += [*TRAINING, "--weights", self.weights]
        self.saving = ["--checkpoints", self.checkpoints, "--checkpoint-every", 20]
        self.brake = Brake(self.shared / "brake")
        self.addCleanup(self.brake.close)
        self.addCleanup(self.kill_leftovers)
        self.transpile("--pservers", PSERVERS, "--trainers", TRAINERS)

    def kill_leftovers(self):
        for process in self.network.leftovers():
            process.kill()

    def at_home(self, *command):
        return self.head.check(*command, folder=self.home)

    def transpile(self, *flags):
        self.at_home("blockmap", "transpile", *PROGRAMS, *flags, "--out", "plan")

    def finish(self, job, expected_status=0):
        """Returns the output of a job that must end so, and leave nothing running on any host."""
        status, output = job.wait()
        self.assertEqual(status, expected_status, output)
        self.assert_nothing_is_left()
        return output

    def assert_nothing_is_left(self):
        leftovers = self.network.leftovers
        wait_until(lambda: not leftovers(), "nothing to be left running", explain=leftovers)

    def assert_local_bits(self):
        self.assertTrue(self.weights.read_bytes() == local_weights(), "the weights differ")

    def record(self, *flags, pservers=PSERVERS, trainers=TRAINERS):
        """Runs commands/record in both roles. Returns the pservers' records and the trainers'."""
        folder = self.shared / "records"
        folder.mkdir()
        command = words(self.shared / "record", folder, pservers + trainers)
        job = ["--pservers", pservers, "--trainers", trainers, *flags]
        job += ["--pserver-command", shlex.join(command), "--", *command]
        self.finish(self.launch(*job))
        return [
            [Record.read(folder / f"{role}.{index}") for index in range(count)]
            for role, count in (("PSERVER", pservers), ("TRAINER", trainers))
        ]

    def launch_and_hold(self, *flags, wrapper=()):
        """Returns a job that has saved a checkpoint, and is on the brake far from its end."""
        trainer = [*wrapper, *self.trainer, *self.brake.flags]
        job = self.launch(*JOB, *self.saving, *flags, "--", *trainer)
        job.wait_for(self.brake.advance_until(self.saved_steps), "a checkpoint")
        return job

    def saved_steps(self):
        manifests = self.checkpoints.glob("step-*/manifest.json")
        return {int(path.parent.stem.removeprefix("step-")) for path in manifests}

    def assert_its_last_step_is_saved(self):
        logged = re.findall(r"trainer 0: step: (\d+)/", self.at_home("cat", "log/workerlog.0"))
        self.assertGreaterEqual(max(self.saved_steps()), int(logged[-1]))
        self.assertFalse(self.weights.exists())

    def find_process(self, *arguments):
        """The one process of the job that has all of these words."""
        (process,) = (p for p in self.network.leftovers() if {*arguments} <= {*p.arguments})
        return process

    def pserver_log(self, job):
        """Pserver 0's."""
        return self.at_home("cat", "log/serverlog.0")

    def assert_resumes_to_local_bits(self, job):
        self.brake.release()
        self.finish(job)
        self.assertIn("resuming from", self.pserver_log(job))
        self.assert_local_bits()
