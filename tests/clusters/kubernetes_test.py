#!/usr/bin/env python3
"""The manifests of `launch --kubernetes`, applied to a real API server with its Job controller."""

import itertools
import json
import os
from http import HTTPStatus

from cluster_case import JOB, PSERVERS, TRAINERS, ClusterCase
from control_plane import CORE, JOBS, KUBECTL, KUBERNETES_PROGRAMS, ControlPlane
from every_back_end import EveryBackEnd
from kubelet import IMAGE_USER, Kubelet
from prerequisites import run_tests
from waiting import Running

APPLY = [KUBECTL, "apply", "--validate=strict", "--warnings-as-errors", "--filename=manifests"]
SECRET = "only for the secret"


class KubernetesJob(Running):
    """Both Jobs of a launch. Asking for its status is what makes the kubelet work."""

    poll_seconds = 0.2

    def __init__(self, kubelet):
        self.kubelet = kubelet

    def status(self):
        """That of the first pod to fail, if the controller has given up on either Job."""
        self.kubelet.sync()
        jobs = self.kubelet.api.list(f"{JOBS}?labelSelector={self.kubelet.selector}")
        ends = [
            condition["type"]
            for job in jobs
            for condition in job["status"].get("conditions", [])
            if condition["type"] in {"Complete", "Failed"}
        ]
        if len(ends) < len(jobs):
            return None
        return self.kubelet.ended[0].exit_status if "Failed" in ends else 0

    def output(self):
        pods = self.kubelet.pods.items()
        return "".join(f"== {name}\n{pod.process.output()}" for name, pod in pods)


