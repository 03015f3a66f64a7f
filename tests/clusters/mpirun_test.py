#!/usr/bin/env python3
"""`launch` as the ranks of Open MPI's mpirun, which reaches its hosts over ssh."""

import os
import signal

from cluster_case import JOB, ClusterCase
from every_back_end import EverySupervisedBackEnd
from prerequisites import run_tests
from sshd import SSH_PROGRAMS, start_sshd

MPIRUN = "mpirun.openmpi"


class Mpirun(EverySupervisedBackEnd, ClusterCase):
    rank_variable = "OMPI_COMM_WORLD_RANK"
    spread = ("-n", 5, "--host", "first:3,second:2")
    pserver_hosts = ("first", "first")
    trainer_hosts = ("first", "second", "second")

    @classmethod
    def start_cluster(cls, network):
        head, *servers = map(network.add_host, ("head", "first", "second"))
        cls.ssh = start_sshd(head, dict.fromkeys(servers, 22))
        return head

    def mpirun(self, *command):
        mpirun = [MPIRUN, "--allow-run-as-root", "--mca", "plm_rsh_agent", self.ssh, *self.spread]
        return self.head.start(*mpirun, *command, folder=self.home)

    def launch(self, *flags):
        return self.mpirun("blockmap", "launch", *flags)

    def cores_of_two_ranks(self, *mpirun_flags):
        """What launch's processes may use, and what mpirun gives: a core each, to so few."""
        self.spread = ("-n", 2, "--host", "first:1,second:1", *mpirun_flags)
        bound = [int(cores) for cores in self.finish(self.mpirun("nproc")).split()]
        if max(bound) == len(os.sched_getaffinity(0)):
            self.skipTest("this machine has only one core to bind to")
        (pserver,), (trainer,) = self.record(pservers=1, trainers=1)
        return [pserver.cores, trainer.cores], bound

    def test_the_default_binding_is_undone(self):
        cores, bound = self.cores_of_two_ranks()
        self.assertGreater(min(cores), max(bound))

    def test_a_binding_that_was_asked_for_stays(self):
        cores, bound = self.cores_of_two_ranks("--bind-to", "core")
        self.assertEqual(cores, bound)

    def test_sigusr1_saves_and_a_second_launch_resumes(self):
        job = self.launch_and_hold("--stop-on-usr1")
        job.signal(signal.SIGUSR1)
        job.wait_for(self.brake.creep_until(lambda: job.status() is not None), "the stop")
        self.finish(job, 128 + signal.SIGUSR1)
        self.assert_its_last_step_is_saved()
        again = self.launch(*JOB, *self.saving, "--resume", "--", *self.trainer)
        self.assert_resumes_to_local_bits(again)


if __name__ == "__main__":
    run_tests([MPIRUN, *SSH_PROGRAMS])
