#!/usr/bin/env python3
"""`launch` as the tasks of Slurm's srun."""

from cluster_case import JOB, PSERVERS, TRAINERS, ClusterCase
from every_back_end import EverySupervisedBackEnd
from prerequisites import run_tests
from slurm import SLURM_PROGRAMS, start_slurm


class Srun(EverySupervisedBackEnd, ClusterCase):
    rank_variable = "SLURM_PROCID"
    # Ranks go round the nodes, so no arithmetic on them finds a process's neighbours.
    spread = ("--ntasks=5", "--nodelist=cpu1,gpu1,cpu1,gpu1,cpu1", "--distribution=arbitrary")
    pserver_hosts = ("cpu1", "gpu1")
    trainer_hosts = ("cpu1", "gpu1", "cpu1")

    @classmethod
    def start_cluster(cls, network):
        return start_slurm(network)

    def launch(self, *flags):
        return self.head.start("srun", *self.spread, "blockmap", "launch", *flags, folder=self.home)

    def test_one_task_a_node_runs_the_whole_job(self):
        self.spread = ("--nodes=2", "--ntasks=2")
        self.finish(self.launch(*JOB, "--", *self.trainer))
        self.assert_local_bits()

    def test_tasks_on_one_node_stay_on_loopback(self):
        self.spread = ("--nodes=1", f"--ntasks={PSERVERS + TRAINERS}")
        pservers, _ = self.record()
        self.assertEqual({record.variables["POD_IP"] for record in pservers}, {"127.0.0.1"})

    def test_too_many_tasks_are_refused_once(self):
        self.spread = ("--nodes=2", f"--ntasks={PSERVERS + TRAINERS + 1}")
        output = self.finish(self.launch(*JOB, "--", *self.trainer), 2)
        self.assertEqual(output.count("there are 6 tasks"), 1, output)


if __name__ == "__main__":
    run_tests(SLURM_PROGRAMS)