class Kubernetes(EveryBackEnd, ClusterCase):
    shares_home = False
    takes_only_utf8 = True
    numbers = itertools.count()

    @classmethod
    def start_cluster(cls, network):
        head = network.add_host("head")
        cls.api = ControlPlane(head)
        return head

    def setUp(self):
        super().setUp()
        self.name = f"job{next(self.numbers)}"
        self.pserver_hosts = tuple(f"{self.name}-pserver-{j}" for j in range(PSERVERS))
        self.trainer_hosts = tuple(f"{self.name}-trainer-{i}" for i in range(TRAINERS))
        self.manifests = self.head.disk / "manifests/manifests.json"

    def address_of(self, name):
        return f"{name}.{self.name}"

    def write_manifests(self, *flags):
        cluster = ["--kubernetes", "manifests", "--image", "digits:1", "--name", self.name]
        cluster += ["--volume", f"work:{self.shared}"]
        environment = self.network.environment | {"TOKEN": SECRET}
        command = ["blockmap", "launch", *cluster, *flags]
        self.head.check(*command, folder=self.home, environment=environment)

    def launch(self, *flags):
        # A pod that is gone resets no connection, so its peers wait for all of this time.
        self.write_manifests("--failure-timeout", "10s", *flags)
        self.at_home(*APPLY)
        # As whoever made the volume would, since nothing changes its files for the pods.
        for path in (self.shared, *self.shared.rglob("*")):
            os.chown(path, IMAGE_USER, IMAGE_USER)
        selector = f"app.kubernetes.io/instance={self.name}"
        claims, image_files = {"work": self.shared}, [self.head.disk / "plan"]
        kubelet = Kubelet(self.api, self.network, selector, claims, image_files)
        self.addCleanup(kubelet.close)
        return KubernetesJob(kubelet)

    def pserver_log(self, job):
        pods = job.kubelet.pods.values()
        return "".join(pod.process.output() for pod in pods if pod.host.name.endswith("pserver-0"))

    def test_with_replicas_a_pod_is_replaced_and_filled_while_the_job_goes_on(self):
        self.transpile("--pservers", PSERVERS, "--trainers", TRAINERS, "--replicas", 2)
        job = self.launch_and_hold("--max-restarts", 1)
        self.find_process("pserver", "--index=0").kill()
        is_back = self.brake.creep_until(lambda: "pserver 0 is back" in job.output())
        job.wait_for(is_back, "the new pod to be filled")
        self.brake.release()
        self.assertNotIn("resuming from", self.finish(job))
        self.assertEqual(len(job.kubelet.pods), PSERVERS + TRAINERS + 1)
        self.assert_local_bits()

    def test_a_pserver_joins_the_pods_and_a_resize_lets_pods_go(self):
        secret = self.shared / "job.pem"
        self.at_home("blockmap", "credentials", secret)
        job = self.launch_and_hold("--credentials", secret)
        extra = self.network.add_host("extra", published=False)
        pods = [f"{self.address_of(name)}:6170" for name in self.pserver_hosts]
        endpoints = ",".join([*pods, f"{extra.address}:6170"])
        user = [f"--reuid={IMAGE_USER}", f"--regid={IMAGE_USER}", "--clear-groups"]
        joiner = extra.start(
            *("setpriv", *user, "blockmap", "pserver", "--join", "--index", PSERVERS),
            *("--pservers", endpoints, "--credentials", secret, *self.saving),
        )
        for pservers in (endpoints, 1):
            flags = ["--pservers", pservers, "--credentials", secret]
            resize = self.head.start("blockmap", "resize", pods[0], *flags)
            has_ended = self.brake.advance_until(lambda r=resize: r.status() is not None, pause=1)
            job.wait_for(has_ended, "the resize")
            self.assertEqual(resize.status(), 0, resize.output())
        self.assertEqual(joiner.wait().status, 0, joiner.output())
        self.brake.release()
        self.assertIn("resized from 3 to 1 pserver", self.finish(job))
        self.assert_local_bits()

    def test_a_variable_of_this_shell_travels_in_the_secret_alone(self):
        pservers, trainers = self.record("--env", "TOKEN")
        self.assertEqual({record.variables["TOKEN"] for record in pservers + trainers}, {SECRET})
        self.assertNotIn(SECRET, self.manifests.read_text())
        self.assertEqual(self.manifests.with_name("secret.json").stat().st_mode & 0o777, 0o600)

    def test_the_server_holds_the_resources_of_the_plan_and_of_the_flags(self):
        # Buffers for so many trainers make the estimate large enough to tell its shares apart.
        self.transpile("--pservers", PSERVERS, "--trainers", 1000)
        loads = json.loads((self.head.disk / "plan/block_map.json").read_text())["loads"]
        estimate = -(-max(load["memory_bytes"] for load in loads) // 2**20)
        self.assertGreater(estimate, 16)
        resources = ["--pserver-resources", "cpus:8", "--trainer-resources", "gpus:2,memory:3GiB"]
        self.write_manifests("--plan", "plan", *resources, *self.saving, "--", *self.trainer)
        stored = json.loads(self.at_home(*APPLY, "--dry-run=server", "--output=json"))["items"]
        pserver, trainer = (
            item["spec"]["template"]["spec"]["containers"][0]["resources"]
            for item in stored
            if item["kind"] == "Job"
        )
        memory = f"{estimate + estimate // 4 + 128 + estimate}Mi"
        self.assertEqual(pserver, {"requests": {"cpu": "8", "memory": memory}})
        gpus = {"nvidia.com/gpu": "2"}
        self.assertEqual(trainer, {"requests": {"memory": "3Gi"}, "limits": gpus})

    def test_the_restricted_level_of_pod_security_admits_the_pods(self):
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.api.call(
            "POST", "/api/v1/namespaces", {"metadata": {"name": self.name, "labels": labels}}
        )
        namespace = f"/api/v1/namespaces/{self.name}"
        self.api.request("POST", f"{namespace}/serviceaccounts", {"metadata": {"name": "default"}})
        for flags, wanted in (([], HTTPStatus.CREATED), (["--allow-root"], HTTPStatus.FORBIDDEN)):
            self.write_manifests(*JOB, *flags, *self.saving, "--", *self.trainer)
            for job in json.loads(self.manifests.read_text())["items"][1:]:
                pod = {"metadata": {"name": "pod"}, "spec": job["spec"]["template"]["spec"]}
                status, answer = self.api.request("POST", f"{namespace}/pods?dryRun=All", pod)
                self.assertEqual(status, wanted, answer)

    def test_each_object_passes_the_servers_strict_validation(self):
        # kubectl validates the items of a List by itself, so here they go to the server directly.
        def post(item):
            path = JOBS if item["kind"] == "Job" else f"{CORE}/{item['kind'].lower()}s"
            return self.api.request("POST", f"{path}?dryRun=All&fieldValidation=Strict", item)

        flags = ["--env", "TOKEN", "--max-restarts", 2, "--trainer-resources", "gpus:1,cpus:2"]
        self.write_manifests(*JOB, *flags, *self.saving, "--", *self.trainer)
        secret = json.loads(self.manifests.with_name("secret.json").read_text())
        items = [secret, *json.loads(self.manifests.read_text())["items"]]
        self.assertEqual([item["kind"] for item in items], ["Secret", "Service", "Job", "Job"])
        for item in items:
            status, answer = post(item)
            self.assertEqual(status, HTTPStatus.CREATED, answer)
            status, answer = post(item | {"misspelled": 1})
            self.assertEqual(status, HTTPStatus.BAD_REQUEST, answer)


if __name__ == "__main__":
    run_tests([*KUBERNETES_PROGRAMS, "openssl", "setpriv"])
