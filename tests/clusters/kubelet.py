"""Plays the scheduler, a kubelet and the cluster's DNS. A pod is a host of the test's network."""

import base64
import os
import re
import signal
import time

from control_plane import CORE
from prerequisites import BLOCKMAP

NODE = "node"
# As in the Dockerfile.
IMAGE_USER = 1000
IMAGE_PATH = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def expand(text, variables):
    """Kubernetes' rule: $(NAME) is replaced if it is known, and $$ stands for $."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[0] == "$$" else variables.get(m[1], m[0]), text
    )


def now():
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


class Pod:
    """Runs the one container of a pod, as a user who is not root."""

    def __init__(self, kubelet, manifest):
        self.api, self.network, self.claims = kubelet.api, kubelet.network, kubelet.claims
        self.metadata, self.spec = manifest["metadata"], manifest["spec"]
        self.path = f"{CORE}/pods/{self.metadata['name']}"
        (self.container,) = self.spec["containers"]
        security = self.spec.get("securityContext", {})
        assert "fsGroup" not in security, "a kubelet would change every file on the volumes"
        groups = ",".join(map(str, [IMAGE_USER, *security.get("supplementalGroups", [])]))
        self.exit_status = None
        self.was_told_to_stop = False
        target = {"kind": "Node", "name": NODE}
        binding = {"metadata": {"name": self.metadata["name"]}, "target": target}
        self.api.call("POST", f"{self.path}/binding", binding)
        self.host = self.network.add_host(self.spec["hostname"], published=False)
        self.mount(kubelet.image_files)
        variables = self.variables()
        command = [*self.container["command"], *self.container.get("args", [])]
        user = [f"--reuid={IMAGE_USER}", f"--regid={IMAGE_USER}", f"--groups={groups}"]
        self.process = self.host.start(
            *("setpriv", *user, *(expand(word, variables) for word in command)),
            environment={"PATH": IMAGE_PATH, "HOSTNAME": self.host.name} | variables,
            folder=self.network.local,
        )
        address = self.host.address
        self.report("Running", {"running": {}}, podIP=address, podIPs=[{"ip": address}])

    def secret(self, name):
        data = self.api.call("GET", f"{CORE}/secrets/{name}")["data"]
        return {key: base64.b64decode(value) for key, value in data.items()}

    def variables(self):
        """Each may refer to those before it."""
        variables = {}
        for entry in self.container["env"]:
            source = entry.get("valueFrom", {})
            if "secretKeyRef" in source:
                reference = source["secretKeyRef"]
                value = os.fsdecode(self.secret(reference["name"])[reference["key"]])
            elif source:
                field = re.fullmatch(r"metadata\.(\w+)\['(.+)'\]", source["fieldRef"]["fieldPath"])
                value = self.metadata[field[1]][field[2]]
            else:
                value = expand(entry.get("value", ""), variables)
            variables[entry["name"]] = value
        return variables

    def folder_of(self, volume):
        if "persistentVolumeClaim" in volume:
            return self.claims[volume["persistentVolumeClaim"]["claimName"]]
        folder = self.host.disk.with_name(f"{self.host.address}-{volume['name']}")
        folder.mkdir()
        if "emptyDir" in volume:
            folder.chmod(0o777)
            return folder
        data = self.secret(volume["secret"]["secretName"])
        for item in volume["secret"]["items"]:
            (folder / item["path"]).write_bytes(data[item["key"]])
            (folder / item["path"]).chmod(volume["secret"]["defaultMode"])
            os.chown(folder / item["path"], 0, 0)
        return folder

    def mount(self, image_files):
        """Leaves the pod with the image and its volumes, and none of what other hosts share."""
        self.host.check("cp", "-r", *image_files, self.network.local)
        os.chown(self.host.disk, IMAGE_USER, IMAGE_USER)
        self.host.check("mount", "--bind", BLOCKMAP.parent, "/usr/local/bin")
        volumes = {volume["name"]: volume for volume in self.spec.get("volumes", [])}
        mounts = self.container.get("volumeMounts", [])
        for name in (mount["name"] for mount in mounts):
            self.host.check("mount", "-m", "--bind", self.folder_of(volumes[name]), f"/run/{name}")
        self.host.check("mount", "-t", "tmpfs", "-o", "mode=755", "none", self.network.shared)
        for mount in mounts:
            self.host.check("mount", "-m", "--bind", f"/run/{mount['name']}", mount["mountPath"])

    def report(self, phase, state, **more):
        is_ready = phase == "Running"
        container = {"name": self.container["name"], "state": state, "ready": is_ready}
        container |= {"image": self.container["image"], "imageID": "", "restartCount": 0}
        conditions = [{"type": "Ready", "status": str(is_ready)}]
        status = {"phase": phase, "conditions": conditions, "containerStatuses": [container]}
        self.api.call("PATCH", f"{self.path}/status", {"status": status | more})

    def follow(self, is_deleted):
        if is_deleted and not self.was_told_to_stop:
            self.was_told_to_stop = True
            self.process.signal(signal.SIGTERM)
        self.exit_status = self.process.status()
        if self.exit_status is None:
            return
        self.host.close()
        end = {"exitCode": self.exit_status, "finishedAt": now()}
        self.report("Failed" if self.exit_status else "Succeeded", {"terminated": end})


class Kubelet:
    """Runs the pods that the selector matches, and does nothing between calls of sync().

    `claims` has the folder of each volume claim. `image_files` are in a pod's working folder.
    """

    def __init__(self, api, network, selector, claims, image_files):
        self.api, self.network, self.claims, self.image_files = api, network, claims, image_files
        self.selector = selector
        self.pods = {}
        self.ended = []
        api.call("POST", "/api/v1/nodes", {"metadata": {"name": NODE}})

    def sync(self):
        for manifest in self.api.list(f"{CORE}/pods?labelSelector={self.selector}"):
            name = manifest["metadata"]["name"]
            is_deleted = "deletionTimestamp" in manifest["metadata"]
            if name not in self.pods and not is_deleted:
                self.pods[name] = Pod(self, manifest)
            if (pod := self.pods.get(name)) and pod not in self.ended:
                pod.follow(is_deleted)
                if pod.exit_status is not None:
                    self.ended.append(pod)
        self.network.publish(self.names())

    def names(self):
        """As CoreDNS has them: from the endpoints of headless services, so only after a while."""
        services = self.api.list(f"{CORE}/services")
        headless = {s["metadata"]["name"] for s in services if s["spec"]["clusterIP"] == "None"}
        return {
            f"{endpoint['hostname']}.{service}": endpoint["addresses"][0]
            for part in self.api.list("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices")
            if (service := part["metadata"]["labels"]["kubernetes.io/service-name"]) in headless
            for endpoint in part["endpoints"] or []
            if "hostname" in endpoint and endpoint["conditions"]["ready"]
        }

    def close(self):
        for pod in self.pods.values():
            pod.host.close()
        self.api.call("DELETE", f"/api/v1/nodes/{NODE}")
