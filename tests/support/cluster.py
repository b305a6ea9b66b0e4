"""The cluster of `scripts/cluster`, and namespaces in it made from the shipped manifests."""

import functools
import json
import subprocess
import uuid

from tests.support.server import BASE_IMAGE, BINARY, ROOT, eventually

STATE = ROOT / "build-cluster"
MANIFESTS = ROOT / "docker/kubernetes"
WORKER_IMAGE = "reprise-worker:0.1.0"  # As in the manifests.
PROFILES = "/var/lib/kubelet/seccomp/reprise"
KUBECTL = [STATE / "kubectl", f"--kubeconfig={STATE}/kubeconfig", f"--cache-dir={STATE}/cache"]


def output(*command, **options):
    return subprocess.check_output(command, text=True, timeout=900, **options).strip()


def kubectl(*arguments, **options):
    return output(*KUBECTL, *arguments, **options)


def cluster(*arguments):
    return output(ROOT / "scripts/cluster", *arguments)


def on_node(node, script, **options):
    return output("docker", "exec", "-i", f"reprise-node-{node}", "sh", "-ec", script, **options)


def prepare_node(node):
    """Does what a registry and the DaemonSet would."""
    cluster("load", WORKER_IMAGE)
    install = f"mkdir -p {PROFILES}; cat >{PROFILES}/new; mv {PROFILES}/new {PROFILES}/worker.json"
    on_node(node, install, input=output(BINARY, "seccomp-profile"))


def build(image, dockerfile, base, context):
    file = ROOT / "docker" / dockerfile
    output("docker", "build", "-q", "-t", image, "-f", file, f"--build-arg=BASE={base}", context)


def publish_runtime(tree):
    image = f"reprise-runtime:{tree.name}"
    build(image, "runtime.Dockerfile", WORKER_IMAGE, tree)
    cluster("load", image)


class Namespace:
    """A copy of `docker/kubernetes/workers`, whose Role is given to an account of its own."""

    def __init__(self):
        self.name = f"workers-{uuid.uuid4().hex[:8]}"
        manifests = kubectl("kustomize", MANIFESTS / "workers")
        manifests = manifests.replace("reprise-workers", self.name)
        kubectl("apply", "-f-", input=manifests)
        self.kubectl("create", "rolebinding", "server", "--role=reprise", self.account("server"))
        eventually(lambda: self.get("quota", "workers")["status"].get("used"))
        eventually(lambda: "default" in self.kubectl("get", "serviceaccounts"))
        self.server = kubectl("config", "view", "-ojsonpath={.clusters[0].cluster.server}")

    def account(self, name):
        self.kubectl("create", "serviceaccount", name)
        return f"--serviceaccount={self.name}:{name}"

    def kubectl(self, *arguments, **options):
        return kubectl("--namespace", self.name, *arguments, **options)

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "-ojson"))

    def pods(self):
        return {pod["metadata"]["name"]: pod for pod in self.get("pods")["items"]}

    def run_pods(self):
        """Of one server with no spares. Its first pod is the one that previews code."""
        pods = sorted(self.pods().items())
        return dict([item for item in pods if "deletionTimestamp" not in item[1]["metadata"]][1:])

    def token(self, account="server"):
        return self.kubectl("create", "token", account, "--duration=6h")

    def config(self, **settings):
        return {
            "backend": "kubernetes",
            "server": self.server,
            "authority": str(STATE / "ca.crt"),
            "token": self.token(),
            "namespace": self.name,
            "image": WORKER_IMAGE,
            "warm_workers": 0,
            "extra_warm_workers": 0,  # Tests count pods.
            # The node is small, and several tests may share it.
            "cpu_request": 0.01,
        } | settings

    def delete(self):
        kubectl("delete", "namespace", self.name, "--wait=false")


@functools.cache
def prepare():
    build(WORKER_IMAGE, "worker.Dockerfile", BASE_IMAGE, ROOT / "docker")
    prepare_node("main")


@functools.cache
def shared_settings():
    """For tests that leave the cluster as it is."""
    prepare()
    return Namespace().config()
