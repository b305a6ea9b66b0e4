"""`kubectl apply -k docker/postgres/kubernetes`, with the database of the Compose file in a pod."""

import json
import os
import subprocess

import pytest
from reprise_client import Client

from tests.support import cluster
from tests.support.runtimes import Index
from tests.support.server import BASE_IMAGE, BINARY, KEY, ROOT, eventually

VARIANT = ROOT / "docker/postgres/kubernetes"
NAMESPACES = ("reprise", "reprise-workers", "reprise-nodes")
SERVER_IMAGE, DATABASE_IMAGE = "reprise-server:0.1.0", "reprise-database:test"
RUNTIMES_TAG = "0.1.0-runtimes"
PASSWORD = "password-of-the-test"


def kubectl(*arguments, **options):
    return cluster.kubectl("--namespace=reprise", *arguments, **options)


def servers():
    """The names of the pods that are not on their way out."""
    found = json.loads(kubectl("get", "pods", "-lapp.kubernetes.io/name=reprise", "-ojson"))
    pods = [pod["metadata"] for pod in found["items"]]
    return sorted(pod["name"] for pod in pods if "deletionTimestamp" not in pod)


def await_rollout():
    kubectl("rollout", "status", "deployment/reprise", "--timeout=600s")


def build_images(folder):
    """Those of docs/operations/kubernetes.md, with the runtime `tiny`."""
    cluster.prepare()
    with Index() as index:
        index.add_wheel("tiny", "1.0")
        recipe = {"packages": ["tiny==1.0"], "index": index.url}
        (folder / "recipes.json").write_text(json.dumps({"runtimes": {"tiny": recipe}}))
        options = ("--config", folder / "recipes.json", "--data", folder / "built")
        cluster.output(BINARY, "runtime", "build", "tiny", *options)
    cluster.publish_runtime((folder / "built/runtimes/names/tiny").resolve())
    image = f"reprise-server:{RUNTIMES_TAG}"
    cluster.build(SERVER_IMAGE, "server.Dockerfile", BASE_IMAGE, ROOT)
    cluster.build(image, "postgres/runtimes.Dockerfile", SERVER_IMAGE, folder / "built")
    cluster.build(DATABASE_IMAGE, "postgres/database.Dockerfile", BASE_IMAGE, VARIANT.parent)
    cluster.cluster("load", image, DATABASE_IMAGE)


def start_database():
    """Returns its URL. The cluster has no DNS."""
    kubectl("create", "namespace", "reprise")
    eventually(lambda: "default" in kubectl("get", "serviceaccounts"))
    container = {
        "name": "database",
        "image": DATABASE_IMAGE,
        "env": [{"name": "REPRISE_DATABASE_PASSWORD", "value": PASSWORD}],
        "readinessProbe": {"tcpSocket": {"port": 5432}, "periodSeconds": 1},
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": int(cluster.output("docker", "run", "--rm", DATABASE_IMAGE, "id", "-u")),
            "seccompProfile": {"type": "RuntimeDefault"},
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "database", "labels": {"reprise.database": "true"}},
        "spec": {"containers": [container]},
    }
    kubectl("apply", "-f-", input=json.dumps(pod))
    kubectl("wait", "pod/database", "--for=condition=Ready", "--timeout=300s")
    address = kubectl("get", "pod/database", "-ojsonpath={.status.podIP}")
    return f"postgresql://reprise:{PASSWORD}@{address}/reprise"


def remove():
    cluster.kubectl("delete", "namespace", *NAMESPACES, "--ignore-not-found")


@pytest.fixture
def connect(tmp_path):
    """Deploys the variant. Gives a function that makes a client of one pod."""
    forwards = []

    def client_of(pod):
        command = [*cluster.KUBECTL, "--namespace=reprise", "port-forward", pod, ":7420"]
        forwards.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        address = forwards[-1].stdout.readline().split()[2]
        return Client(f"http://{address}", KEY, retries=12)

    build_images(tmp_path)
    remove()
    try:
        keys = [
            f"REPRISE_DATABASE_URL={start_database()}",
            f"REPRISE_API_KEY={KEY}",
            f"REPRISE_CLUSTER_SECRET={'5e' * 32}",
        ]
        # The one node is small.
        config = json.loads((cluster.MANIFESTS / "config.json").read_text())
        config["sandbox"] |= {"cpu_request": 0.01, "warm_workers": 0}
        (tmp_path / "config.json").write_text(json.dumps(config))
        named = {"name": "reprise", "namespace": "reprise"}
        overlay = {
            "resources": [os.path.relpath(VARIANT, tmp_path)],
            "images": [{"name": "reprise-server", "newTag": RUNTIMES_TAG}],
            "configMapGenerator": [named | {"behavior": "replace", "files": ["config.json"]}],
            "secretGenerator": [named | {"literals": keys}],
        }
        (tmp_path / "kustomization.yaml").write_text(json.dumps(overlay))
        applied = cluster.kubectl("apply", "-k", tmp_path, stderr=subprocess.STDOUT)
        assert "would violate" not in applied
        await_rollout()
        yield client_of
    finally:
        for forward in forwards:
            forward.kill()
            forward.communicate()
        logs = ("-nreprise", "logs", "-lapp.kubernetes.io/name=reprise", "--prefix", "--tail=20")
        subprocess.run([*cluster.KUBECTL, *logs], stdout=2, check=False)
        remove()


def evict(pod):
    """Asks as a drain does, and returns what the API server said."""
    body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    path = f"/api/v1/namespaces/reprise/pods/{pod}/eviction"
    command = [*cluster.KUBECTL, "create", f"--raw={path}", "-f-"]
    options = {"input": json.dumps(body), "capture_output": True, "text": True, "check": False}
    asked = subprocess.run(command, **options)
    return asked.stdout + asked.stderr


def test_runs_outlive_an_update_and_a_drain_of_three_servers(connect):
    old = servers()
    assert len(old) == 3
    code = "import tiny\nfinal_answer([tiny.VERSION, wait_for_signal('go')])"
    agent = {"runtime": "tiny", "tools": ["wait_for_signal"]}
    # Two of the three must forward it, to the address that the holder advertises.
    runs = [connect(pod).run(script=[code], agent=agent) for pod in old]
    assert [run["status"] for run in runs] == ["waiting"] * 3

    kubectl("rollout", "restart", "deployment/reprise")
    await_rollout()
    new = servers()
    assert len(new) == 3 and not set(new) & set(old)
    for pod, run in zip(new, runs, strict=True):
        assert connect(pod).signal(run, "go", pod, wait=True)["answer"] == ["1.0", pod]

    allowed = "--for=jsonpath={.status.disruptionsAllowed}=1"
    kubectl("wait", "poddisruptionbudget/reprise", allowed, "--timeout=300s")
    assert "Success" in evict(new[0])
    assert "disruption budget" in evict(new[1])
    await_rollout()

    address = kubectl("get", "service/reprise", "-ojsonpath={.spec.clusterIP}")
    through_service = ("env", f"REPRISE_URL=http://{address}:7420", "reprise", "verify", "--all")
    verified = kubectl("exec", new[2], "-creprise", "--", *through_service)
    assert all(run["id"] in verified for run in runs) and "INVALID" not in verified
