#!/usr/bin/env python3
"""`launch --hosts` on hosts that run OpenSSH, and see nothing of the user's folder."""

import json
import signal

from cluster_case import JOB, ClusterCase
from every_back_end import EverySupervisedBackEnd
from prerequisites import run_tests
from sshd import SSH_PROGRAMS, start_sshd

HOST_FILE = """# The roles apart, as on a cluster with GPUs.
ps1        pservers=2 trainers=0
root@gpu1  pservers=0 slots=2 port=2222
gpu2       pservers=0
"""
TWO_PSERVER_HOSTS = """ps1 trainers=0
root@gpu1 pservers=0 port=2222
gpu2 trainers=0
"""


class Ssh(EverySupervisedBackEnd, ClusterCase):
    shares_home = False
    pserver_hosts = ("ps1", "ps1")
    trainer_hosts = ("gpu1", "gpu1", "gpu2")

    @classmethod
    def start_cluster(cls, network):
        head, cls.ps1, gpu1, cls.gpu2 = map(network.add_host, ("head", "ps1", "gpu1", "gpu2"))
        cls.servers = {cls.ps1: 22, gpu1: 2222, cls.gpu2: 22}
        cls.ssh = start_sshd(head, cls.servers)
        return head

    def setUp(self):
        super().setUp()
        self.addCleanup(self.at_home, "rm", "-rf", "log", "plan")
        (self.head.disk / "hosts.txt").write_text(HOST_FILE)

    def launch(self, *flags):
        command = ["blockmap", "launch", "--hosts", "hosts.txt", "--ssh", self.ssh, *flags]
        environment = self.network.environment | {"PASSED": "on", "KEPT": "at home"}
        return self.head.start(*command, folder=self.home, environment=environment)

    def files_on_the_servers(self):
        return {path for server in self.servers for path in server.disk.rglob("*")}

    def test_the_plan_and_the_credentials_are_there_only_while_the_job_runs(self):
        before = self.files_on_the_servers()
        job = self.launch_and_hold()
        names = {path.name for path in self.files_on_the_servers() - before}
        self.assertLessEqual({"block_map.json", "credentials.pem"}, names)
        self.brake.release()
        self.finish(job)
        self.assertEqual(self.files_on_the_servers(), before)

    def test_only_the_variables_that_are_named_travel(self):
        pservers, trainers = self.record("--env", "PASSED")
        for record in pservers + trainers:
            self.assertEqual(record.variables["PASSED"], "on")
            self.assertNotIn("KEPT", record.variables)

    def test_without_a_plan_the_pservers_get_the_first_trainers(self):
        self.at_home("cp", "-r", "plan", self.shared)
        trainer = [*self.trainer, self.shared / "plan"]
        self.finish(self.launch("--pservers", 2, "--trainers", 3, "--", *trainer))
        self.assert_local_bits()

    def test_a_launcher_on_each_machine_needs_no_ssh(self):
        self.at_home("cp", "-r", "plan", self.shared)
        self.at_home("blockmap", "credentials", self.shared / "job.pem")
        job = ["--pservers", "ps1:6170,gpu1:6170", "--plan", "plan", "--credentials", "job.pem"]
        shares = ["pserver:0", "pserver:1,trainer:0", "trainer:1-2"]
        launchers = [
            host.start(
                *("blockmap", "launch", *job, "--only", share, "--log-dir", f"log-{host.name}"),
                *("--", *self.trainer),
                folder=self.shared,
            )
            for host, share in zip(self.servers, shares, strict=True)
        ]
        for status, output in [launcher.wait() for launcher in launchers]:
            self.assertEqual(status, 0, output)
        self.assert_nothing_is_left()
        self.assert_local_bits()

    def test_sigterm_saves_and_a_second_launch_resumes(self):
        job = self.launch_and_hold()
        job.signal(signal.SIGTERM)
        job.wait_for(self.brake.creep_until(lambda: job.status() is not None), "the stop")
        self.finish(job, 128 + signal.SIGTERM)
        self.assert_its_last_step_is_saved()
        again = self.launch(*JOB, *self.saving, "--resume", "--", *self.trainer)
        self.assert_resumes_to_local_bits(again)

    def test_a_host_that_crashes_is_called_again(self):
        job = self.launch_and_hold("--max-restarts", 1)
        for process in self.network.leftovers():
            if process.host == "ps1":
                process.kill()
        self.assert_resumes_to_local_bits(job)

    def test_a_host_that_is_cut_off_is_waited_for(self):
        job = self.launch_and_hold("--max-restarts", 1, "--failure-timeout", "10s")
        self.gpu2.check("ip", "link", "set", "eth0", "down")
        self.addCleanup(self.gpu2.check, "ip", "link", "set", "eth0", "up")
        self.brake.release()
        job.wait_for(lambda: "restart 1 of 1" in job.output(), "the restart")
        self.gpu2.check("ip", "link", "set", "eth0", "up")
        self.assert_resumes_to_local_bits(job)

    def pserver_hosts_in_the_record(self):
        names = {address: name for name, address in self.network.names.items()}
        endpoints = json.loads(self.at_home("cat", "log/job.json"))["pservers"]
        return [names[endpoint.split(":")[0]] for endpoint in endpoints]

    def resize(self, job, count):
        resize = self.head.start("blockmap", "resize", "log", "--pservers", count, folder=self.home)
        has_ended = self.brake.advance_until(lambda: resize.status() is not None, pause=1)
        job.wait_for(has_ended, "the resize")
        self.assertEqual(resize.status(), 0, resize.output())

    def await_output(self, job, text):
        job.wait_for(self.brake.advance_until(lambda: text in job.output(), pause=1), repr(text))

    def test_a_job_is_resized_and_loses_single_processes(self):
        (self.head.disk / "hosts.txt").write_text(TWO_PSERVER_HOSTS)
        job = self.launch_and_hold("--replicas", 2, "--max-restarts", 2)
        self.resize(job, 4)
        self.assertEqual(self.pserver_hosts_in_the_record(), ["ps1", "gpu2", "ps1", "gpu2"])
        self.find_process("pserver", "--index=0").kill()
        self.await_output(job, "pserver 0 is back")
        next(p for p in self.network.leftovers() if p.arguments[1:2] == ["trainer"]).kill()
        self.await_output(job, "was replaced")
        self.resize(job, 3)
        self.brake.release()
        self.assertNotIn("starting the job again", self.finish(job))
        self.assert_local_bits()

    def test_a_restart_keeps_the_size_that_a_resize_has_given(self):
        job = self.launch_and_hold("--max-restarts", 1)
        self.resize(job, 3)
        self.find_process("pserver", "--index=1").kill()
        self.assert_resumes_to_local_bits(job)
        self.assertIn("pserver 2: step: 200,", self.at_home("cat", "log/serverlog.2"))

    def test_with_replicas_a_host_may_be_cut_off_for_good(self):
        (self.head.disk / "hosts.txt").write_text(TWO_PSERVER_HOSTS)
        # The plan knows one host, and pservers 0 and 1 are now both on the one that is lost.
        self.transpile("--pservers", 4, "--trainers", 3, "--replicas", 2)
        trainer = [*self.trainer, *self.brake.flags]
        job = self.launch("--plan", "plan", *self.saving, "--failure-timeout", "5s", "--", *trainer)
        job.wait_for(self.brake.advance_until(self.saved_steps), "a checkpoint")
        self.ps1.check("ip", "link", "set", "eth0", "down")
        self.addCleanup(self.ps1.check, "ip", "link", "set", "eth0", "up")
        job.wait_for(lambda: "the job goes on without it" in job.output(), "the loss")
        self.await_output(job, "lost; epoch")
        self.resize(job, 3)
        self.assertEqual(self.pserver_hosts_in_the_record(), ["gpu2"] * 3)
        self.brake.release()
        status, output = job.wait()
        self.assertEqual(status, 0, output)
        self.assertIn(200, self.saved_steps())
        self.assert_local_bits()

    def test_a_host_that_refuses_is_named(self):
        (self.head.disk / "hosts.txt").write_text(HOST_FILE.replace("port=2222", "port=2223"))
        output = self.finish(self.launch(*JOB, "--", *self.trainer), 1)
        self.assertRegex(output, "root@gpu1: .*Connection refused")


if __name__ == "__main__":
    run_tests(SSH_PROGRAMS)
