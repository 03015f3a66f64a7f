#!/usr/bin/env python3
"""The script of `launch --sbatch`, submitted to Slurm."""

import json
import re
import signal

from cluster_case import JOB, PSERVERS, TRAINERS, ClusterCase
from every_back_end import EverySupervisedBackEnd
from prerequisites import run_tests
from slurm import SLURM_PROGRAMS, start_slurm
from waiting import Running


class BatchJob(Running):
    poll_seconds = 0.2

    def __init__(self, head, folder):
        self.head, self.folder = head, folder
        self.id = head.check("sbatch", "--parsable", "job.sh", folder=folder).strip()

    def components(self):
        """What the controller holds about each, by scontrol's names."""
        lines = self.head.check("scontrol", "--oneliner", "show", "job", self.id).splitlines()
        return [dict(re.findall(r"([^\s=]+)=(\S*)", line)) for line in lines]

    def status(self):
        leader = self.components()[0]
        if leader["JobState"] == "PENDING" and leader["Restarts"] != "0":
            # On an idle cluster the scheduler does not look at it again until something changes.
            self.head.check("scontrol", "update", "PartitionName=all", "State=UP")
        if leader["JobState"] in {"PENDING", "RUNNING", "COMPLETING"}:
            return None
        status, fatal_signal = map(int, leader["ExitCode"].split(":"))
        return 128 + fatal_signal if fatal_signal else status

    def output(self):
        file = self.folder / f"slurm-{self.id}.out"
        return file.read_text(errors="replace") if file.exists() else ""

    def set_time_limit(self, minutes):
        self.head.check("scontrol", "update", f"JobId={self.id}", f"TimeLimit={minutes}")


class Sbatch(EverySupervisedBackEnd, ClusterCase):
    rank_variable = "SLURM_PROCID"
    pserver_resources = "partition:cpu,cpus:4"
    trainer_resources = "partition:gpu,cpus:2,gpus:1,memory:1GiB"
    pserver_hosts = ("cpu1",) * PSERVERS
    trainer_hosts = ("gpu1",) * TRAINERS

    @classmethod
    def start_cluster(cls, network):
        return start_slurm(network)

    def launch(self, *flags):
        resources = ["--pserver-resources", self.pserver_resources]
        resources += ["--trainer-resources", self.trainer_resources]
        self.at_home("blockmap", "launch", "--sbatch", "job.sh", *resources, *flags)
        job = BatchJob(self.head, self.home)
        self.addCleanup(self.head.run, "scancel", "--quiet", job.id)
        return job

    def test_each_role_has_its_own_partition_cpus_and_memory(self):
        job = self.launch(*JOB, "--name", "digits", "--time", "90m", "--", *self.trainer)
        self.finish(job)
        loads = json.loads((self.home / "plan/block_map.json").read_text())["loads"]
        self.assertLess(max(load["memory_bytes"] for load in loads), 1 << 20)
        # So a pserver asks for 1 MiB and 128 more, which is 33 for each of its CPUs.
        names = ["JobName", "TimeLimit", "Partition", "NumTasks", "CPUs/Task", "MinMemoryCPU"]
        self.assertEqual(
            [[component[name] for name in names] for component in job.components()],
            [
                ["digits", "01:30:00", "cpu", str(PSERVERS), "4", "33M"],
                ["digits", "01:30:00", "gpu", str(TRAINERS), "2", "512M"],
            ],
        )

    def test_local_rank_picks_a_gpu_of_the_job_for_each_trainer(self):
        # Another job has GPU 0, so that the trainers' are not the node's first.
        other = self.head.start("srun", "--gpus=1", "sh", "-c", "printenv; sleep infinity")
        other.wait_for(lambda: "CUDA_VISIBLE_DEVICES=0\n" in other.output(), "the other job")
        self.network.mark_daemons()
        try:
            pservers, trainers = self.record()
        finally:
            other.signal(signal.SIGTERM)
            other.wait()
        self.assertEqual([p.variables.get("CUDA_VISIBLE_DEVICES") for p in pservers], [None] * 2)
        self.assertEqual([t.variables.get("CUDA_VISIBLE_DEVICES") for t in trainers], ["1,2,3"] * 3)

    def test_roles_that_ask_for_the_same_fit_on_one_node(self):
        self.pserver_resources = self.trainer_resources = "partition:cpu,cpus:2"
        job = self.launch(*JOB, "--", *self.trainer)
        self.finish(job)
        self.assertEqual([each["NodeList"] for each in job.components()], ["cpu1"])
        self.assert_local_bits()

    def test_scancel_lets_it_save(self):
        job = self.launch_and_hold(wrapper=[self.shared / "with_daemon"])
        self.head.check("scancel", job.id)
        job.wait_for(self.brake.creep_until(lambda: job.status() is not None), "the stop")
        self.assert_nothing_is_left()
        self.assert_its_last_step_is_saved()

    def test_it_saves_before_the_time_limit_and_is_requeued_and_resumes(self):
        job = self.launch_and_hold("--time", "1h", "--save-before", "10m")
        # In place of waiting for 50 minutes. The signal comes when the controller next looks.
        job.set_time_limit(10)
        is_requeued = self.brake.creep_until(lambda: job.components()[0]["Restarts"] == "1")
        job.wait_for(is_requeued, "the requeue")
        job.set_time_limit(60)
        self.assert_its_last_step_is_saved()
        self.assert_resumes_to_local_bits(job)
        self.assertEqual(job.output().count("launch: starting 2 pservers"), 2, job.output())
        self.assertEqual(job.components()[0]["Restarts"], "1")


if __name__ == "__main__":
    run_tests(SLURM_PROGRAMS)
