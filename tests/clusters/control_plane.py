"""Kubernetes without its nodes: etcd, the API server and the controllers that a job needs."""

import http.client
import json
import secrets
import socket

from prerequisites import CACHE
from waiting import LIMIT_SECONDS

ETCD, API_SERVER, CONTROLLER_MANAGER, KUBECTL = KUBERNETES_PROGRAMS = [
    CACHE / "kubernetes/bin" / name
    for name in ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl")
]
CONTROLLERS = "job,endpointslice,serviceaccount"
CORE = "/api/v1/namespaces/default"
JOBS = "/apis/batch/v1/namespaces/default/jobs"


def client_configuration(folder, token):
    cluster = {"server": "https://127.0.0.1:6443", "certificate-authority": f"{folder}/tls.crt"}
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }


class ControlPlane:
    """Listens on the loopback of its host. The test comes in by the socket file of a proxy."""

    def __init__(self, host):
        folder = host.network.folder / "kubernetes"
        folder.mkdir(mode=0o700)
        self.socket_file = folder / "proxy"
        token = secrets.token_hex()
        (folder / "tokens").write_text(f"{token},test,test,system:masters\n")
        (folder / "config").write_text(json.dumps(client_configuration(folder, token)))
        host.network.environment["KUBECONFIG"] = str(folder / "config")
        key, certificate = folder / "tls.key", folder / "tls.crt"
        host.check(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc"),
            *("-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"),
            *("-keyout", key, "-out", certificate),
        )
        host.serve(2379, ETCD, "--data-dir=/run/etcd")
        server = host.serve(
            6443,
            API_SERVER,
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            f"--advertise-address={host.address}",
            "--service-cluster-ip-range=198.51.100.0/24",
            f"--tls-cert-file={certificate}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={folder}/tokens",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://127.0.0.1:6443",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        )
        proxy = host.start(KUBECTL, "proxy", f"--unix-socket={self.socket_file}")
        proxy.wait_for(lambda: "Starting to serve" in proxy.output(), "the proxy")
        server.wait_for(lambda: self.request("GET", "/readyz")[0] == 200, "the API server")
        controllers = host.start(
            CONTROLLER_MANAGER,
            f"--kubeconfig={folder}/config",
            f"--controllers={CONTROLLERS}",
            "--leader-elect=false",
            "--secure-port=0",
        )
        controllers.wait_for(lambda: self.list(f"{CORE}/serviceaccounts"), "the controllers")

    def request(self, method, path, body=None):
        """Returns the HTTP status and the text."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        connection = http.client.HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.settimeout(LIMIT_SECONDS)
            connection.sock.connect(str(self.socket_file))
            connection.request(method, path, body and json.dumps(body), {"Content-Type": kind})
            response = connection.getresponse()
            return response.status, response.read().decode()

    def call(self, method, path, body=None):
        status, text = self.request(method, path, body)
        assert status < 300, f"{method} {path}: {text}"
        return json.loads(text)

    def list(self, path):
        return self.call("GET", path)["items"]
